"""Inserts Arrow batches into DuckDB while the next ones are being read, and keeps its memory limit low meanwhile."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa

from openetl_dagster.runtime.threads import map_ahead
from openetl_dagster.sql.duckdb import types
from openetl_dagster.sql.duckdb.embedded import MEMORY_LIMIT_MB, ChunkSize
from openetl_dagster.sql.duckdb.memory import ROW_GROUP_ROWS, STREAMING_MB, WIDE_NOTE
from openetl_dagster.sql.duckdb.reader import NARROW_COLUMNS, DuckReader
from openetl_dagster.sql.state import REJECTS
from openetl_dagster.types.batches import bounded, concatenated, gathered
from openetl_dagster.types.casting import cast_batch

# A load of fewer bytes than this is held in memory without harm.
SMALL_LOAD_BYTES = 32 * 2**20
_LEAST_INSERT_BYTES, _MOST_INSERT_BYTES = 2**21, 12 * 2**20
_WHOLE_ROW_GROUP_BYTES = 28 * 2**20
_WIDE_ROW_BYTES = 2**14
_SHORT_ROW_GROUP_BYTES = 6 * 2**20


@dataclass
class Staged:
    """What has been inserted since the last load was committed."""

    bytes: int = 0
    reject_bytes: int = 0
    most_columns: int = 0
    # The stages that become tables, and whether there are others, which are merged.
    new_tables: set[str] = field(default_factory=set)
    merges: bool = False
    # The stages that were committed early, to end a row group.
    committed: set[str] = field(default_factory=set)
    # The bytes of wide rows in the open row group, and the largest such group.
    wide_bytes: int = 0
    short_group: ChunkSize = field(default_factory=ChunkSize)
    # Whether a row group was ended early, and only wide rows have come since.
    is_in_short_group: bool = False


class DuckInserter(DuckReader):
    # Whether the open transaction must not be committed early, since it may have to be undone.
    is_attempting = False

    @cached_property
    def staged(self) -> Staged:
        return Staged()

    def execute(self, sql: str) -> int:
        if sql.startswith("COMMIT") and (statement := self.memory.change_for_commit()):
            self.rows(statement)
        return super().execute(sql)

    def insert(self, relation: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> int:
        carried, is_rejects = pa.schema(map(types.transfer_field, schema)), relation == self.relation(REJECTS)
        statement = f"INSERT INTO {relation} ({self.names(schema.names)}) FROM _openetl_batch"

        def write(group: list[pa.RecordBatch]) -> int:
            batch = concatenated(group)
            self._limit_for_rejects(batch) if is_rejects else self._limit_for_rows(relation, batch)
            with self.translated():
                # The transaction keeps each registered object alive. Unlike a batch, a spent reader holds no memory.
                self.connection.register("_openetl_batch", pa.RecordBatchReader.from_batches(carried, iter([batch])))
            rows = self.execute(statement)
            if self.staged.wide_bytes >= _SHORT_ROW_GROUP_BYTES:
                self._end_row_group(relation)
            return rows

        pieces = (piece for batch in batches for piece in bounded(batch, _MOST_INSERT_BYTES))
        cast = (cast_batch(cast_batch(piece, schema), carried) for piece in pieces)
        rows = sum(map_ahead(write, gathered(cast, ROW_GROUP_ROWS, _insert_bytes)))
        self.staged.wide_bytes, self.staged.is_in_short_group = 0, False
        # Only the commit follows the rejects, so it keeps the limit that was chosen for them.
        if not is_rejects:
            self.limit_memory()
        return rows

    def limit_for_commit(self) -> None:
        """If tables were only filled, the commit needs no more memory than that did."""
        staged = self.staged
        if staged.bytes > SMALL_LOAD_BYTES and not (staged.merges or staged.reject_bytes) and self._only_streams():
            self.limit_memory(STREAMING_MB)
            pa.default_memory_pool().release_unused()

    def _limit_for_rejects(self, batch: pa.RecordBatch) -> None:
        """The limit can be low only if the load has few rows of its own."""
        staged = self.staged
        self.memory.rejects.measure(batch)
        staged.reject_bytes += batch.nbytes
        only_rejects = staged.reject_bytes > SMALL_LOAD_BYTES > staged.bytes
        is_light = only_rejects and staged.most_columns <= NARROW_COLUMNS and not self.is_shared()
        self.limit_memory(STREAMING_MB if is_light else MEMORY_LIMIT_MB)

    def _limit_for_rows(self, relation: str, batch: pa.RecordBatch) -> None:
        """Under the usual limit, DuckDB would cache the blocks that it has written."""
        staged, size = self.staged, batch.nbytes
        self.memory.allow_for(batch)
        staged.bytes += size
        staged.most_columns = max(staged.most_columns, batch.num_columns)
        is_wide = size > batch.num_rows * _WIDE_ROW_BYTES and relation in staged.new_tables and not self.is_attempting
        is_low = (is_wide or staged.bytes > SMALL_LOAD_BYTES) and self._only_streams()
        if is_wide and is_low:
            staged.wide_bytes += size
            staged.short_group.bytes = max(staged.short_group.bytes, staged.wide_bytes)
        else:
            staged.is_in_short_group = False
        megabytes = STREAMING_MB if is_low else MEMORY_LIMIT_MB
        self.limit_memory(megabytes, staged.short_group if staged.is_in_short_group else None)

    def _only_streams(self) -> bool:
        """False if indexes, or a source in the same file, share the limit."""
        return not (any(self.memory.index_mb.values()) or self.is_shared())

    def _end_row_group(self, stage: str) -> None:
        """DuckDB works on 2,048 rows at once, but never on rows of two row groups. So wide rows get short ones."""
        self.execute(f"COMMENT ON TABLE {stage} IS '{WIDE_NOTE}'")
        self.keep_row_groups()
        # A commit that is over this threshold goes straight to the file, which ends the row group.
        self.execute("SET checkpoint_threshold = '1MB'")
        self.execute("COMMIT; RESET checkpoint_threshold; BEGIN")
        self.staged.wide_bytes, self.staged.is_in_short_group = 0, True
        self.staged.committed.add(stage)


def _insert_bytes(row_bytes: float) -> int:
    """DuckDB takes a whole row group a quarter faster than its pieces, but only narrow rows leave the memory for it."""
    return _WHOLE_ROW_GROUP_BYTES if row_bytes * ROW_GROUP_ROWS < _WHOLE_ROW_GROUP_BYTES else _LEAST_INSERT_BYTES
