"""The places that rows are in, but for SQL servers. Each object is one folder, bucket, index or API."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pymongo

from benchmarks.routes.data import Data, Table
from benchmarks.routes.servers import Servers
from openetl_dagster import ETL
from tests.support import mongodb
from tests.support.api import FakeApi, Response, route
from tests.support.opensearch import Cluster
from tests.support.servers import HOST, PASSWORD


class Store:
    # Whether a source has keys, which the target then gets too.
    has_keys = False

    def __init__(self, kind: str, data: Data, servers: Servers, folder: Path) -> None:
        folder.mkdir()
        self.kind, self.data, self.servers, self.folder, self.table = kind, data, servers, folder, data.tables[0]
        self.open()

    def open(self) -> None:
        pass

    def close(self) -> None:
        shutil.rmtree(self.folder)

    def connector(self, reading: bool) -> dict:
        raise NotImplementedError

    def credential(self, far: bool) -> dict | None:
        return None

    def address(self, far: bool) -> str:
        """The URL or path, for `openetl copy`, dlt and the floor."""
        raise NotImplementedError

    def fill(self) -> None:
        """By OpenETL, where no quicker tool is at hand. What a route reads from here is still checked."""
        seed = self.data.write(self.table, self.folder / f"{self.table.name}.parquet")
        vault, connector = self._own(False)
        ETL.extract(str(seed), vault=vault).load(connector)

    def rows(self, table: Table) -> str:
        """A query that reads the table in the data set's DuckDB."""
        vault, connector = self._own(True)
        path = self.folder / "read-back.parquet"
        ETL.extract(connector, id="check", vault=vault).load(str(path))
        return f"FROM '{path}'"

    def checksum(self, table: Table) -> object:
        return self.data.checksum(table, self.rows(table))

    def settle(self) -> None:
        """Does what a server would have done between two runs."""

    def space(self) -> int | None:
        return None

    def _own(self, reading: bool) -> tuple[Path | None, dict]:
        """The vault and the connector."""
        if credential := self.credential(False):
            (vault := self.folder / "own.json").write_text(json.dumps({"own": credential}))
            return vault, self.connector(reading) | {"credential_id": "own"}
        return None, self.connector(reading)


class File(Store):
    def open(self) -> None:
        (self.folder / "out").mkdir()
        self.path = self.folder / "out" / f"{self.table.name}.{self.kind}"

    def connector(self, reading: bool) -> dict:
        return {"adapter_id": "file", "config": {"path": str(self.path)}}

    def address(self, far: bool) -> str:
        return str(self.path)

    def fill(self) -> None:
        if self.kind in ("xml", "xlsx"):
            super().fill()
        elif self.kind == "parquet":
            # dlt refuses Parquet's own types for these.
            self.data.write(self.table, self.path, forms=dict.fromkeys(("UUID", "JSON"), "{0}::text"))
        else:
            self.data.write(self.table, self.path, "(ARRAY)" if self.kind == "json" else "")

    def rows(self, table: Table) -> str:
        if self.kind == "parquet":
            # dlt writes a folder for each table.
            return f"FROM '{self.path if self.path.exists() else self.path.parent / 'main' / table.name / '*.parquet'}'"
        if self.kind == "csv":
            return table.read_csv(self.path)
        if self.kind in ("json", "jsonl"):
            return f"FROM read_json('{self.path}', columns={table.types})"
        return super().rows(table)

    def space(self) -> int:
        return folder_size(self.path.parent)


class Embedded(File):
    has_keys = True

    def open(self) -> None:
        super().open()
        self.path = self.path.with_stem("warehouse")

    def connector(self, reading: bool) -> dict:
        return {"adapter_id": self.kind, "config": {"path": str(self.path), **chosen(self.data, reading)}}


class DuckDb(Embedded):
    def fill(self) -> None:
        self.data.duck.execute(f"ATTACH '{self.path}' AS other; USE other")
        for table in self.data.tables:
            self.data.duck.execute(f"{table.definition({}, True)}; INSERT INTO {table.name} FROM data.{table.name}")
        self.data.duck.execute("USE data; DETACH other")

    def checksum(self, table: Table) -> object:
        self.data.duck.execute(f"ATTACH '{self.path}' AS other (READ_ONLY)")
        try:
            return self.data.checksum(table, f"FROM other.{table.name}")
        finally:
            self.data.duck.execute("DETACH other")


