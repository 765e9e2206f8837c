"""SQL databases, and the loading mechanism that they share."""
