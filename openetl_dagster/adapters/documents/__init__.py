"""Stores of documents: no fixed columns, and no transaction around many rows."""
