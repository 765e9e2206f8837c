"""What inference needs of a file. Other formats that hold text get the types of CSV by offering the same."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import pyarrow as pa

from openetl_dagster.formats.base import File, RejectRows
from openetl_dagster.formats.csv.layout import Layout
from openetl_dagster.types.errors import AdapterError

T = TypeVar("T")


@dataclass(frozen=True)
class Cells(ABC):
    """Some rows. They are counted as in the arrays of `columns`."""

    file: File
    layout: Layout
    skips_bad_rows: bool

    @abstractmethod
    def columns(self, places: Sequence[int]) -> list[pa.Array]: ...

    @abstractmethod
    def is_text(self, marker: str) -> bool:
        """In an exact file, whether a cell such as NA was written as text."""

    @abstractmethod
    def value_error(self, row: int, problem: str, column: str) -> AdapterError: ...

    @abstractmethod
    def refuse(self, rows: Collection[int], problem: str, column: str) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Grid(ABC):
    file: File
    layout: Layout
    # What the format itself says of columns, by place: their types, and
    stated: Mapping[int, pa.DataType] = field(default_factory=dict)
    # those with true numbers, whose point is a decimal point in any country.
    numbers: Collection[int] = ()
    # Those with only true dates or booleans, which have no spelling of their own to keep.
    unspelled: Collection[int] = ()
    warning: str | None = None

    @abstractmethod
    def map(self, work: Callable[[Cells], T], refuse: RejectRows) -> Generator[T, None, None]:
        """The results for all rows, in order."""
