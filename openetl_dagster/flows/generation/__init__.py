"""A language model writes an output's flow, one operation at a time."""
