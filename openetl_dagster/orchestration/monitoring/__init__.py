"""How assets and runs stand, for `openetl status` and Prometheus."""
