"""The contract of a source."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Generic, Self

import pyarrow as pa

from openetl_dagster.config.filters import Filter
from openetl_dagster.core.adapter import ConfigT, Connection
from openetl_dagster.core.query import Part, Query, RawRows
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.errors import AdapterError, invalid_config

if TYPE_CHECKING:
    from openetl_dagster.core.partitions import Window


@dataclass(frozen=True)
class TableSchema:
    schema: pa.Schema
    primary_key: tuple[str, ...] = ()


@dataclass(frozen=True)
class Changes:
    # The files, or the like, that are new or have changed.
    origins: list[str]
    # JSON data, which `narrow` is given next time.
    position: Any


@dataclass(frozen=True)
class Ask:
    """What a run wants of `Source.follow`. Fields, filters, limit and `cdc` are in the source's connection."""

    table: str
    # What the last committed Delta gave. None asks for all rows.
    position: Any = None
    # The columns of that sync, which rows that are fetched now may lack.
    known: pa.Schema | None = None
    # A backfill needs at least the rows of this window. It moves no position.
    window: "Window | None" = None
    full_refresh: bool = False
    dry_run: bool = False


@dataclass(frozen=True)
class Delta:
    """What the source holds after `follow`."""

    # JSON data. It commits with the rows.
    position: Any = None
    # Whether it holds every row, and not only those that changed.
    is_whole: bool = True
    # Whether the target's other rows are gone at the source, and must go. With `range`, only those within it.
    prunes: bool = False
    range: Filter | None = None
    # Whether there is neither a row nor a delete, so that only the position is saved.
    is_empty: bool = False
    # Whether it may hold rows that earlier syncs gave, which an append must then leave out.
    repeats: bool = True
    # The column that grows when a row changes.
    version: str | None = None
    # The time since which it has every change.
    since: datetime | None = None
    # Whether a limit leaves new rows for the next sync. With `cdc`, keeping to the limit is the source's job.
    has_more: bool = False
    # How far the position has come, for people.
    watermark: str | None = None
    # What cut the fetch short. The rows and the position commit, and then the run fails with it.
    failure: AdapterError | None = None


