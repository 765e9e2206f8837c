"""Stores that are a database on a SQL server."""

from pathlib import Path

from benchmarks.routes.data import Data, Table
from benchmarks.routes.servers import LOGIN
from benchmarks.routes.stores import Store, chosen, folder_size
from tests.support.servers import HOST, Database

INSTANT = "TIMESTAMP WITH TIME ZONE"
POSTGRESQL_TYPES = {"VARCHAR": "text", "DOUBLE": "float8", "BLOB": "bytea", "JSON": "jsonb"}
MARIADB_TYPES = {"VARCHAR": "text", "UUID": "char(36)", INSTANT: "datetime(6)"}


class OnServer(Store):
    has_keys = True
    adapter: str
    port: int

    def connector(self, reading: bool) -> dict:
        return {"adapter_id": self.adapter, "config": chosen(self.data, reading)}

    def credential(self, far: bool) -> dict:
        return {"type": "basic", "credentials": {"url": self.address(far)}}

    def address(self, far: bool) -> str:
        port = self.servers.far(self.port) if far else self.port
        return f"{self.adapter}://{LOGIN}:{LOGIN}@{HOST}:{port}/{self.database.name}"


class Postgresql(OnServer):
    adapter = "postgresql"

    def open(self) -> None:
        self.database, self.port = self.servers.postgresql.database(), self.servers.postgresql.port

    def close(self) -> None:
        self.servers.postgresql.admin.sql(f"DROP DATABASE {self.database.name} WITH (FORCE)")
        super().close()

    def fill(self) -> None:
        fill_postgresql(self.database, self.data)

    def become(self, other: "Postgresql") -> None:
        """Takes a copy of the other's tables."""
        self.servers.postgresql.admin.sql(f"DROP DATABASE {self.database.name}")
        self.database = self.servers.postgresql.database(f"TEMPLATE {other.database.name} STRATEGY FILE_COPY")

    def checksum(self, table: Table, where: str = "TRUE", **changed: str) -> tuple[int, int]:
        return postgresql_checksum(self.database, table, where, **changed)

    def count_keys(self) -> int:
        names = [table.name for table in self.data.tables]
        query = "SELECT count(*) FROM pg_constraint WHERE contype = 'p' AND conrelid = ANY(%s::regclass[])"
        return self.database.sql(query, [names])[0][0]

    def settle(self) -> None:
        self.database.sql(f"VACUUM (ANALYZE) {', '.join(table.name for table in self.data.tables)}")

    def space(self) -> int:
        return int(self.database.sql("SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables")[0][0])


def fill_postgresql(database: Database, data: Data) -> None:
    for table in data.tables:
        path = data.write_csv(table, data.folder / "fill.csv")
        load = f"\\copy {table.name} FROM '{path}' (FORMAT csv, HEADER, FREEZE)"
        key = f"ALTER TABLE {table.name} ADD {table.primary_key}; ANALYZE {table.name}"
        database.psql("--single-transaction", "-c", table.definition(POSTGRESQL_TYPES), "-c", load, "-c", key)
        path.unlink()


def postgresql_checksum(database: Database, table: Table, where: str = "TRUE", **changed: str) -> tuple[int, int]:
    """Goes by the values, whatever types the table has for them. `changed` has SQL in place of columns."""
    values = [f"({changed.get(c, c)})::{POSTGRESQL_TYPES.get(type_, type_)}" for c, type_ in table.types.items()]
    hashed = f"hash_record_extended(ROW({', '.join(values)}), 0)"
    return database.sql(f"SELECT count(*), sum({hashed}) FROM {table.name} WHERE {where}")[0]


class MariaDb(OnServer):
    adapter = "mysql"

    def open(self) -> None:
        self.database, self.port = self.servers.mariadb.database(), self.servers.mariadb.port

    def close(self) -> None:
        self.servers.mariadb.sql(f"DROP DATABASE {self.database.name}")
        super().close()

    def fill(self) -> None:
        for table in self.data.tables:
            self.database.sql(f"{self.loading(table)}; ANALYZE TABLE {table.name}")

    def loading(self, table: Table, how: str = "") -> str:
        """Statements that make the table and load it from a file."""
        if not (path := self.data.folder / f"{table.name}.mariadb").exists():
            forms = {"BOOLEAN": "{0}::int", INSTANT: "{0}::timestamp"}
            self.data.write(table, path, "(FORMAT csv, HEADER false, NULL 'NULL')", forms)
        layout = "CHARACTER SET utf8mb4 FIELDS TERMINATED BY ',' OPTIONALLY ENCLOSED BY '\"' ESCAPED BY ''"
        load = f"LOAD DATA {how} INFILE '{path}' INTO TABLE {table.name} {layout}"
        return f"{table.definition(MARIADB_TYPES, True)}; {load}"

    def rows(self, table: Table) -> str:
        (path := self.folder / "rows.csv").unlink(missing_ok=True)
        cells = table.select({}, """IFNULL(CONCAT('"', REPLACE({0}, '"', '""'), '"'), '')""")
        layout = "CHARACTER SET utf8mb4 FIELDS TERMINATED BY ',' ESCAPED BY ''"
        self.database.sql(f"SELECT {cells} INTO OUTFILE '{path}' {layout} FROM {table.name}")
        return table.read_csv(path, "header=false")

    def space(self) -> int:
        return folder_size(Path(self.database.sql("SELECT @@datadir")[0][0], self.database.name))
