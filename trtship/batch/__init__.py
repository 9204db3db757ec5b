"""Batch prediction over files: input discovery, archives, the journal, JSON Lines output and annotation."""