class Source(ABC, Generic[ConfigT]):
    """Connects when made, and disconnects in `close`. Raises only AdapterError."""

    def __init__(self, connection: Connection[ConfigT]) -> None:
        self.connection = connection
        self.config = connection.config
        # What is pushed here is closed with the source.
        self.resources = ExitStack()
        # Takes the error about a row that cannot be read, which is then left out. With none, raise it.
        self.refuse: Callable[[AdapterError], None] | None = None
        # Tells the user, as about values that had to become NULL.
        self.warn: Callable[[str], None] = lambda message: None
        # While set, the engine filters, sorts and limits even for an adapter that declares `pushdown`.
        self.is_spooled = False
        # Whether the target lets a later row go over an earlier one, although `narrow` is asked for origins.
        self.later_rows_win = False
        # The position that the target's rows were loaded up to, even if it is void. Set before `narrow`.
        self.loaded: Any = None

    def close(self) -> None:
        self.resources.close()

    def check(self) -> None:
        """Raise if the source cannot be reached."""
        self.list_tables()

    @abstractmethod
    def list_tables(self) -> list[str]:
        """What a wildcard can match."""

    @abstractmethod
    def describe(self, table: str) -> TableSchema:
        """Columns and key."""

    def find(self, table: str) -> None:
        """Raise if the table is not there. Called before the target is touched."""
        self.describe(table)

    def keep_text(self, columns: Collection[str]) -> None:
        """Guess no type for these columns, so that their values keep their spelling. Called before `describe`."""
        return

    def snapshot(self, query: Query) -> TableSchema:
        """Fix the moment that all later reads see, where the source can. They give exactly this shape's types."""
        return self.describe(query.table)

    @abstractmethod
    def read(self, query: Query) -> Batches:
        """Stream the query's fields, in its order of fields.

        Unless the adapter declares `pushdown`, the query has no filter, sort or limit.
        """

    def read_raw(self, query: Query) -> RawRows | None:
        return None

    def estimate_rows(self, query: Query) -> int | None:
        """For the progress bar. Must be cheap."""
        return None

    def holds(self, table: str, identity: str) -> bool:
        """Whether writing the target of that identity would change what this source reads."""
        return False

    # Incremental sync. A source has either `maximum` or, if it declares `own_cursor`, `narrow`.

    def maximum(self, query: Query) -> str | None:
        """The highest finite value of the query's one field, as text."""
        raise invalid_config("This source cannot follow a tracking column.")

    def definition(self, table: str) -> dict[str, str]:
        """Marks that change when DDL may have changed values, which moves no tracking column.

        A mark is filed under its column's name, or under "" if it is about the whole table.
        Called after `describe`, unless the source is schemaless.
        """
        return {}

    def narrow(self, position: Any, *, with_origin: bool) -> Changes:
        """From now on hold only what is new since `position`, with an ORIGIN column if asked."""
        raise invalid_config("This source has no cursor of its own. Set cdc.tracking_column.")

    def count_missing(self, position: Any) -> int:
        """How many files that were loaded up to `position` are gone. Called before `narrow`."""
        return 0

    # A source that declares `follows`, and one with `cdc.method: log`, has the next two in their place.

    def follow(self, ask: Ask) -> Delta:
        """Fetch, usually into a ChangeSet. From now on `describe` and `read` give just that, with no key twice."""
        raise invalid_config("This source cannot follow changes.")

    def deleted(self, query: Query) -> Batches:
        """The query's fields of the rows that `follow` found deleted. Only the key need hold values."""
        yield from ()

    # A source that declares `schemaless` has the next three, so that a sync surveys only the rows that it reads.

    def surveyed(self, table: str) -> Any:
        """JSON data that holds all that `describe` has found out."""
        return None

    def recall(self, table: str, survey: Any) -> None:
        """Describe the table from what `surveyed` once gave, without looking at rows. None forgets it."""
        return

    def survey(self, table: str, within: Filter | None) -> None:
        """Add the columns and types of these rows to what was recalled."""
        return

    def clock(self) -> datetime:
        """No row that is yet to be written will be stamped earlier."""
        return datetime.now(UTC)

    def open_writers(self, among: list[str] | None = None) -> list[str]:
        """Transactions that have written and not yet ended."""
        return []

    def is_current(self) -> bool:
        """Whether a read is sure to give each row's latest version, unlike a replica's or a late file's."""
        return False

    def shows_present_rows(self, table: str, keys: Sequence[str], cursor: str) -> bool:
        """Whether a key's newest row in a sync's range is the key as it stands now, though it is no primary key."""
        return False

    def may_track(self, table: str, column: str) -> bool:
        """Whether `discover` may offer this column for `cdc.tracking_column`."""
        return True

    def probe(self, table: str) -> str:
        """A cheap text that changes whenever the table's rows do."""
        if (version := self.version(table)) is None:
            raise invalid_config("This source cannot be watched by a sensor. Use a schedule.")
        return version

    # Resuming. A source has `split` and `is_unchanged`, or `version`, or else its loads start over.

    def split(self, query: Query, rows: int) -> list[Part]:
        """Parts of about that many rows, which together hold the query's rows. Their ids seldom change."""
        return []

    def is_unchanged(self, query: Query, rows: int) -> bool:
        """Whether the query's part still has just the `rows` rows that it had when it was stamped."""
        return False

    # A source that declares `parallel` has `split` and the next two.

    def twin(self) -> Self:
        """Another connection, for one thread to read parts over. Call this after `snapshot`."""
        raise invalid_config("This source cannot be read in parallel.")

    def sees(self, query: Query) -> bool:
        """Whether this twin has the rows of the query's part just as the snapshot does."""
        return True

    def version(self, table: str) -> str | None:
        """The same only while reads give the same rows in the same order."""
        return None
