import datetime
import json

import pytest

CONFIG = """
defaults:
  source: {adapter_id: postgresql, credential_id: pagila, config: {tables: ["*"]}}
pipelines:
  - id: to_duckdb
  - id: to_postgres
    target: {adapter_id: postgresql, credential_id: copy}
  - id: through_arrow
    target: {adapter_id: postgresql, credential_id: copy, config: {schema: arrow}}
    streaming: {passthrough: false}
"""
DEFINITIONS = """
SELECT attname, typname, atttypmod, typtype, attnum = ANY (conkey)
FROM pg_attribute JOIN pg_type ON pg_type.oid = atttypid
LEFT JOIN pg_constraint ON conrelid = attrelid AND contype = 'p'
WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum
"""


@pytest.fixture(scope="module")
def pagila(postgres_cluster, samples):
    database = postgres_cluster.database()
    database.psql("-f", samples / "pagila/pagila-schema.sql", "-f", samples / "pagila/pagila-data.sql")
    counts = json.loads((samples / "pagila/row_counts.json").read_text())
    return database, {name.split()[0]: count for name, count in counts.items() if not name.startswith("payment_p")}


def in_utc(rows):
    def plain(value):
        return value.astimezone(datetime.UTC) if isinstance(value, datetime.datetime) else value

    return [tuple(map(plain, row)) for row in rows]


def test_all_of_pagila_arrives_exactly_and_a_second_run_changes_nothing(workspace, pagila, target):
    source, counts = pagila
    workspace.vault(pagila=source, copy=target)
    workspace.config.write_text(CONFIG)
    for _ in range(2):
        loaded = {asset["key"]: asset["loaded_count"] for asset in workspace.run().json["assets"]}
        pipelines = ("to_duckdb", "to_postgres", "through_arrow")
        assert loaded == {f"{name}/{table}": count for name in pipelines for table, count in counts.items()}
        for table in counts:
            select = f"SELECT * FROM {table} ORDER BY 1, 2"
            assert in_utc(workspace.duck(select)) == in_utc(source.sql(select)), table
            for schema in ("public", "arrow"):
                texts = "SELECT t::text FROM {}.{} t ORDER BY 1"
                assert target.sql(texts.format(schema, table)) == source.sql(texts.format("public", table))
                assert target.sql(DEFINITIONS, [f"{schema}.{table}"]) == source.sql(DEFINITIONS, [table])
    labels = "SELECT enum_range(NULL::mpaa_rating)::text"
    assert target.sql(labels) == source.sql(labels)
    film = {name: (type_, key) for name, type_, _, key, *_ in workspace.duck("DESCRIBE film")}
    assert film["film_id"] == ("INTEGER", "PRI")
    assert film["rental_rate"] == ("DECIMAL(4,2)", None)
    assert film["special_features"] == ("VARCHAR[]", None)
