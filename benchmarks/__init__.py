"""Whole-process timings against real servers. Run with `make bench`."""
