"""What a format's reader finds out about a file, and how the reader reports a bad row."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from openetl_dagster.formats.file import File
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.errors import AdapterError

# Receives the error about each row that cannot be read. If it is None, the first such error is raised.
OnBadRow = Callable[[AdapterError], None] | None


@dataclass(frozen=True)
class FilePlan(ABC):
    """Everything that was detected about one file. Reading the file detects nothing more."""

    file: File
    # The file's own columns, under distinct names.
    schema: pa.Schema
    # None if the rows have not been counted.
    rows: int | None
    primary_key: tuple[str, ...]
    # Maps each column that was renamed, because its name came twice, to the name as written.
    repeats: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    warning: str | None = field(default=None, kw_only=True)

    @abstractmethod
    def read(self, names: Sequence[str], batch_size: int, on_bad_row: OnBadRow = None) -> Batches:
        """Stream one or more columns, in the order given, in batches of at most `batch_size` rows."""


def reject_row(error: AdapterError, text: str | None, on_bad_row: OnBadRow) -> None:
    """The row's text goes only to the error policy, because an error that is raised ends up in logs."""
    if on_bad_row is None:
        raise error from None
    if text is not None:
        error.context["text"] = text
    on_bad_row(error)


def ignore_bad_row(error: AdapterError) -> None:
    """For passes that only infer types. The pass that reads the rows rejects the bad ones."""
