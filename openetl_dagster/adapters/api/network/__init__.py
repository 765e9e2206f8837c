"""Requests and replies, and how fast they are sent."""
