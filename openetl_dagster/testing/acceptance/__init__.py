"""Airbyte's acceptance checks, for any executable. They are driven by its `acceptance-test-config.yml`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from openetl_dagster.config.secrets import redact
from openetl_dagster.testing.acceptance import declarations, reads
from openetl_dagster.testing.acceptance.scenarios import read_scenarios
from openetl_dagster.testing.acceptance.subject import CheckAbortedError, Subject, WarningFinding
from openetl_dagster.types.errors import AdapterError

CHECKS = {
    "spec": declarations.spec,
    "connection": declarations.connection,
    "discovery": declarations.discovery,
    "basic_read": reads.basic_read,
    "full_refresh": reads.full_refresh,
    "incremental": reads.incremental,
}
_MOST_REASONS = 20


@dataclass(frozen=True)
class AcceptanceResult:
    check: str
    status: Literal["passed", "warned", "failed", "skipped"]
    reasons: list[str]


def run_acceptance(command: Sequence[str], config: Path) -> list[AcceptanceResult]:
    subject = Subject(command, config)
    return [run_check(subject, check) for check in CHECKS]


def run_check(subject: Subject, check: str) -> AcceptanceResult:
    scenarios, bypass = read_scenarios(subject.config, check)
    if not scenarios:
        return AcceptanceResult(check, "skipped", [bypass or f"{subject.config.name} has no {check} tests."])
    findings: list[str] = []
    for scenario in scenarios:
        try:
            findings.extend(CHECKS[check](subject, scenario))
        except (CheckAbortedError, AdapterError) as error:
            findings.append(str(error))
    failures = [finding for finding in findings if not isinstance(finding, WarningFinding)]
    reasons = list(dict.fromkeys(map(redact, failures or findings)))[:_MOST_REASONS]
    return AcceptanceResult(check, "failed" if failures else "warned" if findings else "passed", reasons)
