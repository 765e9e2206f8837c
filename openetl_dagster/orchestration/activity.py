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
        host, _, pid = run.tags.get(PROCESS_TAG, "").rpartition(":")
        if host == socket.gethostname() and not run.parent_run_id and not _is_alive(int(pid)):
            instance.report_run_failed(run, "Its process was killed. The target is as its last commit left it.")
        else:
            runs.append(run)
    return runs


def is_busy(instance: dg.DagsterInstance, job_name: str, keys: set[dg.AssetKey]) -> bool:
    for run in unfinished_runs(instance):
        concerns = run.job_name == job_name or keys & set(run.asset_selection or ())
        if concerns and (run.status == dg.DagsterRunStatus.QUEUED or not is_silent(instance, run)):
            return True
    return False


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
