"""Runs on Celery workers: the app that a worker serves, and a launcher that notifications when one has died."""

import os
from collections import Counter
from typing import ClassVar

import dagster as dg
from dagster._core.launcher import CheckRunHealthResult, WorkerStatus
from dagster_celery.launcher import CeleryRunLauncher
from dagster_celery.make_app import make_app
from dagster_celery.tags import DAGSTER_CELERY_TASK_ID_TAG
from dagster_celery.tasks import create_execute_job_task

from openetl_dagster.orchestration.launcher import terminate_command_run
from openetl_dagster.orchestration.monitoring.activity import is_silent

_BROKER = os.environ.get("OPENETL_BROKER_URL")
_PATIENCE_SECONDS = 3
# One silence may be a hiccup of the broker.
_SILENCES = 2

app = make_app({"broker": _BROKER, "backend": _BROKER})  # type: ignore[no-untyped-call]
app.conf.update(
    # A busy worker must not hold a run that an idle one could start.
    worker_disable_prefetch=True,
    worker_prefetch_multiplier=1,
    # Each run then loads the configuration anew, and gives its memory back.
    worker_max_tasks_per_child=1,
    worker_redirect_stdouts=False,
    broker_connection_max_retries=None,
)
create_execute_job_task(app)


class WorkerLauncher(CeleryRunLauncher):
    """Dagster's own goes by the task's stored status, which stays STARTED for ever when a worker's machine dies."""

    _silences: ClassVar[Counter[str]] = Counter()

    @property
    def supports_resume_run(self) -> bool:
        return False

    def check_run_worker_health(self, run: dg.DagsterRun) -> CheckRunHealthResult:
        # A run with no task is one that `openetl run` executes itself. Dead, it would keep a place in the queue.
        task = run.tags.get(DAGSTER_CELERY_TASK_ID_TAG)
        if self._is_running(task) if task else not is_silent(self._instance, run):
            del self._silences[run.run_id]
            return CheckRunHealthResult(WorkerStatus.RUNNING)
        self._silences[run.run_id] += 1
        if self._silences[run.run_id] < _SILENCES:
            return CheckRunHealthResult(WorkerStatus.RUNNING)
        del self._silences[run.run_id]
        return CheckRunHealthResult(WorkerStatus.NOT_FOUND, "No worker has this run any more.")

    def terminate(self, run_id: str) -> bool:
        run = self._instance.get_run_by_id(run_id)
        if run is None or run.is_finished or DAGSTER_CELERY_TASK_ID_TAG not in run.tags:
            return terminate_command_run(self._instance, run_id)
        # Without this, the run would count as failed, and be retried.
        self._instance.report_run_canceling(run)
        return super().terminate(run_id)

    def _is_running(self, task: str) -> bool:
        worker = self.celery.AsyncResult(task).info
        # A broker that has restarted no longer knows the worker, so then all are asked.
        names = [worker["hostname"]] if isinstance(worker, dict) and "hostname" in worker else None
        replies = self.celery.control.inspect(names, timeout=_PATIENCE_SECONDS, limit=names and 1).query_task(task)
        return any(task in tasks for tasks in (replies or {}).values())
