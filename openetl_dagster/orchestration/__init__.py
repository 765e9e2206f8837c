"""The Dagster side: assets, resources, IO managers and jobs."""
