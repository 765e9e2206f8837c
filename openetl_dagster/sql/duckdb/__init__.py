"""DuckDB, which the engine uses for work that is too large for memory, and on which the DuckDB adapter builds."""
