"""Lets the UI's Terminate reach a run that `openetl run` executes itself."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import dagster as dg

from openetl_dagster.orchestration.monitoring.activity import is_command_run

POLL_SECONDS = 1.0
TERMINATED = (dg.DagsterRunStatus.CANCELING, dg.DagsterRunStatus.CANCELED)


class LocalLauncher(dg.DefaultRunLauncher):
    """Dagster's own says that it cannot terminate a run that it did not launch."""

    def terminate(self, run_id: str) -> bool:
        return terminate_command_run(self._instance, run_id) or super().terminate(run_id)  # type: ignore[no-untyped-call]


def terminate_command_run(instance: dg.DagsterInstance, run_id: str) -> bool:
    """False for any other run. The command sees the new status, and stops itself."""
    run = instance.get_run_by_id(run_id)
    if run is None or run.is_finished or not is_command_run(run):
        return False
    instance.report_run_canceling(run)
    return True


@contextmanager
def interrupt_when_terminated(instance: dg.DagsterInstance, run_id: str) -> Iterator[None]:
    done = threading.Event()

    def watch() -> None:
        while not done.wait(POLL_SECONDS):
            # If Dagster's storage is busy or away, the next look will do.
            with suppress(Exception):
                if (run := instance.get_run_by_id(run_id)) and run.status in TERMINATED:
                    _interrupt_main_thread()
                    return

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _interrupt_main_thread() -> None:
    # Only a signal to that very thread ends a blocking call in it. Windows has none.
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    else:
        signal.raise_signal(signal.SIGINT)
