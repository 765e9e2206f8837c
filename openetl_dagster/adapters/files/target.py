"""Files as a target. Rows wait beside the table; the files that they change are then written afresh and renamed."""

import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from openetl_dagster.adapters.files import writers
from openetl_dagster.adapters.files.config import FileConfig
from openetl_dagster.adapters.files.manifest import Ledger, Manifest, WrittenFile, encode_schema, signature
from openetl_dagster.adapters.files.stage import Parts, read_stream, write_stream
from openetl_dagster.adapters.files.table import StoredTable, WrittenFiles, conform, translated
from openetl_dagster.core.casting import cast_batch
from openetl_dagster.core.disk import write_atomically
from openetl_dagster.core.errors import invalid_config
from openetl_dagster.core.evolution import ColumnPlan, plan_columns
from openetl_dagster.core.refusals import sift
from openetl_dagster.core.spool import Spool
from openetl_dagster.core.state import TableState
from openetl_dagster.core.target import Load, Outcome, Staging, TableStatus, Target
from openetl_dagster.core.types import find_column, select_fields

_CHECKPOINT = "checkpoint.json"


class FileTarget(Target[FileConfig]):
    def identity(self, table: str) -> str:
        return str(self.config.target_path(self.connection.directory, table))

    def status(self, table: str) -> TableStatus:
        stored = StoredTable(self.connection, table)
        return TableStatus(stored.exists, stored.manifest.states if stored.is_ours else {}, not stored.is_whole)

    def begin(self, load: Load) -> "FileStaging":
        return FileStaging(StoredTable(self.connection, load.table), load, self.resources)

    def save_states(self, table: str, states: dict[str, TableState]) -> None:
        stored = StoredTable(self.connection, table)
        with translated(stored.path):
            stored.ledger.save(stored.manifest.model_copy(update={"states": states}))

    def checkpoint(self, table: str, pipeline: str) -> str | None:
        path = _parts_folder(Ledger(Path(self.identity(table))), pipeline) / _CHECKPOINT
        return path.read_text("utf-8") if path.exists() else None

    def discard_stage(self, table: str, pipeline: str) -> None:
        shutil.rmtree(_parts_folder(Ledger(Path(self.identity(table))), pipeline), ignore_errors=True)

    def rejects(self, table: str, pipeline: str) -> dict[str, str]:
        return StoredTable(self.connection, table).manifest.rejects.get(pipeline, {})

    def repeated_keys(self, table: str, keys: list[str]) -> int:
        from openetl_dagster.adapters.files.merge import count_repeats

        stored = StoredTable(self.connection, table)
        return count_repeats(stored, [find_column(stored.schema().names, key) or key for key in keys])

    def reader(self) -> WrittenFiles:
        return WrittenFiles(self.connection)


def _parts_folder(ledger: Ledger, pipeline: str) -> Path:
    return ledger.folder / f"parts-{pipeline}"


