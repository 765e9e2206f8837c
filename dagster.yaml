# For one machine: history goes to SQLite files under DAGSTER_HOME.
telemetry:
  enabled: false
nux:
  enabled: false
# Only runs that ask for it are retried, as with `schedule.retry_on_failure`.
run_retries:
  enabled: true
