"""Chooses the reader for a file's format. Readers use a pyarrow filesystem, so they work on any store."""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Protocol, cast

import pyarrow as pa

from openetl_dagster.formats.file import File, Kind
from openetl_dagster.formats.options import FormatOptions
from openetl_dagster.formats.plan import FilePlan, OnBadRow, ignore_bad_row
from openetl_dagster.formats.table import read_as
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.errors import invalid_config, validation_failed

# The reader of every other format is the module `<format>.reader`.
_MODULES: dict[Kind, str] = {"parquet": "parquet", "jsonl": "json.reader"}


class Reader(Protocol):
    """The functions of a format's module."""

    def plan(self, files: Sequence[File], config: FormatOptions, on_bad_row: OnBadRow) -> Sequence[FilePlan]:
        """Takes all files of a table together, because one file may settle what is ambiguous in another."""

    def plan_known(self, file: File, schema: pa.Schema, delimiter: str | None) -> FilePlan: ...

    def estimate_rows(self, file: File) -> int | None:
        """Only CSV and Parquet have this. The other formats would need a full pass."""


def load_module(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name not in ("python_calamine", "xlsxwriter"):
            raise
        raise invalid_config(f"Workbooks need {error.name}. Run: pip install 'openetl-dagster[excel]'") from error


def _reader(format: Kind) -> Reader:
    return cast(Reader, load_module(f"{__package__}.{_MODULES.get(format, format + '.reader')}"))


def plan_files(files: Sequence[File], config: FormatOptions, *, skips_bad_rows: bool = False) -> list[FilePlan]:
    """Detect the layout and types of each file. The plans are in the order of `files`."""
    plans: dict[str, FilePlan] = {}
    on_bad_row = ignore_bad_row if skips_bad_rows else None
    for format in dict.fromkeys(file.format for file in files):
        alike = [file for file in files if file.format == format]
        plans |= {plan.file.path: plan for plan in _reader(format).plan(alike, config, on_bad_row)}
    return [plans[file.path] for file in files]


def estimate_rows(file: File) -> int | None:
    return _reader(file.format).estimate_rows(file) if file.format in ("csv", "parquet") else None


def read_known(file: File, schema: pa.Schema, delimiter: str | None = None, only: Sequence[str] = ()) -> Batches:
    """Stream a file that the file target wrote, without detecting anything.

    Columns are matched by name. A column that the file lacks is NULL. A column that `schema` lacks is an error.
    """
    plan = _reader(file.format).plan_known(file, schema, delimiter)
    if extra := [name for name in plan.schema.names if name not in schema.names]:
        raise validation_failed(f'{file.name} has an unexpected column, "{extra[0]}".')
    if only:
        schema = pa.schema(field for field in schema if field.name in only)
    yield from read_as(plan, {name: name for name in plan.schema.names}, schema, batch_size=65536)
