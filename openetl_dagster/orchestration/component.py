"""Pipelines as a Dagster Component, for the `defs.yaml` of a `dg` project."""

from typing import Any

import dagster as dg
from pydantic import Field

from openetl_dagster.config.problems import ConfigError
from openetl_dagster.orchestration.definitions import build_definitions


class OpenETLComponent(dg.Component, dg.Model, dg.Resolvable):
    """Turns OpenETL pipelines into assets, with their jobs, schedules, sensors and checks."""

    config: str | None = Field(None, description="A configuration file. By default, openetl.yaml in this folder.")
    pipelines: list[dict[str, Any]] | None = Field(None, description="The pipelines themselves, in place of a file.")
    defaults: dict[str, Any] | None = Field(None, description="Keys for all of `pipelines`.")
    vault: str | None = Field(None, description="The vault. By default, vault.yaml beside the configuration.")

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        vault = context.path / self.vault if self.vault else None
        if self.pipelines is None and self.defaults is None:
            return build_definitions(context.path / (self.config or "openetl.yaml"), vault=vault)
        if self.config or self.pipelines is None:
            raise ConfigError(f"{context.path}: give either config, or pipelines with their defaults.")
        inline = {"pipelines": self.pipelines, "defaults": self.defaults or {}}
        return build_definitions(inline, vault=vault, directory=context.path)
