"""Reads tables and types from PostgreSQL's catalog, and creates the types that a target lacks."""

import re
from dataclasses import replace

import pyarrow as pa

from openetl_dagster.adapters.databases.postgresql.client import PostgresClient
from openetl_dagster.adapters.databases.postgresql.errors import translated
from openetl_dagster.adapters.databases.postgresql.types import PgType, builtin
from openetl_dagster.core.load import Load
from openetl_dagster.core.source import TableSchema
from openetl_dagster.core.staging.evolution import frozen_error

_COLUMNS = (
    "SELECT attname, atttypid, atttypmod FROM pg_attribute WHERE attrelid = {} AND attnum > 0 AND NOT attisdropped "
    "ORDER BY attnum"
)
_TYPE_NAME = re.compile(r'[\w ."]+(\([-\w, ]+\))?[a-z ]*', re.ASCII)


def table_tree(regclass: str) -> str:
    """A WITH clause that defines `tree (id)`: the table, its partitions and the tables that inherit from it."""
    children = "SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = id"
    return f"WITH RECURSIVE tree (id) AS (SELECT {regclass}::oid UNION {children})"


class PostgresCatalog:
    def __init__(self, client: PostgresClient) -> None:
        self.client = client
        self._types: dict[tuple[int, int], PgType] = {}

    def forget(self) -> None:
        self._types.clear()

    def tables(self) -> list[str]:
        """Leaves out views, tables of extensions, and child tables that are read in full through their parent."""
        is_own = "NOT EXISTS (SELECT FROM pg_depend WHERE classid = {0}.tableoid AND objid = {0}.oid AND deptype = 'e')"
        rows = self.client.rows(
            "SELECT relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace "
            f"WHERE nspname = {self.client.literal(self.client.schema)} AND relkind IN ('r', 'p') "
            f"AND {is_own.format('c')} AND NOT EXISTS (SELECT FROM pg_inherits JOIN pg_class p ON p.oid = inhparent "
            f"WHERE inhrelid = c.oid AND p.relnamespace = c.relnamespace AND {is_own.format('p')} "
            "AND NOT EXISTS (SELECT FROM pg_attribute a WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped "
            "AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = p.oid AND attname = a.attname))) ORDER BY 1"
        )
        return [name for (name,) in rows]

    def table(self, relation: str) -> TableSchema | None:
        found = self.client.rows(
            "SELECT oid, relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = oid) FROM pg_class "
            f"WHERE oid = to_regclass({self.client.literal(relation)}) AND relkind IN ('r', 'p', 'v', 'm', 'f')"
        )
        if not found:
            return None
        oid, has_children = found[0]
        fields = [self.type(*type_).field(name) for name, *type_ in self.client.rows(_COLUMNS.format(oid))]
        key = self.client.rows(
            "SELECT attname FROM pg_constraint, unnest(conkey) WITH ORDINALITY AS k (number, place), pg_attribute "
            f"WHERE conrelid = {oid} AND contype = 'p' AND attrelid = conrelid AND attnum = number ORDER BY place"
        )
        # A parent's key does not hold across the tables that inherit from it.
        return TableSchema(pa.schema(fields), () if has_children else tuple(name for (name,) in key))

    def query(self, relation: str) -> TableSchema:
        with translated(self.client.failure):
            # Asking for binary results selects the protocol that allows only one statement.
            result = self.client.connection.execute(f"SELECT * FROM {relation} LIMIT 0".encode(), binary=True).pgresult
        assert result is not None
        columns = range(result.nfields)
        fields = [self.type(result.ftype(n), result.fmod(n)).field((result.fname(n) or b"").decode()) for n in columns]
        return TableSchema(pa.schema(fields))

    def type(self, oid: int, modifier: int) -> PgType:
        if (oid, modifier) not in self._types:
            self._types[oid, modifier] = self._read_type(oid, modifier)
        return self._types[oid, modifier]

    def _read_type(self, oid: int, modifier: int) -> PgType:
        ((kind, name, schema, printed, element, base, base_modifier, table),) = self.client.rows(
            f"SELECT typtype, typname, nspname, format_type(t.oid, {modifier}), "
            "(SELECT e.oid FROM pg_type e WHERE e.oid = t.typelem AND e.typarray = t.oid), typbasetype, typtypmod, "
            f"typrelid FROM pg_type t JOIN pg_namespace n ON n.oid = typnamespace WHERE t.oid = {oid}"
        )
        if element:
            return PgType("array", "", inner=self.type(element, modifier))
        if kind == "d":
            return PgType("domain", name, schema, self.type(base, base_modifier))
        if kind == "e":
            labels = self.client.rows(f"SELECT enumlabel FROM pg_enum WHERE enumtypid = {oid} ORDER BY enumsortorder")
            return PgType("enum", name, schema, labels=tuple(label for (label,) in labels))
        if kind == "c":
            members = [(member, self.type(*type_)) for member, *type_ in self.client.rows(_COLUMNS.format(table))]
            return PgType("composite", name, schema, members=tuple(members))
        if kind == "p":
            return PgType("extension", "text")
        return PgType("builtin" if schema == "pg_catalog" else "extension", printed)

    def sql(self, type_: PgType) -> str:
        if type_.kind == "array":
            assert type_.inner is not None
            return f"{self.sql(type_.inner)}[]"
        return ".".join(map(self.client.quote, (type_.schema, type_.name))) if type_.schema else type_.name

    def local(self, type_: PgType) -> PgType:
        """Maps a source's type into our schema. If that is not possible, gives its base type or text."""
        if type_.kind in ("builtin", "extension"):
            # The name may come from a file's metadata, so the server must confirm that it is only a type's name.
            known = _TYPE_NAME.fullmatch(type_.name) and self._find(type_.name)
            return PgType(type_.kind, type_.name) if known else builtin("text")
        inner = type_.inner and self.local(type_.inner)
        if type_.kind == "array":
            return PgType("array", "", inner=inner)
        members = tuple((name, self.local(member)) for name, member in type_.members)
        ours = replace(type_, schema=self.client.schema, inner=inner, members=members)
        present = self._find(self.sql(ours))
        return ours if present is None or present.label == ours.label else inner or builtin("text")

    def create(self, type_: PgType, incoming: PgType, load: Load) -> None:
        """Creates the type if it is missing, and adds the new labels of the source's enum."""
        client, name = self.client, self.sql(type_)
        if type_.inner:
            self.create(type_.inner, incoming.inner or incoming, load)
        theirs = dict(incoming.members)
        for member, member_type in type_.members:
            self.create(member_type, theirs.get(member, member_type), load)
        if not type_.schema:
            return
        if present := self._find(name):
            if present.kind == "enum" and load.rules.owned:
                self._add_labels(present, incoming.labels, frozen=load.rules.frozen)
        elif type_.inner:
            client.execute(f"CREATE DOMAIN {name} AS {self.sql(type_.inner)}")
        elif type_.kind == "enum":
            client.execute(f"CREATE TYPE {name} AS ENUM ({', '.join(map(client.literal, type_.labels))})")
        else:
            members = ", ".join(f"{client.quote(member)} {self.sql(of)}" for member, of in type_.members)
            client.execute(f"CREATE TYPE {name} AS ({members})")

    def _add_labels(self, enum: PgType, labels: tuple[str, ...], *, frozen: bool) -> None:
        text, later = self.client.literal, None
        for label in reversed(labels):
            if label not in enum.labels:
                if frozen:
                    raise frozen_error([f'enum {enum.name} has the new label "{label}"'])
                place = "" if later is None else f" BEFORE {text(later)}"
                self.client.execute(f"ALTER TYPE {self.sql(enum)} ADD VALUE IF NOT EXISTS {text(label)}{place}")
            later = label

    def _find(self, sql: str) -> PgType | None:
        ((oid,),) = self.client.rows(f"SELECT to_regtype({self.client.literal(sql)})::oid")
        return self.type(oid, -1) if oid else None
