"""Measurements that do not fit the table of routes. Each prints its own table."""
