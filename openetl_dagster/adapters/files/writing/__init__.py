"""Writes a table as files, with a manifest that holds its state."""
