"""Finds the rows that have changed at the source since the last sync."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

from openetl_dagster.config.filters import Filter, Group
from openetl_dagster.core.cursor import Cursor
from openetl_dagster.core.plan import Plan
from openetl_dagster.core.query import Query
from openetl_dagster.core.source import Ask, Source
from openetl_dagster.core.state import Progress
from openetl_dagster.engine.extract.selection import appends
from openetl_dagster.engine.transform.chain import Chain
from openetl_dagster.engine.verify.checksums import Excuse, RowChecksums
from openetl_dagster.sql.duckdb.filtering import read
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.casting import conform
from openetl_dagster.types.columns import decode_schema, require_column, select_fields


def reader_of(plan: Plan, source: Source[Any]) -> Callable[[Query], Batches]:
    return partial(read, source, pushdown=plan.source.adapter.capabilities.pushdown and not source.is_spooled)


@dataclass(frozen=True)
class Pending:
    """Each method excuses rows in the tally, or else says True: any row may have changed."""

    plan: Plan
    chain: Chain
    tally: RowChecksums
    progress: Progress

    def by_cursor(self, source: Source[Any], read_at: str | None, *, just_synced: bool) -> bool:
        cdc, schema = self.plan.pipeline.cdc, source.describe(self.plan.source.table).schema
        assert cdc is not None
        cursor = Cursor(schema.field(require_column(schema.names, cdc.tracking_column or "", "cdc")), cdc)
        if self.progress.watermark is None:
            return True
        watermark = cursor.parse(self.progress.watermark)
        reread = cursor.at_least(cursor.less_lookback(watermark))
        # A row that is written after the read began may still get the stamp that it had.
        earliest = cursor.cap(datetime.fromisoformat(read_at)) if read_at else None
        changed = reread if just_synced else earliest and Group(filters=(reread, cursor.at_least(earliest)))
        ranges: dict[Excuse, Filter | None] = {
            Excuse.CHANGED: cursor.or_null(changed) if changed else cursor.compare("IS NULL"),
            Excuse.NEW: None if just_synced else cursor.compare(">", self.progress.watermark),
            Excuse.REREAD: None if just_synced else reread,
        }
        if cdc.last_sync is not None:
            floor = cdc.last_sync if cursor.kind == "text" else cursor.spell(cursor.parse(cdc.last_sync))
            ranges[Excuse.OUT_OF_REACH] = cursor.compare("<", floor)
        for reason, filter_ in ranges.items():
            if filter_:
                self._excuse(reason, source, reader_of(self.plan, source), filter_)
        return False

    def by_position(self, source: Source[Any]) -> bool:
        """Takes a source that is opened after the comparison has read, and so knows of all changes that it saw."""
        plan, position = self.plan, self.progress.position
        if position is None:
            return True
        if not plan.follows:
            if source.narrow(position, with_origin=appends(plan)).origins:
                self._excuse(Excuse.CHANGED, source, reader_of(plan, source))
            return False
        known = decode_schema(self.progress.columns) if self.progress.columns else None
        delta = source.follow(Ask(plan.source.table, position, known, dry_run=True))
        if delta.failure:
            raise delta.failure
        if delta.is_empty:
            return False
        if delta.is_whole or delta.has_more:
            # A log has emptied the table, or a limit hides changes. An API that gives all rows tells nothing by that.
            return plan.reads_log or delta.has_more
        self._excuse(Excuse.CHANGED, source, reader_of(plan, source))
        self._excuse(Excuse.CHANGED, source, source.deleted)
        return False

    def _excuse(
        self, reason: Excuse, source: Source[Any], rows: Callable[[Query], Batches], filter_: Filter | None = None
    ) -> None:
        """Without the pipeline's filters, since a change may have taken a row out of them."""
        table, given = self.plan.source.table, self.chain.schemas[0]
        needed = [name for name in given.names if name in self.chain.inputs_of(self.tally.origin)[1]] or given.names[:1]
        present = source.describe(table).schema.names
        if fields := tuple(name for name in needed if name in present):
            with closing(rows(Query(table, fields, filter_))) as batches:
                for batch in batches:
                    typed = conform(batch, select_fields(given, needed))
                    self.tally.excuse(reason, self.chain.project(typed, self.tally.origin))
