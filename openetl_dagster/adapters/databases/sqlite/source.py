"""SQLite as a source."""

from collections.abc import Sequence

from openetl_dagster.adapters.databases.file_definitions import marks
from openetl_dagster.adapters.databases.file_source import FileDatabaseSource
from openetl_dagster.adapters.databases.sqlite import SqliteConfig
from openetl_dagster.adapters.databases.sqlite.inference import observe
from openetl_dagster.adapters.databases.sqlite.reader import SqliteReader
from openetl_dagster.core.query import Query
from openetl_dagster.core.source import Extract, TableSchema
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.columns import select_fields


class SqliteSource(FileDatabaseSource[SqliteConfig, SqliteReader]):
    # The file's count of changes when the types were found, and its stamp as of the snapshot.
    _inferred_at: int | None = None
    _pinned: list[str] | None = None

    def connect(self) -> SqliteReader:
        self.existing_file(self.config.file(self.connection.directory), "SQLite")
        return SqliteReader(self.connection, writes=False)

    def inspect_table(self, table: str) -> TableSchema:
        if not self.schemas:
            self._inferred_at = self.session.scalar("PRAGMA data_version")
        return observe(self.session, super().inspect_table(table), self.relation(table))

    def snapshot(self, queries: Sequence[Query]) -> list[Extract]:
        session, before = self.session, self._stamp()
        session.execute("BEGIN")
        session.scalar("SELECT count(*) FROM sqlite_master")
        self._pinned = [before, self._stamp()]
        if session.scalar("PRAGMA data_version") != self._inferred_at:
            self.schemas.clear()
        return super().snapshot(queries)

    def end_read(self) -> None:
        self._pinned = None
        super().end_read()

    def read(self, query: Query) -> Batches:
        whole = self.table_schema(query.table).columns
        select = self.select(query, map(self.session.quote, query.fields))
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
        digest = session.digest(list(map(session.quote, session.query_schema(relation).columns.names)))
        return repr(session.rows(f"SELECT count(*), sum(openetl_crc32({digest})) FROM {relation}"))

    def _stamp(self) -> str:
        return self.stamp(self.session.file, "-wal")
