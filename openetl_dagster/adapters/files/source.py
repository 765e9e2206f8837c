"""Reads a file, a folder or a glob as one table."""

import os
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pyarrow.fs import FileInfo, FileType, LocalFileSystem

from openetl_dagster.adapters.files.config import FileConfig
from openetl_dagster.adapters.files.reading.extract import FileExtract, version_of
from openetl_dagster.adapters.files.reading.listing import Selection, refuse_mixed_formats
from openetl_dagster.adapters.files.shelf import manifests_of
from openetl_dagster.adapters.files.writing.manifest import Manifest
from openetl_dagster.adapters.strategies.files import ListingSource
from openetl_dagster.adapters.strategies.loaded_files import LoadedFiles
from openetl_dagster.core.source import Extract, ReadRequest, TableSchema
from openetl_dagster.formats.file import File
from openetl_dagster.formats.options import PACKINGS
from openetl_dagster.types.errors import AdapterError, ErrorCode


class _LocalSelection(Selection):
    def resolve(self, path: str) -> str:
        return Path(os.path.realpath(path)).as_posix()

    def entries(self, folder: str) -> list[FileInfo]:
        """Arrow leaves out broken links."""
        found = super().entries(folder)
        names = {entry.base_name for entry in found}
        links = (path for path in Path(folder).iterdir() if path.name not in names and path.is_symlink())
        return found + [FileInfo(link.as_posix(), FileType.Unknown) for link in links]


class FileSource(ListingSource[FileConfig]):
    @cached_property
    def selection(self) -> Selection:
        pattern = Path(os.path.expanduser(self.config.path)).as_posix()  # noqa: PTH111 - Path's refuses "~$a.csv"
        return _LocalSelection(LocalFileSystem(), self.connection.directory.absolute().as_posix(), pattern, self.config)

    @cached_property
    def listed(self) -> list[File]:
        """Listed once, so that a file that appears during the run is left for the next. No archive is opened yet."""
        if not (files := self.selection.files(self.warn)):
            raise self.selection.not_found()
        refuse_mixed_formats(files, self.config.path)
        for path in manifests_of(file.path for file in files) if len(files) > 1 else ():
            if (content := self.content(path)) and Manifest.parse(content, path).upcoming:
                raise AdapterError(
                    f"A load into {self.config.path} is not finished, so its files may hold a row twice. "
                    "Wait for the pipeline that writes them, or run it again if it was killed.",
                    ErrorCode.DOWNLOAD_FAILED,
                    retryable=True,
                )
        return files

    def content(self, path: str) -> bytes | None:
        """Of a small file beside the data. None if there is none that may be read."""
        with suppress(OSError):
            return Path(path).read_bytes()
        return None

    def tables(self) -> list[str]:
        return self.config.source_tables(self.connection.endpoint)

    def check(self) -> None:
        self.require([])

    def require(self, tables: Sequence[str]) -> None:
        _ = self.listed

    def describe(self, tables: Sequence[str]) -> dict[str, TableSchema]:
        with ExitStack() as resources:
            return {table: self.open_files(ReadRequest(table), None, resources).schema for table in tables}

    def extract(self, requests: Sequence[ReadRequest], resources: ExitStack) -> list[Extract]:
        # The next read lists the files again.
        resources.callback(lambda: [vars(self).pop(name, None) for name in ("selection", "listed")])
        return super().extract(requests, resources)

    def versions(self) -> dict[str, str]:
        """A file counts as new by its name, size and time of change, however old that time is."""
        return {file.name: file.version for file in self.listed}

    def open_files(self, request: ReadRequest, position: Any, resources: ExitStack) -> FileExtract:
        texts, files = set((position or {}).get("text", ())), self.listed
        if position:
            loaded = self.loaded_files(position)
            files = _changed(files, loaded, position, request)
            names = {file.name for file in files}
            files = [_as_first_loaded(file, loaded, names) for file in files]
        return FileExtract(self, request, files, texts, resources)

    def probe(self, table: str) -> str:
        return version_of(self.listed)

    def reads(self, table: str, address: str) -> bool:
        # A table in a database file is named like a file below that one.
        is_in_database = any(file.resolve() in Path(address).parents for file in self.connection.written_files)
        return not is_in_database and self.selection.holds(Path(address).as_posix())

    def loaded_files(self, position: Any) -> LoadedFiles:
        loaded = LoadedFiles(position)
        # Release 0.1.0 knew a file by the first of its names, even if that was a link.
        for file in self.listed:
            for link in file.links:
                loaded.rename(link, file.name, file.version)
        return loaded


def _changed(listed: list[File], loaded: LoadedFiles, position: Any, request: ReadRequest) -> list[File]:
    is_new = [not loaded.has(file.name, file.version) for file in listed]
    changed = [new and file.name in loaded for file, new in zip(listed, is_new, strict=True)]
    # Of two rows with one key the later file's wins, so the files after a changed one are read again too.
    again = changed.index(True) if any(changed) and request.later_rows_win else len(changed)
    wanted = [file for number, file in enumerate(listed) if number >= again or is_new[number]]
    # An empty file adds nothing to those that were loaded, unless it had rows when it was loaded.
    before = position.get("files", {})
    return [] if all(not file.size and before.get(file.name, "0:").startswith("0:") for file in wanted) else wanted


def _as_first_loaded(file: File, loaded: LoadedFiles, wanted: Collection[str]) -> File:
    """A file that was compressed after its load is read under its old name, so an append knows its rows again."""
    plain, dot, suffix = file.name.rpartition(".")
    if (dot + suffix).lower() in PACKINGS and plain in loaded and plain not in wanted and file.name not in loaded:
        return replace(file, name=plain)
    return file
