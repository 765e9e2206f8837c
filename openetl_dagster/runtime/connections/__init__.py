"""Database connections that notice when they have stalled."""
