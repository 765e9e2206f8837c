"""SQLite as a source and as a target."""

from dataclasses import replace

from openetl_dagster.adapters.databases.erasing import ErasingTarget
from openetl_dagster.adapters.databases.file_definitions import marks
from openetl_dagster.adapters.databases.file_source import FileDatabaseSource
from openetl_dagster.adapters.databases.sqlite import SqliteConfig
from openetl_dagster.adapters.databases.sqlite.session import SqliteSession
from openetl_dagster.adapters.databases.sqlite.survey import observe
from openetl_dagster.core.query import Query
from openetl_dagster.core.source import TableSchema
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.columns import select_fields


class SqliteSource(FileDatabaseSource[SqliteConfig, SqliteSession]):
    # The file's count of changes when the types were found, and its stamp as of the snapshot.
    _surveyed: int | None = None
    _pinned: list[str] | None = None

    def connect(self) -> SqliteSession:
        self.existing_file(self.config.file(self.connection.directory), "SQLite")
        return SqliteSession(self.connection, writes=False)

    def describe(self, table: str) -> TableSchema:
        if table not in self.shapes:
            if not self.shapes:
                self._surveyed = self.session.scalar("PRAGMA data_version")
            self.shapes[table] = observe(self.session, super().describe(table), self.relation(table))
        return self.shapes[table]

    def snapshot(self, query: Query) -> TableSchema:
        session, before = self.session, self._stamp()
        session.rollback()
        session.execute("BEGIN")
        session.scalar("SELECT count(*) FROM sqlite_master")
        self._pinned = [before, self._stamp()]
        if session.scalar("PRAGMA data_version") != self._surveyed:
            self.shapes.clear()
        return self.describe(query.table)

    def read(self, query: Query) -> Batches:
        whole = self.describe(query.table).schema
        select = self.session.select(query, whole, self.relation(query.table), map(self.session.quote, query.fields))
        return self.session.stream(select, select_fields(whole, query.fields), query.batch_size)

    def definition(self, table: str) -> dict[str, str]:
        found = marks(*self.session.definitions(), table, self.config.custom_query)
        if self.session.file in self.connection.written_files:
            return found
        # Only this count shows a column that was dropped and added again as it was. Our own writing would move it too.
        return found | {"": f"{found.get('', '')} {self.session.scalar('PRAGMA schema_version')}"}

    def version(self, table: str) -> str | None:
        if not self.is_plain_table(table, self.session.file):
            return None
        stamps = set(self._pinned or [self._stamp()])
        return stamps.pop() if len(stamps) == 1 else None

    def probe(self, table: str) -> str:
        if version := self.version(table):
            return version
        session, relation = self.session, self.relation(table)
        digest = session.digest(list(map(session.quote, session.query_shape(relation).schema.names)))
        return repr(session.rows(f"SELECT count(*), sum(openetl_crc32({digest})) FROM {relation}"))

    def _stamp(self) -> str:
        return self.stamp(self.session.file, "-wal")


class SqliteTarget(ErasingTarget[SqliteConfig, SqliteSession]):
    def connect(self) -> SqliteSession:
        return SqliteSession(self.connection, writes=True)

    def reader(self) -> SqliteSource:
        return SqliteSource(replace(self.connection, endpoint="table_query"))
