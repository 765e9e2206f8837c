"""Finds the staged rows that a table's constraints refuse, by rehearsing the merge in ever smaller pieces."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from openetl_dagster.sql.merge import MergeSql
from openetl_dagster.types.bad_rows import bisect
from openetl_dagster.types.errors import AdapterError


def refused_rows(
    real: MergeSql, table_key: tuple[str, ...], alter: Callable[[str], None]
) -> Iterator[tuple[int, AdapterError]]:
    """Gives their arrival numbers. Call this outside a transaction."""
    session, arrival = real.session, real.session.arrival
    ((first, last),) = session.rows(f"SELECT min({arrival}), max({arrival}) FROM {real.stage}")
    if first is None:
        return
    with session.rehearsal(real.load.table, alter) as table:
        rest = real.with_other(real.load, real.stage, table).make_room(table_key)

        def attempt(start: int, size: int) -> None:
            piece = f"(SELECT * FROM {real.stage} WHERE {arrival} BETWEEN {start:d} AND {start + size - 1:d})"
            with session.attempt():
                real.with_other(replace(rest, unique=True), piece, table).add_rows()

        found = [(number, result) for number, result in bisect(last - first + 1, attempt, first) if result]
    yield from found
