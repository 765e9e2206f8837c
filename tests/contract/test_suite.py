"""The contract suite fails an adapter that loses something."""

import os
import re
import subprocess
import sys
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from openetl_dagster.adapters.databases.duckdb import ADAPTER
from openetl_dagster.adapters.databases.duckdb.source import DuckSource
from openetl_dagster.adapters.databases.duckdb.target import DuckTarget
from openetl_dagster.adapters.registry import all_adapters
from openetl_dagster.core.adapter import Adapter
from openetl_dagster.core.load import Append, Merge
from openetl_dagster.testing import AdapterContract, Store
from openetl_dagster.testing.merge.model import Setup, SyncRun, may_be_half_done
from openetl_dagster.testing.rig import Rig
from openetl_dagster.types.errors import BadValueError
from tests.support.workspace import ROOT


def altering(name, change):
    class Altering(DuckSource):
        def read(self, query):
            for batch in super().read(query):
                arrays = [change(batch[one]) if one == name else batch[one] for one in batch.schema.names]
                yield pa.RecordBatch.from_arrays(arrays, schema=batch.schema)

    return {"source": Altering}


class IgnoresFilters(DuckSource):
    def read(self, query):
        return super().read(replace(query, filter=None))


class EmptiesFirst(DuckTarget):
    def stage(self, load):
        if load.empties and self.inspect([load.table])[load.table].exists:
            self.session.execute(f"DELETE FROM {self.session.relation(load.table)}")
        return super().stage(load)


class AppendsBlindly(DuckTarget):
    def stage(self, load):
        return super().stage(replace(load, skip_existing_by=()) if isinstance(load, Append) else load)


class RefusesPrices(DuckTarget):
    def stage(self, load):
        if "price" in load.schema.names:
            raise BadValueError("price", "is too hard.")
        return super().stage(load)


def loading_with(change):
    class Careless(DuckTarget):
        def stage(self, load):
            return super().stage(change(load))

    return {"target": Careless}


def merging_with(**changes):
    return loading_with(lambda load: replace(load, **changes) if isinstance(load, Merge) else load)


AWKWARD = "awkward_values_come_back_or_are_refused_by_name"
HISTORIES, DIFFERS = "random_histories_agree_with_the_model", r"(?s)differs from the model.*seed \d.*INSERT INTO t"
FAULTS = {
    "trims": (altering("spaces", pc.utf8_trim_whitespace), AWKWARD, ["text"], '"spaces"'),
    "rounds": (altering("microseconds", lambda a: pc.floor_temporal(a, 1, "millisecond")), AWKWARD, ["times"], "micro"),
    "fills_nulls": (altering("count", lambda a: a.fill_null(0)), "ordinary_values_come_back", [], '"count"'),
    "ignores_filters": ({"source": IgnoresFilters}, "filters_agree_with_the_engine", ["text"], "ada"),
    "empties_first": ({"target": EmptiesFirst}, "each_mode_after_a_failure_half_way", ["replace"], r"found \[\]"),
    "doubles": (
        {"target": AppendsBlindly},
        "incremental_append_keeps_its_state_and_adds_each_row_once",
        [],
        "duplicate",
    ),
    "refuses_too_much": ({"target": RefusesPrices}, "ordinary_values_come_back", [], "too hard"),
    "keeps_deleted_rows": (merging_with(deletes="listed"), HISTORIES, ["history"], DIFFERS),
    "never_updates": (merging_with(on_conflict="ignore"), HISTORIES, ["upsert_cdc"], DIFFERS),
    "empties_other_partitions": (loading_with(lambda load: replace(load, where=None)), HISTORIES, ["replace"], DIFFERS),
}


class Suite(AdapterContract):
    # A process that is started for a kill would not know the adapters of this file.
    history_kills = 0
    history_seeds = range(10)


@pytest.mark.parametrize(("classes", "case", "arguments", "message"), FAULTS.values(), ids=FAULTS)
def test_a_lossy_adapter_fails(tmp_path, monkeypatch, classes, case, arguments, message):
    class Lossy(Adapter):
        def open_source(self, connection):
            return classes.get("source", DuckSource)(connection)

        def open_target(self, connection):
            return classes.get("target", DuckTarget)(connection)

    monkeypatch.setitem(all_adapters(), "lossy", Lossy(**vars(ADAPTER) | {"id": "lossy"}))
    rig = Rig(Store(lambda name: {"adapter_id": "lossy", "config": {"table": name}}), tmp_path)
    with pytest.raises((AssertionError, BadValueError), match=message):
        getattr(Suite(), f"test_{case}")(rig, *arguments)


@pytest.mark.parametrize(
    ("setup", "run", "found", "allowed"),
    [
        (Setup("upsert"), SyncRun(), ["1 new", "2 old", "3 same"], True),
        (Setup("upsert"), SyncRun(), ["1 new", "3 same"], False),
        (Setup("upsert"), SyncRun(), ["1 new", "2 old"], False),
        (Setup("upsert"), SyncRun(), ["1 new", "1 old", "2 old", "3 same"], False),
        (Setup("upsert"), SyncRun(), ["1 other", "2 old", "3 same"], False),
        (Setup("upsert"), SyncRun(full_refresh=True), ["1 new", "2 old", "3 same"], False),
        (Setup("replace"), SyncRun(), ["1 new", "2 old", "3 same"], False),
    ],
)
def test_what_a_kill_may_leave_without_an_atomic_commit(setup, run, found, allowed):
    before, after = ["1 old", "2 old", "3 same"], ["1 new", "2 new", "3 same"]
    tables = ([dict(zip(("id", "name"), row.split(), strict=True)) for row in rows] for rows in (before, after, found))
    assert may_be_half_done(setup, run, *tables) == allowed


def test_the_package_imports_without_pytest():
    check = "import sys, openetl_dagster.testing; assert 'pytest' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_the_adapter_of_the_manual_passes(tmp_path, monkeypatch):
    page = (ROOT / "docs/writing-adapters.md").read_text("utf-8")
    files = dict(re.findall(r"```py (\S+)\n(.*?)```", page, re.DOTALL))
    (entry_point,) = re.findall(r'```toml\n.*\n(.*) = "(.*)"', page)
    files["arrow-1.dist-info/METADATA"] = "Name: arrow\nVersion: 1\n"
    files["arrow-1.dist-info/entry_points.txt"] = "[openetl.adapters]\n{} = {}\n".format(*entry_point)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", "not random or history_cdc"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and int(re.findall(r"(\d+) passed", done.stdout)[0]) >= 36, done.stdout
