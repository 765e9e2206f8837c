# For one machine: history goes to SQLite files under DAGSTER_HOME.
telemetry:
  enabled: false
nux:
  enabled: false
