"""Rows that wait for a file target, as Arrow streams. Saved parts outlive a crash."""

import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from openetl_dagster.adapters.files.shelf import Shelf
from openetl_dagster.adapters.files.writing.errors import translated
from openetl_dagster.adapters.files.writing.manifest import CHECKPOINT, ManifestStore
from openetl_dagster.core.load import Load
from openetl_dagster.core.staging.local import LocalStage
from openetl_dagster.core.target import ResumableStage
from openetl_dagster.runtime.disk.atomic import flush, write_atomically
from openetl_dagster.types.casting import cast_batch

_WORK = "work"


def _write_stream(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> int:
    rows = 0
    with pa.ipc.new_stream(str(path), schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as stream:
        for batch in batches:
            stream.write_batch(cast_batch(batch, schema))
            rows += batch.num_rows
    return rows


def _read_stream(path: Path) -> Iterator[pa.RecordBatch]:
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
        rows = _write_stream(draft, self._schema, batches)
        if durable:
            flush(draft)
        place = int(self._files[-1].stem.split("-")[0]) + 1 if self._files else 0
        self._files.append(draft.rename(self.folder / f"{place:08}-{number}-{rows}.arrows"))

    def batches(self) -> Iterator[pa.RecordBatch]:
        for path in self._files:
            yield from _read_stream(path)

    def _fits(self, path: Path) -> bool:
        with pa.OSFile(str(path)) as file:
            return bool(pa.ipc.open_stream(file).schema.equals(self._schema))


def tidy(shelf: Shelf, *, may_have_notes: bool = False) -> None:
    """Removes a load's drafts and waiting rows, but not its saved parts. The caller holds the table's lock."""
    with translated(shelf.label):
        # Settles a commit that was cut short, before its drafts go.
        manifest = (manifests := ManifestStore(shelf)).load()
        if may_have_notes or manifest.reject_notes:
            manifests.discard_unused_notes(manifest)
        shelf.discard_drafts()
    shutil.rmtree(shelf.scratch / _WORK, ignore_errors=True)


class PartsStage(LocalStage, ResumableStage):
    """Keeps the rows in the table's scratch folder, where a later run finds them."""

    def __init__(self, shelf: Shelf, load: Load) -> None:
        super().__init__(load)
        self.shelf, self.manifests, self.work = shelf, ManifestStore(shelf), shelf.scratch / _WORK
        self._is_resumable, self._part = load.staging == "resumable", 0
        with translated(shelf.label):
            shutil.rmtree(self.work, ignore_errors=True)
            self.work.mkdir(parents=True)
            self.resources.callback(tidy, shelf, may_have_notes=bool(load.reject_rows))
            folder = self.manifests.parts_folder(load.pipeline) if self._is_resumable else self.work / "parts"
            self.parts = Parts(folder, load.schema)

    def save(self, batches: Iterable[pa.RecordBatch]) -> None:
        with translated(self.shelf.label):
            self.parts.add(self._part, batches, durable=self._is_resumable)

    def rows(self, batch_size: int = 65536) -> Iterator[pa.RecordBatch]:
        return self.parts.batches()

    def staged_parts(self) -> dict[int, int]:
        return self.parts.counts()

    def keep_parts(self, numbers: Collection[int]) -> None:
        self.parts.keep(numbers)

    def start_part(self, number: int) -> None:
        self._part = number

    def save_part(self, checkpoint: str | None) -> None:
        if checkpoint:
            with translated(self.shelf.label):
                write_atomically(self.parts.folder / CHECKPOINT, checkpoint.encode())
