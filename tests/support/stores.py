"""Each kind of target behind one face, so that one test serves them all."""

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.workspace import duck, file, postgres


def quoted(columns):
    return columns if columns == "*" else ", ".join(f'"{name}"' for name in columns.split(", "))


class SqlStore:
    def rows(self, columns="*", table="t"):
        return self.sql(f"SELECT {quoted(columns)} FROM {table} ORDER BY 1")

    def columns(self):
        names = "SELECT column_name FROM information_schema.columns WHERE table_name = 't' ORDER BY ordinal_position"
        return [name for (name,) in self.sql(names)]

    def exists(self):
        return bool(self.columns())

    def drop(self):
        self.sql("DROP TABLE IF EXISTS t")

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

    def files(self):
        return [*self.path.parent.glob("t.parquet"), *sorted(self.path.parent.glob("t/*/*.parquet"))]

    def exists(self):
        return bool(self.files())

    def rows(self, columns="*"):
        names = None if columns == "*" else columns.split(", ")
        tables = [pq.ParquetFile(path).read(names) for path in self.files()]
        return sorted((tuple(row.values()) for table in tables for row in table.to_pylist()), key=lambda row: row[0])

    def columns(self):
        return pq.read_schema(self.files()[0]).names

    def drop(self):
        for path in self.files():
            path.unlink()

    def create_foreign(self):

        self.path.parent.mkdir(exist_ok=True)
        pq.write_table(pa.table({"id": [1, 9], "name": ["theirs", "theirs"]}), self.path)


STORES = {"postgresql": PostgresStore, "duckdb": DuckStore, "parquet": ParquetStore}
