"""Importing and calling the functions that users name in their configuration."""
