"""Where an endpoint's next sync starts."""

from contextlib import closing
from datetime import UTC, datetime, timedelta
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from openetl_dagster.adapters.api.service import Download
from openetl_dagster.adapters.api.spans import Mark, Span
from openetl_dagster.adapters.api.table import RecordTable
from openetl_dagster.config.timing import Cdc
from openetl_dagster.core.cursor import Cursor, Value
from openetl_dagster.core.errors import invalid_config
from openetl_dagster.core.records import dumps
from openetl_dagster.core.state import Stored
from openetl_dagster.core.text import to_text
from openetl_dagster.core.types import family, require_column

# A search index or a replica shows a change a little after its stamp.
_SHOWS_WITHIN = timedelta(minutes=5)


class Position(Stored):
    watermark: str | None = None
    started: datetime
    # Whether that sync left the watermark where it was.
    was_quiet: bool = False
    state: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def of(cls, data: Any) -> "Position | None":
        return None if data is None else cls.parse(dumps(data), "The API's position")


def span_to_read(
    download: Download, cdc: Cdc, before: Position | None, floor: str | None, known: pa.Schema | None
) -> Span:
    if before and before.watermark is not None and known is not None:
        cursor = _cursor(known, download, cdc)
        watermark: Any = cursor.parse(before.watermark)
        since: Any = cursor.less_lookback(watermark)
        # Otherwise each quiet sync would read the last import again. Newer stamps count whatever the clocks say.
        if download.stamps_on_time and before.was_quiet and (read_until := cursor.cap(before.started - _SHOWS_WITHIN)):
            since = max(since, min(cursor.less_lookback(read_until), watermark + timedelta(seconds=1)))
        return Span(_mark(since))
    return Span(None if floor is None else parse_mark(floor, "cdc.last_sync"))


def parse_mark(text: str, setting: str) -> Mark:
    try:
        return int(text) if text.isdecimal() else _mark(datetime.fromisoformat(text))
    except ValueError:
        raise invalid_config(f"{setting}: expected a whole number, or a time like 2026-03-01T12:00:00Z.") from None


def next_watermark(
    table: RecordTable, download: Download, cdc: Cdc | None, before: Position | None, started: datetime
) -> str | None:
    """The highest value, but no later than the fetch's start: a row may have changed after its page was read."""
    earlier = before.watermark if before else None
    if cdc is None or download.cursor is None or not len(table):
        return earlier
    name = require_column(table.schema.names, download.cursor, "cdc.tracking_column")
    if family(table.schema.field(name).type) == "null":
        return earlier
    cursor = _cursor(table.schema, download, cdc)
    values: list[Any] = [] if earlier is None else [cursor.parse(earlier)]
    with closing(table.rows([name])) as batches:
        for batch in batches:
            # Text may carry any offset, so its order is not that of its times.
            tops = batch[0].unique() if cursor.kind == "text" else pa.array([pc.max(batch[0])], batch[0].type)
            values = sorted([*values, *map(cursor.parse, to_text(tops).drop_null().to_pylist())])[-1:]
    cap = cursor.cap(started)
    return cursor.spell(values[0] if cap is None else min(values[0], cap)) if values else None


def _cursor(schema: pa.Schema, download: Download, cdc: Cdc) -> Cursor:
    settings = cdc if cdc.lookback is not None else cdc.model_copy(update={"lookback": download.lookback})
    return Cursor(schema.field(require_column(schema.names, str(download.cursor), "cdc.tracking_column")), settings)


def _mark(value: Value) -> Mark:
    """A time with no zone goes back to the API as it came."""
    return value if isinstance(value, int) or value.tzinfo else value.replace(tzinfo=UTC)
