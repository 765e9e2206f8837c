"""The keys of source and target are compared rightly, whatever types each gives them."""

from tests.support.targets import place, stored_rows, targets  # noqa: F401
from tests.support.workspace import postgres

# Each column's value for the row number n.
KEY = {
    "code char(6)": "'00' || n",
    "name text": """E'A,"\\n' || n""",
    "id uuid": "md5(n::text)::uuid",
    "day date": "DATE '2020-01-01' + n",
    "moment timestamptz": "TIMESTAMPTZ '2020-01-01 00:00:00.5+02' + n * INTERVAL '1 hour'",
    "amount numeric(6, 2)": "n / 2.0",
    "raw bytea": "int4send(n)",
    "flag boolean": "n > 1",
}


@targets("postgresql", "duckdb", "sqlite", "parquet", "csv")
def test_only_the_row_that_was_put_back_is_fetched(workspace, source, place):  # noqa: F811
    names = ", ".join(column.split()[0] for column in KEY)
    source.sql(f"CREATE TABLE t ({', '.join(KEY)}, n int, at date, PRIMARY KEY ({names}))")

    def add(*numbers):
        rows = f"SELECT {', '.join(KEY.values())}, n, DATE '2026-01-01' + n * 10"
        source.sql(f"INSERT INTO t {rows} FROM unnest(ARRAY{list(numbers)}) AS n")
        return workspace.sync().metrics.extracted_count

    workspace.pipeline(postgres("source", table="t"), place, cdc={"tracking_column": "at", "include_deletes": True})
    assert [add(1, 3, 4), add(2), workspace.sync().metrics.extracted_count] == [3, 2, 1]
    assert sorted(row["n"] for row in stored_rows(workspace)) == [1, 2, 3, 4]
