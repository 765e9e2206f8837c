"""The ways in which a column's values may be written."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

ValueKind = Literal["boolean", "number", "date"]


@dataclass(frozen=True)
class Extent:
    """What a type needs in order to hold some values."""

    # Digits before and after the point.
    whole: int = 0
    scale: int = 0
    traits: frozenset[str] = frozenset()

    def __or__(self, other: "Extent") -> "Extent":
        return Extent(max(self.whole, other.whole), max(self.scale, other.scale), self.traits | other.traits)


class Normalized(NamedTuple):
    # The values as Arrow's casts take them. If they were written that way, it is the very array that was read.
    text: pa.Array
    extent: Extent


@dataclass(frozen=True)
class Spelling(ABC):
    kind: ClassVar[ValueKind]

    @abstractmethod
    def read(self, text: pa.Array) -> Normalized | None:
        """None unless every value is written this way."""

    @abstractmethod
    def admits(self, cell: str) -> bool:
        """False only if `read` would refuse the cell. This rules a spelling out far faster."""

    @property
    def side(self) -> str | None:
        """Which of two conventions it follows, where the same text has a meaning in both."""
        return None

    @property
    def is_stated(self) -> bool:
        """Whether a setting names it."""
        return False


@dataclass(frozen=True)
class BooleanSpelling(Spelling):
    kind = "boolean"
    true: tuple[str, ...] = ("true",)
    false: tuple[str, ...] = ("false",)

    def admits(self, cell: str) -> bool:
        return cell.lower() in (*self.true, *self.false)

    def read(self, text: pa.Array) -> Normalized | None:
        words = {word.lower() for word in pc.unique(text).drop_null()[:100].to_pylist()}
        if not words <= {*self.true, *self.false}:
            return None
        if words <= {"true", "false"}:
            return Normalized(text, Extent())
        truth = pc.is_in(pc.ascii_lower(text), pa.array(self.true))
        return Normalized(pc.if_else(text.is_valid(), pc.if_else(truth, "true", "false"), None), Extent())


def all_match(text: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(text, f"^(?:{pattern})$"), min_count=0).as_py())


def any_match(text: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(text, pattern)).as_py())


def largest(numbers: pa.Array) -> int:
    return int(pc.max(numbers).as_py() or 0)
