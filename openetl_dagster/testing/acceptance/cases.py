"""The acceptance checks as pytest cases."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import pytest

from openetl_dagster.testing.acceptance import CHECKS, run_check
from openetl_dagster.testing.acceptance.subject import ServedSubject, Subject


class AirbyteAcceptance:
    """Give a subclass the `command` that starts the source or an `adapter_id`, and if need be `acceptance_config`."""

    command: Sequence[str]
    adapter_id: str | None = None

    @pytest.fixture(scope="class")
    @classmethod
    def acceptance_config(cls, pytestconfig: pytest.Config) -> Path:
        return pytestconfig.rootpath / "acceptance-test-config.yml"

    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, acceptance_config: Path) -> Subject:
        if cls.adapter_id:
            return ServedSubject(cls.adapter_id, acceptance_config)
        return Subject(cls.command, acceptance_config)

    @pytest.mark.parametrize("check", CHECKS)
    def test_acceptance(self, subject: Subject, check: str) -> None:
        result = run_check(subject, check)
        reasons = "\n".join(result.reasons)
        if result.status == "failed":
            pytest.fail(reasons, pytrace=False)
        if result.status == "skipped":
            pytest.skip(reasons)
        if reasons:
            warnings.warn(reasons, stacklevel=1)
