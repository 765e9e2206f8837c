"""PostgreSQL changes no column's type under a view, so the views are made again around the change."""

from collections.abc import Iterator
from contextlib import contextmanager

from openetl_dagster.adapters.databases.postgresql.client import Client
from openetl_dagster.core.errors import invalid_config

_DEPENDENTS = """
WITH RECURSIVE users (id, depth) AS (
    SELECT ev_class, 1 FROM pg_depend JOIN pg_rewrite r ON r.oid = objid AND classid = 'pg_rewrite'::regclass
    JOIN pg_attribute ON attrelid = refobjid AND attnum = refobjsubid
    WHERE refobjid = {table}::regclass AND attname IN ({columns})
    UNION SELECT ev_class, depth + 1 FROM users JOIN pg_depend ON refobjid = id
    JOIN pg_rewrite r ON r.oid = objid AND classid = 'pg_rewrite'::regclass WHERE ev_class <> id
)
SELECT oid::regclass::text,
    relkind = 'v' AND NOT relhastriggers AND (SELECT count(*) FROM pg_rewrite WHERE ev_class = c.oid) = 1
        AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND (attacl IS NOT NULL OR atthasdef))
        AND NOT EXISTS (SELECT FROM pg_default_acl),
    ARRAY[
        format('CREATE VIEW %s %s AS %s', oid::regclass, 'WITH (' || array_to_string(reloptions, ',') || ')',
            pg_get_viewdef(oid)),
        format('ALTER VIEW %s OWNER TO %s', oid::regclass, relowner::regrole),
        format('COMMENT ON VIEW %s IS %L', oid::regclass, obj_description(oid, 'pg_class'))
    ] || ARRAY(
        SELECT format('GRANT %s ON %s TO %s %s', privilege_type, c.oid::regclass,
            coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'), CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
        FROM aclexplode(relacl)
    ) || ARRAY(
        SELECT format('COMMENT ON COLUMN %s.%I IS %L', c.oid::regclass, attname, col_description(c.oid, attnum))
        FROM pg_attribute WHERE attrelid = c.oid AND col_description(c.oid, attnum) IS NOT NULL
    )
FROM pg_class c JOIN (SELECT id, max(depth) AS depth FROM users GROUP BY id) AS found ON id = oid ORDER BY depth
"""


@contextmanager
def set_aside(client: Client, relation: str, columns: list[str]) -> Iterator[None]:
    text = client.literal
    views = client.rows(_DEPENDENTS.format(table=text(relation), columns=", ".join(map(text, columns))))
    for name, is_plain, _ in reversed(views):
        if not is_plain:
            raise invalid_config(
                f"{name} uses a column of {relation} that must widen ({', '.join(columns)}), and could not be made "
                "again just as it is. Drop it for one run."
            )
        client.execute(f"DROP VIEW {name}")
    yield
    for statement in (statement for _, _, statements in views for statement in statements):
        client.execute(statement)
