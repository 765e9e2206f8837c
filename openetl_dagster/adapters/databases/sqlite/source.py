"""SQLite as a source."""

from collections.abc import Sequence

from openetl_dagster.adapters.databases.file_source import CatalogEntry, FileDatabaseSource
from openetl_dagster.adapters.databases.sqlite import SqliteConfig
from openetl_dagster.adapters.databases.sqlite.reader import SqliteReader
from openetl_dagster.core.query import Query
from openetl_dagster.core.source import Extract, TableSchema
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.columns import select_fields


class SqliteSource(FileDatabaseSource[SqliteConfig, SqliteReader]):
    # The file's data version when the types were inferred.
    _inferred_at: int | None = None
    # The file's size and time just before and after the snapshot began. If they differ, the version is unknown.
    _snapshot_stamps: list[str] | None = None

    def connect(self) -> SqliteReader:
        self.existing_file("SQLite")
        return SqliteReader(self.connection, writes=False)

    def inspect_table(self, table: str) -> TableSchema:
        if not self.schemas:
            self._inferred_at = self.session.scalar("PRAGMA data_version")
        return self.session.infer_schema(super().inspect_table(table), self.relation(table))

    def snapshot(self, queries: Sequence[Query]) -> list[Extract]:
        session, before = self.session, self.stamp("-wal")
        session.execute("BEGIN")
        session.scalar("SELECT count(*) FROM sqlite_master")
        self._snapshot_stamps = [before, self.stamp("-wal")]
        if session.scalar("PRAGMA data_version") != self._inferred_at:
            self.schemas.clear()
        return super().snapshot(queries)

    def end_read(self) -> None:
        self._snapshot_stamps = None
        super().end_read()

    def read(self, query: Query) -> Batches:
        columns = self.table_schema(query.table).columns
        select = self.select(query, map(self.session.quote, query.fields))
        return self.session.stream(select, select_fields(columns, query.fields), query.batch_size)

    def catalog(self) -> tuple[list[CatalogEntry], dict[str, str]]:
        """A column that is dropped and added again moves to the end, and a rebuilt table starts on another page."""
        tables = "(SELECT * FROM sqlite_master WHERE type = 'table' AND rootpage > 0) AS m"
        # Only the table's SQL has a generated column's expression.
        about = "c.cid || ' ' || c.type || ' ' || iif(c.hidden, m.sql, coalesce(c.dflt_value, ''))"
        entries = self.session.rows(
            f"SELECT m.name, c.name, {about} FROM {tables}, pragma_table_xinfo(m.name) AS c "
            f"UNION ALL SELECT name, '', CAST(rootpage AS TEXT) FROM {tables}"
        )
        return entries, dict(self.session.rows("SELECT name, sql FROM sqlite_master WHERE type = 'view'"))

    def definition(self, table: str) -> dict[str, str]:
        found = super().definition(table)
        if self.file in self.connection.written_files:
            return found
        # Only the schema version shows a column that was dropped and added again, but our own loads change it too.
        return found | {"": f"{found.get('', '')} {self.session.scalar('PRAGMA schema_version')}"}

    def version(self, table: str) -> str | None:
        if not self.is_plain_table(table):
            return None
        stamps = set(self._snapshot_stamps or [self.stamp("-wal")])
        return stamps.pop() if len(stamps) == 1 else None

    def probe(self, table: str) -> str:
        if version := self.version(table):
            return version
        session, relation = self.session, self.relation(table)
        row_hash = session.row_hash(list(session.query_schema(relation).columns))
        return repr(session.rows(f"SELECT count(*), sum({row_hash}) FROM {relation}"))
