"""Finds the staged rows that a table's constraints refuse, by rehearsing the merge in ever smaller pieces."""

from collections.abc import Callable
from dataclasses import replace

from openetl_dagster.sql.merge import MergeSql
from openetl_dagster.types.bad_rows import bisect
from openetl_dagster.types.errors import AdapterError


def refused_rows(merge: MergeSql, alter: Callable[[str], None]) -> list[tuple[int, AdapterError]]:
    """Gives the arrival number of each, with the reason. Call this outside a transaction."""
    session, arrival = merge.session, merge.session.arrival
    ((first, last),) = session.rows(f"SELECT min({arrival}), max({arrival}) FROM {merge.stage}")
    if first is None:
        return []
    with session.rehearsal(merge.load.table, alter) as table:
        replace(merge, table=table).delete_rows()

        def attempt(start: int, size: int) -> None:
            piece = f"(SELECT * FROM {merge.stage} WHERE {arrival} BETWEEN {start:d} AND {start + size - 1:d})"
            with session.attempt():
                replace(merge, table=table, stage=piece).add_rows()

        return [(number, result) for number, result in bisect(last - first + 1, attempt, first) if result]
