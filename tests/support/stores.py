"""Each kind of target behind one face, so that one test serves them all."""

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.workspace import duck, file, postgres


class SqlStore:
    def rows(self, columns="*", table="t"):
        return self.sql(f"SELECT {columns} FROM {table} ORDER BY 1")

    def columns(self):
        names = "SELECT column_name FROM information_schema.columns WHERE table_name = 't' ORDER BY ordinal_position"
        return [name for (name,) in self.sql(names)]

    def drop(self):
        self.sql("DROP TABLE t")

    def create_foreign(self):
        self.sql("CREATE TABLE t (id integer, name text); INSERT INTO t VALUES (1, 'theirs'), (9, 'theirs')")


class PostgresStore(SqlStore):
    def __init__(self, workspace, database):
        self.target, self.sql = postgres("target", table="t"), database.sql


class DuckStore(SqlStore):
    def __init__(self, workspace, database):
        self.target, self.sql = duck(table="t"), workspace.duck


class ParquetStore:
    def __init__(self, workspace, database):
        self.target, self.path = file("out/t.parquet"), workspace / "out/t.parquet"

    def rows(self, columns="*"):
        table = pq.read_table(self.path, columns=None if columns == "*" else columns.split(", "))
        return sorted((tuple(row.values()) for row in table.to_pylist()), key=lambda row: row[0])

    def columns(self):
        return pq.read_table(self.path).column_names

    def drop(self):
        self.path.unlink()

    def create_foreign(self):

        self.path.parent.mkdir(exist_ok=True)
        pq.write_table(pa.table({"id": [1, 9], "name": ["theirs", "theirs"]}), self.path)


STORES = {"postgresql": PostgresStore, "duckdb": DuckStore, "parquet": ParquetStore}
