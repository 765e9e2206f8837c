"""Sends rows to an endpoint, each of them once."""
