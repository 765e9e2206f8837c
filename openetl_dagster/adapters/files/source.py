"""Reads a file, a folder or a glob as one table."""

import hashlib
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.fs import FileInfo, FileType, LocalFileSystem

from openetl_dagster.adapters.files.config import PACKINGS, FileConfig
from openetl_dagster.adapters.files.loaded import LoadedFiles
from openetl_dagster.adapters.files.manifest import Manifest
from openetl_dagster.adapters.files.readers import estimate_rows, plan_files
from openetl_dagster.adapters.files.readers.archives import Unpacker
from openetl_dagster.adapters.files.readers.base import File, FilePlan
from openetl_dagster.adapters.files.readers.copies import plain_copy
from openetl_dagster.adapters.files.readers.folders import folder_keys, with_folder_columns
from openetl_dagster.adapters.files.readers.listing import Selection, refuse_mixed_formats
from openetl_dagster.adapters.files.readers.table import FileTable
from openetl_dagster.adapters.files.shelf import manifests_of
from openetl_dagster.config.steps import MaskEntry
from openetl_dagster.core.query import ORIGIN, Query
from openetl_dagster.core.source import Changes, Source, TableSchema
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.columns import family, find_column
from openetl_dagster.types.errors import AdapterError, ErrorCode, invalid_config
from openetl_dagster.types.names import bare_name

# The settings that only some formats have a use for.
_USED_BY = {
    **dict.fromkeys(("delimiter", "quote", "escape"), ("csv",)),
    **dict.fromkeys(("header", "skip_rows", "skip_below_header", "skip_footer", "empty_rows"), ("csv", "excel")),
    **dict.fromkeys(("decimal", "date_format", "null_values"), ("csv", "excel", "json", "jsonl", "xml")),
    "encoding": ("csv", "json", "jsonl", "xml"),
    "records": ("json", "xml"),
    "sheet": ("excel",),
}
_MOST_WARNINGS = 10


class _LocalSelection(Selection):
    def resolve(self, path: str) -> str:
        return Path(os.path.realpath(path)).as_posix()

    def entries(self, folder: str) -> list[FileInfo]:
        """Arrow leaves out broken links."""
        found = super().entries(folder)
        names = {entry.base_name for entry in found}
        links = (path for path in Path(folder).iterdir() if path.name not in names and path.is_symlink())
        return found + [FileInfo(link.as_posix(), FileType.Unknown) for link in links]


