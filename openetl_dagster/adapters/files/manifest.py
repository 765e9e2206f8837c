"""The record of which files make up a table, and the state that goes with them.

A commit first notes what it is about to do, then renames the files into place. The first rename decides: after a
crash, the next run finishes a commit that got that far and forgets one that did not.
"""

import base64
import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
from pydantic import Field

from openetl_dagster.core.disk import flush, write_atomically
from openetl_dagster.core.state import Stored, TableState

_SAMPLE_BYTES = 64 * 1024


class WrittenFile(Stored):
    rows: int
    signature: str


class Manifest(Stored):
    states: dict[str, TableState] = Field(default_factory=dict)
    # By path from the folder that holds the table.
    files: dict[str, WrittenFile] = Field(default_factory=dict)
    arrow_schema: str = ""
    # By pipeline, then by id.
    rejects: dict[str, dict[str, str]] = Field(default_factory=dict)
    # How the files divide over time. Empty for one file.
    layout: str = ""
    # While a commit is under way: what it leads to, its drafts by the path that each will have, and what goes.
    upcoming: "Manifest | None" = None
    drafts: dict[str, str] = Field(default_factory=dict)
    removals: list[str] = Field(default_factory=list)

    @property
    def columns(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(self.arrow_schema)))


def encode_schema(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def signature(path: Path) -> str:
    """Tells our file from one that someone replaced or edited. Unlike a time stamp, it survives a copy."""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        digest = hashlib.sha256()
        for start in (0, max(size - _SAMPLE_BYTES, 0)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return f"{size}:{digest.hexdigest()[:16]}"


class Ledger:
    """The hidden folder beside a table, which holds its manifest and drafts. The caller holds the table's lock."""

    def __init__(self, table_path: Path) -> None:
        self.root = table_path.parent
        self.folder = self.root / f".{table_path.name}.openetl"
        self._path = self.folder / "manifest.json"

    def load(self) -> Manifest:
        if not self._path.exists():
            return Manifest()
        manifest = Manifest.parse(self._path.read_bytes(), str(self._path))
        if manifest.upcoming is None:
            return manifest
        if manifest.drafts and all((self.folder / draft).exists() for draft in manifest.drafts.values()):
            return self.save(manifest.model_copy(update={"upcoming": None, "drafts": {}, "removals": []}))
        return self._finish(manifest)

    def intact_files(self, manifest: Manifest) -> list[str]:
        return [
            name
            for name, file in manifest.files.items()
            if (self.root / name).is_file() and signature(self.root / name) == file.signature
        ]

    def commit(self, current: Manifest, upcoming: Manifest, drafts: dict[str, Path], removals: set[str]) -> None:
        for draft in drafts.values():
            flush(draft)
        flush(self.folder)
        names = {name: str(draft.relative_to(self.folder)) for name, draft in drafts.items()}
        self._finish(
            self.save(current.model_copy(update={"upcoming": upcoming, "drafts": names, "removals": sorted(removals)}))
        )

    def _finish(self, manifest: Manifest) -> Manifest:
        assert manifest.upcoming is not None
        for name, draft in manifest.drafts.items():
            if (source := self.folder / draft).exists():
                path = self.root / name
                path.parent.mkdir(parents=True, exist_ok=True)
                if path.exists():
                    shutil.copymode(path, source)
                source.replace(path)
                flush(path.parent)
        for name in manifest.removals:
            path = self.root / name
            if path.is_file():
                path.unlink()
                if path.parent != self.root:
                    with suppress(OSError):
                        path.parent.rmdir()
        return self.save(manifest.upcoming)

    def save(self, manifest: Manifest) -> Manifest:
        write_atomically(self._path, manifest.model_dump_json().encode())
        return manifest
