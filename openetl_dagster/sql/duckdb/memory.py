"""How much memory DuckDB may use for a file."""

from pathlib import Path
from typing import ClassVar
from weakref import WeakValueDictionary

from openetl_dagster.sql.duckdb.embedded import CHUNK_ROWS, MEMORY_LIMIT_MB, ChunkSize

# The limit while rows only pass through. With more, DuckDB would cache blocks that it never needs again.
STREAMING_MB = 80
# Rejects are only appended and scanned, so the streaming limit has room for a chunk of them up to this size.
_STREAMED_CHUNK_BYTES = 48 * 2**20
# The size of a table's largest chunk, from DuckDB's statistics, so no row is read. Older files lack the total length of
# texts. The factor 8 is for values of a fixed size, of which a list may have many in each row.
WIDEST_CHUNK = f"""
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


class MemoryLimit:
    """All connections to one file share DuckDB's limit, so they share one MemoryLimit."""

    _by_file: ClassVar["WeakValueDictionary[Path, MemoryLimit]"] = WeakValueDictionary()

    def __init__(self) -> None:
        self.chunk, self.rejects = ChunkSize(), ChunkSize(_STREAMED_CHUNK_BYTES)
        # By relation, what its indexes need. They all stay in memory while the file is open.
        self.index_mb: dict[str, int] = {}
        self._current_mb = MEMORY_LIMIT_MB

    @classmethod
    def of(cls, file: Path, *, is_open: bool) -> "MemoryLimit":
        """`is_open` says that another connection has the file open already."""
        limit = cls._by_file[file] = (is_open and cls._by_file.get(file)) or cls()
        return limit

    def change_to(self, megabytes: int) -> str | None:
        """The statement that sets this limit, plus room for indexes and wide rows. None if nothing would change."""
        extra = sum(self.index_mb.values()) + self.chunk.extra_mb + self.rejects.extra_mb
        before, self._current_mb = self._current_mb, megabytes + extra
        return None if before == self._current_mb else f"SET memory_limit = '{self._current_mb}MB'"
