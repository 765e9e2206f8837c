"""Reads an endpoint: its pages, its watermark and its columns."""
