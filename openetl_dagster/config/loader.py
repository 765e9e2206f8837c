"""Turns a document into pipelines, applying `defaults` and `overrides`."""

from dataclasses import dataclass
from typing import Any

from pydantic import Field
from pydantic.alias_generators import to_camel

from openetl_dagster.config.base import Model
from openetl_dagster.config.document import Document
from openetl_dagster.config.pipeline import Pipeline
from openetl_dagster.config.problems import ConfigError, KeyPath, Problem

DEFAULTS: KeyPath = ("defaults",)


class _File(Model):
    pipelines: list[dict[str, Any]] = Field(min_length=1)
    defaults: dict[str, Any] = Field(default_factory=dict)
    inputs: dict[str, Any] | None = None
    outputs: dict[str, Any] | None = None


class _FlowsOnly(Model):
    inputs: dict[str, Any] = Field(min_length=1)
    outputs: dict[str, Any] = Field(min_length=1)


@dataclass(frozen=True)
class PipelineEntry:
    """A pipeline, with the places in its document that it was merged from, the most specific first."""

    pipeline: Pipeline
    document: Document
    places: tuple[KeyPath, ...]
    data: dict[str, Any]

    def problem(self, key: KeyPath, message: str) -> Problem:
        places = [place + key for place in self.places]
        return self.document.problem(next(filter(self.document.has, places), places[0]), message)

    def for_table(self, name: str) -> "PipelineEntry":
        if not (override := self.pipeline.overrides.get(name)):
            return self
        places = ((*self.places[0], "overrides", name), *self.places)
        if fixed := {"id", "overrides", "schedule", "sensor"} & override.keys():
            raise ConfigError([self.document.problem((*places[0], key), "cannot be overridden") for key in fixed])
        return parse_entry(self.document, merge(self.data, override), places)


def read_pipelines(document: Document) -> tuple[list[PipelineEntry], list[Problem]]:
    """The pipelines that parse, and the problems of those that do not."""
    data = document.data
    if not isinstance(data, dict) or not data:
        raise ConfigError([document.problem((), "expected `pipelines:` with a list, or the keys of one pipeline")])
    if data.keys() & {"inputs", "outputs"} and not data.keys() & {"pipelines", "id", "source", "data"}:
        document.parse(_FlowsOnly, data, ())
        return [], []
    if data.keys() & {"id", "source", "data"} and "pipelines" not in data:
        single = {key: value for key, value in data.items() if key != "defaults"}
        file = document.parse(_File, {"pipelines": [single], "defaults": data.get("defaults", {})}, ())
        written: dict[KeyPath, dict[str, Any]] = {(): single}
    else:
        file = document.parse(_File, data, ())
        written = {("pipelines", index): one for index, one in enumerate(file.pipelines)}
    entries, problems = [], []
    for place, one in written.items():
        try:
            entries.append(parse_entry(document, merge(file.defaults, one), (place, DEFAULTS)))
        except ConfigError as error:
            problems += error.problems
    return entries, problems


def parse_entry(document: Document, data: dict[str, Any], places: tuple[KeyPath, ...]) -> PipelineEntry:
    return PipelineEntry(document.parse(Pipeline, data, *places), document, places, data)


def merge(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Merges mappings key by key, and replaces other values. A connector with another adapter is replaced whole."""
    adapters = [side.get("adapter_id") or side.get("adapterId") for side in (base, over)]
    if all(adapters) and adapters[0] != adapters[1]:
        return over
    result = dict(base)
    for key, value in over.items():
        same_key = next((name for name in base if key in (name, to_camel(name)) or name == to_camel(key)), key)
        below = result.pop(same_key, None)
        result[key] = merge(below, value) if isinstance(below, dict) and isinstance(value, dict) else value
    return result
