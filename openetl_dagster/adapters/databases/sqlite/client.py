"""A connection to a SQLite file, and SQLite's way of writing values and comparisons."""

import math
import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import date
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from openetl_dagster.adapters.databases.sqlite import SqliteConfig, values
from openetl_dagster.adapters.databases.sqlite.types import column_affinity
from openetl_dagster.core.adapter import Connection
from openetl_dagster.runtime.threads import interruptible, prefetch
from openetl_dagster.sql.dialect import Dialect
from openetl_dagster.types.batches import Batches, joined
from openetl_dagster.types.columns import INSTANTS, family, is_number_text
from openetl_dagster.types.errors import AdapterError, ErrorCode, invalid_config
from openetl_dagster.types.operands import Operand

T = TypeVar("T")
# For UPDATE ... FROM.
_OLDEST_VERSION = (3, 33)
_BATCH_BYTES, _FETCH_ROWS, _SAMPLED_EVERY = 2**23, 4096, 32


class SqliteClient(Dialect):
    def __init__(self, connection: Connection[SqliteConfig], *, writes: bool) -> None:
        self.file: Path = connection.config.file(connection.directory)
        self.trace, self.failure = connection.trace, ErrorCode.UPLOAD_FAILED if writes else ErrorCode.DOWNLOAD_FAILED
        if writes and sqlite3.sqlite_version_info < _OLDEST_VERSION:
            raise invalid_config("Writing needs SQLite 3.33 or later. Use a newer Python.")
        timeout = connection.timeout.total_seconds()
        with self.translated():
            # A source also asks for write access, which it needs to roll back a killed writer's journal. A
            # write-protected file still opens.
            uri = f"{self.file.as_uri()}?mode={'rwc' if writes else 'rw'}"
            self.driver = _connect(":memory:" if connection.read_only and not self.file.exists() else uri, timeout)
            if not writes and self.file in connection.written_files:
                # Our read lock would keep the target from committing, so we read a temporary copy.
                with closing(self.driver) as original:
                    self.driver = _connect("", timeout)
                    original.execute("BEGIN").execute("SELECT count(*) FROM sqlite_master").fetchall()
                    original.backup(self.driver)
        values.register(self.driver)
        for setting in ("foreign_keys = ON", "temp_store = FILE", "cache_size = -32768"):
            self.execute(f"PRAGMA {setting}")
        # The bytes of UTF-16 do not sort by code point.
        self._collation = "BINARY" if self.rows("PRAGMA encoding") == [("UTF-8",)] else "openetl_code_point"

    @contextmanager
    def translated(self, columns: Sequence[str] = ()) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            text, code = str(error), self.failure
            if "is locked" in text:
                text, code = "another program has the file locked. Close it there", ErrorCode.CONNECTION_FAILED
            elif "decode to UTF-8" in text or "user-defined function" in text:
                # The driver's decoding error quotes the value, so only the column's name is taken from it.
                output = columns and re.search(r"column '_openetl_(\d+)' with text", text)
                column = f'column "{columns[int(output[1])]}"' if output else "a column"
                text = f"{column} holds text that is not UTF-8"
                text, code = f"{text}. Cast it to BLOB in a custom_query", ErrorCode.VALIDATION_FAILED
            elif isinstance(error, sqlite3.IntegrityError | sqlite3.DataError):
                code = ErrorCode.VALIDATION_FAILED
            raise AdapterError(f"SQLite, {self.file.name}: {text.rstrip('.')}.", code, cause=error) from None

    def close(self) -> None:
        self.driver.close()

    def wait_for(self, sql: str, call: Callable[[], T]) -> T:
        self.note(sql)
        with self.translated():
            return interruptible(call, self.driver.interrupt)

    def rows(self, sql: str) -> list[tuple[Any, ...]]:
        return self.wait_for(sql, lambda: self.driver.execute(sql).fetchall())

    def execute(self, sql: str) -> int:
        return self.wait_for(sql, lambda: self.driver.execute(sql).rowcount)

    def stream(self, select: str, schema: pa.Schema, batch_size: int) -> Batches:
        def pieces(cursor: sqlite3.Cursor) -> Batches:
            cursor.execute(select)
            while flat := _fetch(cursor, min(_FETCH_ROWS, batch_size)):
                columns = (flat[index :: len(schema)] for index in range(len(schema)))
                yield pa.record_batch(list(map(values.to_arrow, columns, schema)), schema)

        self.note(select)
        with self.translated(schema.names), closing(self.driver.cursor()) as cursor:
            yield from prefetch(joined(pieces(cursor), batch_size, _BATCH_BYTES), abort=self.driver.interrupt)

    def literal(self, text: str) -> str:
        quoted = "'" + text.replace("'", "''") + "'"
        return "(" + quoted.replace("\0", "' || char(0) || '") + ")" if "\0" in text else quoted

    def ranked(self, value: str, field: pa.Field) -> str:
        kind = family(field.type)
        if kind == "decimal" or is_number_text(field):
            return f"openetl_text({value}) COLLATE openetl_number"
        if kind in ("text", "uuid"):
            text = value if column_affinity(field) == "TEXT" else f"openetl_text({value})"
            return f"{text} COLLATE {self._collation}"
        if kind in INSTANTS:
            return f"openetl_instant({value})"
        return f"openetl_clock({value})" if kind == "time" else value

    def comparable(self, field: pa.Field, *, ordered: bool) -> str:
        return self.ranked(self.quote(field.name), field)

    def compared(self, field: pa.Field, value: Operand) -> str:
        kind = family(field.type)
        if isinstance(value, float):
            return f"openetl_float('{math.inf if math.isnan(value) else value!r}')"
        if isinstance(value, Decimal) and kind != "integer":
            return self.literal(format(value, "f"))
        if isinstance(value, bool):
            # SQLite takes TRUE for a column's name if there is such a column.
            return f"{value:d}"
        if isinstance(value, date):
            return self.literal(values.instant(value.isoformat()))
        return self.literal(values.clock(value)) if kind == "time" else self.value(value)

    def matches(self, field: pa.Field, operator: str, pattern: str) -> str:
        """Uses GLOB, since SQLite's LIKE always ignores the case of A to Z, and never that of other letters."""
        ignore_case = "ILIKE" in operator
        glob = re.sub(r"(?s)\\?.", _as_glob, pattern.lower() if ignore_case else pattern)
        text = f"openetl_{'lower' if ignore_case else 'text'}({self.quote(field.name)})"
        return f"{text} {'NOT ' * ('NOT' in operator)}GLOB {self.literal(glob)}"


def _fetch(cursor: sqlite3.Cursor, most: int) -> list[Any]:
    """The values row by row, of fewer rows if they are wide. Only a sample is measured, since that is slow."""
    # Rows that were kept as tuples would keep the garbage collector busy.
    flat, rows, size, step = list[Any](), 0, 0, 1
    while rows < most and size < _BATCH_BYTES and (more := cursor.fetchmany(min(step, most - rows))):
        flat += chain.from_iterable(more)
        width = sum(len(value) for value in more[-1] if isinstance(value, (str, bytes))) + 8 * len(more[-1])
        rows, size = rows + len(more), size + width * len(more)
        step = max(1, min(_SAMPLED_EVERY, _BATCH_BYTES // width))
    return flat


def _as_glob(found: re.Match[str]) -> str:
    character = found[0][-1]
    return {"%": "*", "_": "?"}.get(found[0]) or (f"[{character}]" if character in "*?[" else character)


def _connect(uri: str, timeout: float) -> sqlite3.Connection:
    return sqlite3.connect(uri, timeout, isolation_level=None, check_same_thread=False, uri=True)
