"""The storages of the commands' Dagster instance. Dagster finds them by their names in this module."""

from openetl_dagster.orchestration import internals

EventLog, RunStorage, ScheduleStorage = internals.sqlite_storages()