class FileSource(Source[FileConfig]):
    _table: FileTable | None = None
    _with_origin = False
    # The listed files that `narrow` has kept.
    _wanted: list[File] | None = None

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

    @cached_property
    def files(self) -> list[File]:
        """Those to read."""
        if not (files := self._unpacked(self.listed)):
            # Unlike an empty inbox, this is never excused.
            raise self.listed[0].error("the archive holds no data file. Check members and format.")
        return files

    @property
    def table(self) -> FileTable:
        if self._table is None:
            plans = plan_files(self.files, self.config, skips_bad_rows=self.refuse is not None)
            self._refuse_unmasked_repeats(plans)
            self._table = FileTable(with_folder_columns(plans, self.listed, self.config), self.config)
            for warning in [f"{plan.file.name}: {plan.warning}" for plan in plans if plan.warning][:_MOST_WARNINGS]:
                self.warn(warning)
            formats = {file.format for file in (*self.listed, *self.files)}
            for key in self.config.model_dump(exclude_defaults=True, include=set(_USED_BY)):
                if formats.isdisjoint(_USED_BY[key]):
                    self.warn(f"{key} has no effect here: it is a setting for {', '.join(_USED_BY[key])} files.")
        return self._table

    def check(self) -> None:
        self.find("")

    def list_tables(self) -> list[str]:
        return self.config.source_tables(self.connection.endpoint)

    def find(self, table: str) -> None:
        _ = self.listed

    def describe(self, table: str) -> TableSchema:
        shape = self.table.shape
        return TableSchema(shape.schema.append(pa.field(ORIGIN, pa.string()))) if self._with_origin else shape

    def keep_text(self, columns: Collection[str]) -> None:
        self.config, self._table = self.config.keeping_text(columns), None

    def read(self, query: Query) -> Batches:
        own = [name for name in query.fields if not (self._with_origin and name == ORIGIN)]
        if len(own) == len(query.fields):
            yield from self.table.read(own, query.batch_size, refuse=self.refuse)
            return
        for file in self.files:
            for batch in self.table.read(own, query.batch_size, only=[file], refuse=self.refuse):
                yield batch.append_column(ORIGIN, pa.repeat(file.name, batch.num_rows)).select(list(query.fields))

    def narrow(self, position: Any, *, with_origin: bool) -> Changes:
        """A file counts as new by its name, size and time of change, however old that time is."""
        loaded, listed = self._loaded(position), self.listed
        is_new = [not loaded.has(file.name, file.version) for file in listed]
        changed = [new and file.name in loaded for file, new in zip(listed, is_new, strict=True)]
        # Of two rows with one key the later file's wins, so what follows a changed file is read again too.
        again = changed.index(True) if any(changed) and (self.later_rows_win or not with_origin) else len(changed)
        wanted = [file for number, file in enumerate(listed) if number >= again or is_new[number]]
        # An empty file adds nothing to those that were loaded, unless it had rows when it was loaded.
        before = (position or {}).get("files", {})
        if position and all(not file.size and before.get(file.name, "0:").startswith("0:") for file in wanted):
            wanted = []
        self._wanted = wanted
        if position:
            names = {file.name for file in wanted}
            self.files = self._unpacked([_as_first_loaded(file, loaded, names) for file in wanted])
        self._with_origin, texts = with_origin, set((position or {}).get("text", ()))
        if with_origin:
            self._refuse_masked_folders()
        # A column that was text stays text, or a later file's 1.50 could arrive as 1.5.
        self.keep_text(texts)
        if self.files:
            # Values that bring their own type are not guessed, and so have to be converted.
            if retyped := [f.name for f in self.table.shape.schema if f.name in texts and family(f.type) != "text"]:
                self.config = self.config.model_copy(
                    update={"types": dict.fromkeys(retyped, "text") | self.config.types}
                )
                self._table = None
            texts |= {field.name for field in self.table.shape.schema if family(field.type) == "text"}
        present = {file.name: file.version for file in listed}
        after = (loaded if position else self._loaded(self.loaded)).position(present, is_void=not position)
        return Changes([file.name for file in self.files], after | {"text": sorted(texts)})

    def count_missing(self, position: Any) -> int:
        try:
            return self._loaded(position).count_missing({file.name for file in self.listed})
        except AdapterError as error:
            if error.code != ErrorCode.NOT_FOUND:
                raise
            return LoadedFiles(position).count_missing(())

    def version(self, table: str) -> str:
        files = self.listed if self._wanted is None else self._wanted
        return hashlib.sha256(repr([(file.name, file.version) for file in files]).encode()).hexdigest()

    def estimate_rows(self, query: Query) -> int | None:
        counted = {plan.file.path: plan.rows for plan in self._table.plans} if self._table else {}
        total = 0
        for file in self.files:
            if (rows := counted.get(file.path)) is None and (rows := estimate_rows(file)) is None:
                return None
            total += rows
        return total

    def holds(self, table: str, identity: str) -> bool:
        # A table in a database file is named like a file below that one.
        is_in_database = any(file.resolve() in Path(identity).parents for file in self.connection.written_files)
        return not is_in_database and self.selection.holds(Path(identity).as_posix())

    @property
    def _masks(self) -> list[MaskEntry]:
        source, pipeline = self.connection.connector, self.connection.pipeline
        return [rule for side in (source, pipeline.target if pipeline else None) if side for rule in side.masking]

    def _refuse_masked_folders(self) -> None:
        """An append stores each row's file name, and `user=ann/a.csv` shows what a mask on `user` hides."""
        if any(rule.field == ORIGIN for rule in self._masks):
            return
        keys = set(map(bare_name, folder_keys(self.files, self.config)))
        for rule in (rule for rule in self._masks if bare_name(rule.field) in keys and not rule.allow_derived):
            raise invalid_config(
                f'"{rule.field}" is masked, but its values are in the names of folders, which an append with cdc '
                f'stores in "{ORIGIN}". Set target.upsert.keys, or allow_derived: true on the rule.'
            )

    def _refuse_unmasked_repeats(self, plans: list[FilePlan]) -> None:
        """A second `email` is read as `email_2`, which a mask on `email` would leave in the clear."""
        source = self.connection.connector
        masked = {bare_name(name) for rule in self._masks for name in (rule.field, rule.field.partition(".")[0])}
        for plan in plans:
            for name, written in plan.repeats.items():
                is_kept = not (source and source.fields) or find_column(source.fields, name)
                if is_kept and bare_name(written) in masked and bare_name(name) not in masked:
                    raise invalid_config(
                        f'{plan.file.name} has two columns named "{written}", and the second is read as "{name}". '
                        "Mask that too, or leave it out with source.fields."
                    )

    def _unpacked(self, files: list[File]) -> list[File]:
        unpacker = Unpacker(self.config, self.resources, self.warn)
        listed, names = {file.name: file for file in self.listed}, {file.name for file in files}
        unpacked = []
        for container in files:
            for file in unpacker.unpack(container):
                if plain := plain_copy(file, container, listed):
                    self.warn(f"Not read: {file.name}, which is a copy of {plain.name}.")
                    if plain.name in names:
                        continue
                    # An earlier sync loaded it. Under the same name, an append knows its rows again.
                    names.add(plain.name)
                unpacked.append(replace(file, name=plain.name) if plain else file)
        refuse_mixed_formats([*self.listed, *unpacked], self.config.path)
        return unpacked

    def _loaded(self, position: Any) -> LoadedFiles:
        loaded = LoadedFiles(position)
        # Release 0.1.0 knew a file by the first of its names, even if that was a link.
        for file in self.listed:
            for link in file.links:
                loaded.rename(link, file.name, file.version)
        return loaded


def _as_first_loaded(file: File, loaded: LoadedFiles, wanted: Collection[str]) -> File:
    """A file that was compressed after its load is read under its old name, so an append knows its rows again."""
    plain, dot, suffix = file.name.rpartition(".")
    if (dot + suffix).lower() in PACKINGS and plain in loaded and plain not in wanted and file.name not in loaded:
        return replace(file, name=plain)
    return file
