"""The model-based test of the merge.

`history` draws changes and runs from a seed. `player` applies them to a `source` table and to the target under test,
has `kills` end some of the runs, and compares the target with the `model` after each run.
"""
