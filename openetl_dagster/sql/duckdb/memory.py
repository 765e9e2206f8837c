"""How much memory DuckDB may use for a file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from openetl_dagster.sql.duckdb.embedded import CHUNK_ROWS, MEMORY_LIMIT_MB, ChunkSize

# Enough where rows only pass through. DuckDB fills whatever it may with blocks that it will not need again.
STREAMING_MB = 80
# Rejects are only appended and scanned, so that has room for a chunk of them up to this size.
_STREAMED_CHUNK_BYTES = 48 * 2**20
# From the statistics that DuckDB keeps, so no row is read. Older files lack the total length of texts.
# The last term is for values of a fixed size, of which a list may have many in each row.
_WIDEST_CHUNK = f"""
WITH parts AS (
    SELECT row_group_id, sum(count) AS items, max(longest) AS longest, sum(coalesce(total, longest * count)) AS total
    FROM (
        SELECT *, stats.max_string_length::BIGINT AS longest, stats.total_string_length::BIGINT AS total
        FROM pragma_storage_info({{}}) WHERE segment_type <> 'VALIDITY'
    ) GROUP BY row_group_id, column_path
), shares AS (
    SELECT *, items / greatest(min(nullif(items, 0)) OVER (PARTITION BY row_group_id), {CHUNK_ROWS}) AS share FROM parts
)
SELECT coalesce(max(size), 0) FROM (
    SELECT sum(least(coalesce(longest, 8) * greatest(share, 1) * {CHUNK_ROWS}, coalesce(total, 8 * items))) AS size
    FROM shares GROUP BY row_group_id
)"""


def widest_chunk(table: str, scalar: Callable[[str], Any]) -> int:
    """`table` is the table's full name, as a literal."""
    return int(scalar(_WIDEST_CHUNK.format(table)))


class MemoryLimit:
    """All connections to one file share DuckDB's limit, and so they share one of these."""

    _by_file: ClassVar["WeakValueDictionary[Path, MemoryLimit]"] = WeakValueDictionary()

    def __init__(self) -> None:
        self.chunk, self.rejects = ChunkSize(), ChunkSize(_STREAMED_CHUNK_BYTES)
        self.index_mb = 0
        self._current_mb = MEMORY_LIMIT_MB

    @classmethod
    def of(cls, file: Path, *, is_open: bool) -> "MemoryLimit":
        """`is_open` says that another connection has the file open already."""
        limit = cls._by_file[file] = (is_open and cls._by_file.get(file)) or cls()
        return limit

    def change_to(self, megabytes: int) -> str | None:
        """The statement that allows this much on top of indexes and wide rows, or None if that is the limit already."""
        extra = self.index_mb + self.chunk.extra_mb + self.rejects.extra_mb
        before, self._current_mb = self._current_mb, megabytes + extra
        return None if before == self._current_mb else f"SET memory_limit = '{self._current_mb}MB'"
