"""The adapters for SQL databases, and the source and target classes that they share."""
