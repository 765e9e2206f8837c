"""Finds the types of columns that are stored as text, and converts their values."""
