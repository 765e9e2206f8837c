"""The adapters for document stores, which have no fixed columns and no transaction across many rows."""
