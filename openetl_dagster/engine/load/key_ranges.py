"""Compares the keys of a SQL source with a target's by ranges, for a sync with `include_deletes`."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa

from openetl_dagster.config.filters import Filter, any_of
from openetl_dagster.core.load import Load
from openetl_dagster.core.query import Query
from openetl_dagster.core.target import Target
from openetl_dagster.engine.extract.read_back import live_keys, read_back
from openetl_dagster.engine.transform.feed import Feed
from openetl_dagster.runtime.disk.scratch import scratch_folder
from openetl_dagster.sql.checksums import InDatabase, Sides, SummedRows
from openetl_dagster.sql.duckdb.filtering import read
from openetl_dagster.sql.key_ranges import Key, can_compare, unmatched_keys
from openetl_dagster.types.casting import cast_exact
from openetl_dagster.types.columns import family, select_fields
from openetl_dagster.types.errors import BadValueError


@dataclass(frozen=True)
class RangeDifference:
    # The source's names for the key's columns, and its keys in `expected` that the target lacks.
    names: tuple[str, ...]
    missing: set[Key]
    # The keys that only the target has, in the load's columns.
    deleted: list[pa.RecordBatch]


def compare_ranges(feed: Feed, target: Target[Any], load: Load, expected: Filter | None) -> RangeDifference | None:
    """None if these stores or keys cannot be compared so, or if too many keys differ."""
    selection, extract = feed.selection, feed.selection.extract
    if not (isinstance(extract, InDatabase) and (names := source_key(feed, load))):
        return None
    ours = extract.summed(selection.wanted.table, lambda _: replace(selection.wanted, fields=names))
    if not can_compare(ours, ours):
        return None

    def select(columns: pa.Schema) -> Query:
        return live_keys(target, load, load.key.columns, columns)

    with ExitStack() as resources:
        theirs = target.summed(load.table, select) if isinstance(target, InDatabase) else None
        if not (theirs and theirs.session.sums_keys) and all(family(one.type) == "integer" for one in ours.fields):
            theirs = _copied(target, load.table, select, resources)
        if not (theirs and can_compare(ours, theirs)):
            return None
        where = partial(ours.session.where, schema=extract.schema.columns)
        loaded = None if reaches_all_rows(feed) else any_of(expected, selection.reach)
        found = unmatched_keys(Sides(ours, theirs), where(expected), where(loaded))
    if found is None or (deleted := _as_batches(found.extra, select_fields(load.schema, load.key.columns))) is None:
        return None
    return RangeDifference(names, found.missing, deleted)


def reaches_all_rows(feed: Feed) -> bool:
    """Whether each row of the source is either in this sync's range, or below it and so due in the target."""
    cdc, extract = feed.plan.pipeline.cdc, feed.selection.extract
    return not (extract.has_more or (cdc and cdc.last_sync is not None))


def source_key(feed: Feed, load: Load) -> tuple[str, ...]:
    """The key's columns at the source. Empty unless each of its rows gives one row, with the same values in them."""
    chain, skips_rows = feed.chain, feed.plan.source.connector.pagination.page_offset_key
    if skips_rows or load.key.parent or any(step.decides_by is not None or step.sequential for step in chain.steps):
        return ()
    traces = [chain.lineage.output[name] for name in load.key.columns]
    if any(trace.identity[0] or trace.rewritten or trace.masks for trace in traces):
        return ()
    return tuple(trace.identity[1] for trace in traces)


def _copied(
    target: Target[Any], table: str, select: Callable[[pa.Schema], Query], resources: ExitStack
) -> SummedRows | None:
    """A target that cannot sum its keys has them summed in a temporary DuckDB."""
    from openetl_dagster.sql.duckdb.writer import DuckWriter

    with read_back(target.key_reader(), table, select) as (extract, query):
        stored = select_fields(extract.schema.columns, query.fields)
        if not stored.names or any(family(field.type) != "integer" for field in stored):
            return None
        file = resources.enter_context(scratch_folder()) / "keys.db"
        session = resources.enter_context(closing(DuckWriter(file, "main")))
        keys = pa.schema(session.stored(pa.field(f"key{index}", field.type)) for index, field in enumerate(stored))
        # Unlike a real table, a temporary one takes no time to compress its rows.
        session.execute(f"CREATE TEMP TABLE held ({', '.join(map(session.definition, keys))})")
        with closing(read(extract, query)) as batches:
            session.insert("held", keys, batches)
    return SummedRows.of(session, "held", keys, Query(table, tuple(keys.names)))


def _as_batches(keys: set[Key], schema: pa.Schema) -> list[pa.RecordBatch] | None:
    """None if a key has NULL, or a value that the source's type cannot hold. No list of keys can delete such a row."""
    if not keys:
        return []
    if any(None in key for key in keys):
        return None
    texts = (pa.array(map(str, values), pa.string()) for values in zip(*keys, strict=True))
    try:
        return [pa.record_batch(list(map(cast_exact, texts, schema)), schema=schema)]
    except BadValueError:
        return None
