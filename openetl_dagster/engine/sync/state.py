"""Looking at a target between syncs: its state, its health, and clearing what it remembers."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.plan import Plan
from openetl_dagster.core.state import VALID_FROM, VALID_TO, Progress, TableState
from openetl_dagster.core.target import Target
from openetl_dagster.engine.load.checkpoints import CheckpointStore
from openetl_dagster.runtime.connections.pool import within_caps
from openetl_dagster.runtime.locks import lock_files, wait_for
from openetl_dagster.runtime.observer import Observer


@dataclass(frozen=True)
class Verdict:
    passed: bool
    description: str


@contextmanager
def opened_target(plan: Plan, connection: Connection[Any], observer: Observer) -> Iterator[Target[Any]]:
    with (
        within_caps([(connection, 1)], observer),
        lock_files(plan.target.local_files, observer),
        closing(plan.target.adapter.open_target(connection)) as target,
    ):
        yield target


def state_of(plan: Plan, target: Target[Any]) -> TableState | None:
    return target.status(plan.target.table).states.get(plan.pipeline.id)


def describe_state(plan: Plan, target: Target[Any], observer: Observer) -> dict[str, Any]:
    state, checkpoint = state_of(plan, target), CheckpointStore(plan, target, observer).load()
    progress = (state and state.progress) or Progress()
    return {
        "key": plan.label,
        "target": plan.target.place,
        "mode": state and state.mode,
        "synced_at": state and state.synced_at,
        "watermark": progress.watermark,
        "pending_watermark": progress.pending and progress.pending.watermark,
        "checkpoint_rows": checkpoint and sum(part.staged for part in checkpoint.parts.values()),
    }


def reset_state(plan: Plan, target: Target[Any], observer: Observer, *, take_over: bool) -> None:
    """The rows stay, and so does the table's ownership."""
    table, pipeline = plan.target.table, plan.pipeline.id
    wait_for(lambda: target.try_lock(table), plan.target.place, observer)
    status = target.status(table)
    states = dict(status.states)
    if take_over and states:
        inherited = states.get(pipeline) or next(iter(states.values()))
        states = {pipeline: inherited.model_copy(update={"pipeline": pipeline, "created": status.owned})}
    if (state := states.get(pipeline)) and state.progress:
        # With no fingerprint a position is void, but its list of files still guards the rows of those that are gone.
        files = state.progress.position if plan.source.adapter.capabilities.own_cursor else None
        void = Progress(identity=state.progress.identity, position=files)
        states[pipeline] = state.model_copy(update={"progress": void})
    if states:
        target.save_states(table, states)
    for name in {pipeline, *(status.states.keys() - states.keys())}:
        target.discard_stage(table, name)
    CheckpointStore(plan, target, observer).hint(None)


def mark_finished(plan: Plan, target: Target[Any], observer: Observer) -> None:
    """Forgets which run wrote last, for a caller that has no record of how its runs ended."""
    wait_for(lambda: target.try_lock(plan.target.table), plan.target.place, observer)
    states = target.status(plan.target.table).states
    if state := states.get(plan.pipeline.id):
        target.save_states(plan.target.table, {**states, state.pipeline: state.model_copy(update={"load_id": ""})})


def check_keys(plan: Plan, target: Target[Any], state: TableState | None) -> Verdict | None:
    """None where there is no key to check."""
    if state is None or not state.keys:
        return None
    # In a history, no two versions of a row are open or end together.
    keys = [VALID_TO if name == VALID_FROM else name for name in state.keys]
    repeated, key = target.repeated_keys(plan.target.table, keys), ", ".join(keys)
    return Verdict(not repeated, f"{repeated:,} values of ({key}) are in {plan.target.place} more than once.")


def freshness_limit(plan: Plan) -> timedelta | None:
    pipeline = plan.pipeline
    return pipeline.checks.freshness or (pipeline.schedule and 2 * pipeline.schedule.longest_gap()) or None


def check_freshness(plan: Plan, state: TableState | None) -> Verdict:
    limits = {
        "The last sync": (freshness_limit(plan), state and state.synced_at),
        "The newest row": (plan.pipeline.checks.newest_row, state and state.progress and state.progress.newest),
    }
    passed, sentences = True, []
    for what, (limit, moment) in limits.items():
        if limit and isinstance(moment, str):
            age = timedelta(seconds=int((datetime.now(UTC) - datetime.fromisoformat(moment)).total_seconds()))
            passed &= age <= limit
            sentences.append(f"{what} is {age} old, and may be {limit}.")
        elif limit:
            passed = False
            sentences.append(f"{what} has no time yet.")
    return Verdict(passed, " ".join(sentences))
