"""OpenETL on Dagster. The public names load on first use, so importing the package costs nothing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from openetl_dagster.api import ETL
    from openetl_dagster.config.problems import ConfigError
    from openetl_dagster.orchestration.component import OpenETLComponent
    from openetl_dagster.orchestration.definitions import build_definitions
    from openetl_dagster.project.project import validate_pipeline
    from openetl_dagster.runtime.events import MetricsCollector
    from openetl_dagster.types.errors import AdapterError, ErrorCode

__all__ = [
    "ETL",
    "AdapterError",
    "ConfigError",
    "ErrorCode",
    "MetricsCollector",
    "OpenETLComponent",
    "build_definitions",
    "validate_pipeline",
]

_HOMES = {
    "ETL": "api",
    "MetricsCollector": "runtime.events",
    "AdapterError": "types.errors",
    "ConfigError": "config.problems",
    "ErrorCode": "types.errors",
    "OpenETLComponent": "orchestration.component",
    "build_definitions": "orchestration.definitions",
    "validate_pipeline": "project.project",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
