"""Passes rows through a pipeline's steps, and decides about bad rows."""
