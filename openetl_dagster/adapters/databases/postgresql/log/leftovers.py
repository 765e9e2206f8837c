"""Finds OpenETL slots that nothing seems to read. They are only reported, since another project may need them."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from openetl_dagster.adapters.databases.postgresql.reader import PostgresReader


class RetainedLog(NamedTuple):
    slot: str
    database: str
    is_here: bool
    megabytes: float

    @property
    def prefix(self) -> str:
        return self.slot.rpartition("_")[0] + "_"

    @property
    def advice(self) -> str:
        return (
            f"The replication slot {self.slot} keeps {self.megabytes:,.0f} MB of log on the server's disk, and that "
            f'grows. If no pipeline of any project reads it any more, run in the database "{self.database}": '
            f"SELECT pg_drop_replication_slot('{self.slot}'); DROP PUBLICATION IF EXISTS {self.slot};"
        )


def prefix_of(pipeline: str) -> str:
    return f"openetl_{re.sub('[^a-z0-9]', '_', pipeline.lower())[:40]}_"


def retained_logs(session: PostgresReader) -> list[RetainedLog]:
    """Our slots in all of the server's databases, which share one disk. The slot that was read last comes first."""
    rows = session.rows(
        "SELECT slot_name, database, database = current_database(), "
        "coalesce(pg_current_wal_lsn() - restart_lsn, 0)::float8 / 2^20 FROM pg_replication_slots "
        "WHERE slot_name ~ '^openetl_.*_[0-9a-f]{12}$' AND NOT pg_is_in_recovery() ORDER BY confirmed_flush_lsn DESC"
    )
    return [RetainedLog(*row) for row in rows]


def unclaimed(session: PostgresReader, pipelines: Collection[str]) -> Iterator[RetainedLog]:
    """Our slots in this database, except the latest one of each of these pipelines."""
    prefixes = set(map(prefix_of, pipelines))
    for retained in (one for one in retained_logs(session) if one.is_here):
        if retained.prefix in prefixes:
            prefixes.remove(retained.prefix)
        else:
            yield retained
