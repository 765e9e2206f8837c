"""Finds new rows by listing files, and comparing the list with that of the last sync."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import pyarrow as pa

from openetl_dagster.adapters.strategies.loaded_files import LoadedFiles
from openetl_dagster.core.adapter import ConfigT
from openetl_dagster.core.query import Query
from openetl_dagster.core.source import AllRows, ChangedRows, Extract, NoChanges, ReadRequest, Source, TableSchema
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.errors import AdapterError, ErrorCode, invalid_config


class ListingSource(Source[ConfigT]):
    @abstractmethod
    def versions(self) -> dict[str, str]:
        """For each file that is there, a text that changes with its content."""

    @abstractmethod
    def loaded_files(self, position: Any) -> LoadedFiles: ...

    @abstractmethod
    def open_files(self, request: ReadRequest, position: Any, resources: ExitStack) -> "ListingExtract":
        """Reads the files that are new or changed since the position, or all files if that is None."""

    def extract(self, requests: Sequence[ReadRequest], resources: ExitStack) -> list[Extract]:
        return [self._extract(request, resources) for request in requests]

    def _extract(self, request: ReadRequest, resources: ExitStack) -> Extract:
        cdc, before, last = request.cdc, request.progress, request.last_position
        if cdc is None:
            return self.open_files(request, None, resources)
        # With include_deletes, the rows of a file that is gone are deleted in any case.
        guards_missing = request.full_refresh and last and not (request.may_drop_files or cdc.include_deletes)
        try:
            present = self.versions()
        except AdapterError as error:
            # A drop folder whose files were all loaded and moved away is no error.
            if error.code != ErrorCode.NOT_FOUND or not last or cdc.include_deletes:
                raise
            if guards_missing:
                self._refuse_to_drop(request, LoadedFiles(last).count_missing(()))
            if request.full_refresh:
                raise
            return _NoFiles()
        if guards_missing:
            self._refuse_to_drop(request, self.loaded_files(last).count_missing(present))
        position = None if cdc.include_deletes else request.position
        extract = self.open_files(request, position, resources)
        if position is not None and not extract.files:
            return _NoFiles()
        # When all files are read again, those that are gone stay listed, so that --full-refresh can refuse.
        void = None if request.full_refresh or cdc.include_deletes else last
        if request.window:
            is_void = before.position is None
            extract.progress = before.model_copy(update={"fingerprint": "", "position": void}) if is_void else before
            return extract
        after = self.loaded_files(position or void).position(present, is_void=not position)
        extract.progress = before.model_copy(update={"position": after | extract.remembered})
        extract.covers = AllRows() if position is None else ChangedRows(files=tuple(extract.files))
        return extract

    def _refuse_to_drop(self, request: ReadRequest, count: int) -> None:
        """The target may hold the only copy of the rows of files that were loaded and then moved away."""
        if count:
            place = self.config.place(self.connection.directory, request.table, "download")
            raise invalid_config(
                f"{count:,} of the files that were loaded {'is' if count == 1 else 'are'} gone from {place}, and "
                "--full-refresh would erase the rows. Put the files back, or add --drop-missing to give those rows up."
            )


class ListingExtract(Extract):
    def __init__(self, schema: TableSchema, files: list[str], remembered: dict[str, Any] | None = None) -> None:
        """`remembered` is JSON data that goes into the position, beside the list of files."""
        super().__init__(schema)
        self.files, self.remembered = files, remembered or {}


class _NoFiles(Extract):
    covers = NoChanges()

    def __init__(self) -> None:
        super().__init__(TableSchema(pa.schema([])))

    def rows(self, query: Query) -> Batches:
        yield from ()
