"""A configuration with its vault and catalog."""

import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from openetl_dagster.config.document import Document
from openetl_dagster.config.loader import PipelineEntry, read_pipelines
from openetl_dagster.config.problems import ConfigError, Problem, suggest
from openetl_dagster.config.vault import Vault
from openetl_dagster.core.plan import Plan
from openetl_dagster.project import rules
from openetl_dagster.project.catalog import Catalog
from openetl_dagster.project.planning import is_pattern, plans_of, source_sides, target_side
from openetl_dagster.project.steps import function_problems

ConfigInput = str | os.PathLike[str] | Mapping[str, Any]
PathInput = str | os.PathLike[str] | None


class Project:
    """Making one opens no connection and reads no secret. What is wrong is gathered in `errors`."""

    def __init__(self, config: ConfigInput, vault: PathInput = None) -> None:
        if isinstance(config, Mapping):
            self.path, self.document = None, Document(config, Path.cwd())
        else:
            self.path, self.document = Path(config).resolve(), Document.read(Path(config))
        self.directory = self.document.directory
        self.vault_path = Path(vault).resolve() if vault else None
        self.catalog_path = self.directory / f"{self.path.stem if self.path else 'openetl'}.catalog.json"
        self._parsed, self._parse_errors = read_pipelines(self.document)
        self.replan()

    @classmethod
    def load(cls, config: ConfigInput, vault: PathInput = None) -> "Project":
        project = cls(config, vault)
        project.raise_errors()
        return project

    def raise_errors(self, pipeline_id: str | None = None) -> None:
        if errors := self.fixed_errors + self._table_errors.get(pipeline_id, []) if pipeline_id else self.errors:
            raise ConfigError(errors)

    @property
    def errors(self) -> list[Problem]:
        return list(dict.fromkeys([*self.fixed_errors, *chain(*self._table_errors.values())]))

    def open_vault(self) -> Vault:
        return Vault(self.directory, self.vault_path)

    def replan(self) -> None:
        """Expand the pipelines from the catalog as it now stands."""
        self.catalog = Catalog.read(self.catalog_path)
        self.fixed_errors: list[Problem] = list(self._parse_errors)
        # Of pipelines with patterns. A fresh catalog may mend these.
        self._table_errors: dict[str, list[Problem]] = {}
        self.warnings: list[Problem] = []
        self.entries: dict[str, PipelineEntry] = {}
        self.plans: dict[str, list[Plan]] = {}
        claims: dict[tuple[str | None, ...], Plan] = {}
        for entry in self._parsed:
            try:
                errors = self._add(entry)
            except ConfigError as error:
                self.fixed_errors += error.problems
                continue
            for plan in self.plans[entry.pipeline.id]:
                findings = list(rules.check_plan(plan, self.plans[entry.pipeline.id]))
                if (earlier := claims.setdefault(plan.target.claim, plan)) is not plan:
                    findings += rules.check_claim(plan, earlier)
                errors += [entry.for_table(plan.name).problem(*finding) for finding in findings]
            if self.has_patterns(entry.pipeline.id):
                self._table_errors[entry.pipeline.id] = errors
            else:
                self.fixed_errors += errors

    def select(self, pipeline_ids: Sequence[str] | None) -> list[str]:
        for name in pipeline_ids or ():
            if name not in self.entries:
                raise ConfigError(f'There is no pipeline "{name}". {suggest(name, self.entries)}')
        return [name for name in self.entries if not pipeline_ids or name in pipeline_ids]

    def has_patterns(self, pipeline_id: str) -> bool:
        return any(map(is_pattern, source_sides(self.entries[pipeline_id])))

    def is_partitioned(self, pipeline_id: str) -> bool:
        pipeline = self.entries[pipeline_id].pipeline
        return bool(pipeline.partitions) or any(own.get("partitions") for own in pipeline.overrides.values())

    def unset_variables(self, pipeline_id: str) -> list[Problem]:
        return self.document.unset_problems(*self.entries[pipeline_id].places)

    def secret_problems(self, pipeline_ids: Iterable[str]) -> list[Problem]:
        """What a run of these pipelines would miss in the environment, the vault and the user's modules."""
        vault, problems = self.open_vault(), []
        for name in pipeline_ids:
            problems += self.unset_variables(name)
            problems += [
                problem
                for plan in self.plans[name]
                for problem in function_problems(self.entries[name].for_table(plan.name))
            ]
            targets = [plan.target for plan in self.plans[name]] or [target_side(self.entries[name], "table")]
            sides = [*source_sides(self.entries[name]), *(plan.source for plan in self.plans[name]), *targets]
            for side in {(side.adapter.id, side.connector.credential_id): side for side in sides}.values():
                try:
                    side.connection(vault)
                except ConfigError as error:
                    key = ("source" if side.endpoint.action == "download" else "target", "credential_id")
                    problems += [p if p.file else self.entries[name].problem(key, p.message) for p in error.problems]
        return list(dict.fromkeys(problems))

    def _add(self, entry: PipelineEntry) -> list[Problem]:
        pipeline = entry.pipeline
        if any(name.replace("-", "_") == pipeline.id.replace("-", "_") for name in self.entries):
            raise ConfigError([entry.problem(("id",), f'another pipeline has the id "{pipeline.id}"')])
        known = self.catalog.tables(pipeline.id, pipeline.source)
        plans = plans_of(entry, known or ())
        self.entries[pipeline.id], self.plans[pipeline.id] = entry, plans
        names = [plan.name for plan in plans]
        if known is None and self.has_patterns(pipeline.id):
            message = "its tables are not known yet. `openetl discover` or `openetl run` finds them."
            self.warnings.append(entry.problem(("source", "config"), message))
            return []
        # A misspelt name would leave a table without the settings that were meant for it.
        unknown = [name for name in pipeline.overrides if name not in names]
        return [entry.problem(("overrides", name), f"no such table here. {suggest(name, names)}") for name in unknown]
