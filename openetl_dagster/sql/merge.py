"""The statements that move staged rows into their table, for each write mode."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from openetl_dagster.core.state import VALID_FROM, VALID_TO
from openetl_dagster.core.target import Load
from openetl_dagster.engine.modes import not_ours
from openetl_dagster.sql.writer import Session
from openetl_dagster.types.columns import family, is_number_text
from openetl_dagster.types.errors import AdapterError, ErrorCode, invalid_config


class MergeSql:
    """In the statements, `t` is the table, `s` is the stage, and `d` holds departed or surviving keys."""

    def __init__(self, session: Session, load: Load, stage: str, table: str | None = None) -> None:
        self.session, self.load, self.stage = session, load, stage
        self.table = table or session.relation(load.table)
        self.columns: list[str] = load.schema.names
        # Appending repeats keys.
        self.keys = [] if load.mode == "append" else list(load.keys)
        self.departed: str | None = None
        self.survivors: str | None = None
        # One row, with the time at which rows end.
        self.ending: str | None = None
        self.loaded = self.deleted = 0

    def with_other(self, load: Load, stage: str, table: str) -> "MergeSql":
        other = MergeSql(self.session, load, stage, table)
        other.departed, other.survivors, other.ending = self.departed, self.survivors, self.ending
        return other

    def create(self, staged: int, extra_columns: list[str]) -> None:
        self._index(self.departed)
        self.loaded = staged - self.settle_keys()
        if self.loaded < staged:
            self.session.forget_deleted()
        self.session.create_from(self.stage, self.load.table, list(self.load.table_key), extra_columns)
        self._drop(self.departed, self.ending)

    def merge(self, table_key: tuple[str, ...]) -> None:
        self.session.reserve([self.table, self.stage])
        for relation in filter(None, (self.stage, self.departed, self.survivors)):
            self.session.analyze(relation)
        if self.load.mode == "upsert" or self.load.scope:
            self._index(self.stage, self.departed, self.survivors)
        self.settle_keys()
        rest = self.with_other(self.make_room(table_key), self.stage, self.table)
        rest.add_rows()
        self.loaded = rest.loaded
        self._drop(self.stage, self.departed, self.survivors, self.ending)

    def make_room(self, table_key: tuple[str, ...]) -> Load:
        """Deletes the rows that must go, and gives what is then left of the load, for `add_rows`."""
        load = self.load
        if load.clears:
            return self._clear(table_key)
        if load.mode == "upsert" and load.prunes:
            self._delete(self._pruned())
        if load.mode == "upsert" and self.departed:
            outdated = self._departed("t", f"({self._unversioned('d')} OR {self._not_older('d', 't')})")
            self._delete(f"{outdated} AND NOT {self._matched(self.stage, 's', 't')}")
        return load

    def add_rows(self) -> None:
        load = self.load
        if load.mode != "upsert":
            return self._append_once() if load.identity else self._insert()
        if load.history:
            return self._add_versions()
        if load.on_conflict == "error" and (
            count := self.session.scalar(
                f"SELECT count(*) FROM {self.stage} AS s WHERE {self._known(lambda _: self._is_live())}"
            )
        ):
            raise self._conflict(f"{count:,} rows have a key that the table holds already, and on_conflict is error")
        if load.soft_delete:
            self._update(self.columns, f"NOT {self._is_live()} AND {self._not_older('s', 't')}")
        if load.on_conflict == "update" and self.session.merges_in_one_pass(load.table, self.keys):
            return self._merge(load.tracked_columns, self._not_older("s", "t"))
        if load.on_conflict == "update":
            self._update(load.tracked_columns, self._not_older("s", "t"))
        return self._insert(f"NOT {self._known()}")

    def _add_versions(self) -> None:
        session, load = self.session, self.load
        end = session.quote(VALID_TO)
        own = session.names([name for name in self.columns if name != VALID_TO], "r")
        rows = f"(SELECT {own}, e.{end} FROM {self.stage} AS r CROSS JOIN {self.ending} AS e)"
        if names := load.tracked_columns:
            changed = session.differs(self._exact(names, "t."), self._exact(names, "s."))
            which = f"{self._same_key('t', 's')} AND {self._is_live()} AND {self._not_older('s', 't')} AND {changed}"
            session.update(load.table, self.table, rows, [VALID_TO], which)
        # Nor does an older version open a row that has ended.
        known = self._known(lambda new: f"({self._is_live()} OR {self._not_older(new, 't')} IS NOT TRUE)")
        self._insert(f"NOT {known}", f"{rows} AS s", without=VALID_TO)

    def _is_live(self) -> str:
        end = self.load.end_column
        return f"(t.{self.session.quote(end)} IS NULL)" if end else "TRUE"

    def concerns(self) -> str:
        """A condition on `t` that holds for every row that the merge might read or change."""
        load = self.load
        tests = [self._scope()] if load.clears or load.identity else []
        tests += [self._pruned()] if load.prunes else []
        if self.keys:
            tests += [self._matched(self.stage, "d", "t"), *([self._departed("t", "TRUE")] if self.departed else [])]
        return " OR ".join(f"({test})" for test in tests) or "FALSE"

    def _known(self, also: Callable[[str], str] = lambda new: "TRUE") -> str:
        """A condition on `s`: the table has its key, in a row that meets what `also` gives for the stage's alias."""
        shape = None if self.session.has_hash_joins else self.session.shape(self.load.table)
        as_stored = {key for key in self.keys if self._indexed_key(key, "t") == f"t.{self.session.quote(key)}"}
        if shape is None or (shape.primary_key and set(shape.primary_key) <= {*as_stored, VALID_FROM}):
            return self._matched(self.table, "t", "s", also("s"))
        # The table may lack an index, so it is read once, and not once for each staged row.
        own, joined = (self.session.digest(self._exact(self.keys, f"{alias}.")) for alias in "sd")
        pairs = f"{self.table} AS t JOIN {self.stage} AS d ON {self._same_key('t', 'd')} AND {also('d')}"
        return f"({own} IN (SELECT {joined} FROM {pairs}))"

    def _clear(self, table_key: tuple[str, ...]) -> Load:
        if not self.session.is_referenced(self.load.table):
            # Not TRUNCATE: that would show an empty table to a reader whose snapshot is older.
            rows = f"FROM {self.table} WHERE {self._scope()}"
            self.session.change(f"DELETE {rows}", rows)
            if self.load.scope and self.keys:
                # A row whose time has changed leaves its old window.
                self._delete_rows(self.table, "t", self._matched(self.stage, "s", "t"))
            return replace(self.load, mode="append", identity=())
        # Emptying the table would break, or cascade into, the tables that point at it.
        if not table_key or not set(table_key) <= set(self.columns):
            raise invalid_config(
                f"Other tables point at {self.load.table}, so replace needs its primary key among the columns."
            )
        self.keys = list(table_key)
        self._index(self.stage)
        self._refuse_repeats()
        self._delete(self._pruned())
        plain = replace(self.load, update_fields=None, on_conflict="update", history=False, soft_delete=False)
        return replace(plain, mode="upsert", keys=table_key, version=None)

    def _append_once(self) -> None:
        """Equal rows are counted, so that a source with two of them gives the table two."""
        session = self.session
        digest = session.digest(self._exact(self.load.identity))
        numbered = (
            f"SELECT *, row_number() OVER (PARTITION BY _openetl_digest) AS _openetl_copy "
            f"FROM (SELECT *, {digest} AS _openetl_digest FROM {self.stage}) AS digested"
        )
        newest = self.load.newest
        rows = self.table if newest is None else f"({session.newest_rows(self.table, newest)}) AS newest"
        present = f"SELECT {digest} AS _openetl_digest, count(*) AS _openetl_copies FROM {rows}"
        self._insert(
            "_openetl_copy > coalesce(_openetl_copies, 0)",
            f"({numbered}) AS s LEFT JOIN ({present} WHERE {self._scope()} GROUP BY 1) AS t USING (_openetl_digest)",
        )

    def settle_keys(self) -> int:
        """Leaves each key of an upsert once in the stage, and gives the number of rows that went."""
        session, load = self.session, self.load
        if load.unique or load.mode != "upsert":
            return 0
        if load.on_conflict == "error":
            self._refuse_repeats()
            return 0
        arrival, direction = session.arrival, "DESC" if load.on_conflict == "update" else "ASC"
        by_version = f"{self._version('s')} IS NULL, {self._version('s')} {direction}, " if load.version else ""
        keys = ", ".join(self._exact(self.keys))
        gone = session.execute(
            f"DELETE FROM {self.stage} WHERE {arrival} IN (SELECT place FROM (SELECT {arrival} AS place, row_number() "
            f"OVER (PARTITION BY {keys} ORDER BY {by_version}{arrival} {direction}) AS standing "
            f"FROM {self.stage} AS s) AS ranked WHERE standing > 1)"
        )
        if self.departed and load.version:
            newer = self._departed("s", f"{self._version('d')} > {self._version('s')}")
            gone += self._delete_rows(self.stage, "s", newer)
        return gone

    def _refuse_repeats(self) -> None:
        keys = ", ".join(self._exact(self.keys))
        if self.session.rows(f"SELECT 1 FROM {self.stage} GROUP BY {keys} HAVING count(*) > 1 LIMIT 1"):
            raise self._conflict("the source repeats a key")

    def _conflict(self, what: str) -> AdapterError:
        return AdapterError(f"Key ({', '.join(self.keys)}): {what}.", ErrorCode.VALIDATION_FAILED)

    def _scope(self) -> str:
        return self.session.where(self.load.scope, self.load.schema)

    def _pruned(self) -> str:
        return f"{self._scope()} AND NOT {self._matched(self.survivors or self.stage, 'd', 't')}"

    def _version(self, alias: str) -> str:
        field = self.load.schema.field(self.load.version)
        value = f"{alias}.{self.session.quote(field.name)}"
        if is_number_text(field):
            return f"CAST({value} AS DECIMAL(38, 0))"
        # ISO text with different offsets does not sort by time.
        return self.session.as_instant(value) if family(field.type) == "text" else self.session.ranked(value, field)

    def _not_older(self, new: str, old: str) -> str:
        if self.load.version is None or self.load.overrules:
            return "TRUE"
        return f"({self._version(old)} IS NULL OR {self._version(new)} >= {self._version(old)})"

    def _unversioned(self, alias: str) -> str:
        return f"{self._version(alias)} IS NULL" if self.load.version else "FALSE"

    def _same_key(self, left: str, right: str, keys: Sequence[str] = ()) -> str:
        keys = keys or self.keys
        # The plain test can use an index. The exact one is the same unless the column has a loose collation.
        plain = [(self._indexed_key(key, left), self._indexed_key(key, right)) for key in keys]
        exact = zip(self._exact(keys, f"{left}."), self._exact(keys, f"{right}."), strict=True)
        return " AND ".join(f"{one} = {other}" for one, other in dict.fromkeys([*plain, *exact]))

    def _indexed_key(self, key: str, alias: str) -> str:
        return self.session.indexed_key(f"{alias}.{self.session.quote(key)}", self.load.schema.field(key))

    def _departed(self, outer: str, also: str) -> str:
        same = self._same_key("d", outer, self.load.departure_keys)
        return f"EXISTS (SELECT 1 FROM {self.departed} AS d WHERE {same} AND {also})"

    def _matched(self, relation: str, alias: str, outer: str, also: str = "TRUE") -> str:
        return f"EXISTS (SELECT 1 FROM {relation} AS {alias} WHERE {self._same_key(alias, outer)} AND {also})"

    def _insert(self, condition: str = "TRUE", rows: str | None = None, without: str = "") -> None:
        names, computed = self.session.names, self.session.computed_columns(self.load.table, updating=False)
        columns = [name for name in self.columns if name not in (*computed, without)]
        into = f"{self.session.insert_into(self.load.table, self.table)} ({names(columns)})"
        new = f"FROM {rows or f'{self.stage} AS s'} WHERE {condition}"
        statement = f"{into} {self.session.insert_option} SELECT {names(columns, 's')} {new}"
        self.loaded += self.session.change(statement, new, adds=True)

    def _update(self, columns: list[str], condition: str) -> None:
        if names := self._updatable(columns):
            which = f"{self._same_key('t', 's')} AND {condition} AND {self._changed(names)}"
            self.loaded += self.session.update(self.load.table, self.table, self.stage, names, which)

    def _merge(self, columns: list[str], condition: str) -> None:
        """`_update` and `_insert`, with one search of the table."""
        session, computed = self.session, self.session.computed_columns(self.load.table, updating=False)
        statement = f"MERGE INTO {self.table} AS t USING {self.stage} AS s ON {self._same_key('t', 's')} "
        if names := self._updatable(columns):
            values = ", ".join(f"{name} = s.{name}" for name in map(session.quote, names))
            statement += f"WHEN MATCHED AND {condition} AND {self._changed(names)} THEN UPDATE SET {values} "
        new = [name for name in self.columns if name not in computed]
        insert = f"INSERT ({session.names(new)}) {session.insert_option} VALUES ({session.names(new, 's')})"
        self.loaded += session.execute(f"{statement}WHEN NOT MATCHED THEN {insert}")

    def _updatable(self, columns: list[str]) -> list[str]:
        fixed = {*self.keys, *self.session.computed_columns(self.load.table, updating=True)}
        return [name for name in columns if name not in fixed]

    def _changed(self, names: list[str]) -> str:
        return self.session.differs(self._exact(names, "t."), self._exact(names, "s."))

    def _delete(self, condition: str) -> None:
        end = None if self.load.clears else self.load.end_column
        condition = f"{condition} AND {self._is_live()}" if end else condition
        if not self.load.may_delete:
            if self.session.rows(f"SELECT 1 FROM {self.table} AS t WHERE {condition} LIMIT 1"):
                raise not_ours(self.load.table)
            return
        if end and self.ending:
            self.deleted += self.session.update(self.load.table, self.table, self.ending, [end], condition)
        else:
            self.deleted += self._delete_rows(self.table, "t", condition)

    def _delete_rows(self, relation: str, alias: str, condition: str) -> int:
        statement = f"{self.session.delete_from(relation, alias)} WHERE {condition}"
        return self.session.change(statement, f"FROM {relation} AS {alias} WHERE {condition}")

    def _index(self, *relations: str | None) -> None:
        for relation in filter(None, relations if self.keys else ()):
            keys = (relation == self.departed and self.load.departure_keys) or self.keys
            self.session.index(relation, [self.load.schema.field(key) for key in keys])

    def _exact(self, names: Iterable[str], prefix: str = "") -> list[str]:
        return [self.session.exact(prefix + self.session.quote(name), self.load.schema.field(name)) for name in names]

    def _drop(self, *relations: str | None) -> None:
        for relation in filter(None, relations):
            self.session.drop(relation)
