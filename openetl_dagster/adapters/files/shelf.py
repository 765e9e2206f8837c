"""Where a table's files are kept: what a file target needs from a store, and how a local folder provides it."""

import hashlib
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple

from pyarrow.fs import LocalFileSystem

from openetl_dagster.formats.file import File
from openetl_dagster.formats.options import COMPRESSIONS, Format
from openetl_dagster.runtime.disk.atomic import flush, write_atomically

MANIFEST = "manifest.json"
# How the names of the notes start that hold a large set of rejects, beside the manifest.
REJECT_NOTES = "rejects-"
_SAMPLE_BYTES = 64 * 1024


class Naming:
    """One file, or one for each window under a folder of the same name: `orders/day=2026-03-01/data.parquet`.

    Names are paths from the folder that holds the table.
    """

    def __init__(self, path: PurePath) -> None:
        self.file = path.name
        self.extension = "".join(path.suffixes[-2 if path.suffix.lower() in COMPRESSIONS else -1 :])
        self.folder = path.name.removesuffix(self.extension)
        self.hidden = f".{path.name}.openetl"
        self._partition = re.compile(f"{re.escape(self.folder)}/[^/]*=[^/]*/data{re.escape(self.extension)}")

    def of(self, window: str) -> str:
        return f"{self.folder}/{window}/data{self.extension}" if window else self.file

    def covers(self, name: str) -> bool:
        return name == self.file or self._partition.fullmatch(name) is not None


def is_among(table: str, paths: Iterable[str]) -> bool:
    """Whether a target at this path has one of these files, as itself or as a partition."""
    naming = Naming(PurePosixPath(table))
    root = table.removesuffix(naming.file)
    return any(path.startswith(root) and naming.covers(path.removeprefix(root)) for path in paths)


def manifests_of(paths: Iterable[str]) -> set[str]:
    """Where their tables' manifests would be, for those of the paths that are named like our partitions."""
    found = (re.fullmatch(r"(.*/)?([^/]+)/[^/]*_(?:hour|day|week|month)=[^/]*/data(\.[^/]+)", path) for path in paths)
    tables = {(one[1] or "", one[2] + one[3]) for one in found if one}
    return {f"{folder}{Naming(PurePosixPath(name)).hidden}/{MANIFEST}" for folder, name in tables}


class Draft(NamedTuple):
    id: str
    signature: str


class Shelf(ABC):
    """A new file is first a draft: complete and durable, but out of sight until it is placed."""

    def __init__(self, path: PurePath, label: str, scratch: Path) -> None:
        self.path, self.naming = path, Naming(path)
        # For messages.
        self.label = label
        # The folder on this machine where rows wait.
        self.scratch = scratch

    @abstractmethod
    def files(self, format: Format) -> dict[str, File]:
        """All that have one of the table's names, whoever wrote them."""

    @abstractmethod
    def is_intact(self, file: File, signature: str) -> bool:
        """Tells our file from one that someone replaced or edited."""

    @abstractmethod
    def read_manifest(self) -> bytes | None: ...

    @abstractmethod
    def write_manifest(self, content: bytes) -> None: ...

    @abstractmethod
    def notes(self) -> list[str]: ...

    @abstractmethod
    def read_note(self, name: str) -> str | None: ...

    @abstractmethod
    def write_note(self, name: str, text: str) -> None: ...

    @abstractmethod
    def draft(self, name: str, written: Path) -> Draft:
        """Takes over a file in the scratch folder."""

    @abstractmethod
    def place(self, drafts: Mapping[str, Draft], removals: Sequence[str]) -> dict[str, str | None]:
        """Harmless to repeat. Gives each file's signature, unless its draft has been lost.

        Each file appears atomically, but readers may see old beside new ones, so nothing slow comes between two.
        """

    @abstractmethod
    def has_begun(self, drafts: Mapping[str, Draft]) -> bool:
        """Whether any was placed. If none was, none ever will be."""

    @abstractmethod
    def remove(self, name: str) -> None: ...

    @abstractmethod
    def lock(self) -> None:
        """Wait until no other run has the table."""

    @abstractmethod
    def discard_drafts(self) -> None:
        """Those outside the scratch folder's `work`."""


class LocalShelf(Shelf):
    """The manifest and drafts are in a hidden folder beside the table."""

    def __init__(self, path: Path) -> None:
        self._root = path.parent
        super().__init__(path, str(path), self._root / Naming(path).hidden)

    def files(self, format: Format) -> dict[str, File]:
        filesystem, files = LocalFileSystem(), {}
        for path in (self._root / self.naming.file, *sorted((self._root / self.naming.folder).glob("*=*/data*"))):
            if self.naming.covers(name := path.relative_to(self._root).as_posix()) and path.is_file():
                files[name] = File.of(filesystem, filesystem.get_file_info(path.as_posix()), str(path), format)
        return files

    def is_intact(self, file: File, signature: str) -> bool:
        return _signature(Path(file.path)) == signature

    def read_manifest(self) -> bytes | None:
        path = self.scratch / MANIFEST
        return path.read_bytes() if path.exists() else None

    def write_manifest(self, content: bytes) -> None:
        write_atomically(self.scratch / MANIFEST, content)

    def notes(self) -> list[str]:
        return [path.name for path in self.scratch.glob(f"{REJECT_NOTES}*")]

    def read_note(self, name: str) -> str | None:
        path = self.scratch / name
        return path.read_text("utf-8") if path.exists() else None

    def write_note(self, name: str, text: str) -> None:
        (self.scratch / name).write_text(text, "utf-8")
        flush(self.scratch / name)

    def draft(self, name: str, written: Path) -> Draft:
        for path in (written, written.parent, self.scratch):
            flush(path)
        return Draft(str(written.relative_to(self.scratch)), _signature(written))

    def place(self, drafts: Mapping[str, Draft], removals: Sequence[str]) -> dict[str, str | None]:
        moves = {self._root / name: self.scratch / draft.id for name, draft in drafts.items()}
        moves = {path: source for path, source in moves.items() if source.exists()}
        gone = [path for name in removals if (path := self._root / name).is_file()]
        for path, source in moves.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists():
                shutil.copymode(path, source)
        for path, source in moves.items():
            source.replace(path)
        for path in gone:
            path.unlink()
        folders = {path.parent for path in (*moves, *gone)}
        for folder in folders | {folder.parent for folder in folders - {self._root}}:
            flush(folder)
        for folder in {path.parent for path in gone} - {self._root}:
            with suppress(OSError):
                folder.rmdir()
        return {name: draft.signature for name, draft in drafts.items()}

    def has_begun(self, drafts: Mapping[str, Draft]) -> bool:
        # After a power cut, a later rename may have reached the disk without the first.
        return not all((self.scratch / draft.id).exists() for draft in drafts.values())

    def remove(self, name: str) -> None:
        (self._root / name).unlink(missing_ok=True)

    def lock(self) -> None:
        """The engine holds the lock on every local file."""

    def discard_drafts(self) -> None:
        for path in self.scratch.glob(".*.tmp"):
            path.unlink()


def _signature(path: Path) -> str:
    """Unlike a time stamp, it survives a copy."""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        digest = hashlib.sha256()
        for start in (0, max(size - _SAMPLE_BYTES, 0)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return f"{size}:{digest.hexdigest()[:16]}"
