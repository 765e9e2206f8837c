"""What the random histories need from the tests' own servers."""

from psycopg.rows import dict_row

from openetl_dagster.testing.merge.source import SourceTable
from tests.support.workspace import postgres


def dropping_with(execute):
    """A `Store.drop_column` for a SQL database."""
    return lambda table, column: execute(f"ALTER TABLE {table} DROP COLUMN {column}")


class PostgresTable(SourceTable):
    """This source adds late commits, raw COPY, and loads that resume although some rows have changed."""

    def __init__(self, folder, database):
        super().__init__(folder)
        self._database, self._connection, self._late = database, database.connect(), None

    @property
    def connector(self):
        return postgres("histories", table=self.name)

    @property
    def vault(self):
        return {"histories": self._database.credential}

    def create(self, *, primary_key):
        super().create(primary_key=primary_key)
        # A load is split by pages, so the few rows must fill several.
        self.execute(f"ALTER TABLE {self.name} SET (fillfactor = 10, autovacuum_enabled = false)")

    def execute(self, statement):
        cursor = self._connection.cursor(row_factory=dict_row).execute(statement)
        return cursor.fetchall() if cursor.description else []

    def widen_to_text(self, column):
        self.execute(f"ALTER TABLE {self.name} ALTER {column} TYPE text")

    def execute_late(self, statement):
        self._late = self._database.connect(autocommit=False)
        self._late.execute(statement)

    def commit_late(self):
        self._late.commit()
        self._late.close()

    def close(self):
        if self._late:
            self._late.close()
        self._connection.close()
