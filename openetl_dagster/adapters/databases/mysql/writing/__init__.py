"""Loads and alters MySQL's tables."""
