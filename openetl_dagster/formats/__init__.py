"""Reads and writes CSV, JSON, XML, Excel and Parquet, wherever the files are kept."""