class Sqlite(Embedded):
    def fill(self) -> None:
        with closing(sqlite3.connect(self.path)) as database, database:
            for table in self.data.tables:
                database.execute(self.definition(table))
                texts = self.data.duck.execute(f"SELECT {table.select({}, '{0}::text')} FROM {table.name}").fetchall()
                database.executemany(f"INSERT INTO {table.name} VALUES ({', '.join('?' * len(table.types))})", texts)

    def definition(self, table: Table) -> str:
        return table.definition({"BIGINT": "INTEGER", "VARCHAR": "TEXT"}, True)

    def rows(self, table: Table) -> str:
        with closing(sqlite3.connect(self.path)) as database:
            rows = database.execute(f"SELECT {table.select({}, 'CAST({0} AS TEXT)')} FROM {table.name}").fetchall()
        self.data.duck.register("fetched", pa.table(list(map(list, zip(*rows, strict=True))), list(table.types)))
        return "FROM fetched"


class S3(File):
    """Parquet, in moto."""

    def open(self) -> None:
        self.kind, self.bucket = "parquet", self.servers.s3.bucket()
        super().open()

    def connector(self, reading: bool) -> dict:
        return self.bucket(self.path.name)

    def credential(self, far: bool) -> dict:
        return self.bucket.credential

    def address(self, far: bool) -> str:
        return f"s3://{self.bucket.name}/{self.path.name}"

    def fill(self) -> None:
        super().fill()
        self.bucket.put(self.path.name, self.path.read_bytes())

    def rows(self, table: Table) -> str:
        for name in self.bucket.names():
            if name.endswith(".parquet"):
                (path := self.path.parent / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(self.bucket.get(name))
        return super().rows(table)


class MongoDb(Store):
    def connector(self, reading: bool) -> dict:
        return mongodb.mongo(table=self.table.name)

    def credential(self, far: bool) -> dict:
        with pymongo.MongoClient(HOST, self.servers.mongodb, username="root", password=PASSWORD) as client:
            return mongodb.credential(client[self.folder.name])


class OpenSearch(Store):
    def connector(self, reading: bool) -> dict:
        return Cluster(self.servers.opensearch).connector(index=self.folder.name)


class Pages(FakeApi):
    def __init__(self) -> None:
        super().__init__()
        self.pages, self.received = [], []

    @route("GET", "/orders")
    def page(self, request):
        number = int(request.query["page"])
        page = self.pages[number - 1] if number <= len(self.pages) else b""
        return Response(200, b'{"data": [%s]}' % page, {"Content-Type": "application/json"})

    @route("POST", "/orders")
    def receive(self, request):
        self.received.append(request.content)
        return {}


class Rest(Store):
    """Pages of 100 records."""

    def open(self) -> None:
        self.api = Pages().__enter__()

    def close(self) -> None:
        self.api.__exit__()
        super().close()

    def connector(self, reading: bool) -> dict:
        # One read of the pages, as dlt makes.
        keys = {"paging": {"type": "page", "start": 1, "recheck": False}} if reading else {"batch_size": 100}
        return {"adapter_id": "http", "config": {"url": self.address(False), **keys}}

    def address(self, far: bool) -> str:
        return f"{self.api.url}/orders"

    def fill(self) -> None:
        iso = {"TIMESTAMP WITH TIME ZONE": "strftime({0}::timestamp, '%Y-%m-%dT%H:%M:%S.%f+00:00')"}
        lines = self.data.write(self.table, self.folder / "records.jsonl", forms=iso).read_bytes().splitlines()
        self.api.pages = [b",".join(lines[start : start + 100]) for start in range(0, len(lines), 100)]

    def rows(self, table: Table) -> str:
        (path := self.folder / "sent.json").write_bytes(b"[%s]" % b",".join(one[1:-1] for one in self.api.received))
        return f"FROM read_json('{path}', columns={table.types})"


def chosen(data: Data, reading: bool) -> dict:
    """The keys that choose a database's tables."""
    if not reading:
        return {}
    return {"table": data.tables[0].name} if len(data.tables) == 1 else {"tables": ["*"]}


def folder_size(folder: Path) -> int:
    """Hard links count once."""
    return sum({path.stat().st_ino: path.stat().st_size for path in folder.rglob("*") if path.is_file()}.values())
