"""Rows that wait beside a file target, as Arrow streams. Saved parts outlive a crash."""

import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from openetl_dagster.core.casting import cast_batch
from openetl_dagster.core.disk import flush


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

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _fits(self, path: Path) -> bool:
        with pa.OSFile(str(path)) as file:
            return bool(pa.ipc.open_stream(file).schema.equals(self._schema))
