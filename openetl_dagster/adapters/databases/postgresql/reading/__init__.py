"""Reads PostgreSQL's tables, in snapshots."""
