"""What the adapters' declarations share."""

from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING

from openetl_dagster.adapters.api import ApiConfig
from openetl_dagster.config.base import parse_duration
from openetl_dagster.config.filters import all_of, conditions
from openetl_dagster.config.pipeline import SourceConnector
from openetl_dagster.config.problems import KeyPath

if TYPE_CHECKING:
    from openetl_dagster.core.plan import Plan

Findings = Iterator[tuple[KeyPath, str]]


def typed(names_by_type: Mapping[str, str]) -> dict[str, str]:
    """The type of each column. Names have spaces between them."""
    return {name: type_ for type_, names in names_by_type.items() for name in names.split()}


def frequent_sensor(plan: "Plan", least: str, cost: str) -> Findings:
    if (sensor := plan.pipeline.sensor) and sensor.interval < parse_duration(least):
        yield ("sensor", "interval"), f"{cost}. Set it to {least} or more."


def ignored_parameters(plan: "Plan", names: Collection[str], taken: Collection[str], advice: str = "") -> Findings:
    """A service passes over a parameter that is for another endpoint, and so would give rows that do not match."""
    config, service = plan.source.config, plan.source.adapter.name
    assert isinstance(config, ApiConfig)
    for name in config.query_params:
        if name in names and name not in taken:
            said = f'{service} would ignore "{name}" here, and give all {plan.source.table}'
            yield ("source", "filters"), f"{said}. {advice}" if advice else said


def tested_columns(connector: SourceConnector) -> list[str]:
    """Those that the engine filters and sorts by, which must be fetched whether or not they are kept."""
    return [one.field for one in conditions(all_of(*connector.filters))] + [one.field for one in connector.sort]
