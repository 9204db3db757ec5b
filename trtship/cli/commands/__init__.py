"""The command functions. Each docstring is the command's `--help` text."""
