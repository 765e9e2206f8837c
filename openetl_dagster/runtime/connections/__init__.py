"""Database connections: reusing them, capping their number, and noticing when one has stalled."""
