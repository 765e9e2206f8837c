"""SQLite as a source and as a target."""

from dataclasses import replace

from openetl_dagster.adapters.databases.source import SqlSource
from openetl_dagster.adapters.databases.sqlite import SqliteConfig
from openetl_dagster.adapters.databases.sqlite.session import SqliteSession
from openetl_dagster.adapters.databases.sqlite.survey import observe
from openetl_dagster.adapters.databases.target import SqlTarget
from openetl_dagster.core.errors import AdapterError, ErrorCode
from openetl_dagster.core.source import Batches, Query, Shape
from openetl_dagster.core.types import select_fields


class SqliteSource(SqlSource[SqliteConfig, SqliteSession]):
    # The file's count of changes when the types were found, and its stamp as of the snapshot.
    _surveyed: int | None = None
    _pinned: list[str] | None = None

    def connect(self) -> SqliteSession:
        file = self.config.file(self.connection.directory)
        if not file.is_file():
            raise AdapterError(f"There is no SQLite file {file}. Check config.path.", ErrorCode.NOT_FOUND)
        return SqliteSession(self.connection, writes=False)

    def describe(self, table: str) -> Shape:
        if table not in self.shapes:
            if not self.shapes:
                self._surveyed = self.session.scalar("PRAGMA data_version")
            self.shapes[table] = observe(self.session, super().describe(table), self.relation(table))
        return self.shapes[table]

    def snapshot(self, query: Query) -> Shape:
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

    def estimate_rows(self, query: Query) -> int | None:
        return self.session.count(query.table) if self.reads_table and not query.filter and not query.limit else None

    def is_current(self) -> bool:
        return True

    def version(self, table: str) -> str | None:
        # A query or view may give other rows from the same file, and a file that we write changes by itself.
        if not self.reads_table or self.session.file in self.connection.written_files:
            return None
        if self.session.fold_name(table) not in map(self.session.fold_name, self.session.list_tables()):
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
        files = [self.session.file, self.session.file.with_name(f"{self.session.file.name}-wal")]
        # Even a reader makes an empty log.
        stats = [file.stat() for file in files if file.exists()]
        return repr([(stat.st_size, stat.st_mtime_ns) for stat in stats if stat.st_size])


class SqliteTarget(SqlTarget[SqliteConfig, SqliteSession]):
    def connect(self) -> SqliteSession:
        return SqliteSession(self.connection, writes=True)

    def reader(self) -> SqliteSource:
        return SqliteSource(replace(self.connection, endpoint="table_query"))
