"""Which runs are really under way. One that was killed stays "started" in Dagster's storage, so that alone won't do."""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import dagster as dg

PROCESS_TAG = "openetl/process"
HEARTBEAT_SECONDS = 60
_UNFINISHED = [
    dg.DagsterRunStatus.QUEUED,
    dg.DagsterRunStatus.NOT_STARTED,
    dg.DagsterRunStatus.STARTING,
    dg.DagsterRunStatus.STARTED,
    dg.DagsterRunStatus.CANCELING,
]


def this_process() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


def is_command_run(run: dg.DagsterRun) -> bool:
    """Whether `openetl run` executes it. A copy that the UI launches has the same tags, but also a code origin."""
    return PROCESS_TAG in run.tags and run.job_code_origin is None and not run.parent_run_id


@contextmanager
def heartbeat(log: dg.DagsterLogManager) -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            log.debug("Still running.")

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def unfinished_runs(instance: dg.DagsterInstance) -> list[dg.DagsterRun]:
    """Marks those as failed whose `openetl run` on this machine is gone."""
    runs = []
    for run in instance.get_runs(dg.RunsFilter(statuses=_UNFINISHED)):
        if _was_killed(run):
            instance.report_run_failed(run, "Its process was killed. The target is as its last commit left it.")
        else:
            runs.append(run)
    return runs


def live_runs(instance: dg.DagsterInstance, job_name: str, keys: set[dg.AssetKey]) -> Iterator[dg.DagsterRun]:
    """The runs of this job, or of one of these assets, that are queued or under way."""
    for run in unfinished_runs(instance):
        concerns = run.job_name == job_name or keys & set(run.asset_selection or ())
        if concerns and (run.status == dg.DagsterRunStatus.QUEUED or not is_silent(instance, run)):
            yield run


def has_failed(instance: dg.DagsterInstance, run_id: str) -> bool:
    """Whether that run failed, was terminated or is dead, and no retry or re-execution of it has succeeded."""
    if (run := instance.get_run_by_id(run_id)) is None or run.is_success:
        return False
    if not (run.is_finished or _was_killed(run) or is_silent(instance, run)):
        return False
    _, group = instance.get_run_group(run_id) or (run_id, [])
    return not any(one.is_success for one in group)


def _was_killed(run: dg.DagsterRun) -> bool:
    host, _, pid = run.tags.get(PROCESS_TAG, "").rpartition(":")
    return is_command_run(run) and host == socket.gethostname() and not _is_alive(int(pid))


def is_silent(instance: dg.DagsterInstance, run: dg.DagsterRun) -> bool:
    latest = instance.get_records_for_run(run.run_id, limit=1, ascending=False).records
    return bool(latest) and time.time() - latest[0].timestamp >= 3 * HEARTBEAT_SECONDS


def _is_alive(pid: int) -> bool:
    if os.name != "posix":
        return True
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True
