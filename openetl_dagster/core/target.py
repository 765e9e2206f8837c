"""The contract of a target: stage rows out of sight, then publish them with their state in one step."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal

import pyarrow as pa

from openetl_dagster.config.pipeline import Mode
from openetl_dagster.core.adapter import ConfigT, Connection
from openetl_dagster.core.source import RawRows, Source
from openetl_dagster.core.state import TableState


@dataclass(frozen=True)
class TableStatus:
    exists: bool
    # By pipeline id. States of an earlier table of the same name are left out.
    states: dict[str, TableState] = field(default_factory=dict)

    @property
    def owned(self) -> bool:
        return not self.exists or any(state.created for state in self.states.values())


@dataclass(frozen=True)
class Load:
    """How staged rows become part of the table. Columns are named as in `schema`."""

    table: str
    pipeline: str
    schema: pa.Schema
    mode: Mode
    keys: tuple[str, ...] = ()
    # Whether the source promises that no key repeats.
    unique: bool = False
    update_fields: tuple[str, ...] | None = None
    on_conflict: Literal["update", "ignore", "error"] = "update"
    # Whether a pipeline created the table. Only then may its types change.
    owned: bool = True
    may_delete: bool = True
    frozen: bool = False

    def renamed(self, schema: pa.Schema) -> "Load":
        """The same load in a target's own names and types. `schema` has the columns in the same order."""
        names = dict(zip(self.schema.names, schema.names, strict=True))
        return replace(
            self,
            schema=schema,
            keys=tuple(names[key] for key in self.keys),
            update_fields=self.update_fields and tuple(names[name] for name in self.update_fields),
        )


@dataclass(frozen=True)
class Outcome:
    # Rows added or changed.
    loaded: int
    deleted: int
    # The table afterwards.
    total: int | None
    schema: pa.Schema
    changes: tuple[str, ...] = ()


class Staging(ABC):
    """Nothing shows before `publish`. Closing the target first discards it all."""

    @abstractmethod
    def write(self, batches: Iterable[pa.RecordBatch]) -> None: ...

    def write_raw(self, rows: RawRows) -> bool:
        """Take the rows undecoded. False, without touching them, where that could alter a value."""
        return False

    @abstractmethod
    def write_departed(self, keys: Iterable[pa.RecordBatch]) -> None:
        """Keys whose rows must leave the table."""

    @abstractmethod
    def publish(self, state: TableState) -> Outcome: ...


class Target(ABC, Generic[ConfigT]):
    """Connects on first use, and disconnects in `close`. Raises only AdapterError."""

    def __init__(self, connection: Connection[ConfigT]) -> None:
        self.connection = connection
        self.config = connection.config
        # What is pushed here is closed with the target.
        self.resources = ExitStack()

    def close(self) -> None:
        self.resources.close()

    def try_lock(self, table: str) -> bool:
        """Keep other runs off the table until `close`. The engine itself locks the config's `local_files`."""
        return True

    @abstractmethod
    def identity(self, table: str) -> str:
        """The same text for the same table, however it is reached. See `Source.holds`."""

    @abstractmethod
    def status(self, table: str) -> TableStatus: ...

    @abstractmethod
    def begin(self, load: Load) -> Staging: ...

    @abstractmethod
    def reader(self) -> Source[Any]:
        """A source over the tables that were written here."""
