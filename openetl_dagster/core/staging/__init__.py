"""What targets build their stages from."""
