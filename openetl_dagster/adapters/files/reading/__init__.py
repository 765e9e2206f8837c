"""Finds the files that a path stands for, and reads them as one table."""
