"""Erases from a database file the values that a changed mask has replaced.

A deleted row stays in the file until its place is used again. So a load that changes a mask first commits an empty
table as a reminder. After the load, the file is rewritten and the reminder is dropped. After a kill, the next run
does that.
"""

from abc import abstractmethod
from typing import Generic, TypeVar

from openetl_dagster.adapters.databases.source import SqlConfigT
from openetl_dagster.adapters.databases.target import SqlTarget
from openetl_dagster.core.state import BOOKKEEPING, TableState
from openetl_dagster.core.target import Load, Outcome
from openetl_dagster.sql.stage import SqlStage
from openetl_dagster.sql.writer import Session
from openetl_dagster.types.errors import AdapterError

REMINDER = f"{BOOKKEEPING}erase"


class FileSession(Session):
    @abstractmethod
    def rewrite_file(self) -> None:
        """Leaves nothing in the file, or beside it, that has been deleted. Call this outside a transaction."""

    def is_shared(self) -> bool:
        """Whether this run's source has the file open too, in a way that keeps it from being rewritten."""
        return False


FileSessionT = TypeVar("FileSessionT", bound=FileSession)


class ErasingTarget(SqlTarget[SqlConfigT, FileSessionT], Generic[SqlConfigT, FileSessionT]):
    def try_lock(self, table: str) -> bool:
        # The engine has locked the file by now.
        if not self.session.is_shared():
            _erase_if_due(self.session)
        return super().try_lock(table)

    def begin(self, load: Load) -> SqlStage:
        return ErasingStage(self.session, load, self.connect)


class ErasingStage(SqlStage):
    session: FileSession

    def publish(self, state: TableState) -> Outcome:
        if self.existing and self.load.clears:
            before = self.books.states().get(state.pipeline)
            if state.masks != (before.masks if before else {}):
                self.session.execute("COMMIT")
                self.session.execute(f"CREATE TABLE IF NOT EXISTS {self.session.relation(REMINDER)} (unused INTEGER)")
                self.session.execute("BEGIN")
        outcome = super().publish(state)
        try:
            _erase_if_due(self.session)
        except AdapterError as error:
            error.context["data"] = "The rows were loaded."
            raise
        return outcome


def _erase_if_due(session: FileSession) -> None:
    if session.shape(REMINDER) is None:
        return
    try:
        session.rewrite_file()
    except AdapterError as error:
        raise AdapterError(
            f"A mask has changed, and the old values could not be erased from the file. {error.message} "
            f"The next run tries again. To leave them there, drop the table {REMINDER}.",
            error.code,
            cause=error.cause,
        ) from None
    session.drop(session.relation(REMINDER))
