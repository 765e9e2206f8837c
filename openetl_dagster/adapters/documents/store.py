"""The few things that a document store must do. Reading, merging, state and locks are built on them."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import pyarrow as pa

from openetl_dagster.adapters.documents.codec import Codec, Document
from openetl_dagster.adapters.documents.inference import Census
from openetl_dagster.config.filters import Condition, Filter, Group, SortKey
from openetl_dagster.types.operands import operand

T = TypeVar("T")
Pages = Generator[list[Document], None, None]
PAGE_ROWS = 2000
PAGE_BYTES = 8 * 2**20


class Column(NamedTuple):
    field: pa.Field
    # The types in which the store holds its values.
    kinds: frozenset[str]


@dataclass(frozen=True)
class Scan:
    """The store may give more documents and fields than are asked for, but never fewer."""

    table: str
    columns: Mapping[str, Column]
    filter: Filter | None = None
    # None means all. The id always comes.
    fields: Sequence[str] | None = None
    order: SortKey | None = None
    page_rows: int = PAGE_ROWS
    # The reader stops within this many documents.
    top: int | None = None


class Action(NamedTuple):
    kind: Literal["create", "update", "delete"]
    # As it is to be. Only a new one may lack an id.
    document: Document
    # The fields that an update sets or removes.
    changed: Sequence[str] = ()


@dataclass(frozen=True)
class Design:
    """What a load brings to a table."""

    schema: pa.Schema
    keys: tuple[str, ...]
    # The columns as a pipeline last wrote them, or None if no pipeline made the table.
    earlier: pa.Schema | None


class Store(ABC):
    """Raises only AdapterError."""

    codec: Codec
    # What the store calls a table.
    noun: str
    # Whether a scan sees one moment. Otherwise it may meet a document twice.
    has_snapshots: bool

    @abstractmethod
    def close(self) -> None: ...

    def end_read(self) -> None:  # noqa: B027
        """Forgets what only the read that has just ended may rely on."""

    @abstractmethod
    def tables(self) -> list[str]: ...

    @abstractmethod
    def address(self, table: str) -> str: ...

    @abstractmethod
    def table_id(self, table: str) -> str | None:
        """Differs for each table that has had the name, and stays when a draft is swapped in. None if there is none."""

    @abstractmethod
    def definition(self, table: str) -> str | None:
        """Changes when the name comes to stand for other documents. None if that cannot be told."""

    @abstractmethod
    def count(self, table: str) -> int: ...

    @abstractmethod
    def activity(self, table: str) -> str:
        """Changes with each write."""

    @abstractmethod
    def census(self, scan: Scan) -> Census: ...

    @abstractmethod
    def scan(self, scan: Scan) -> Pages: ...

    @abstractmethod
    def can_order(self, table: str, column: Column, *, exactly: bool) -> bool:
        """Whether it sorts the column's values as the engine does or, if not `exactly`, very nearly so."""

    @abstractmethod
    def lookup(self, table: str, keys: Sequence[str], documents: Sequence[Document]) -> Pages:
        """At least those with the key of one of these documents."""

    def new_id(self, document: Document, keys: Sequence[str]) -> object:
        """For a document that has none. None leaves it to the store."""
        return None

    @abstractmethod
    def hashed_id(self, digest: bytes) -> object: ...

    @abstractmethod
    def check(self, table: str, design: Design, *, merges: bool) -> None:
        """Raise if the table cannot take such a load."""

    @abstractmethod
    def draft(self, table: str, design: Design) -> str:
        """Makes an empty table out of sight, with the rules and indexes of this one, and gives its name."""

    @abstractmethod
    def trial(self, table: str, design: Design) -> tuple[str, bool] | None:
        """A draft that refuses what the table would, and whether it has its rows. None if it refuses nothing."""

    def extend(self, table: str, design: Design) -> None:  # noqa: B027
        """Ready the table for new columns."""

    @abstractmethod
    def apply(self, table: str, actions: Sequence[Action]) -> dict[int, str]:
        """Gives the reason for each action that was refused, by position."""

    def show(self, table: str) -> None:  # noqa: B027
        """Let readers see all that was written."""

    @abstractmethod
    def swap(self, draft: str, table: str) -> None:
        """In one step."""

    @abstractmethod
    def drop_drafts(self, table: str) -> None: ...

    @abstractmethod
    def note(self, name: str) -> str | None: ...

    @abstractmethod
    def save_note(self, name: str, text: str | None) -> None:
        """None removes it."""

    @abstractmethod
    def swap_note(self, name: str, old: str | None, new: str | None) -> bool:
        """Saves it only if it still is `old`."""


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def reach(condition: Condition, field: pa.Field) -> tuple[list[Any] | None, Any, Any] | None:
    """The values that can match: a list, or else the lowest and the highest, both included. None if any can."""
    operator = condition.operator
    if operator not in ("=", "IN", "BETWEEN", "<", "<=", ">", ">="):
        return None
    values = [operand(field, value) for value in condition.values]
    if operator in ("=", "IN"):
        return values, None, None
    return None, None if "<" in operator else values[0], None if ">" in operator else values[-1]


def narrowing(
    root: Filter | None, test: Callable[[Condition], T | None], join: Callable[[str, list[T]], T]
) -> T | None:
    """A store's query for at least the rows that match. None, also from `test`, stands for all rows."""
    if not isinstance(root, Group):
        return None if root is None else test(root)
    parts = [part for child in root.filters if (part := narrowing(child, test, join)) is not None]
    return join(root.op, parts) if parts and (root.op == "AND" or len(parts) == len(root.filters)) else None
