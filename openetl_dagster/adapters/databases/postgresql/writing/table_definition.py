"""The statements that make a stage just like a table, and what about a table no statement of ours can carry over."""

from dataclasses import dataclass, field

from openetl_dagster.adapters.databases.postgresql.client import PostgresClient

# Whatever depends on the table is an obstacle unless it is listed here, so a kind of object that we do not know is one.
_OBSTACLES = """
SELECT pg_describe_object(classid, objid, 0) FROM pg_depend
WHERE (refclassid = 'pg_class'::regclass AND refobjid = c.oid AND (classid, objid) NOT IN (
        SELECT c.tableoid, c.reltoastrelid UNION SELECT 'pg_type'::regclass, c.reltype
        UNION SELECT c.tableoid, indexrelid FROM indexes
        UNION SELECT tableoid, oid FROM pg_constraint
            WHERE conrelid = c.oid AND contype IN ('p', 'u', 'c', 'n') AND convalidated AND NOT condeferrable
        UNION SELECT tableoid, oid FROM pg_attrdef WHERE adrelid = c.oid
        UNION SELECT tableoid, oid FROM pg_policy WHERE polrelid = c.oid
        UNION SELECT 'pg_rewrite'::regclass, rule FROM views WHERE pg_has_role(relowner, 'USAGE')))
    OR (refclassid = 'pg_type'::regclass AND deptype <> 'i'
        AND refobjid IN (c.reltype, (SELECT typarray FROM pg_type WHERE oid = c.reltype)))
UNION SELECT pg_describe_object(refclassid, refobjid, 0) FROM pg_depend
    WHERE classid = c.tableoid AND objid = c.oid AND objsubid = 0 AND refclassid <> 'pg_namespace'::regclass
UNION SELECT 'index ' || relname FROM indexes WHERE NOT indisvalid OR reltablespace <> 0
    OR EXISTS (SELECT FROM pg_attribute WHERE attrelid = indexrelid AND attstattarget >= 0)
UNION SELECT 'publication ' || pubname FROM pg_publication_tables WHERE (schemaname, tablename) = (nspname, c.relname)
UNION SELECT 'replication slot ' || slot_name FROM pg_replication_slots
    WHERE database = current_database() AND plugin <> 'pgoutput'
UNION SELECT 'a subscription' FROM pg_subscription_rel WHERE srrelid = c.oid
UNION SELECT 'a security label' FROM pg_seclabel WHERE classoid = c.tableoid AND objoid = c.oid
UNION SELECT 'a grant by ' || grantor::regrole FROM grants WHERE grantor <> c.relowner
UNION SELECT 'a grant on its type' FROM pg_type WHERE oid = c.reltype AND typacl IS NOT NULL
UNION SELECT 'row-level security' WHERE row_security_active(c.oid)
UNION SELECT 'its kind' WHERE c.relkind <> 'r'
UNION SELECT 'its owner' WHERE NOT pg_has_role(c.relowner, 'USAGE')
UNION SELECT 'the privileges on its schema' WHERE NOT has_schema_privilege(c.relnamespace, 'CREATE')
ORDER BY 1
"""
_LAYOUT = """
concat_ws(' ', relpersistence, relam, reltablespace, (SELECT o FROM unnest(reloptions) o WHERE o ~ '^fillfactor='),
    (SELECT array_remove(t.reloptions, NULL) FROM pg_class t WHERE t.oid = c.reltoastrelid),
    ARRAY(SELECT (attname, atttypid, atttypmod, attcollation, attstorage, attgenerated, attidentity,
        to_jsonb(a) -> 'attcompression') FROM columns a ORDER BY attnum))
"""
# Users can set only the n_distinct options of a column. A server may add its own, which differ from table to table.
_BEFORE = """
SELECT 1, format('ALTER TABLE %s %s', stage, string_agg(change, ', ' ORDER BY change)) FROM (
    SELECT format('ALTER %I %s NOT NULL', attname, CASE WHEN attnotnull THEN 'SET' ELSE 'DROP' END) FROM columns
    UNION SELECT format('ALTER %I SET STATISTICS %s', attname, attstattarget) FROM columns WHERE attstattarget >= 0
    UNION SELECT format('ALTER %I SET (%s)', attname, o) FROM columns, unnest(attoptions) AS o WHERE o ~ '^n_distinct'
    UNION SELECT format('ALTER %I SET DEFAULT %s', attname, pg_get_expr(adbin, adrelid))
        FROM columns JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    UNION SELECT format('ADD CONSTRAINT %I %s', conname, pg_get_constraintdef(oid)) FROM pg_constraint
        WHERE conrelid = c.oid AND contype = 'c'
    UNION SELECT format('SET (%s)', array_to_string(reloptions, ',')) WHERE reloptions IS NOT NULL
) AS changes (change)
UNION SELECT 2, format('CREATE %sINDEX %I ON %s', uniqueness, interim, stage) || substr(pg_get_indexdef(indexrelid),
    1 + length(format('CREATE %sINDEX %I ON %I.%I', uniqueness, relname, nspname, c.relname))) FROM indexes
UNION SELECT 3, format('ALTER TABLE %s ADD %s USING INDEX %I', stage,
        CASE contype WHEN 'p' THEN 'PRIMARY KEY' ELSE 'UNIQUE' END, interim)
    FROM indexes JOIN pg_constraint ON conindid = indexrelid AND conrelid = c.oid AND contype IN ('p', 'u')
"""
_AFTER = """
SELECT 1, format('ALTER INDEX %I.%I RENAME TO %I', nspname, interim, relname) FROM indexes
UNION SELECT 2, format('ALTER TABLE %s %s', c.oid::regclass, change) FROM (
    SELECT format('CLUSTER ON %I', relname) FROM indexes WHERE indisclustered
    UNION SELECT format('REPLICA IDENTITY USING INDEX %I', relname) FROM indexes WHERE indisreplident
    UNION SELECT 'REPLICA IDENTITY ' || CASE relreplident WHEN 'f' THEN 'FULL' ELSE 'NOTHING' END
        WHERE relreplident IN ('f', 'n')
    UNION SELECT 'ENABLE ROW LEVEL SECURITY' WHERE relrowsecurity
    UNION SELECT 'FORCE ROW LEVEL SECURITY' WHERE relforcerowsecurity
) AS changes (change)
UNION SELECT 2, format('CREATE POLICY %I ON %s AS %s FOR %s TO %s %s %s', policyname, c.oid::regclass, permissive, cmd,
        (SELECT string_agg(quote_ident(role), ', ') FROM unnest(roles) AS role),
        'USING (' || qual || ')', 'WITH CHECK (' || with_check || ')')
    FROM pg_policies WHERE (schemaname, tablename) = (nspname, c.relname)
UNION SELECT 3, format('COMMENT ON %s %s IS %L', replace(type, 'table ', ''), identity, description)
    FROM pg_description, pg_identify_object(classoid, objoid, objsubid) WHERE (classoid, objoid) IN (
        SELECT c.tableoid, c.oid UNION SELECT c.tableoid, indexrelid FROM indexes
        UNION SELECT classid, objid FROM pg_depend WHERE refclassid = c.tableoid AND refobjid = c.oid)
"""
_DEFINITION = f"""
WITH columns AS (SELECT * FROM pg_attribute WHERE attrelid = {{table}} AND attnum > 0 AND NOT attisdropped),
indexes AS (
    SELECT pg_index.*, relname, reltablespace, CASE WHEN indisunique THEN 'UNIQUE ' END AS uniqueness,
        '_openetl_index_' || md5(relname) AS interim
    FROM pg_index JOIN pg_class ON oid = indexrelid WHERE indrelid = {{table}}
), views AS (
    SELECT DISTINCT r.oid AS rule, v.oid::regclass::text AS name, v.oid, relnamespace, relowner, reloptions
    FROM pg_depend JOIN pg_rewrite r ON (r.tableoid, r.oid) = (classid, objid) JOIN pg_class v ON v.oid = ev_class
    WHERE refclassid = v.tableoid AND refobjid = {{table}} AND relkind = 'v' AND ev_type = '1'
), grants AS (
    SELECT name, a.*, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC') AS role FROM (
        SELECT NULL, coalesce(relacl, acldefault('r', relowner)) FROM pg_class WHERE oid = {{table}}
        UNION ALL SELECT attname, attacl FROM pg_attribute WHERE attrelid = {{table}} AND NOT attisdropped
    ) AS lists (name, acl), aclexplode(acl) AS a
)
SELECT ARRAY({_OBSTACLES}) AS obstacles, {_LAYOUT}, relowner::regrole::text,
    ARRAY(SELECT statement FROM ({_BEFORE}) AS steps (step, statement) ORDER BY step, statement),
    ARRAY(SELECT format('ALTER VIEW %s SET SCHEMA %s', name, relnamespace::regnamespace) FROM views ORDER BY 1),
    ARRAY(SELECT format('CREATE OR REPLACE VIEW %s %s AS %s', name,
        'WITH (' || array_to_string(reloptions, ',') || ')', pg_get_viewdef(oid)) FROM views ORDER BY 1),
    ARRAY(SELECT statement FROM ({_AFTER}) AS steps (step, statement) ORDER BY step, statement),
    ARRAY(SELECT format('GRANT %s %s ON %s TO %s %s', privilege_type, '(' || quote_ident(name) || ')', stage, role,
        CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END) FROM grants ORDER BY 1),
    ARRAY(SELECT DISTINCT role FROM grants),
    EXISTS (SELECT FROM pg_stats WHERE (schemaname, tablename) = (nspname, c.relname))
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace, (SELECT {{stage}}::text) AS given (stage)
WHERE c.oid = {{table}}
"""


