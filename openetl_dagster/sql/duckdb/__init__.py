"""Embedded DuckDB. The engine uses it for data that does not fit in memory, and the DuckDB adapter builds on it."""
