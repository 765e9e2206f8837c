"""PostgreSQL's write-ahead log, through a replication slot and the built-in pgoutput plugin."""
