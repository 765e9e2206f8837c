"""Decides which rows a run reads, and asks the source for them."""
