"""Contracts, types and the run loop. Knows no adapter and no Dagster."""
