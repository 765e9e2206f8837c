import sqlite3
from contextlib import closing

import pytest

from openetl_dagster.sql.reader import parents_first
from tests.support.mysql import mysql
from tests.support.workspace import duck, postgres

SHOP = [
    "CREATE TABLE z (id integer PRIMARY KEY)",
    "CREATE TABLE m (id integer PRIMARY KEY, z integer, FOREIGN KEY (z) REFERENCES z (id))",
    "CREATE TABLE a (id integer PRIMARY KEY, m integer, FOREIGN KEY (m) REFERENCES m (id))",
]


def test_a_cycle_leaves_the_other_tables_in_order():
    references = [("a", "B"), ("b", "c"), ("c", "b"), ("c", "c"), ("b", "d"), ("c", "d"), ("a", "elsewhere")]
    order = parents_first(["a", "b", "c", "d"], references)
    assert sorted(order) == ["a", "b", "c", "d"] and order.index("d") < order.index("b") < order.index("a")


@pytest.mark.parametrize(
    "engine", ["postgresql", "duckdb", "sqlite", pytest.param("mysql", marks=pytest.mark.xdist_group("mysql"))]
)
def test_tables_are_listed_after_those_that_they_point_at(workspace, request, engine):
    if engine == "duckdb":
        workspace.duck(";".join(SHOP), file="shop.duckdb")
        source = duck(path="shop.duckdb", tables=["*"])
    elif engine == "sqlite":
        with closing(sqlite3.connect(workspace / "shop.db")) as database:
            database.executescript(";".join(SHOP))
        source = {"adapter_id": "sqlite", "config": {"path": "shop.db", "tables": ["*"]}}
    else:
        server = request.getfixturevalue("source" if engine == "postgresql" else "mysql_database")
        for statement in SHOP:
            server.sql(statement)
        source = postgres("source", tables=["*"]) if engine == "postgresql" else mysql(tables=["*"])
    workspace.pipeline(source)
    assert [table["name"] for table in workspace.cli("discover", "--json").json["tables"]] == ["z", "m", "a"]


def test_a_first_run_fills_a_schema_that_has_foreign_keys(workspace, source, target):
    for database in (source, target):
        database.sql(";".join(SHOP))
    source.sql("INSERT INTO z VALUES (1); INSERT INTO m VALUES (2, 1); INSERT INTO a VALUES (3, 2)")
    workspace.pipeline(postgres("source", tables=["*"]), postgres("target") | {"mode": "upsert"})
    workspace.run()
    assert target.sql("TABLE a") == [(3, 2)]
