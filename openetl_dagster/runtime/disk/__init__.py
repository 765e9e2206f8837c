"""Data that waits on this machine's disk, and writes that survive a crash."""
