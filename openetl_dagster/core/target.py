"""The contract of a target: stage rows out of sight, then publish them with their state in one step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Generic, Literal

import pyarrow as pa

from openetl_dagster.config.filters import Filter, conditions, rename_fields
from openetl_dagster.config.pipeline import Mode
from openetl_dagster.core.adapter import ConfigT, Connection
from openetl_dagster.core.partitions import Partitioning
from openetl_dagster.core.query import Query, RawRows
from openetl_dagster.core.source import Source
from openetl_dagster.core.state import DELETED_AT, VALID_FROM, VALID_TO, TableState
from openetl_dagster.types.bad_rows import RejectRows
from openetl_dagster.types.columns import INSTANTS, family, is_number_text, native_of
from openetl_dagster.types.errors import invalid_config

STAMP = pa.timestamp("us", "UTC")


@dataclass(frozen=True)
class TableStatus:
    exists: bool
    # By pipeline id. States of an earlier table of the same name are left out.
    states: dict[str, TableState] = field(default_factory=dict)
    # It is empty or has lost a file, so no watermark can be trusted.
    lacks_rows: bool = False
    # Gives its columns. It is a call, since someone else's file must be read to find them.
    columns: Callable[[], Iterable[pa.Field]] = field(default=tuple, compare=False)
    # Whether a load that replaces all rows brings its own column types.
    forgets_types: bool = False
    # The mode of a pipeline that sets none, where replace is not possible.
    default_mode: Mode | None = None
    # Columns that a pipeline's last load wrote, and that someone has dropped since.
    lost_columns: tuple[str, ...] = ()

    def text_columns(self) -> list[str]:
        """Without those of a type that only travels as text."""
        texts = ((one.name, native_of(one)) for one in self.columns() if family(one.type) == "text")
        return [name for name, native in texts if native is None or native.text in ("plain", "label")]

    @property
    def owned(self) -> bool:
        return not self.exists or any(state.created for state in self.states.values())


@dataclass(frozen=True)
class Load:
    """How staged rows become part of the table. Columns are named as in `schema`."""

    table: str
    pipeline: str
    schema: pa.Schema
    # Never history, which is an upsert with `history` set.
    mode: Mode
    keys: tuple[str, ...] = ()
    # Whether the source promises that no key repeats.
    unique: bool = False
    update_fields: tuple[str, ...] | None = None
    on_conflict: Literal["update", "ignore", "error"] = "update"
    # Of two rows with one key, the one with the higher value here wins.
    version: str | None = None
    # Whether a staged row also goes over a newer one in the table.
    overrules: bool = False
    # With the next two no row is deleted: it gets `stamp` in `end_column`. See `Stage.keeps_old_rows`.
    # A changed row ends in that way too, and its new version is added.
    history: bool = False
    # A row that has ended and is staged again starts afresh.
    soft_delete: bool = False
    stamp: datetime | None = field(default=None, compare=False)
    # Where one source row gives several, the columns that they share. Departed rows are found by these.
    departure_keys: tuple[str, ...] = ()
    # The table's rows that the next three settings are about. None means all.
    scope: Filter | None = None
    # They all go before the staged rows come.
    clears: bool = False
    # They go unless their key is staged or is among the survivors.
    prunes: bool = False
    # A staged row is not appended if it stands for one of them, going by these columns.
    identity: tuple[str, ...] = ()
    # Only this many of the table's newest rows are looked at for that. A target that cannot tell them looks at all.
    newest: int | None = None
    layout: Partitioning | None = None
    # Whether a pipeline created the table. Only then may its types change.
    owned: bool = True
    may_delete: bool = True
    # Whether the table was made for another key, and is to get the new one.
    rekeys: bool = False
    frozen: bool = False
    # Whether rows are staged in parts that outlive a crash.
    resumable: bool = False
    # Whether several connections may write the stage.
    parallel: bool = False
    # Takes rows that the target cannot store, in the columns of `schema`. With none, such a row stops the load.
    refuse: RejectRows | None = field(default=None, compare=False)
    # Called last in `publish`. It adds none without `refuse`.
    # Gives all rejects that the table is to have, by id, or None to leave them as they are.
    rejects: Callable[[], Mapping[str, str] | None] = field(default=lambda: None, compare=False)

    @property
    def departure_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, (*(self.departure_keys or self.keys), self.version))))

    @property
    def end_column(self) -> str | None:
        return VALID_TO if self.history else DELETED_AT if self.soft_delete else None

    @property
    def table_key(self) -> tuple[str, ...]:
        """What is unique in the table."""
        return () if self.mode == "append" else (*self.keys, VALID_FROM) if self.history else self.keys

    @property
    def tracked_columns(self) -> list[str]:
        """Those in which a change updates a row, or makes a new version."""
        ours = (*self.table_key, self.end_column)
        return [name for name in self.update_fields or self.schema.names if name not in ours]

    def ending(self) -> pa.RecordBatch:
        """One row that holds what ends a row."""
        return pa.record_batch([pa.array([self.stamp], STAMP)], [self.end_column])

    @property
    def rebuilds(self) -> bool:
        return self.owned and self.clears and self.scope is None

    @property
    def only_adds(self) -> bool:
        return self.mode == "append" and not self.clears and not self.identity

    def renamed(self, schema: pa.Schema) -> "Load":
        """The same load in a target's own names and types. `schema` has the columns in the same order."""
        names = dict(zip(self.schema.names, schema.names, strict=True))
        # As text, 10 sorts before 9, and a time is spelled in more than one way.
        as_text = {
            old.name
            for old, new in zip(self.schema, schema, strict=True)
            if family(new.type) == "text" and family(old.type) not in ("text", "null") and not is_number_text(new)
        }
        unordered = [one.field for one in conditions(self.scope) if one.field in as_text]
        if unordered and (self.clears or self.prunes):
            raise invalid_config(f'The target holds "{unordered[0]}" as text, so its rows cannot be put in windows.')
        counts = self.version in as_text and family(self.schema.field(self.version).type) not in INSTANTS
        return replace(
            self,
            schema=schema,
            keys=tuple(names[key] for key in self.keys),
            update_fields=self.update_fields and tuple(names[name] for name in self.update_fields),
            departure_keys=tuple(names[key] for key in self.departure_keys),
            version=None if counts else self.version and names[self.version],
            scope=None if unordered else self.scope and rename_fields(self.scope, names),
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


@dataclass(frozen=True)
class Checksums:
    # How many rows are equal.
    equal: int
    # What all the others meet, on both sides. None if there are none.
    suspects: Filter | None


class Stage(ABC):
    """Nothing shows before `publish`. Closing the target first discards all but the saved parts."""

    # Whether it heeds the load's `history` and `soft_delete`.
    keeps_old_rows = False

    @abstractmethod
    def write(self, batches: Iterable[pa.RecordBatch]) -> None: ...

    def write_raw(self, rows: RawRows) -> bool:
        """Take the rows undecoded. False, without touching them, where that could alter a value."""
        return False

    def takes_raw_in_parallel(self, rows: RawRows) -> bool:
        return False

    def writers(self, count: int) -> AbstractContextManager[list[Callable[[RawRows], None]]]:
        """Each is for one thread. What they wrote is staged once this has ended."""
        raise invalid_config("This target has one writer.")

    @abstractmethod
    def publish(self, state: TableState) -> Outcome: ...

    # A target that can upsert has the next two.

    def write_departed(self, keys: Iterable[pa.RecordBatch]) -> None:
        """Rows that must leave the table, in the load's `departure_columns`. One with no version always does."""
        raise invalid_config("This target cannot delete rows.")

    def write_survivors(self, keys: Iterable[pa.RecordBatch]) -> None:
        """All keys that the source still holds."""
        raise invalid_config("This target cannot delete rows.")

    # Without the next four, a long load starts over.

    def staged_parts(self) -> dict[int, int]:
        """What an earlier try of a resumable load left: the number of rows by part."""
        return {}

    def keep_parts(self, numbers: Collection[int]) -> None:
        """Discard all others."""
        return

    def start_part(self, number: int) -> None:
        return

    def save_part(self, checkpoint: str | None) -> None:
        """Make the part durable, and the checkpoint with it."""
        return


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

    def check(self, table: str) -> None:
        """Raise if the target cannot be reached."""
        self.identity(table)

    @abstractmethod
    def identity(self, table: str) -> str:
        """The same text for the same table, however it is reached. See `Source.holds`."""

    @abstractmethod
    def status(self, table: str) -> TableStatus: ...

    @abstractmethod
    def begin(self, load: Load) -> Stage: ...

    @abstractmethod
    def save_states(self, table: str, states: dict[str, TableState]) -> None:
        """Replace the states of an existing table, and leave its rows."""

    @abstractmethod
    def checkpoint(self, table: str, pipeline: str) -> str | None: ...

    @abstractmethod
    def discard_stage(self, table: str, pipeline: str) -> None:
        """Remove the saved parts and the checkpoint."""

    @abstractmethod
    def rejects(self, table: str, pipeline: str) -> Mapping[str, str]:
        """What the last load's `rejects` gave. There may be many: see `core.reject_storage`."""

    def preview(self, load: Load) -> list[str]:
        """What the load would do to the table's definition, as DDL if there is any. Changes nothing."""
        return []

    @abstractmethod
    def repeated_keys(self, table: str, keys: list[str]) -> int: ...

    def column_name(self, name: str) -> str:
        """The name under which a column is stored, apart from letter case."""
        return name

    def compare_checksums(self, load: Load, source: Source[Any], query: Query, held: Filter | None) -> Checksums | None:
        """Compares the query's rows with the table's that meet `held`, without reading them. None if it cannot."""
        return None

    @abstractmethod
    def reader(self) -> Source[Any]:
        """A source over the tables that were written here."""

    def key_reader(self) -> Source[Any]:
        """A reader for a load that holds the lock and has not begun. A server's uses the load's own connection."""
        return self.reader()
