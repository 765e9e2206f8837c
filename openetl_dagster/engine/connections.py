"""Opens sources and targets, within their credentials' connection caps and with their local files locked."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.log import LOG_CONNECTIONS
from openetl_dagster.core.plan import Plan, Side
from openetl_dagster.core.source import Source
from openetl_dagster.core.state import TableState
from openetl_dagster.core.target import TableStatus, Target
from openetl_dagster.runtime.locks import lock_files
from openetl_dagster.runtime.observer import Observer
from openetl_dagster.runtime.pool import SOURCE_CONNECTIONS, within_caps


@contextmanager
def opened_source(
    side: Side[Any], connection: Connection[Any], observer: Observer, count: int = 1
) -> Iterator[Source[Any]]:
    """`count` is the most connections that it will have open at once."""
    with (
        within_caps([(connection, count)], observer),
        lock_files(side.local_files, observer),
        closing(side.adapter.open_source(connection)) as source,
    ):
        yield source


@contextmanager
def opened_target(plan: Plan, connection: Connection[Any], observer: Observer) -> Iterator[Target[Any]]:
    with (
        within_caps([(connection, 1)], observer),
        lock_files(plan.target.local_files, observer),
        closing(plan.target.adapter.open_target(connection)) as target,
    ):
        yield target


def source_connections(plan: Plan, sessions: int = 1) -> int:
    """The most connections that a read of the plan's source has open at once."""
    return SOURCE_CONNECTIONS * sessions + LOG_CONNECTIONS * plan.reads_log


def status_of(plan: Plan, target: Target[Any]) -> TableStatus:
    return target.inspect([plan.target.table])[plan.target.table]


def state_of(plan: Plan, target: Target[Any]) -> TableState | None:
    return status_of(plan, target).states.get(plan.pipeline.id)


def rejects_of(plan: Plan, target: Target[Any]) -> Mapping[str, str]:
    return target.state_store(plan.target.table).rejects(plan.pipeline.id)