class FileStaging(Staging):
    def __init__(self, table: StoredTable, load: Load, resources: ExitStack) -> None:
        self.table, self.resources = table, resources
        self.keeps_rows = table.exists and not (load.clears and load.scope is None)
        self.columns, self.schema = self._plan(load)
        self.load = load.renamed(pa.schema(self.columns.fields))
        self.work = table.ledger.folder / "work"
        with translated(table.path):
            shutil.rmtree(self.work, ignore_errors=True)
            self.work.mkdir(parents=True)
            resources.callback(self._tidy)
            folder = _parts_folder(table.ledger, load.pipeline) if load.resumable else self.work / "parts"
            self.parts = Parts(folder, self.load.schema)
        self._part = 0

    def write(self, batches: Iterable[pa.RecordBatch]) -> None:
        def storable(batch: pa.RecordBatch) -> pa.RecordBatch:
            return writers.checked(self.table.format, cast_batch(batch, self.load.schema))

        with translated(self.table.path):
            good = (piece for batch in batches for piece in sift(batch, storable, self.load.refuse))
            self.parts.add(self._part, good, durable=self.load.resumable)

    def write_departed(self, keys: Iterable[pa.RecordBatch]) -> None:
        with translated(self.table.path):
            write_stream(self.work / "departed", select_fields(self.schema, self.load.departure_columns), keys)

    def write_survivors(self, keys: Iterable[pa.RecordBatch]) -> None:
        with translated(self.table.path):
            write_stream(self.work / "survivors", select_fields(self.schema, self.load.keys), keys)

    def staged_parts(self) -> dict[int, int]:
        return self.parts.counts()

    def keep_parts(self, numbers: Collection[int]) -> None:
        self.parts.keep(numbers)

    def start_part(self, number: int) -> None:
        self._part = number

    def save_part(self, checkpoint: str | None) -> None:
        if checkpoint:
            with translated(self.table.path):
                write_atomically(self.parts.folder / _CHECKPOINT, checkpoint.encode())

    def publish(self, state: TableState) -> Outcome:
        table, old = self.table, self.table.manifest
        with translated(table.path):
            rows, replaced, loaded, deleted = self._new_rows(state)
            files = {name: old.files[name] for name in table.files if name not in replaced}
            drafts = {}
            keys = self.load.keys if self.load.mode != "append" and not self.load.layout else ()
            for number, (window, batches) in enumerate(() if rows is None else self._by_window(rows)):
                name, draft = table.name_of(window), self.work / f"{number}{table.extension}"
                count = writers.write(draft, table.format, self.schema, batches, keys, table.delimiter)
                files[name], drafts[name] = WrittenFile(rows=count, signature=signature(draft)), draft
            rejects = self.load.rejects()
            upcoming = Manifest(
                states={**(old.states if table.is_ours else {}), state.pipeline: state},
                files=files,
                arrow_schema=encode_schema(self.schema),
                layout=self._layout,
                rejects=old.rejects | ({} if rejects is None else {state.pipeline: dict(rejects)}),
            )
            table.ledger.commit(old, upcoming, drafts, replaced - files.keys())
        shutil.rmtree(_parts_folder(table.ledger, state.pipeline), ignore_errors=True)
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
            raise invalid_config(f"{self.table.path} has none of the source's columns. For CSV, set config.delimiter.")
        planned = {field.name: field for field in columns.fields}
        return columns, pa.schema([*(planned.get(field.name, field) for field in existing), *columns.added])

    def _new_rows(self, state: TableState) -> tuple[Iterable[pa.RecordBatch] | None, set[str], int, int]:
        """The rows of the files to write, the files that they replace, and how many rows were loaded and deleted."""
        table, load, staged = self.table, self.load, sum(self.parts.counts().values())
        fresh = (conform(batch, self.schema) for batch in self.parts.batches())
        if not self.keeps_rows and (load.mode != "upsert" or load.unique):
            return fresh, set(table.files), staged, 0
        same_form = table.is_ours and self._layout == table.manifest.layout and self.schema.equals(table.schema())
        replaced = self._receiving_files() if same_form and self.keeps_rows else set(table.files)
        if load.mode != "upsert" and not (load.clears or load.identity):
            return chain(table.rows(self.schema, sorted(replaced)), fresh), replaced, staged, 0
        # Imported here, since most runs need no DuckDB.
        from openetl_dagster.adapters.files.merge import Merge

        merge = self.resources.enter_context(closing(Merge(self.work / "merge.db", load, self.schema)))
        merge.staging.write(self.parts.batches())
        for name, write in (("departed", merge.staging.write_departed), ("survivors", merge.staging.write_survivors)):
            if (self.work / name).exists():
                write(read_stream(self.work / name))
        if len(replaced) < len(table.files):
            replaced |= merge.files_concerned(table)
        merge.add_existing(table.rows(self.schema, sorted(replaced) if self.keeps_rows else ()))
        outcome = merge.staging.publish(state)
        if same_form and not (outcome.loaded or outcome.deleted or load.clears):
            return None, set(), 0, 0
        return merge.rows(), replaced, outcome.loaded, outcome.deleted

    def _receiving_files(self) -> set[str]:
        windows = {""}
        if layout := self.load.layout:
            windows = {name for batch in self.parts.batches() for name in layout.folders(batch).unique().to_pylist()}
        return set(map(self.table.name_of, windows)) & set(self.table.files)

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

    def _tidy(self) -> None:
        # Settles a commit that was cut short, before its drafts go.
        with translated(self.table.path):
            self.table.ledger.load()
        shutil.rmtree(self.work, ignore_errors=True)
