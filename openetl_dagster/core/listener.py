"""Follows the tables of a run from the same process, as the CLI does."""

from openetl_dagster.core.errors import AdapterError
from openetl_dagster.core.metrics import Observer
from openetl_dagster.core.plan import Plan
from openetl_dagster.core.sync import Result
from openetl_dagster.core.upkeep import Verdict


class RunListener(Observer):
    def started(self, plan: Plan) -> None:
        pass

    def checked(self, plan: Plan, name: str, verdict: Verdict, *, is_error: bool) -> None:
        pass

    def finished(self, plan: Plan, result: Result | AdapterError) -> None:
        pass
