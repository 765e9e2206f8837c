"""Reads `acceptance-test-config.yml`, in its present layout and its older one."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from openetl_dagster.config.document import Document
from openetl_dagster.config.problems import ConfigError


def _names(items: Any) -> Any:
    return [one.get("name") if isinstance(one, dict) else one for one in items] if isinstance(items, list) else items


_Names = Annotated[list[str], BeforeValidator(_names)]


class FutureState(BaseModel):
    future_state_path: str | None = None
    missing_streams: _Names = Field(default_factory=list)


class ExpectedRecords(BaseModel):
    path: str | None = None


class Scenario(BaseModel):
    """One entry of a check. Keys that only Airbyte's own runner knows are ignored."""

    config_path: str = "secrets/config.json"
    configured_catalog_path: str | None = None
    status: Literal["succeed", "failed", "exception"] = "succeed"
    empty_streams: _Names = Field(default_factory=list)
    expect_records: ExpectedRecords = ExpectedRecords()
    ignored_fields: dict[str, _Names] = Field(default_factory=dict)
    cursor_paths: dict[str, list[str | int]] = Field(default_factory=dict)
    future_state: FutureState = FutureState()
    future_state_path: str | None = None
    timeout_seconds: int = Field(1200, gt=0)


def read_scenarios(path: Path, check: str) -> tuple[list[Scenario], str | None]:
    """The check's scenarios and, if the check is bypassed, the reason."""
    document = Document.read(path)
    root = next((key for key in ("acceptance_tests", "tests") if key in (document.data or {})), None)
    if root is None or not isinstance(document.data, dict) or not isinstance(document.data[root], dict):
        raise ConfigError([document.problem((), "expected `acceptance_tests:`, with a section for each check")])
    section = document.data[root].get(check) or {}
    place = (root, check, "tests") if isinstance(section, dict) else (root, check)
    section = section if isinstance(section, dict) else {"tests": section}
    tests = enumerate(section.get("tests") or ())
    return [document.parse(Scenario, one or {}, (*place, index)) for index, one in tests], section.get("bypass_reason")
