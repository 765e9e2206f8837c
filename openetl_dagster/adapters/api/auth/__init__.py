"""Credentials for APIs, and OAuth tokens."""