@dataclass(frozen=True)
class TableDefinition:
    """It holds names and no ids, so it is equal for a table and for one that has taken its place with nothing lost."""

    obstacles: list[str]
    # What decides how rows are stored, and so cannot be set once they are.
    layout: str
    owner: str
    # The statements that give the stage its constraints and indexes. They take time, and leave the table alone.
    before: list[str]
    # The statements that lock the table's views, and those that bind them to whichever table has its name. LOCK would
    # also lock the other tables of a view, whereas moving a view to where it is locks only the view.
    view_locks: list[str]
    views: list[str]
    # The statements for when the old table is gone.
    after: list[str]
    grants: list[str]
    grantees: list[str] = field(compare=False)
    has_statistics: bool = field(compare=False)

    @classmethod
    def read(cls, client: PostgresClient, relation: str, stage: str) -> "TableDefinition":
        return cls(*client.rows(_query(client, relation, stage))[0])

    @staticmethod
    def obstacles_of(client: PostgresClient, relation: str) -> list[str]:
        """Unlike `read`, this waits for no lock on the other tables of a view."""
        return list(client.rows(f"SELECT obstacles FROM ({_query(client, relation, '')}) AS definition")[0][0])


def _query(client: PostgresClient, relation: str, stage: str) -> str:
    return _DEFINITION.format(table=f"{client.literal(relation)}::regclass", stage=client.literal(stage))
