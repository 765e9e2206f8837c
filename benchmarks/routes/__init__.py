"""The table of routes, and the one runner that times them."""
