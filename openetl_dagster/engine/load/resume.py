"""Stages a long read in parts, and keeps those of an earlier try that the source still holds unchanged.

So a resumed load is exactly what one read of the source would give now.
"""

import secrets
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import Any

import pyarrow as pa

from openetl_dagster.core.query import Part, Query
from openetl_dagster.core.source import Source
from openetl_dagster.core.target import Stage
from openetl_dagster.engine.load.checkpoints import Checkpoint, CheckpointStore, StagedPart
from openetl_dagster.engine.transform.feed import Feed
from openetl_dagster.types.batches import skipping


class ResumableRead:
    def __init__(self, source: Source[Any], query: Query, part_rows: int) -> None:
        self._source, self._query, self._part_rows = source, query, part_rows
        self._parts = source.split(query, part_rows) if not query.sort and query.limit is None else []
        # A source that cannot split may still give the same rows in the same order, which can then be skipped.
        self._version = None if self._parts else source.version(query.table)

    @property
    def is_possible(self) -> bool:
        return len(self._parts) > 1 or self._version is not None

    def stage(self, feed: Feed, staging: Stage, store: CheckpointStore, fingerprint: str) -> int:
        """Gives the number of rows that did not have to be staged again."""
        saved, present = store.load(), staging.staged_parts()
        earlier = saved.parts if saved and saved.fingerprint == fingerprint else {}
        intact = {number: part for number, part in earlier.items() if present.get(number, 0) == part.staged}
        kept = self._still_true(intact)
        staging.keep_parts(kept.keys())
        checkpoint = Checkpoint(fingerprint=fingerprint, parts=kept)
        resumed = sum(part.extracted for part in kept.values())
        if resumed:
            feed.resumed(resumed)
        done = {part.id for part in kept.values()}
        for part, write in (
            self._by_range(feed, staging, done) if self._parts else self._by_count(feed, staging, done, resumed)
        ):
            number, metrics = secrets.randbelow(2**31), feed.metrics
            extracted, staged, errors = metrics.extracted_count, metrics.transformed_count, feed.chain.policy.count
            staging.start_part(number)
            write()
            if feed.chain.policy.count > errors:
                # A resumed load must meet these bad rows again, to count and quarantine them.
                continue
            checkpoint.parts[number] = StagedPart(
                id=part.id,
                stamp=part.stamp,
                extracted=metrics.extracted_count - extracted,
                staged=metrics.transformed_count - staged,
            )
            staging.save_part(checkpoint.model_dump_json() if store.in_target else None)
            store.hint(checkpoint)
        return resumed

    def _still_true(self, parts: dict[int, StagedPart]) -> dict[int, StagedPart]:
        if self._parts:
            ids = {part.id for part in self._parts}
            return {
                number: part
                for number, part in parts.items()
                if part.id in ids
                and self._source.is_unchanged(replace(self._query, part=Part(part.id, part.stamp)), part.extracted)
            }
        numbers = {part.id: number for number, part in parts.items() if part.stamp == self._version}
        unbroken = next(index for index in count() if str(index) not in numbers)
        return {numbers[str(index)]: parts[numbers[str(index)]] for index in range(unbroken)}

    def _by_range(self, feed: Feed, staging: Stage, done: set[str]) -> Iterator[tuple[Part, Callable[[], None]]]:
        for part in self._parts:
            if part.id not in done:
                yield part, partial(feed.stage, replace(self._query, part=part), staging)

    def _by_count(
        self, feed: Feed, staging: Stage, done: set[str], skip: int
    ) -> Iterator[tuple[Part, Callable[[], None]]]:
        assert self._version is not None
        with closing(feed.read(self._query)) as batches:
            rest = skipping(batches, skip)
            for index, first in enumerate(rest, len(done)):
                part = _up_to(chain([first], rest), self._part_rows)
                yield Part(str(index), self._version), partial(feed.stage_batches, part, staging)


def _up_to(batches: Iterator[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        yield batch
        if (rows := rows - batch.num_rows) <= 0:
            return
