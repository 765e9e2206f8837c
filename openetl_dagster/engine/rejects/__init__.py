"""Quarantined rows: keeping them, and loading them again."""
