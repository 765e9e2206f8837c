"""Follows the tables of a run from the same process, as the CLI does."""

from openetl_dagster.core.plan import Plan
from openetl_dagster.engine.checks import Verdict
from openetl_dagster.engine.sync.result import Result
from openetl_dagster.runtime.observer import Observer
from openetl_dagster.types.errors import AdapterError


class RunListener(Observer):
    def started(self, plan: Plan) -> None:
        pass

    def checked(self, plan: Plan, name: str, verdict: Verdict, *, is_error: bool) -> None:
        pass

    def finished(self, plan: Plan, result: Result | AdapterError) -> None:
        pass
