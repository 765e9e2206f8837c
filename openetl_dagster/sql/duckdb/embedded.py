"""Opens DuckDB databases with a memory limit, and streams their results as Arrow."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa

from openetl_dagster.runtime.disk.scratch import scratch_folder
from openetl_dagster.runtime.threads import prefetch
from openetl_dagster.types.batches import Batches, bounded, joined
from openetl_dagster.types.columns import Native, column, family
from openetl_dagster.types.errors import AdapterError

MEMORY_LIMIT_MB = 256
# DuckDB works on this many rows at once, however wide they are, and holds several copies of them.
CHUNK_ROWS, _CHUNK_COPIES = 2048, 5
# The memory limit has room for a chunk of this size. A chunk is `CHUNK_ROWS` rows.
_USUAL_CHUNK_BYTES = 8 * 2**20
_FETCHED_ROWS = 4096
_BATCH_BYTES = 8 * 2**20
SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "python_enable_replacements": False,
    "memory_limit": f"{MEMORY_LIMIT_MB}MB",
    # Each thread needs its own buffers under that limit.
    "threads": 2,
    # A row group is written as soon as it is full, and not kept until there are several.
    "write_buffer_row_group_count": 1,
}


class ChunkSize:
    """Tracks the size in bytes of the largest chunk among the rows that are inserted."""

    def __init__(self, usual: int = _USUAL_CHUNK_BYTES) -> None:
        self.bytes, self._usual = 0, usual
        self._recent: deque[tuple[int, int]] = deque()
        self._rows = self._size = 0

    @property
    def extra_mb(self) -> int:
        """How far the memory limit must be raised for the largest chunk."""
        return max(self.bytes - self._usual, 0) * _CHUNK_COPIES // 10**6

    def measure(self, batch: pa.RecordBatch) -> None:
        """Call this for each batch before it is inserted."""
        self._recent.append((batch.num_rows, size := batch.nbytes))
        self._rows, self._size = self._rows + batch.num_rows, self._size + size
        while self._rows - self._recent[0][0] >= CHUNK_ROWS:
            rows, size = self._recent.popleft()
            self._rows, self._size = self._rows - rows, self._size - size
        self.bytes = max(self.bytes, self._size * CHUNK_ROWS // max(self._rows, CHUNK_ROWS))


def connect(path: Path | str = ":memory:", *, read_only: bool = False) -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(path, read_only=read_only, config=SETTINGS)
    return connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")


def stream(
    connection: duckdb.DuckDBPyConnection, select: str, batch_size: int, chunk_bytes: int = 0, row_bytes: int = 0
) -> Batches:
    """If the rows may be wide, pass `ChunkSize.bytes` as `chunk_bytes`, so that fewer are fetched at once.

    If no row has more than `row_bytes`, more are fetched at once.
    """
    fitting = min(_FETCHED_ROWS, CHUNK_ROWS * _BATCH_BYTES // (chunk_bytes + 1))
    fetched = max(1, min(batch_size, 3 * _BATCH_BYTES // row_bytes if row_bytes else fitting))

    def pieces() -> Batches:
        reader: pa.RecordBatchReader = connection.sql(select).to_arrow_reader(fetched)
        try:
            for batch in reader:
                yield from bounded(batch)
        except OSError as error:
            # Arrow's reader hides DuckDB's error in one of its own, and would hide an interruption too.
            kinds = {"IO Error": duckdb.IOException, "Out of Memory Error": duckdb.OutOfMemoryException}
            raise kinds.get(str(error).partition(":")[0], duckdb.DataError)(str(error)) from None

    # Rows are fetched in small pieces, since only their size tells how many of them fit a batch.
    return prefetch(joined(pieces(), batch_size, _BATCH_BYTES), abort=connection.interrupt)


@contextmanager
def temporary_database() -> Iterator[duckdb.DuckDBPyConnection]:
    """A throwaway database that spills to the temporary folder."""
    with scratch_folder() as folder, closing(connect(folder / "work.db")) as work:
        try:
            yield work
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            # Unlike DuckDB's other errors, these quote no value.
            cause = str(error).partition("\n")[0].rstrip(".")
            raise AdapterError(f"Cannot work in the temporary folder: {cause}.", cause=error) from None


def holdable(field: pa.Field) -> pa.Field:
    """The nearest type that DuckDB holds without loss."""
    type_ = _holdable(field.type)
    if family(field.type) == "decimal" and family(type_) == "text":
        return column(field.name, type_, Native("duckdb", "VARCHAR", "number"))
    return field.with_type(type_).with_nullable(True)


def _holdable(type_: pa.DataType) -> pa.DataType:
    kind = family(type_)
    if pa.types.is_dictionary(type_):
        return _holdable(type_.value_type)
    if kind in ("uuid", "json"):
        return pa.uuid() if kind == "uuid" else pa.json_()
    if isinstance(type_, pa.BaseExtensionType):
        return _holdable(type_.storage_type)
    if kind == "decimal":
        fits = 0 <= type_.scale <= type_.precision <= 38
        return pa.decimal128(type_.precision, type_.scale) if fits else pa.string()
    if kind in ("timestamp", "timestamptz"):
        return pa.timestamp("ns" if type_.unit == "ns" else "us", type_.tz and "UTC")
    if kind == "time":
        return pa.time64("ns" if type_.unit == "ns" else "us")
    if kind == "list":
        return pa.list_(_holdable(type_.value_type))
    if pa.types.is_map(type_):
        return pa.map_(_holdable(type_.key_type), _holdable(type_.item_type))
    if pa.types.is_struct(type_) and 0 < type_.num_fields == len({name.lower() for name in type_.names if name}):
        return pa.struct([(child.name, _holdable(child.type)) for child in type_])
    plain = {
        "null": pa.string(),
        "text": pa.string(),
        "binary": pa.binary(),
        "date": pa.date32(),
        "interval": pa.month_day_nano_interval(),
        "nested": pa.json_(),
    }
    return plain.get(kind, pa.float32() if pa.types.is_float16(type_) else type_)
