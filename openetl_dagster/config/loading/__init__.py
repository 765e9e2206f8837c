"""Reads a configuration file, with its environment variables."""
