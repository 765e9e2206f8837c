"""Joins a configuration to its adapters and catalog, giving one plan for each table."""
