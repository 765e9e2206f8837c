"""Reads MySQL's tables, in snapshots."""
