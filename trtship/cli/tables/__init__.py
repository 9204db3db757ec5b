"""The text output of the commands: one module for each report, and the table renderer that they share."""
