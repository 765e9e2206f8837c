"""Plain models of the configuration and the vault, and the code that reads their files."""
