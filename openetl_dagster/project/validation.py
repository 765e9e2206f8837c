"""Checks a configuration without connecting."""

from dataclasses import dataclass

from openetl_dagster.config.problems import ConfigError
from openetl_dagster.project.project import ConfigInput, PathInput, Project


@dataclass(frozen=True)
class ValidationResult:
    valid: bool
    errors: list[str]
    warnings: list[str]


def validate_pipeline(
    config: ConfigInput, vault: PathInput = None, pipelines: list[str] | None = None, *, cluster: bool = False
) -> ValidationResult:
    """`config` is a file's path, or its contents as a mapping. Credentials are checked for `pipelines`, or for all."""
    try:
        project = Project(config, vault, cluster=cluster)
        errors = project.errors + project.secret_problems(project.select(None if project.errors else pipelines))
    except ConfigError as error:
        return ValidationResult(False, list(map(str, error.problems)), [])
    return ValidationResult(not errors, list(dict.fromkeys(map(str, errors))), list(map(str, project.warnings)))
