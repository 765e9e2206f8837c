"""Files as a target. Rows wait beside the table; the files that they change are then written afresh and renamed."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from openetl_dagster.adapters.files import writers
from openetl_dagster.adapters.files.config import FileConfig
from openetl_dagster.adapters.files.manifest import Manifest, WrittenFile
from openetl_dagster.adapters.files.shelf import LocalShelf, Shelf
from openetl_dagster.adapters.files.stage import (
    ShelfStaging,
    discard_parts,
    read_stream,
    saved_checkpoint,
    tidy,
    write_stream,
)
from openetl_dagster.adapters.files.table import StoredTable, WrittenFiles, translated
from openetl_dagster.core.query import RawRows
from openetl_dagster.core.staging.evolution import ColumnPlan, plan_columns
from openetl_dagster.core.staging.unsized_numbers import UnsizedNumbers, without_key_check
from openetl_dagster.core.state import VALID_FROM, TableState
from openetl_dagster.core.target import Load, Outcome, Stage, TableStatus, Target
from openetl_dagster.runtime.disk.spool import Spool
from openetl_dagster.runtime.threads import Consumer
from openetl_dagster.types.casting import cast_batch, cast_exact, conform
from openetl_dagster.types.columns import encode_schema, family, find_column, select_fields
from openetl_dagster.types.errors import invalid_config

_SMALL_KEYS = 2**26


class FileTarget(Target[FileConfig]):
    def shelf(self, table: str) -> Shelf:
        return LocalShelf(self.config.target_path(self.connection.directory, table))

    def stored(self, table: str) -> StoredTable:
        return StoredTable(self.config, self.shelf(table))

    def identity(self, table: str) -> str:
        return self.shelf(table).label

    def try_lock(self, table: str) -> bool:
        """The engine has locked the file. What a killed run left goes, even if this run finds nothing to load."""
        shelf = self.shelf(table)
        if any(shelf.scratch.glob("work")) or any(shelf.scratch.glob(".*.tmp")):
            tidy(shelf, may_have_notes=True)
        return True

    def status(self, table: str) -> TableStatus:
        stored = self.stored(table)

        def columns() -> Iterable[pa.Field]:
            stored.check_rewritable(keeps_rows=True)
            return list(stored.schema()) if stored.exists else []

        states = stored.manifest.states if stored.is_ours else {}
        lost = stored.lost_columns()
        return TableStatus(stored.exists, states, not stored.is_whole, columns, forgets_types=True, lost_columns=lost)

    def begin(self, load: Load) -> Stage:
        return FileStage(self.stored(load.table), load, self.resources)

    def save_states(self, table: str, states: dict[str, TableState]) -> None:
        stored = self.stored(table)
        with translated(stored.label):
            stored.ledger.save(stored.manifest.model_copy(update={"states": states}))

    def checkpoint(self, table: str, pipeline: str) -> str | None:
        return saved_checkpoint(self.shelf(table), pipeline)

    def discard_stage(self, table: str, pipeline: str) -> None:
        discard_parts(self.shelf(table), pipeline)

    def rejects(self, table: str, pipeline: str) -> Mapping[str, str]:
        stored = self.stored(table)
        return stored.ledger.rejects(stored.manifest, pipeline)

    def repeated_keys(self, table: str, keys: list[str]) -> int:
        stored = self.stored(table)
        names = [find_column(stored.schema().names, key) or key for key in keys]
        first = select_fields(stored.schema(), names[:1])
        with closing(stored.rows(first, stored.files)) as batches:
            if family(first[0].type) == "integer" and _small_and_distinct(batch[0] for batch in batches):
                return 0
        from openetl_dagster.sql.local_merge import count_repeats

        return count_repeats(stored, names)

    def reader(self) -> WrittenFiles:
        return WrittenFiles(self.connection, self.stored)


class FileStage(ShelfStaging):
    keeps_old_rows = True
    # The rows of a file that the source has written whole.
    _raw_rows: int | None = None

    def __init__(self, table: StoredTable, load: Load, resources: ExitStack) -> None:
        self.table, self.resources = table, resources
        self.keeps_rows = table.exists and not (load.clears and load.scope is None)
        table.check_rewritable(keeps_rows=self.keeps_rows)
        keeps_types = self.keeps_rows or (load.frozen and table.is_ours)
        candidates = load.schema if table.format == "parquet" else ()
        self._numbers = UnsizedNumbers(load, table.schema() if keeps_types else None, candidates)
        self.columns, self.schema = self._plan(self._numbers.assumed())
        super().__init__(table.shelf, load.renamed(self._numbers.staged(self.columns.fields)), resources)
        is_plain = load.mode == "replace" and not (self.keeps_rows or load.layout or self._numbers)
        self._is_whole_file = is_plain and table.format in ("parquet", "csv")
        self._file: Consumer[pa.RecordBatch, int] | None = None

    def write(self, batches: Iterable[pa.RecordBatch]) -> None:
        # The rows of a plain replace are the new file, so it is written while they come.
        if self._file is None and self._is_whole_file and not self.parts.counts():
            path, table = self.work / f"0{self.shelf.naming.extension}", self.table
            write = partial(
                writers.write, path, table.format, self.schema, keys=self.load.table_key, delimiter=table.delimiter
            )
            self._file = self.resources.enter_context(closing(Consumer(write)))
        super().write(batches)

    def staged(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if self._file:
            self._file.put(conform(batch, self.schema))
        return batch

    def storable(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return writers.checked(self.table.format, cast_batch(batch, self.load.schema))

    def write_raw(self, rows: RawRows) -> bool:
        """Takes the bytes of the whole file, in the format that its extension names."""
        is_plain = rows.format == self.shelf.naming.extension == f".{self.table.format}" and self.table.delimiter == ","
        if not is_plain or self.keeps_rows or self.load.mode != "replace" or self.load.layout or self._numbers:
            return False
        self._raw_rows = 0
        with translated(self.table.label), (self.work / f"0{rows.format}").open("wb") as file:
            for block, count in rows.blocks():
                file.write(block)
                self._raw_rows += count
        return True

    def write_departed(self, keys: Iterable[pa.RecordBatch]) -> None:
        with translated(self.table.label):
            write_stream(self.work / "departed", select_fields(self.load.schema, self.load.departure_columns), keys)

    def write_survivors(self, keys: Iterable[pa.RecordBatch]) -> None:
        with translated(self.table.label):
            write_stream(self.work / "survivors", select_fields(self.load.schema, self.load.keys), keys)

    def publish(self, state: TableState) -> Outcome:
        table, old = self.table, self.table.manifest
        with translated(table.label):
            if self._numbers:
                self._size_numbers()
            rows, replaced, loaded, deleted = self._new_rows(state)
            files = {name: old.files[name] for name in table.files if name not in replaced}
            drafts = {}
            keys = () if self.load.layout else self.load.table_key
            for number, (window, batches) in enumerate(() if rows is None else self._by_window(rows)):
                name, path = self.shelf.naming.of(window), self.work / f"{number}{self.shelf.naming.extension}"
                if name in table.strangers:
                    raise invalid_config(
                        f"{name} is in the way, and no pipeline wrote it. Move it, or change the path."
                    )
                if (count := self._file.finish() if self._file else self._raw_rows) is None:
                    count = writers.write(path, table.format, self.schema, batches, keys, table.delimiter)
                draft = self.shelf.draft(name, path)
                files[name], drafts[name] = WrittenFile(rows=count, signature=draft.signature), draft.id
            upcoming = Manifest(
                states={**(old.states if table.is_ours else {}), state.pipeline: state},
                files=files,
                arrow_schema=encode_schema(self.schema),
                layout=self._layout,
                rejects=old.rejects,
                reject_notes=old.reject_notes,
            )
            upcoming = table.ledger.with_rejects(upcoming, state.pipeline, self.load.rejects())
            table.ledger.commit(old, upcoming, drafts, replaced - files.keys())
        discard_parts(self.shelf, state.pipeline)
        total = sum(file.rows for file in files.values())
        return Outcome(loaded, deleted, total, self.schema, tuple(self.columns.changes))

    @property
    def _layout(self) -> str:
        layout = self.load.layout
        return f"{layout.column} by {layout.unit} in {layout.timezone}" if layout else ""

    def _plan(self, load: Load) -> tuple[ColumnPlan, pa.Schema]:
        stored = partial(writers.stored, self.table.format)
        if not self.keeps_rows:
            if load.frozen and self.table.is_ours:
                plan_columns(load, self.table.schema(), stored)
            columns = plan_columns(load, None, stored)
            return columns, pa.schema(columns.fields)
        existing = self.table.schema()
        columns = plan_columns(load, existing, stored)
        if len(existing) and len(columns.added) == len(columns.fields) and not self.table.is_ours:
            raise invalid_config(f"{self.table.label} has none of the source's columns. For CSV, set config.delimiter.")
        planned = {field.name: field for field in columns.fields}
        return columns, pa.schema([*(planned.get(field.name, field) for field in existing), *columns.added])

    def _size_numbers(self) -> None:
        keys = (read_stream(path) for name in ("departed", "survivors") if (path := self.work / name).exists())
        load = self._numbers.measured(self.load.schema, chain(self.parts.batches(), *keys))
        self.columns, self.schema = self._plan(without_key_check(load))
        self.load = load.renamed(pa.schema(self.columns.fields))

    def _new_rows(self, state: TableState) -> tuple[Iterable[pa.RecordBatch] | None, set[str], int, int]:
        """The rows of the files to write, the files that they replace, and how many rows were loaded and deleted."""
        table, load, staged = self.table, self.load, self._raw_rows or sum(self.parts.counts().values())
        fresh = (conform(batch, self.schema) for batch in self._staged_rows())
        if not self.keeps_rows and (load.mode != "upsert" or load.unique):
            return fresh, set(table.files), staged, 0
        same_form = table.is_ours and self._layout == table.manifest.layout and self.schema.equals(table.schema())
        replaced = self._receiving_files() if same_form and self.keeps_rows else set(table.files)
        if load.mode != "upsert" and not (load.clears or load.identity):
            return chain(table.rows(self.schema, sorted(replaced)), fresh), replaced, staged, 0
        # Imported here, since most runs need no DuckDB.
        from openetl_dagster.sql.local_merge import Merge

        merge = self.resources.enter_context(closing(Merge(self.work / "merge.db", load, self.schema)))
        merge.staging.write(self._staged_rows())
        for name, write in (("departed", merge.staging.write_departed), ("survivors", merge.staging.write_survivors)):
            if (self.work / name).exists():
                write(read_stream(self.work / name))
        if len(replaced) < len(table.files):
            replaced |= merge.files_concerned(table)
        existing = merge.add_existing(table.rows(self.schema, sorted(replaced) if self.keeps_rows else ()))
        outcome = merge.staging.publish(state)
        if load.mode == "append" and load.identity and outcome.loaded:
            self._refuse_doubles(existing, found=staged - outcome.loaded)
        if same_form and not (outcome.loaded or outcome.deleted or load.clears):
            return None, set(), 0, 0
        return merge.rows(), replaced, outcome.loaded, outcome.deleted

    def _staged_rows(self) -> Iterator[pa.RecordBatch]:
        for batch in self.parts.batches():
            if self.load.history:
                # The parts of a resumed load hold the time of a run that never committed.
                index = batch.schema.get_field_index(VALID_FROM)
                field, stamp = batch.schema.field(index), self.load.ending().column(0)
                batch = batch.set_column(index, field, cast_exact(stamp, field).take(pa.repeat(0, len(batch))))
            yield batch

    def _refuse_doubles(self, existing: int, found: int) -> None:
        """An edited table gets all rows again, less those that it holds. A row that was changed would come twice."""
        table = self.table
        written = sum(file.rows for file in table.manifest.files.values())
        if not table.is_ours and self.load.pipeline in table.manifest.states and found < min(existing, written):
            raise invalid_config(
                f"{table.label} was edited since the last load, and some of its rows match none of the source's, so "
                "rows could be appended twice. Put the earlier file back, or move it away to load all rows afresh."
            )

    def _receiving_files(self) -> set[str]:
        windows = {""}
        if layout := self.load.layout:
            windows = {name for batch in self.parts.batches() for name in layout.folders(batch).unique().to_pylist()}
        return set(map(self.shelf.naming.of, windows)) & set(self.table.files)

    def _by_window(self, rows: Iterable[pa.RecordBatch]) -> Iterator[tuple[str, Iterable[pa.RecordBatch]]]:
        if (layout := self.load.layout) is None:
            yield "", rows
            return
        with closing(Spool()) as spool:
            for batch in rows:
                windows = layout.folders(batch)
                order = pc.sort_indices(windows)
                ordered, runs, start = batch.take(order), pc.run_end_encode(windows.take(order)), 0
                for window, end in zip(runs.values.to_pylist(), runs.run_ends.to_pylist(), strict=True):
                    spool.add(ordered.slice(start, end - start), window)
                    start = end
            for window in spool.labels:
                yield window, spool.batches(label=window)


def _small_and_distinct(arrays: Iterable[pa.Array]) -> bool:
    """Settles the usual kind of key without a database. Only the pages of the table that are touched take memory."""
    seen, count = np.zeros(_SMALL_KEYS, bool), 0
    for array in filter(len, arrays):
        if array.null_count or (values := array.to_numpy()).min() < 0 or values.max() >= _SMALL_KEYS:
            return False
        seen[values], count = True, count + len(values)
    return bool(np.count_nonzero(seen) == count)
