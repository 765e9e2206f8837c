"""Airbyte's acceptance checks, for any executable. They are driven by its `acceptance-test-config.yml`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from openetl_dagster.config.credentials.secrets import redact
from openetl_dagster.testing.acceptance import declarations, reads
from openetl_dagster.testing.acceptance.scenarios import read_scenarios
from openetl_dagster.testing.acceptance.subject import Advice, Subject, UnusableError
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
class Verdict:
    check: str
    status: Literal["passed", "warned", "failed", "skipped"]
    reasons: list[str]


def run_acceptance(command: Sequence[str], config: Path) -> list[Verdict]:
    subject = Subject(command, config)
    return [judge(subject, check) for check in CHECKS]


def judge(subject: Subject, check: str) -> Verdict:
    scenarios, bypass = read_scenarios(subject.config, check)
    if not scenarios:
        return Verdict(check, "skipped", [bypass or f"{subject.config.name} has no {check} tests."])
    findings: list[str] = []
    for scenario in scenarios:
        try:
            findings.extend(CHECKS[check](subject, scenario))
        except (UnusableError, AdapterError) as error:
            findings.append(str(error))
    failures = [finding for finding in findings if not isinstance(finding, Advice)]
    reasons = list(dict.fromkeys(map(redact, failures or findings)))[:_MOST_REASONS]
    return Verdict(check, "failed" if failures else "warned" if findings else "passed", reasons)
