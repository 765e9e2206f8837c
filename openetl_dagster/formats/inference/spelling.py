"""The ways in which a column's values may be written."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

ValueKind = Literal["boolean", "number", "date"]


@dataclass(frozen=True)
class ValueStats:
    """What a type must offer to hold some values: digits, and traits such as a time zone."""

    # Digits before and after the point.
    whole: int = 0
    scale: int = 0
    traits: frozenset[str] = frozenset()

    def __or__(self, other: "ValueStats") -> "ValueStats":
        return ValueStats(max(self.whole, other.whole), max(self.scale, other.scale), self.traits | other.traits)


class Normalized(NamedTuple):
    # The values in the form that Arrow can cast. If they were already in that form, this is the same array object.
    text: pa.Array
    stats: ValueStats


@dataclass(frozen=True)
class Spelling(ABC):
    kind: ClassVar[ValueKind]
    # True if the user's settings name this spelling.
    is_stated: bool = field(default=False, kw_only=True)

    @abstractmethod
    def read(self, text: pa.Array) -> Normalized | None:
        """Normalise the values, or return None if any value is not in this spelling."""

    @abstractmethod
    def admits(self, cell: str) -> bool:
        """False only if `read` would fail on the cell. This rules a spelling out much faster than `read` does."""

    def usual_cells(self, stats: ValueStats) -> str | None:
        """A pattern for cells that `read` would leave as they are, and that would add nothing to `stats`."""
        return None

    @property
    def convention(self) -> str | None:
        """The decimal mark, or the order of day and month: a choice that gives the same text another meaning."""
        return None


@dataclass(frozen=True)
class BooleanSpelling(Spelling):
    kind = "boolean"
    true: tuple[str, ...] = ("true",)
    false: tuple[str, ...] = ("false",)

    def admits(self, cell: str) -> bool:
        return cell.lower() in (*self.true, *self.false)

    def usual_cells(self, stats: ValueStats) -> str:
        return "true|false|True|False|TRUE|FALSE"

    def read(self, text: pa.Array) -> Normalized | None:
        words = {word.lower() for word in pc.unique(text).drop_null()[:100].to_pylist()}
        if not words <= {*self.true, *self.false}:
            return None
        if words <= {"true", "false"}:
            return Normalized(text, ValueStats())
        truth = pc.is_in(pc.ascii_lower(text), pa.array(self.true))
        return Normalized(pc.if_else(text.is_valid(), pc.if_else(truth, "true", "false"), None), ValueStats())


def all_match(text: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(text, f"^(?:{pattern})$"), min_count=0).as_py())


def any_match(text: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(text, pattern)).as_py())


def largest(numbers: pa.Array) -> int:
    return int(pc.max(numbers).as_py() or 0)
