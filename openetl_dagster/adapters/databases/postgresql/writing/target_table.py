"""What the owner of a target table may have put on it: triggers, rules, policies, deferrable keys and sequences."""

from dataclasses import dataclass

import pyarrow as pa

from openetl_dagster.adapters.databases.postgresql.catalog import table_tree
from openetl_dagster.adapters.databases.postgresql.client import PostgresClient
from openetl_dagster.runtime.locks import current_observer
from openetl_dagster.types.columns import family, is_number_text
from openetl_dagster.types.errors import AdapterError, invalid_config

# In tgtype, 1 is FOR EACH ROW, 2 is BEFORE and 64 is INSTEAD OF.
_FACTS = """
{tree}
SELECT ARRAY(SELECT DISTINCT format('the trigger "%s"', tgname) FROM pg_trigger JOIN tree ON tgrelid = id
        WHERE tgtype & 1 > 0 AND tgtype & 66 > 0 AND tgenabled <> 'D'),
    ARRAY(SELECT format('the rule "%s"', rulename) FROM pg_rewrite
        WHERE ev_class = c.oid AND is_instead AND ev_type <> '1' AND ev_enabled <> 'D'),
    row_security_active(c.oid), relkind = 'r' AND relhassubclass,
    ARRAY(SELECT contype::text FROM pg_constraint WHERE c.oid IN (conrelid, confrelid) AND condeferrable),
    (SELECT json_agg(json_build_array(attname, seqrelid::bigint)) FROM pg_attribute, pg_sequence
        WHERE attrelid = c.oid
        AND EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisunique AND attnum = ANY (indkey))
        AND seqrelid IN (
            SELECT objid FROM pg_depend WHERE refobjid = c.oid AND refobjsubid = attnum AND deptype = 'i'
            UNION SELECT refobjid FROM pg_attrdef d JOIN pg_depend ON objid = d.oid AND classid = 'pg_attrdef'::regclass
            WHERE adrelid = c.oid AND adnum = attnum)),
    ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attgenerated <> ''),
    ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attidentity = 'a'),
    EXISTS (SELECT FROM pg_constraint JOIN tree ON confrelid = id),
    relkind = 'r' AND NOT (relhasrules OR relhassubclass OR relrowsecurity) AND NOT EXISTS (
        SELECT FROM pg_index WHERE indrelid = c.oid AND (indisunique OR indisexclusion) AND NOT indisprimary),
    EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal), pg_relation_size(c.oid),
    relkind <> 'r' OR relispartition OR relhasrules OR relhassubclass OR row_security_active(c.oid)
        OR EXISTS (SELECT FROM pg_publication_tables WHERE tablename = relname
            AND schemaname = (SELECT nspname FROM pg_namespace WHERE oid = relnamespace))
        OR EXISTS (SELECT FROM pg_replication_slots WHERE database = current_database() AND plugin <> 'pgoutput')
FROM pg_class c WHERE oid = {table}
"""


@dataclass(frozen=True)
class TargetTable:
    relation: str
    triggers: list[str]
    rules: list[str]
    has_policies: bool
    has_children: bool
    # The kinds of its deferrable constraints, as pg_constraint has them.
    deferrable: list[str]
    # Each key column that a sequence fills, with the sequence's id.
    sequences: list[tuple[str, int]] | None
    # The columns that the database computes, and those that it always numbers itself.
    generated: list[str]
    identities: list[str]
    # Whether a foreign key points at it, at one of its partitions, or at a table that inherits from it.
    is_referenced: bool
    # Whether it is an ordinary table with no unique index besides its primary key.
    is_plain: bool
    has_triggers: bool
    # In bytes, without indexes and long values.
    size: int
    # Whether a rule, a policy, another table or a reader of the log has a part in its writes.
    shares_writes: bool

    @classmethod
    def read(cls, client: PostgresClient, relation: str) -> "TargetTable":
        table = f"{client.literal(relation)}::regclass"
        return cls(relation, *client.rows(_FACTS.format(tree=table_tree(table), table=table))[0])

    @property
    def may_drop_writes(self) -> bool:
        return bool(self.triggers or self.rules or self.has_policies)

    def change(self, client: PostgresClient, statement: str, rows: str, *, adds: bool) -> int:
        """Runs the statement, and raises unless it has changed all rows in `rows`, which is a FROM and WHERE clause."""

        def count(what: str) -> int:
            return int(client.rows(f"SELECT count(*) {what}")[0][0])

        # A rule reports the count of its own statement, a trigger may pass a row on to an inheriting table, and a
        # policy may hide a row that it let in. Then only the table itself shows what happened.
        by_size = adds and (self.rules or self.has_children or self.has_policies)
        expected, size = count(rows), count(f"FROM {self.relation}") if by_size else 0
        done = client.execute(statement)
        if by_size:
            done = min(count(f"FROM {self.relation}") - size, expected)
        elif self.rules:
            done = expected - count(rows)
        if done < expected:
            causes = [*self.triggers, *self.rules, *["a row-level security policy"] * self.has_policies]
            raise invalid_config(
                f"{expected - done:,} of {expected:,} changes to {self.relation} were dropped by "
                f"{' or '.join(causes)}. Let this user's writes through, or load another table."
            )
        return done

    def explained(self, error: AdapterError) -> AdapterError:
        if "p" in self.deferrable and error.context.get("routine") == "CheckCmdReplicaIdentity":
            return invalid_config(
                f"{self.relation} is in a publication, and its primary key is deferrable, so PostgreSQL cannot use it "
                "as the replica identity and refuses updates and deletes. Make the key NOT DEFERRABLE, or run: "
                f"ALTER TABLE {self.relation} REPLICA IDENTITY FULL;"
            )
        return error

    def advance_sequences(self, client: PostgresClient, fields: list[pa.Field]) -> None:
        """Moves sequences past the loaded keys, so that an application's next insert does not collide."""
        numbers = {f.name for f in fields if family(f.type) in ("integer", "decimal") or is_number_text(f)}
        for column, oid in self.sequences or ():
            if column not in numbers:
                continue
            ((name, user, may, step, low, high),) = client.rows(
                "SELECT seqrelid::regclass::text, quote_ident(current_user), "
                "has_sequence_privilege(seqrelid, 'UPDATE') AND has_sequence_privilege(seqrelid, 'SELECT'), "
                f"seqincrement, seqmin, seqmax FROM pg_sequence WHERE seqrelid = {oid:d}"
            )
            if not may:
                current_observer().warning(
                    f"The sequence {name} may give out keys that were loaded into {self.relation}, and this user may "
                    f"not move it. Run: GRANT SELECT, UPDATE ON SEQUENCE {name} TO {user};"
                )
                continue
            key, (last, beyond) = client.quote(column), ("max", ">") if step > 0 else ("min", "<")
            client.execute(
                f"SELECT setval({oid:d}, k.key) FROM {name} AS s, (SELECT {last}({key})::bigint AS key "
                f"FROM {self.relation} WHERE {key} BETWEEN {low:d} AND {high:d}) AS k "
                f"WHERE k.key {beyond} last_value OR (k.key = last_value AND NOT is_called)"
            )
