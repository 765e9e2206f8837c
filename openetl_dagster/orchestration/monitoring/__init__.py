"""The status of assets and runs, for `openetl status` and Prometheus."""
