"""What every format's reader is given, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import PurePosixPath
from types import ModuleType
from typing import Literal, Protocol

import pyarrow as pa
from pyarrow.fs import FileInfo, FileSystem

from openetl_dagster.formats.options import COMPRESSIONS, Format, FormatOptions
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.errors import AdapterError, ErrorCode, invalid_config

# Takes the error about a row that cannot be read. Where there is none, that error is raised.
RejectRows = Callable[[AdapterError], None] | None
Kind = Format | Literal["archive"]


def load_module(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name not in ("python_calamine", "xlsxwriter"):
            raise
        raise invalid_config(f"Workbooks need {error.name}. Run: pip install 'openetl-dagster[excel]'") from error


def report(error: AdapterError, text: str | None, refuse: RejectRows) -> None:
    """The row's text goes only to the error policy, since an error that is raised ends up in logs."""
    if refuse is None:
        raise error from None
    if text is not None:
        error.context["text"] = text
    refuse(error)


def ignore(error: AdapterError) -> None:
    """For the passes that only find types. Reading reports the row."""


@dataclass(frozen=True)
class File:
    """One version of a file."""

    filesystem: FileSystem = field(compare=False, repr=False)
    path: str
    # For messages: the path as the user would write it.
    name: str
    format: Kind
    size: int
    modified_ns: int | None
    # The key=value folders that it lies in.
    folders: tuple[str, ...] = field(default=(), kw_only=True)
    # The other selected names that lead to it.
    links: tuple[str, ...] = field(default=(), kw_only=True)

    @classmethod
    def of(cls, filesystem: FileSystem, info: FileInfo, name: str, format: Kind) -> "File":
        return cls(filesystem, info.path, name, format, info.size or 0, info.mtime_ns)

    @property
    def version(self) -> str:
        return f"{self.size}:{self.modified_ns}"

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(PurePosixPath(self.path).suffix.lower())

    def error(self, problem: str, line: int | None = None, column: str | None = None) -> AdapterError:
        place = f"{self.name}, {'row' if self.format == 'excel' else 'line'} {line}" if line else self.name
        context = {"file": self.name} | ({"line": line} if line else {}) | ({"column": column} if column else {})
        return AdapterError(f"{place}: {problem}", ErrorCode.VALIDATION_FAILED, context=context)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Name this file in the errors of Arrow and the system, leaving out their text, which may quote a row."""
        try:
            yield
        except FileNotFoundError as error:
            raise AdapterError(f"{self.name} does not exist.", ErrorCode.NOT_FOUND, cause=error) from None
        except (OSError, ValueError, pa.ArrowException) as error:
            if isinstance(error, OSError) and error.errno:
                message = f"{self.name} cannot be read: {error.strerror}"
                raise AdapterError(message, ErrorCode.DOWNLOAD_FAILED, context={"file": self.name}) from error
            kind = self.compression or self.format
            raise self.error(
                f"the file is cut short, damaged, or not in {kind} format. Get a new copy, or check its format."
            ) from None

    def check_unchanged(self) -> None:
        with self.reading():
            now = self.filesystem.get_file_info(self.path)
        if (now.size or 0, now.mtime_ns) != (self.size, self.modified_ns):
            message = f"{self.name} changed while it was being read. Run again once it is complete."
            raise AdapterError(message, ErrorCode.DOWNLOAD_FAILED, retryable=True, context={"file": self.name})


@dataclass(frozen=True)
class FilePlan(ABC):
    """All that was found out about one file. Reading it detects nothing more."""

    file: File
    # The file's own columns, under distinct names.
    schema: pa.Schema
    # None if they have not been counted.
    rows: int | None
    primary_key: tuple[str, ...]
    # The columns that were renamed because their name came twice, each with that name.
    repeats: Mapping[str, str] = field(default_factory=dict, kw_only=True)

    @property
    def warning(self) -> str | None:
        return None

    @abstractmethod
    def read(self, names: Sequence[str], batch_size: int, refuse: RejectRows = None) -> Batches:
        """At least one of the schema's columns, in the order given, in batches of at most `batch_size` rows."""


class Reader(Protocol):
    """The functions of a format's module."""

    def plan(self, files: Sequence[File], config: FormatOptions, refuse: RejectRows) -> Sequence[FilePlan]:
        """Takes the files of a table together, since one may settle what another leaves open."""

    def plan_known(self, file: File, schema: pa.Schema, delimiter: str | None) -> FilePlan: ...

    def estimate_rows(self, file: File) -> int | None: ...
