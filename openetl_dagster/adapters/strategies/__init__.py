"""The ways to find new rows that sources share: by a watermark, by files, and by a database's log."""
