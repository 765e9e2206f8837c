"""Several projects in one process, whose modules have the same names."""

import contextlib

import pytest

from openetl_dagster import ETL, ConfigError

STEPS = """
import helpers

def label(row):
    import late
    return {**row, "label": f"%s {helpers.NAME} {late.NAME}"}
"""


def project(folder, module="steps"):
    folder.mkdir()
    (folder / f"{module}.py").write_text(STEPS % folder.name)
    for name in ("helpers", "late"):
        (folder / f"{name}.py").write_text(f"NAME = {folder.name!r}")
    return folder


def label(folder, module="steps"):
    with contextlib.chdir(folder):
        return ETL.extract([{"id": 1}]).transform("python", function=f"{module}:label").collect()[0]["label"]


def test_each_project_gets_its_own_modules(tmp_path):
    a, b = project(tmp_path / "a"), project(tmp_path / "b")
    assert [label(a), label(b), label(a)] == ["a a a", "b b b", "a a a"]
    with pytest.raises(ConfigError, match="No module named 'steps'"):
        label(tmp_path)


def test_a_module_beside_the_configuration_wins_over_one_that_is_loaded(tmp_path):
    assert label(project(tmp_path / "a", "contextlib"), "contextlib") == "a a a"
    assert __import__("contextlib") is contextlib
