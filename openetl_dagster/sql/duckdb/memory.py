"""How much memory DuckDB may use for a file."""

from pathlib import Path
from typing import ClassVar
from weakref import WeakValueDictionary

import pyarrow as pa

from openetl_dagster.sql.duckdb.embedded import CHUNK_ROWS, MEMORY_LIMIT_MB, ChunkSize

# The limit while rows only pass through. With more, DuckDB would cache blocks that it never needs again.
STREAMING_MB = 80
# Rejects are only appended and scanned, so the streaming limit has room for a chunk of them up to this size.
_STREAMED_CHUNK_BYTES = 48 * 2**20
ROW_GROUP_ROWS = 122_880
# In the comment of a table whose wide rows were written in short row groups.
WIDE_NOTE = "openetl-wide"
_FILLING_MB, _KEPT_ROW_GROUP_MB = 16, 100
# DuckDB holds three blocks for each column while it writes a row group, and four while it commits.
_COLUMN_MB, _COMMITTED_COLUMN_MB = 0.8, 1.1
# The size of a table's largest chunk as it is stored, the same if rows of several row groups come together, and a bound
# for one row. It goes by DuckDB's statistics, so no row is read. Older files lack the total length of texts. The
# factor 8 is for values of a fixed size, of which a list may have many in each row.
WIDEST_CHUNK = f"""
WITH parts AS (
    SELECT row_group_id, sum(count) AS items, max(longest) AS longest, sum(coalesce(total, longest * count)) AS total
    FROM (
        SELECT *, stats.max_string_length::BIGINT AS longest, stats.total_string_length::BIGINT AS total
        FROM pragma_storage_info({{}}) WHERE segment_type <> 'VALIDITY'
    ) GROUP BY row_group_id, column_path
), shares AS (
    SELECT *, min(nullif(items, 0)) OVER (PARTITION BY row_group_id) AS height,
        greatest(items / greatest(height, {CHUNK_ROWS}), 1) AS share
    FROM parts
), chunks AS (
    SELECT sum(least(coalesce(longest, 8) * share * {CHUNK_ROWS}, coalesce(total, 8 * items))) AS size,
        {CHUNK_ROWS} / least(height, {CHUNK_ROWS}) AS groups_in_one,
        sum((coalesce(longest, 0) + 16) * if(items = height, 1, items)) AS row_size
    FROM shares GROUP BY row_group_id, height
)
SELECT coalesce(max(size), 0), coalesce(least(sum(size), max(size * groups_in_one)), 0), coalesce(max(row_size), 0)
FROM chunks"""


class MemoryLimit:
    """All connections to one file share DuckDB's limit, so they share one MemoryLimit."""

    _by_file: ClassVar["WeakValueDictionary[Path, MemoryLimit]"] = WeakValueDictionary()

    def __init__(self) -> None:
        self.chunk, self.rejects = ChunkSize(), ChunkSize(_STREAMED_CHUNK_BYTES)
        # The largest chunk of a plain scan, which never takes rows from two row groups.
        self.scanned = ChunkSize()
        # By relation, what its indexes need. They all stay in memory while the file is open.
        self.index_mb: dict[str, int] = {}
        self._current_mb = MEMORY_LIMIT_MB
        self._least_mb = self._commit_mb = self._extra_mb = 0
        # Whether checkpoints may join row groups, which is how they get rid of deleted rows.
        self.vacuums = True

    @classmethod
    def of(cls, file: Path, *, is_open: bool) -> "MemoryLimit":
        """`is_open` says that another connection has the file open already."""
        limit = cls._by_file[file] = (is_open and cls._by_file.get(file)) or cls()
        return limit

    def allow_for(self, batch: pa.RecordBatch) -> None:
        """Call this before the rows are inserted. A large row group gets no room, and spills to disk."""
        self.chunk.measure(batch)
        columns = sum(map(_stored_columns, batch.schema.types))
        row_group_mb = batch.nbytes * ROW_GROUP_ROWS / batch.num_rows / 10**6
        needed = _FILLING_MB + columns * _COLUMN_MB + row_group_mb * (row_group_mb <= _KEPT_ROW_GROUP_MB)
        self._least_mb = max(self._least_mb, int(needed))
        self._commit_mb = max(self._commit_mb, int(_FILLING_MB + columns * _COMMITTED_COLUMN_MB))

    def change_to(self, megabytes: int, chunk: ChunkSize | None = None) -> str | None:
        """The statement that sets this limit, plus room for indexes and wide rows. None if nothing would change."""
        self._extra_mb = sum(self.index_mb.values()) + (chunk or self.chunk).extra_mb + self.rejects.extra_mb
        return self._set(max(megabytes, self._least_mb) + self._extra_mb)

    def change_for_commit(self) -> str | None:
        """Like `change_to`, but it only raises the limit, to what the commit of a table of many columns needs."""
        return self._set(max(self._current_mb, self._commit_mb + self._extra_mb))

    def _set(self, megabytes: int) -> str | None:
        before, self._current_mb = self._current_mb, megabytes
        return None if before == self._current_mb else f"SET memory_limit = '{self._current_mb}MB'"


def _stored_columns(type_: pa.DataType) -> int:
    return 1 + sum(_stored_columns(type_.field(index).type) for index in range(type_.num_fields))
