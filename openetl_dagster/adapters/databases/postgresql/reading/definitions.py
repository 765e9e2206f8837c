"""Fingerprints that change when DDL may have changed a source's values. DDL updates no tracking column."""

from typing import NamedTuple

import pyarrow as pa

from openetl_dagster.adapters.databases.postgresql.client import PostgresClient
from openetl_dagster.adapters.databases.postgresql.reading.changes import HAS_TID_RANGE_SCAN
from openetl_dagster.adapters.databases.postgresql.reading.snapshots import LOCKED
from openetl_dagster.adapters.databases.postgresql.types import PgType
from openetl_dagster.core.state import fingerprint

_COLUMNS = "FROM pg_attribute a WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped"
# A rewrite or TRUNCATE gives a table a new file. A refresh of a materialized view does too, but is no DDL.
# Attaching a table updates the catalog rows of its columns, and creating one as a partition does not.
_RELATIONS = f"""
WITH locked AS ({LOCKED})
SELECT c.oid, c.oid = {{root}}, relkind, CASE relkind WHEN 'm' THEN 0 ELSE relfilenode END,
    (SELECT json_object_agg(attname, concat_ws(' ', attnum, atttypid, atttypmod)) {_COLUMNS}),
    md5(concat(
        CASE relkind WHEN 'v' THEN pg_get_viewdef(c.oid) END,
        ARRAY(SELECT DISTINCT prosrc FROM pg_rewrite r JOIN pg_depend ON objid = r.oid
            AND classid = 'pg_rewrite'::regclass AND refclassid = 'pg_proc'::regclass
            JOIN pg_proc f ON f.oid = refobjid WHERE ev_class = c.oid ORDER BY 1),
        (SELECT ftoptions FROM pg_foreign_table WHERE ftrelid = c.oid),
        CASE WHEN relrowsecurity AND row_security_active(c.oid) THEN ARRAY(
            SELECT concat(polpermissive, polroles, pg_get_expr(polqual, c.oid)) FROM pg_policy
            WHERE polrelid = c.oid AND polcmd IN ('r', '*') ORDER BY 1) END
    )),
    ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid IN (
        SELECT (SELECT greatest(typelem, typbasetype) FROM pg_type WHERE oid = atttypid) {_COLUMNS}
        UNION SELECT atttypid {_COLUMNS}) ORDER BY oid),
    i.xmin::text, coalesce(i.xmin = t.xmin, FALSE),
    EXISTS (SELECT {_COLUMNS} AND a.xmin = t.xmin AND a.cmin = t.cmin), has_table_privilege(c.oid, 'SELECT')
FROM locked JOIN pg_class c ON c.oid = id JOIN pg_type t ON t.oid = reltype
LEFT JOIN pg_inherits i ON inhrelid = c.oid AND inhseqno = 1 AND inhparent IN (SELECT id FROM locked)
WHERE relkind IN ('r', 'p', 'v', 'm', 'f') ORDER BY relkind, CASE relkind WHEN 'v' THEN relname END, c.oid
"""


class _Relation(NamedTuple):
    oid: int
    is_root: bool | None
    kind: str
    file: int
    columns: dict[str, str] | None
    # A hash of a view's query and functions, and of the policies that apply.
    rules: str
    labels: list[str]
    # The transaction that gave it its parent, if it is read through that parent.
    linked_by: str | None
    is_linked_at_creation: bool
    has_untouched_column: bool
    is_readable: bool


def fingerprints(client: PostgresClient, relation: str, schema: pa.Schema, *, is_named: bool) -> dict[str, str]:
    root = f"to_regclass({client.literal(relation)})" if is_named else "NULL"
    # Planning locks every relation that the read would touch, so the locks show which relations a query uses.
    found = [_Relation(*row) for row in client.rows(f"SELECT FROM {relation} LIMIT 0; {_RELATIONS.format(root=root)}")]
    table = next((one for one in found if one.is_root and one.kind != "v"), None)
    began_empty = _began_empty(client, relation, table, found)
    whole: list[object] = []
    for one in found:
        if one.kind == "v":
            # The view's id is left out, since a view that is recreated unchanged gives the same rows.
            whole.append(one.rules)
        elif one.linked_by and not one.is_root:
            # Partitions come and go daily. A partition counts only if it was attached with rows, or was rewritten.
            if one.oid not in began_empty or one.file not in (0, one.oid):
                whole.append((one.oid, one.file, one.linked_by))
        else:
            whole.append((one.oid, one.file, one.rules, *(() if one is table else (one.columns, one.labels))))
    numbers = (table and table.columns) or {}
    columns = {field.name: fingerprint(numbers.get(field.name), repr(PgType.of(field))) for field in schema}
    return {"": fingerprint(whole)} | columns


def _began_empty(client: PostgresClient, relation: str, table: _Relation | None, found: list[_Relation]) -> set[int]:
    new = [one for one in found if one.is_linked_at_creation and not one.is_root]
    empty = {one.oid for one in new if one.has_untouched_column}
    attached = [one for one in new if one.oid not in empty]
    if attached and table and table.is_readable and client.connection.info.server_version >= HAS_TID_RANGE_SCAN:
        # Tools such as pg_partman create a table and attach it at once. Rows put in between are on its first page.
        first = set(client.rows(f"SELECT DISTINCT tableoid, xmin::text FROM {relation} WHERE ctid < '(1,0)'"))
        empty |= {one.oid for one in attached if (one.oid, one.linked_by) not in first}
    return empty
