"""The IO manager that loads a pipeline's target, and hands its tables to downstream assets."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, replace
from functools import partial
from logging import getLogger
from typing import Any

import dagster as dg
import pyarrow as pa
from pydantic import Field, PrivateAttr

from openetl_dagster.config.vault import Vault
from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.log import RunScope
from openetl_dagster.core.partitions import Partitioning, Window
from openetl_dagster.core.plan import Plan
from openetl_dagster.core.query import Query
from openetl_dagster.engine.checks import Verdict
from openetl_dagster.engine.connections import opened_target
from openetl_dagster.engine.extract.read_back import read_table
from openetl_dagster.engine.request import SyncRequest
from openetl_dagster.engine.sync.result import Result
from openetl_dagster.engine.sync.run import Sync
from openetl_dagster.orchestration.activity import heartbeat
from openetl_dagster.orchestration.runtime import StepObserver, as_failure, runtime
from openetl_dagster.orchestration.tables import checks
from openetl_dagster.orchestration.tables.metadata import result_metadata
from openetl_dagster.orchestration.tables.partitions import covered_keys, partitions_def, window_of
from openetl_dagster.orchestration.tables.resources import Extraction, connect
from openetl_dagster.runtime.events import Metrics
from openetl_dagster.runtime.observer import Observer
from openetl_dagster.runtime.pool import pooling
from openetl_dagster.runtime.webhooks import Notifications
from openetl_dagster.types.casting import cast_batch
from openetl_dagster.types.columns import require_column
from openetl_dagster.types.errors import AdapterError, ErrorCode, invalid_config
from openetl_dagster.types.frames import to_pandas, to_polars


class OpenETLIOManager(dg.ConfigurableIOManager):
    """Writes rows and state to the target in one commit. Reads tables back as pandas, Polars or Arrow."""

    project: str = Field(description="The configuration that holds the pipeline.")
    _vault: Vault = PrivateAttr()
    _instance: dg.DagsterInstance | None = PrivateAttr(None)
    _notifications: Notifications = PrivateAttr(default_factory=Notifications)
    _resources: ExitStack = PrivateAttr(default_factory=ExitStack)
    _scope: RunScope | None = PrivateAttr(None)
    _is_unreachable: bool = PrivateAttr(False)
    _validated: dict[tuple[str, str], Verdict] = PrivateAttr(default_factory=dict)

    def setup_for_execution(self, context: dg.InitResourceContext) -> None:
        self._vault = runtime(self.project).project.open_vault()
        self._instance = context.instance
        self._notifications = Notifications(context.run.run_id if context.run else None)
        self._resources = ExitStack()
        self._resources.enter_context(pooling())
        self._scope = self._resources.enter_context(RunScope())

    def teardown_after_execution(self, context: dg.InitResourceContext) -> None:
        self._resources.close()
        self._notifications.send(StepObserver(context.log or getLogger(__name__), runtime(self.project).listener))

    @contextmanager
    def notifying_on_failure(self, plan: Plan) -> Iterator[None]:
        """Queues a failure for the webhooks, which are sent when the run ends."""
        try:
            yield
        except dg.Failure as failure:
            message, code = str(failure.description).removeprefix(f"{plan.label}: "), failure.metadata["code"].value
            self._notifications.add(plan.pipeline, "error", plan.label, message, code=code)
            raise

    def handle_output(self, context: dg.OutputContext, obj: Extraction) -> None:
        with self.notifying_on_failure(plan := obj.plan):
            result = self.sync(obj, context.log)
        notify = partial(self._notifications.add, plan.pipeline)
        notify("complete", plan.label, f"Loaded {result.metrics.loaded_count:,} rows.", **result.metrics.to_json())
        if changes := result.outcome and result.outcome.changes:
            notify("schema_change", plan.label, f"{'; '.join(changes)}.", table=plan.name, changes=changes)
        context.add_output_metadata(result_metadata(plan, result, obj.upstream))
        if (definition := partitions_def(plan.pipeline)) and result.covers:
            own = context.asset_partition_keys if context.has_asset_partitions else []
            for key in covered_keys(definition, *result.covers):
                if key not in own:
                    context.log_event(dg.AssetMaterialization(context.asset_key, "Covered by a sync.", partition=key))

    def sync(self, extraction: Extraction, log: dg.DagsterLogManager) -> Result:
        plan, listener = extraction.plan, runtime(self.project).listener
        if self._is_unreachable:
            # The last table used up its retries. The other tables need not wait as long for the same server.
            once = plan.pipeline.error_handling.model_copy(update={"max_retries": 0})
            plan = replace(plan, pipeline=plan.pipeline.model_copy(update={"error_handling": once}))
        listener.started(plan)
        with as_failure(plan, listener.finished), heartbeat(log):
            target = connect(plan.target, self._vault)
            request, policies = extraction.request, []

            def run(request: SyncRequest) -> Result:
                sync = Sync(plan, extraction.connection, target, StepObserver(log, listener), request, self._scope)
                try:
                    return sync.run()
                finally:
                    policies.append(sync.table.policy)

            try:
                result = run(replace(request, window=None) if extraction.also_syncs else request)
                if extraction.also_syncs and not result.is_whole:
                    result = _combined(result, run(request))
            except AdapterError as error:
                self._is_unreachable = error.code in (ErrorCode.CONNECTION_FAILED, ErrorCode.TIMEOUT)
                # A step that fails can yield no check result, so this result goes straight to the instance.
                if self._instance and policies and not (verdict := checks.validation_verdict(*policies)).passed:
                    event = checks.evaluation(plan, checks.VALIDATION, verdict, is_error=True)
                    self._instance.report_runless_asset_event(event)
                raise
        self._is_unreachable = False
        self._validated[plan.key] = checks.validation_verdict(*policies)
        listener.finished(plan, result)
        return result

    def check(self, key: dg.AssetKey, names: list[str], log: dg.DagsterLogManager) -> Iterator[dg.AssetCheckResult]:
        loaded = runtime(self.project)
        plan = loaded.plan(key)
        with self.notifying_on_failure(plan), as_failure(plan, loaded.listener.finished), heartbeat(log):
            verdicts = checks.evaluate(plan, self._vault, names, StepObserver(log, loaded.listener))
        if checks.VALIDATION in names and plan.key in self._validated:
            verdicts[checks.VALIDATION] = self._validated[plan.key]
        for name, verdict in verdicts.items():
            is_error = name in checks.ERROR_CHECKS
            loaded.listener.checked(plan, name, verdict, is_error=is_error)
            if not verdict.passed:
                self._notifications.add(plan.pipeline, "check_failed", plan.label, verdict.description, check=name)
            yield dg.AssetCheckResult(
                asset_key=key,
                check_name=name,
                passed=verdict.passed,
                description=verdict.description,
                severity=dg.AssetCheckSeverity.ERROR if is_error else dg.AssetCheckSeverity.WARN,
            )
        if failed := [name for name in checks.ERROR_CHECKS if name in verdicts and not verdicts[name].passed]:
            # Dagster would end the run green, although the target is known to be wrong.
            reasons = " ".join(f"check {name} failed. {verdicts[name].description}" for name in failed)
            raise dg.Failure(f"{plan.label}: {reasons}", allow_retries=False)

    def load_input(self, context: dg.InputContext) -> Any:
        plan, window = runtime(self.project).plan(context.asset_key), None
        if (definition := partitions_def(plan.pipeline)) and context.has_partition_key and context.has_asset_partitions:
            window = window_of(definition, context.asset_partition_key_range)
        columns = (context.definition_metadata or {}).get("columns", ())
        with as_failure(plan):
            connection = connect(plan.target, self._vault)
            return load_frame(plan, connection, context.dagster_type.typing_type, columns, window)


def _combined(sync: Result, backfill: Result) -> Result:
    counts = Metrics(*map(sum, zip(astuple(sync.metrics), astuple(backfill.metrics), strict=True)))
    last = backfill if backfill.outcome else sync
    changes = dict.fromkeys(change for one in (sync, backfill) if one.outcome for change in one.outcome.changes)
    outcome = last.outcome and replace(last.outcome, changes=tuple(changes))
    return replace(last, metrics=counts, outcome=outcome, covers=sync.covers, has_more=sync.has_more)


_CONVERTERS: dict[str, Callable[[pa.Table], Any]] = {
    "pandas.DataFrame": to_pandas,
    "polars.DataFrame": to_polars,
    "polars.LazyFrame": lambda table: to_polars(table).lazy(),
    "pyarrow.Table": lambda table: table,
}


def load_frame(
    plan: Plan, connection: Connection[Any], wanted: Any, columns: Sequence[str], window: Window | None
) -> Any:
    kind = "pandas.DataFrame" if wanted is Any else f"{wanted.__module__.partition('.')[0]}.{wanted.__name__}"
    if kind not in _CONVERTERS:
        known = ", ".join(_CONVERTERS)
        raise invalid_config(f"A table cannot be loaded as {kind}. Annotate the input as one of {known}.")

    def select(stored: pa.Schema) -> Query:
        fields = tuple(require_column(stored.names, name, "columns") for name in columns) or tuple(stored.names)
        partitioning = Partitioning.of(plan.pipeline)
        where = partitioning.on(stored).filter(window, stored) if partitioning and window else None
        return Query(plan.target.table, fields, where)

    with opened_target(plan, connection, Observer()) as target:
        table = read_table(target, plan.target.table, select)
    plain = pa.schema(field.remove_metadata() for field in table.schema)
    return _CONVERTERS[kind](pa.Table.from_batches([cast_batch(batch, plain) for batch in table.to_batches()], plain))
