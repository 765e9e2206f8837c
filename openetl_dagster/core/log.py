"""Following a database's log.

The log is asked only which rows have changed. Those are then read from the table, in one snapshot that the log was
read up to. So every sync leaves the target as the source was at one moment, and its values and filters are those of
any other read.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

import orjson

from openetl_dagster.config.vault import Vault
from openetl_dagster.core.adapter import WILDCARD, ConfigT, Connection
from openetl_dagster.core.fingerprints import fingerprint, server_of
from openetl_dagster.core.plan import Plan
from openetl_dagster.core.query import Query
from openetl_dagster.core.source import Ask, Delta, Source
from openetl_dagster.core.state import Stored, TableState
from openetl_dagster.engine.sync.state import Verdict, opened_target, state_of
from openetl_dagster.runtime.observer import Observer
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.columns import find_column
from openetl_dagster.types.errors import AdapterError, ErrorCode, invalid_config

# A place in a log, as JSON data that means something only to its reader.
LogOffset = dict[str, Any]
# What a log's reader has open beside the source's own connections.
LOG_CONNECTIONS = 2
_TABLE_KEYS = {"table", "index"}


class LogPosition(Stored):
    method: Literal["log"] = "log"
    time: datetime
    # For people.
    place: str
    mark: LogOffset

    @classmethod
    def of(cls, data: Any) -> "LogPosition | None":
        """None for the position of another kind of sync."""
        if not (isinstance(data, dict) and data.get("method") == "log"):
            return None
        return cls.parse(orjson.dumps(data), "The log position")


class RunScope(ExitStack):
    """What the tables of one run share. Closing it ends the run."""

    def __init__(self) -> None:
        super().__init__()
        self.kept: dict[str, Any] = {}


@dataclass(frozen=True)
class LogConsumer:
    """Who reads the log."""

    # The same for the tables that one pipeline writes to one target.
    name: str = ""
    run: RunScope | None = None
    # The table's last position, even if a full refresh or a changed pipeline has made it void.
    last: LogPosition | None = None
    observer: Observer = field(default_factory=Observer)
    # Tells apart the targets that have one name, such as two files in one folder. Empty where it is not known.
    target: str = ""


class Log(ABC):
    """A database's log, as far as it concerns one table."""

    def __init__(self, source: "LogSource[Any]", table: str) -> None:
        self.source, self.table, self.consumer = source, table, source.consumer
        # What `followed_key` gave inside the snapshot.
        self.key: tuple[str, ...] = ()
        # Whether the log cannot stand for what has happened, so that the whole table is compared.
        self.is_whole = False

    def reread(self, reason: str) -> None:
        if not self.is_whole:
            self.consumer.observer.info(f'All rows of "{self.table}" are read again, since {reason}.')
        self.is_whole = True

    def followed_key(self) -> tuple[str, ...]:
        """The source's columns by which the target's rows are found. Empty if there are none."""
        pipeline, shape = self.source.connection.pipeline, self.source.describe(self.table)
        assert pipeline is not None
        source, target = pipeline.source, pipeline.target
        # After steps, the target's fields may have other names.
        lists = [
            names for names in (source.fields, () if source.transform or target.transform else target.fields) if names
        ]
        if shape.primary_key and all(find_column(names, key) for names in lists for key in shape.primary_key):
            return shape.primary_key
        stated = [find_column(shape.schema.names, key) for key in (target.upsert.keys if target.upsert else ())]
        return tuple(filter(None, stated)) if all(stated) else ()

    @abstractmethod
    def server_problems(self) -> Iterator[str]:
        """Missing settings and privileges, each with the statement that fixes it."""

    @abstractmethod
    def table_problems(self) -> Iterator[str]: ...

    @abstractmethod
    def catch_up(self, since: LogOffset | None, *, dry_run: bool) -> LogOffset:
        """Fix the source's snapshot, and find what has changed up to it. Later changes all lie after the new mark."""

    @abstractmethod
    def place(self, mark: LogOffset) -> str: ...

    @property
    @abstractmethod
    def count(self) -> int:
        """At least the number of changed rows."""

    @abstractmethod
    def deleted(self, query: Query) -> Batches: ...

    @abstractmethod
    def lag(self, mark: LogOffset) -> int | None:
        """The bytes of log that are yet to be read, if the server tells. Raises if some of them are gone."""

    @abstractmethod
    def probe(self) -> str:
        """Changes with new entries about the table, and now and then without, so that a quiet table keeps up."""

    def protect_source(self) -> None:
        """Undoes any setup of ours that has come to harm the source. Called when a sync is refused."""
        return

    # A server that keeps its log until it is told otherwise has the next two.

    def acknowledge(self, mark: LogOffset) -> None:
        return

    def release(self) -> None:
        return


