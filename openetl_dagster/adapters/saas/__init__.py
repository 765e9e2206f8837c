"""One folder for each hosted service, on the layer in `adapters.api`."""
