"""Reads a file, a folder or a glob in any ObjectStore as one table."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from openetl_dagster.adapters.files.config import FileConfig
from openetl_dagster.adapters.files.reading.extract import FileExtract, version_of
from openetl_dagster.adapters.files.reading.listing import FileSelection, refuse_mixed_formats
from openetl_dagster.adapters.files.writing.manifest import Manifest
from openetl_dagster.adapters.storage.base import ObjectStore, unless_denied
from openetl_dagster.adapters.storage.local import LocalStore
from openetl_dagster.adapters.storage.location import manifests_of
from openetl_dagster.adapters.strategies.files import ListingSource, LoadedFiles
from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.source import Extract, ReadRequest, TableSchema
from openetl_dagster.formats.file import File
from openetl_dagster.formats.options import PACKINGS
from openetl_dagster.types.errors import AdapterError, ErrorCode


class FileSource(ListingSource[FileConfig]):
    def __init__(self, connection: Connection[Any], store: type[ObjectStore] = LocalStore) -> None:
        super().__init__(connection)
        self.store = store(connection, self.resources, ErrorCode.DOWNLOAD_FAILED)

    @cached_property
    def selection(self) -> FileSelection:
        return FileSelection(self.store.browse(self.config.path), self.config)

    @cached_property
    def listed(self) -> list[File]:
        """Listed once, so that a file that appears during the run is left for the next. No archive is opened yet."""
        if not (files := self.selection.files(self.warn)):
            raise self.selection.not_found()
        refuse_mixed_formats(files, self.config.path)
        for path in manifests_of(file.path for file in files) if len(files) > 1 else ():
            with suppress(OSError), unless_denied():
                if (found := self.store.get(path)) and Manifest.parse(found.content, path).upcoming:
                    raise AdapterError(
                        f"A load into {self.config.path} is not finished, so its files may hold a row twice. "
                        "Wait for the pipeline that writes them, or run it again if it was killed.",
                        ErrorCode.DOWNLOAD_FAILED,
                        retryable=True,
                    )
        return files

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
        """A file is new if its name or version is, however long ago it was written."""
        return {file.name: file.version for file in self.listed}

    def open_files(self, request: ReadRequest, position: Any, resources: ExitStack) -> FileExtract:
        texts, files = set((position or {}).get("text", ())), self.listed
        if position:
            loaded = self.loaded_files(position)
            files = _changed(files, loaded, position, request)
            names = {file.name for file in files}
            files = [_as_first_loaded(file, loaded, names) for file in files]
        return FileExtract(self.connection, self.listed, request, files, texts, resources)

    def probe(self, table: str) -> str:
        return version_of(self.listed)

    def reads(self, table: str, address: str) -> bool:
        path = self.store.tree_path(address)
        return path is not None and self.selection.includes(path)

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
    """A file that was compressed after its load is read under its old name, so an append recognises its rows."""
    plain, dot, suffix = file.name.rpartition(".")
    if (dot + suffix).lower() in PACKINGS and plain in loaded and plain not in wanted and file.name not in loaded:
        return replace(file, name=plain)
    return file
