"""The statements that move staged rows into their table, for each write mode."""

from openetl_dagster.adapters.databases.session import Session
from openetl_dagster.core.errors import AdapterError, BadValueError, ErrorCode, invalid_config
from openetl_dagster.core.modes import not_ours
from openetl_dagster.core.target import Load


class Publication:
    """In the statements, `t` is the table and `s` is the stage."""

    def __init__(self, session: Session, load: Load, stage: str) -> None:
        self.session, self.load, self.stage = session, load, stage
        self.table = session.relation(load.table)
        self.columns: list[str] = load.schema.names
        self.keys = list(load.keys)
        self.loaded = self.deleted = 0

    def create(self, staged: int, *, numbered: bool) -> None:
        session = self.session
        if self.load.mode == "upsert":
            staged -= self._settle_keys()
        if numbered:
            session.execute(f"ALTER TABLE {self.stage} DROP COLUMN {session.arrival}")
        session.execute(f"ALTER TABLE {self.stage} RENAME TO {session.quote(session.fit_name(self.load.table))}")
        # Appending repeats keys.
        if self.keys and self.load.mode != "append":
            session.reserve([self.table])
            session.execute(f"ALTER TABLE {self.table} ADD PRIMARY KEY ({session.names(self.keys)})")
        self.loaded += staged

    def merge(self, table_key: tuple[str, ...], departed: str | None) -> None:
        self.session.reserve([self.table, self.stage])
        if self.load.mode == "append":
            self._insert()
        elif self.load.mode == "replace":
            self._replace(table_key)
        else:
            self._upsert(departed)
        for relation in filter(None, (self.stage, departed)):
            self.session.execute(f"DROP TABLE {relation}")

    def _replace(self, table_key: tuple[str, ...]) -> None:
        if not self.session.is_referenced(self.load.table):
            # Not TRUNCATE: that would show an empty table to a reader whose snapshot is older.
            self.session.execute(f"DELETE FROM {self.table}")
            self._insert()
            return
        # Emptying the table would break, or cascade into, the tables that point at it.
        if not table_key or not set(table_key) <= set(self.columns):
            raise invalid_config(
                f"Other tables point at {self.load.table}, so replace needs its primary key among the columns."
            )
        self.keys = list(table_key)
        self.session.analyze(self.stage)
        self._refuse_repeats()
        self._delete(f"NOT {self._matched(self.stage, 's', 't')}")
        self._update(self.columns)
        self._insert(f"NOT {self._matched(self.table, 't', 's')}")

    def _upsert(self, departed: str | None) -> None:
        self.session.analyze(self.stage)
        self._settle_keys()
        if departed:
            self.session.analyze(departed)
            self._delete(f"{self._matched(departed, 'd', 't')} AND NOT {self._matched(self.stage, 's', 't')}")
        known = self._matched(self.table, "t", "s")
        if self.load.on_conflict == "update":
            self._update(list(self.load.update_fields or self.columns))
        elif self.load.on_conflict == "error" and (
            count := self.session.scalar(f"SELECT count(*) FROM {self.stage} AS s WHERE {known}")
        ):
            raise self._conflict(f"{count:,} rows have a key that the table holds already, and on_conflict is error")
        self._insert(f"NOT {known}")

    def _settle_keys(self) -> int:
        """Leaves each key once in the stage, and gives the number of rows that went."""
        if self.load.unique:
            return 0
        session = self.session
        for key in self.keys:
            if session.rows(f"SELECT 1 FROM {self.stage} WHERE {session.quote(key)} IS NULL LIMIT 1"):
                raise BadValueError(key, "is an upsert key and holds a NULL. Filter such rows out with IS NOT NULL.")
        if self.load.on_conflict == "error":
            self._refuse_repeats()
            return 0
        arrival = session.arrival
        winner_first = f"{arrival} {'DESC' if self.load.on_conflict == 'update' else 'ASC'}"
        return session.execute(
            f"DELETE FROM {self.stage} WHERE {arrival} IN (SELECT {arrival} FROM (SELECT {arrival}, row_number() OVER "
            f"(PARTITION BY {session.names(self.keys)} ORDER BY {winner_first}) AS place FROM {self.stage}) AS ranked "
            "WHERE place > 1)"
        )

    def _refuse_repeats(self) -> None:
        keys = self.session.names(self.keys)
        if self.session.rows(f"SELECT 1 FROM {self.stage} GROUP BY {keys} HAVING count(*) > 1 LIMIT 1"):
            raise self._conflict("the source repeats a key")

    def _conflict(self, what: str) -> AdapterError:
        return AdapterError(f"Key ({', '.join(self.keys)}): {what}.", ErrorCode.VALIDATION_FAILED)

    def _same_key(self, left: str, right: str) -> str:
        return " AND ".join(f"{left}.{key} = {right}.{key}" for key in map(self.session.quote, self.keys))

    def _matched(self, relation: str, alias: str, outer: str) -> str:
        return f"EXISTS (SELECT 1 FROM {relation} AS {alias} WHERE {self._same_key(alias, outer)})"

    def _insert(self, condition: str = "TRUE") -> None:
        names = self.session.names
        self.loaded += self.session.execute(
            f"INSERT INTO {self.table} ({names(self.columns)}) {self.session.insert_option} "
            f"SELECT {names(self.columns, 's')} FROM {self.stage} AS s WHERE {condition}"
        )

    def _update(self, columns: list[str]) -> None:
        if not (quoted := [self.session.quote(name) for name in columns if name not in self.keys]):
            return
        changed = self.session.differs([f"t.{name}" for name in quoted], [f"s.{name}" for name in quoted])
        self.loaded += self.session.execute(
            f"UPDATE {self.table} AS t SET {', '.join(f'{name} = s.{name}' for name in quoted)} "
            f"FROM {self.stage} AS s WHERE {self._same_key('t', 's')} AND {changed}"
        )

    def _delete(self, condition: str) -> None:
        if not self.load.may_delete:
            if self.session.rows(f"SELECT 1 FROM {self.table} AS t WHERE {condition} LIMIT 1"):
                raise not_ours(self.load.table)
            return
        self.deleted += self.session.execute(f"DELETE FROM {self.table} AS t WHERE {condition}")
