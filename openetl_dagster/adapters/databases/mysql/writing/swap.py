"""Replaces a table by renaming its stage, where nobody can tell that from deleting and inserting all rows.

Views and grants go by the name, and so stay. Triggers and foreign keys would leave with the old table, and a reader
whose snapshot is older than the stage would find the new one empty. So a table is swapped only if the server shows
that there are none of those.
"""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from openetl_dagster.adapters.databases.mysql.reader import MySqlReader
from openetl_dagster.adapters.databases.mysql.transactions import open_transactions
from openetl_dagster.sql.state import STATES
from openetl_dagster.types.errors import AdapterError, ErrorCode

# How long a swap waits for older snapshots to end, and then for the table to be free.
WAIT_SECONDS = 1.0
# With one of these, others may copy the table. Their snapshots cannot be seen, and the log would show them no rows.
COPYING_SETTINGS = ("log_bin", "wsrep_on", "aurora_version")
_LOCK_WAIT_TIMEOUT = 1205
_INDEX = re.compile(r"\n  ((?:UNIQUE )?KEY `\w+` \((?:`[\w ]+`(?:\(\d+\))?(?: DESC)?,?)+\)),?(?=\n)")
_COMMENT = re.compile(r" COMMENT='(?:[^']|'')*'$")
# InnoDB lists other names in a code of its own.
_PLAIN_NAME = re.compile(r"\w+", re.ASCII)


def stands_alone(session: MySqlReader, table: str) -> bool:
    """Whether the server shows that no trigger, foreign key, replica or reader of the log can depend on the table."""
    text, name = session.literal, session.fold_name(table)
    if not _PLAIN_NAME.fullmatch(session.schema + name):
        return False
    schema, path = text(session.schema), text(f"{session.schema}/{name}".lower())
    granted = """privilege_type = 'TRIGGER' AND grantee = CONCAT("'", REPLACE(CURRENT_USER(), '@', "'@'"), "'")"""
    results = session.results(
        # Triggers are shown only to a user who may create them.
        f"SELECT 1 FROM information_schema.user_privileges WHERE {granted} UNION ALL SELECT 1 FROM "
        rf"information_schema.schema_privileges WHERE {granted} AND BINARY REPLACE(table_schema, '\\', '') = {schema}",
        "SELECT 1 FROM information_schema.triggers "
        f"WHERE event_object_schema = {schema} AND event_object_table = {text(name)}",
        # This list also has the keys of tables that the user may not see. It takes the PROCESS privilege.
        f"SELECT 1 FROM information_schema.innodb_{'sys_' * session.is_mariadb}foreign "
        f"WHERE {path} IN (LOWER(for_name), LOWER(ref_name))",
        f"SHOW VARIABLES WHERE variable_name IN {COPYING_SETTINGS} AND value NOT IN ('', 'OFF')",
        unless=ErrorCode.AUTHENTICATION_FAILED,
    )
    return [bool(result.rows) for result in results] == [True, False, False, False]


def missing_indexes(session: MySqlReader, relation: str, stage: str) -> list[str] | None:
    """The indexes that would make the stage's definition equal the table's. None if more than that differs."""
    shown = session.results(*(f"SHOW CREATE TABLE {one}" for one in (relation, stage)))
    theirs, ours = (_COMMENT.sub("", "\n" + result.rows[0][1].partition("\n")[2]) for result in shown)
    rest = {_INDEX.sub("", one).replace(",\n", "\n") for one in (theirs, ours)}
    wanted, present = _INDEX.findall(theirs), _INDEX.findall(ours)
    is_alike = len(rest) == 1 and set(present) <= set(wanted)
    return [index for index in wanted if index not in present] if is_alike else None


def outwait_snapshots(session: MySqlReader) -> bool:
    """Whether all snapshots that were taken before now have ended, after a short wait."""
    deadline, older = time.monotonic() + WAIT_SECONDS, None
    while (listed := open_transactions(session)) and listed.is_current:
        found = {one.origin for one in listed.transactions if one.keeps_snapshot}
        if not (older := found if older is None else older & found):
            return True
        if time.monotonic() > deadline:
            break
    return False


@dataclass
class Swap:
    """A state counts only for the table whose id it has. Both tables have theirs stored, so the rename decides."""

    session: MySqlReader
    table: str
    stage: str
    columns: list[str]
    # The id of the table that is there, as SQL.
    old_id: str

    def __post_init__(self) -> None:
        self._states, self._name = (
            self.session.relation(STATES),
            self.session.literal(self.session.fold_name(self.table)),
        )
        self._old_entries = f"{self._states} WHERE table_name = {self._name} AND incarnation = {self.old_id}"
        self._old_states = self.session.rows(f"SELECT state FROM {self._old_entries}")

    def keep_old_states(self) -> None:
        """Call this in the transaction that has stored the new ones."""
        for number, (state,) in enumerate(self._old_states):
            values = [self._name, f"'before a swap {number}'", self.old_id, self.session.literal(state)]
            self.session.queue(f"INSERT INTO {self._states} VALUES ({', '.join(values)})")

    def finish(self, spare: str) -> None:
        """Leaves the old rows, or a copy of the new ones, in the stage."""
        session, relation = self.session, self.session.relation(self.table)

        def loses_nothing() -> bool:
            return stands_alone(session, self.table) and missing_indexes(session, relation, self.stage) == []

        if _exchange(session, relation, self.stage, spare, loses_nothing):
            session.run(f"DELETE FROM {self._old_entries}")
            return
        names = session.names(self.columns)
        session.queue("BEGIN")
        session.queue(f"DELETE FROM {relation}")
        session.queue(f"INSERT INTO {relation} ({names}) SELECT {names} FROM {self.stage}")
        session.queue(f"DELETE FROM {self._old_entries}")
        session.run(f"UPDATE {self._states} SET incarnation = {self.old_id} WHERE table_name = {self._name}")
        session.run("COMMIT")


def _exchange(session: MySqlReader, relation: str, stage: str, spare: str, loses_nothing: Callable[[], bool]) -> bool:
    """Gives each the other's name in one step. False if the table stays in use, or has been given something new."""
    deadline = time.monotonic() + WAIT_SECONDS
    # Whoever has kept the table in use may have been altering it.
    while loses_nothing():
        # Readers queue behind a statement that waits for the table. MySQL's shortest wait is a second.
        session.queue(f"SET @_openetl_wait = @@lock_wait_timeout, lock_wait_timeout = {not session.is_mariadb:d}")
        try:
            session.run(f"RENAME TABLE {relation} TO {spare}, {stage} TO {relation}, {spare} TO {stage}")
        except AdapterError as error:
            if error.context.get("errno") != _LOCK_WAIT_TIMEOUT:
                raise
        else:
            return True
        finally:
            session.queue("SET lock_wait_timeout = @_openetl_wait")
        if time.monotonic() > deadline:
            break
        time.sleep(0.02)
    return False
