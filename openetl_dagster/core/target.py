"""The contract of a target: stage rows out of sight, then publish them with their state in one step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal

import pyarrow as pa

from openetl_dagster.config.filters import Filter, rename_fields
from openetl_dagster.config.pipeline import Mode
from openetl_dagster.core.adapter import ConfigT, Connection
from openetl_dagster.core.refusals import Refuse
from openetl_dagster.core.source import RawRows, Source
from openetl_dagster.core.state import TableState
from openetl_dagster.core.windows import Layout


@dataclass(frozen=True)
class TableStatus:
    exists: bool
    # By pipeline id. States of an earlier table of the same name are left out.
    states: dict[str, TableState] = field(default_factory=dict)
    # It is empty or has lost a file, so no watermark can be trusted.
    lacks_rows: bool = False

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
    # Of two rows with one key, the one with the higher value here wins.
    version: str | None = None
    # The table's rows that the next three settings are about. None means all.
    scope: Filter | None = None
    # They all go before the staged rows come.
    clears: bool = False
    # They go unless their key is staged or is among the survivors.
    prunes: bool = False
    # A staged row is not appended if it stands for one of them, going by these columns.
    identity: tuple[str, ...] = ()
    layout: Layout | None = None
    # Whether a pipeline created the table. Only then may its types change.
    owned: bool = True
    may_delete: bool = True
    frozen: bool = False
    # Whether rows are staged in parts that outlive a crash.
    resumable: bool = False
    # Takes rows that the target cannot store, in the columns of `schema`. With none, such a row stops the load.
    refuse: Refuse | None = field(default=None, compare=False)
    # Called last in `publish`. Gives all rejects that the table is to have, by id, or None to leave them as they are.
    rejects: Callable[[], Mapping[str, str] | None] = field(default=lambda: None, compare=False)

    @property
    def departure_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, (*self.keys, self.version))))

    def renamed(self, schema: pa.Schema) -> "Load":
        """The same load in a target's own names and types. `schema` has the columns in the same order."""
        names = dict(zip(self.schema.names, schema.names, strict=True))
        return replace(
            self,
            schema=schema,
            keys=tuple(names[key] for key in self.keys),
            update_fields=self.update_fields and tuple(names[name] for name in self.update_fields),
            version=self.version and names[self.version],
            scope=self.scope and rename_fields(self.scope, names),
            identity=tuple(names[name] for name in self.identity),
            layout=self.layout and replace(self.layout, column=names[self.layout.column]),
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
    """Nothing shows before `publish`. Closing the target first discards all but the saved parts."""

    @abstractmethod
    def write(self, batches: Iterable[pa.RecordBatch]) -> None: ...

    def write_raw(self, rows: RawRows) -> bool:
        """Take the rows undecoded. False, without touching them, where that could alter a value."""
        return False

    @abstractmethod
    def write_departed(self, keys: Iterable[pa.RecordBatch]) -> None:
        """Rows that must leave the table, in the load's `departure_columns`."""

    @abstractmethod
    def write_survivors(self, keys: Iterable[pa.RecordBatch]) -> None:
        """All keys that the source still holds."""

    @abstractmethod
    def staged_parts(self) -> dict[int, int]:
        """What an earlier try of a resumable load left: the number of rows by part."""

    @abstractmethod
    def keep_parts(self, numbers: Collection[int]) -> None:
        """Discard all others."""

    @abstractmethod
    def start_part(self, number: int) -> None: ...

    @abstractmethod
    def save_part(self, checkpoint: str | None) -> None:
        """Make the part durable, and the checkpoint with it."""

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
    def save_states(self, table: str, states: dict[str, TableState]) -> None:
        """Replace the states of an existing table, and leave its rows."""

    @abstractmethod
    def checkpoint(self, table: str, pipeline: str) -> str | None: ...

    @abstractmethod
    def discard_stage(self, table: str, pipeline: str) -> None:
        """Remove the saved parts and the checkpoint."""

    @abstractmethod
    def rejects(self, table: str, pipeline: str) -> dict[str, str]:
        """What the last load's `rejects` gave."""

    def preview(self, load: Load) -> list[str]:
        """What the load would do to the table's definition, as DDL if there is any. Changes nothing."""
        return []

    @abstractmethod
    def repeated_keys(self, table: str, keys: list[str]) -> int: ...

    @abstractmethod
    def reader(self) -> Source[Any]:
        """A source over the tables that were written here."""
