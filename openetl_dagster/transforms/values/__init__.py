"""Parses and searches values, for several steps."""
