"""Rows that wait for a file target, as Arrow streams. Saved parts outlive a crash."""

import shutil
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa

from openetl_dagster.adapters.files.manifest import ManifestStore
from openetl_dagster.adapters.files.shelf import Shelf
from openetl_dagster.adapters.files.table import translated
from openetl_dagster.core.target import Load, Stage
from openetl_dagster.runtime.disk.atomic import flush, write_atomically
from openetl_dagster.types.bad_rows import sift
from openetl_dagster.types.casting import cast_batch

_CHECKPOINT, _WORK = "checkpoint.json", "work"


def write_stream(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> int:
    rows = 0
    with pa.ipc.new_stream(str(path), schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as stream:
        for batch in batches:
            stream.write_batch(cast_batch(batch, schema))
            rows += batch.num_rows
    return rows


def read_stream(path: Path) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(str(path)) as file:
        yield from pa.ipc.open_stream(file)


class Parts:
    """A part's file is named by its place in the order, its number and its rows."""

    def __init__(self, folder: Path, schema: pa.Schema) -> None:
        self.folder, self._schema = folder, schema
        folder.mkdir(parents=True, exist_ok=True)
        self._files = [path for path in sorted(folder.glob("*.arrows")) if self._fits(path)]

    def counts(self) -> dict[int, int]:
        return {int(number): int(rows) for _, number, rows in (path.stem.split("-") for path in self._files)}

    def keep(self, numbers: Collection[int]) -> None:
        self._files = [path for path in self._files if int(path.stem.split("-")[1]) in numbers]
        for path in set(self.folder.glob("*.arrows")) - set(self._files):
            path.unlink()

    def add(self, number: int, batches: Iterable[pa.RecordBatch], *, durable: bool) -> None:
        draft = self.folder / "draft"
        rows = write_stream(draft, self._schema, batches)
        if durable:
            flush(draft)
        place = int(self._files[-1].stem.split("-")[0]) + 1 if self._files else 0
        self._files.append(draft.rename(self.folder / f"{place:08}-{number}-{rows}.arrows"))

    def batches(self) -> Iterator[pa.RecordBatch]:
        for path in self._files:
            yield from read_stream(path)

    def _fits(self, path: Path) -> bool:
        with pa.OSFile(str(path)) as file:
            return bool(pa.ipc.open_stream(file).schema.equals(self._schema))


def saved_checkpoint(shelf: Shelf, pipeline: str) -> str | None:
    path = _parts_folder(shelf, pipeline) / _CHECKPOINT
    return path.read_text("utf-8") if path.exists() else None


def discard_parts(shelf: Shelf, pipeline: str) -> None:
    shutil.rmtree(_parts_folder(shelf, pipeline), ignore_errors=True)


def tidy(shelf: Shelf, *, may_have_notes: bool = False) -> None:
    """Removes a load's drafts and waiting rows, but not its saved parts. The caller holds the table's lock."""
    with translated(shelf.label):
        # Settles a commit that was cut short, before its drafts go.
        manifest = (ledger := ManifestStore(shelf)).load()
        if may_have_notes or manifest.reject_notes:
            ledger.discard_unused_notes(manifest)
        shelf.discard_drafts()
    shutil.rmtree(shelf.scratch / _WORK, ignore_errors=True)


def _parts_folder(shelf: Shelf, pipeline: str) -> Path:
    return shelf.scratch / f"parts-{pipeline}"


class ShelfStaging(Stage):
    """Keeps the rows in the shelf's scratch folder."""

    def __init__(self, shelf: Shelf, load: Load, resources: ExitStack) -> None:
        self.shelf, self.load, self.work = shelf, load, shelf.scratch / _WORK
        with translated(shelf.label):
            shutil.rmtree(self.work, ignore_errors=True)
            self.work.mkdir(parents=True)
            resources.callback(self._tidy)
            folder = _parts_folder(shelf, load.pipeline) if load.resumable else self.work / "parts"
            self.parts = Parts(folder, load.schema)
        self._part = 0

    @abstractmethod
    def storable(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Raises for a row that the target cannot hold."""

    def staged(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Sees each batch that goes into the stage, and gives it back."""
        return batch

    def write(self, batches: Iterable[pa.RecordBatch]) -> None:
        with translated(self.shelf.label):
            good = (piece for batch in batches for piece in sift(batch, self.storable, self.load.refuse))
            self.parts.add(self._part, map(self.staged, good), durable=self.load.resumable)

    def staged_parts(self) -> dict[int, int]:
        return self.parts.counts()

    def keep_parts(self, numbers: Collection[int]) -> None:
        self.parts.keep(numbers)

    def start_part(self, number: int) -> None:
        self._part = number

    def save_part(self, checkpoint: str | None) -> None:
        if checkpoint:
            with translated(self.shelf.label):
                write_atomically(self.parts.folder / _CHECKPOINT, checkpoint.encode())

    def _tidy(self) -> None:
        tidy(self.shelf, may_have_notes=bool(self.load.refuse))
