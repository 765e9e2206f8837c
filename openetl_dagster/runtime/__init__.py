"""What any run needs, whatever it moves: retries, locks, threads, connections and files on disk."""
