"""Columns and values: their types, exact conversions between them, and the errors about them."""
