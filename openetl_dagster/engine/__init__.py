"""Moves rows. `sync` drives each table through `extract`, `transform` and `load`."""
