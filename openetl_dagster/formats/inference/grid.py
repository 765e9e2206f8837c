"""What type inference needs of a file: its cells as text. A format that offers this gets the same types as CSV."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import pyarrow as pa

from openetl_dagster.formats.file import File
from openetl_dagster.formats.plan import OnBadRow
from openetl_dagster.types.errors import AdapterError

T = TypeVar("T")


class Cells(ABC):
    """A block of rows. A row number is an index into the arrays that `columns` returns."""

    @abstractmethod
    def columns(self, indices: Sequence[int]) -> list[pa.Array]: ...

    def values(self, indices: Sequence[int], types: Mapping[int, pa.DataType]) -> list[pa.Array]:
        """Like `columns`, but may give those in `types` already cast. Arrow's cast must be right for their cells."""
        return self.columns(indices)

    def count_if_matching(self, patterns: Mapping[int, str]) -> int | None:
        """The number of rows, if it is quick to show that each cell of these columns matches its RE2 pattern.

        A pattern that allows NULL ends in `|`. None may match a quote, a line end, a tab or one of `,;|`.
        """
        return None

    @abstractmethod
    def is_text(self, marker: str) -> bool:
        """Whether a NULL marker such as NA was written as text. Asked only of an exact file."""

    @abstractmethod
    def value_error(self, row: int, problem: str, column: str) -> AdapterError: ...

    @abstractmethod
    def reject(self, rows: Collection[int], problem: str, column: str) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Grid(ABC):
    """One file as rows and columns. Columns are identified by their index in `names`."""

    file: File
    names: Sequence[str]
    # These two are passed on to the FilePlan.
    repeats: Mapping[str, str] = field(default_factory=dict)
    warning: str | None = None
    # True if written as the file target writes. Such a file has no stray rows, and no local numbers or dates.
    is_exact: bool = False
    # The types that the format itself gives to columns.
    stated: Mapping[int, pa.DataType] = field(default_factory=dict)
    # The columns with native numbers, whose point is a decimal point in any country.
    numbers: Collection[int] = ()
    # The columns with only native dates or booleans, which have no original text to keep.
    unspelled: Collection[int] = ()
    # Only CSV sets the rest. The delimiter is a hint at the decimal mark.
    delimiter: str = ","
    # True if the first rows write NULL as nothing, so that "" must be an empty string.
    has_bare_nulls: bool = False
    # The columns that are in quotes, in a file that does not quote everything.
    quoted: Collection[int] = ()
    # How many columns at the end have no name, and no value in the first rows. They count only if a later row has one.
    spare: int = 0

    @abstractmethod
    def map(self, work: Callable[[Cells], T], on_bad_row: OnBadRow) -> Generator[T, None, None]:
        """Call `work` on each block of rows, and yield the results in order."""
