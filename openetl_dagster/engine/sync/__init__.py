"""Runs a sync, and looks after the state that it leaves."""
