"""The event log of `openetl run`, which keeps the SQLite files of Dagster's own event log open."""

from openetl_dagster.orchestration import internals

KeptOpenEventLog = internals.kept_open_event_log()
