"""`step` with several tables, several times over the same connections."""

from contextlib import ExitStack, closing

import pytest

from openetl_dagster.engine.extract.read_back import read_table
from openetl_dagster.engine.request import SyncRequest
from openetl_dagster.engine.sync.run import step
from openetl_dagster.engine.sync.table import TableSync
from openetl_dagster.project.project import Project
from openetl_dagster.runtime.observer import Observer
from openetl_dagster.types.errors import AdapterError
from tests.support.targets import place, targets
from tests.support.workspace import postgres

__all__ = ["place"]


class Tables:
    def __init__(self, workspace):
        project = Project.load(workspace.config)
        self.plans, self.vault = project.plans["p"], project.open_vault()
        self.syncs = [TableSync(plan, SyncRequest(), Observer()) for plan in self.plans]

    def connect(self, stack):
        source, target = self.plans[0].source, self.plans[0].target
        self.source = stack.enter_context(closing(source.adapter.open_source(source.connection(self.vault))))
        self.target = stack.enter_context(closing(target.adapter.open_target(target.connection(self.vault))))
        self.target.lock(["a", "b"], Observer())

    def step(self):
        return [result.metrics.loaded_count for result in step(self.syncs, self.source, self.target)]

    def rows(self):
        with ExitStack() as stack:
            self.connect(stack)
            tables = (read_table(self.target, name).to_pylist() for name in "ab")
            return [sorted((row["id"], row["name"]) for row in rows) for rows in tables]


@pytest.fixture
def tables(workspace, source, place):
    for name in "ab":
        source.sql(f"CREATE TABLE {name} (id int PRIMARY KEY, name text, seen int)")
        source.sql(f"INSERT INTO {name} VALUES (1, '{name}', 1)")
    place["config"].pop("table")
    place["upsert"] = {"on_conflict": "update"}
    workspace.pipeline(postgres("source", tables=["a", "b"]), place, cdc={"tracking_column": "seen", "lookback": 0})
    return Tables(workspace)


@targets("postgresql", "duckdb", "sqlite")
def test_tables_are_stepped_again_over_open_connections(tables, source):
    with ExitStack() as stack:
        tables.connect(stack)
        assert tables.step() == [1, 1]
        source.sql("UPDATE a SET name = 'new', seen = 2; INSERT INTO b VALUES (2, 'two', 2), (3, 'three', 3)")
        assert tables.step() == [1, 2]
        source.sql("ALTER TABLE b ADD note text; INSERT INTO a VALUES (2, 'late', 4)")
        assert tables.step() == [1, 0]
    assert tables.rows() == [[(1, "new"), (2, "late")], [(1, "b"), (2, "two"), (3, "three")]]


@targets("postgresql")
def test_tables_commit_together_or_not_at_all(tables, source, target):
    with ExitStack() as stack:
        tables.connect(stack)
        tables.step()
        target.sql("ALTER TABLE b ADD CHECK (name <> 'bad')")
        source.sql("UPDATE a SET name = 'new', seen = 2; UPDATE b SET name = 'bad', seen = 2")
        with pytest.raises(AdapterError, match="b_name_check"):
            tables.step()
    assert tables.rows() == [[(1, "a")], [(1, "b")]]
