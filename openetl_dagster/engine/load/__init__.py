"""Plans a load, and fills the target's stage."""
