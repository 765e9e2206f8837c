# The pipelines in OPENETL_CONFIG.
load_from:
  - python_module:
      module_name: openetl_dagster.orchestration.location
      location_name: openetl
