"""SQL for any database: dialects, readers and writers, the merge, and how a load commits."""
