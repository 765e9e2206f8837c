"""A table as Dagster assets: their checks, partitions, resources and IO manager."""