class LogSource(Source[ConfigT]):
    consumer = LogConsumer()
    keeps_log = False
    # After `follow`.
    log: Log | None = None

    @abstractmethod
    def open_log(self, table: str) -> Log: ...

    def leftovers(self, pipelines: Collection[str]) -> list[str]:
        """A warning for each log that the server keeps for none of these pipelines."""
        return []

    @property
    def reads_log(self) -> bool:
        pipeline = self.connection.pipeline
        return bool(pipeline and pipeline.cdc and pipeline.cdc.method == "log")

    def follow(self, ask: Ask) -> Delta:
        if ask.window:
            # Whatever changes after a backfill is in the log.
            return Delta()
        log, since, now = self.open_log(ask.table), LogPosition.of(ask.position), datetime.now(UTC)
        problems = [*log.server_problems(), *log.table_problems()]
        if problems and not ask.dry_run:
            log.protect_source()
        _refuse(problems)
        log.is_whole = since is None
        mark = log.catch_up(since.mark if since else None, dry_run=ask.dry_run)
        self.log = log
        return Delta(
            LogPosition(time=now, place=log.place(mark), mark=mark).model_dump(mode="json"),
            is_whole=log.is_whole,
            prunes=log.is_whole,
            is_empty=not log.is_whole and not log.count,
            since=since.time if since and not log.is_whole else None,
        )

    def deleted(self, query: Query) -> Batches:
        if self.log is None or self.log.is_whole:
            return
        for name in (name for name in query.fields if name not in self.log.key):
            raise invalid_config(
                f'The target\'s key is made from "{name}", but the log names rows by ({", ".join(self.log.key)}). '
                "Let those columns reach the target, at most under another name."
            )
        yield from self.log.deleted(query)


def _refuse(problems: list[str]) -> None:
    if problems:
        raise invalid_config("\n- ".join(["The log cannot be followed yet.", *dict.fromkeys(problems)]))


def lost(what: str) -> AdapterError:
    return AdapterError(
        f"{what}, so the changes since the last sync are unknown. Run with --full-refresh to copy the table again.",
        ErrorCode.DOWNLOAD_FAILED,
    )


def position_of(state: TableState | None) -> LogPosition | None:
    return LogPosition.of(state.progress.position) if state and state.progress else None


def consumer_of(
    plan: Plan, target: Connection[Any], state: TableState | None, observer: Observer, run: RunScope | None = None
) -> LogConsumer:
    server = server_of(target.credentials) if target.credentials else target.directory
    name = fingerprint(plan.pipeline.id, plan.target.adapter.id, server, getattr(target.config, "schema_", None))
    overridden = {
        key for one in plan.pipeline.overrides.values() for key in (one.get("target") or {}).get("config") or ()
    }
    # The tables of a pipeline share their log even where overrides send them to different places.
    if overridden - _TABLE_KEYS:
        return LogConsumer(name, run, position_of(state), observer)
    place = plan.target.config.place(target.directory, "{table}", "upload")
    return LogConsumer(name, run, position_of(state), observer, fingerprint(place))


@contextmanager
def opened_log(plan: Plan, connection: Connection[Any], consumer: LogConsumer) -> Iterator[Log]:
    with closing(plan.source.adapter.open_source(connection)) as source:
        assert isinstance(source, LogSource)
        source.consumer = consumer
        yield source.open_log(plan.source.table)


def settle(plan: Plan, connection: Connection[Any], consumer: LogConsumer, committed: TableState | None) -> None:
    """Tells the source what the target has committed. If that fails, the next sync makes up for it."""
    position = position_of(committed)
    if not (position or consumer.last):
        return
    try:
        with opened_log(plan, connection, consumer) as log:
            if position:
                log.acknowledge(position.mark)
            else:
                log.release()
    except AdapterError as error:
        consumer.observer.warning(f"The rows are loaded, but the source still keeps their log. {error.message}")


def abandon(plan: Plan, connection: Connection[Any], consumer: LogConsumer) -> None:
    """After a failed sync. The next try of a first sync reads the whole table, so it needs no log that is kept now."""
    if plan.reads_log and consumer.last is None:
        # What stays is named by `test-connection`, and the sync's own error matters more.
        with suppress(AdapterError), opened_log(plan, connection, consumer) as log:
            log.release()


def release(plan: Plan, connection: Connection[Any], consumer: LogConsumer) -> None:
    try:
        with opened_log(plan, connection, consumer) as log:
            log.release()
    except AdapterError as error:
        message = f"{plan.label} is reset, but the source may still keep its log. {error.message} Then reset it again."
        raise AdapterError(message, error.code) from None


def check_readiness(plans: list[Plan], vault: Vault) -> None:
    """Names all that is missing on the source of these tables."""
    problems: list[str] = []
    for plan in plans:
        consumer = consumer_of(plan, plan.target.connection(vault), None, Observer())
        with opened_log(plan, plan.source.connection(vault), consumer) as log:
            problems += log.server_problems()
            try:
                problems += log.table_problems() if WILDCARD not in log.table else ()
            except AdapterError as error:
                problems.append(error.message)
    _refuse(problems)


def check_lag(plan: Plan, source: Connection[Any], target: Connection[Any], observer: Observer) -> Verdict | None:
    """None before the first sync."""
    with opened_target(plan, target, observer) as opened:
        consumer = consumer_of(plan, target, state_of(plan, opened), observer)
    if (position := consumer.last) is None:
        return None
    with opened_log(plan, source, consumer) as log:
        try:
            size = log.lag(position.mark)
        except AdapterError as error:
            if error.retryable:
                raise
            return Verdict(False, error.message)
    limit = plan.pipeline.checks.log_lag_mb
    if size is None:
        return Verdict(True, f"The log still reaches back to the last sync, at {position.place}.")
    passed = size <= limit * 2**20
    advice = "" if passed else " Sync every table of the pipeline, or drop one with `openetl state reset --table`."
    return Verdict(passed, f"{size / 2**20:,.1f} MB of log are yet to be read, and {limit:,} MB may be.{advice}")
