"""Loads and alters PostgreSQL's tables."""
