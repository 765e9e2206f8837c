"""The vault, and the secrets that are read from it."""
