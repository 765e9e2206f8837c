"""One snapshot, and the log up to it, for all tables of a run. They are then consistent, and are decoded once."""

from contextlib import closing

from openetl_dagster.adapters.databases.postgresql import PostgresConfig
from openetl_dagster.adapters.databases.postgresql.log.decoding import Commit, LogPass, visibility
from openetl_dagster.adapters.databases.postgresql.log.slot import Slot
from openetl_dagster.adapters.databases.postgresql.reader import PostgresReader
from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.log import RunScope
from openetl_dagster.runtime.disk.spool import Spool
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.errors import AdapterError, ErrorCode

SERVER_TIME = "extract(epoch FROM clock_timestamp())::float8"


class SharedSnapshot:
    def __init__(self, connection: Connection[PostgresConfig], slot: Slot, run: RunScope) -> None:
        session = self._session = run.enter_context(closing(PostgresReader(connection)))
        self.spool = run.enter_context(closing(Spool()))
        self.taken: float = session.scalar(f"SELECT {SERVER_TIME}")
        session.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        ((self.exported, snapshot),) = session.rows("SELECT pg_export_snapshot(), txid_current_snapshot()")
        with slot.locked():
            self.end = slot.end(flush=True)
            self.full_pass = LogPass(0, self.end, visibility(snapshot)).drain(self._spooled(slot.peek(self.end, None)))
        # The expected commits that a table has found in this log already.
        self.verified_commits: set[Commit | None] = {None}

    def check(self) -> None:
        """Raises if the snapshot has ended with its connection."""
        try:
            self._session.scalar("SELECT 1")
        except AdapterError:
            raise AdapterError(
                "The connection that held this run's snapshot was lost, so this table cannot be read at the same "
                "moment as the tables before it. Run again to bring all tables to one moment.",
                ErrorCode.DOWNLOAD_FAILED,
            ) from None

    def new_pass(self, since: int, witness: Commit | None, expected: Commit | None, tables: list[int]) -> LogPass:
        """The finished `full_pass` if these tables have no new changes, or else a pass that is yet to run."""
        known = min(since - 1, witness[0]) if witness else -1
        if expected in self.verified_commits and all(self.full_pass.latest.get(table, -1) <= known for table in tables):
            return self.full_pass
        return LogPass(since, self.end, self.full_pass.sees, expected)

    def _spooled(self, batches: Batches) -> Batches:
        with closing(batches):
            for batch in batches:
                self.spool.add(batch)
                yield batch
