"""What the catalog says about a followed table, and what the server and the table must allow."""

from collections.abc import Iterator
from dataclasses import dataclass

from openetl_dagster.adapters.databases.postgresql.session import PostgresSession

# From here on a partitioned table can be published.
_OLDEST_VERSION = 130000
_IDENTITY = (
    "ARRAY(SELECT attname::text FROM pg_index, unnest(indkey[0:indnkeyatts - 1]) WITH ORDINALITY k (number, place), "
    "pg_attribute WHERE indrelid = c.oid AND attrelid = c.oid AND attnum = number AND indimmediate AND indisvalid "
    "AND CASE c.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END ORDER BY place)"
)


@dataclass(frozen=True)
class Piece:
    """A table, or one of its partitions."""

    oid: int
    relation: str
    kind: str
    is_logged: bool
    has_full_identity: bool
    identity: list[str]
    # Changes when rows come or go in a way that the log leaves out: a rewrite, TRUNCATE, or an attachment.
    storage: str


def pieces(session: PostgresSession, table: str) -> list[Piece]:
    """The table itself comes first."""
    rows = session.rows(
        f"WITH RECURSIVE tree (id, link) AS (SELECT {session.literal(session.relation(table))}::regclass::oid, '' "
        "UNION SELECT inhrelid, link || '/' || i.xmin FROM pg_inherits i JOIN tree ON inhparent = id) "
        "SELECT c.oid, format('%I.%I', nspname, relname), relkind, relpersistence = 'p', relreplident = 'f', "
        f"{_IDENTITY}, relfilenode || link FROM tree JOIN pg_class c ON c.oid = id "
        "JOIN pg_namespace n ON n.oid = relnamespace ORDER BY link <> '', c.oid"
    )
    return [Piece(*row) for row in rows]


def attributes(session: PostgresSession, oid: int) -> dict[str, tuple[int, int]]:
    """Each column's number and type."""
    rows = session.rows(
        f"SELECT attname, attnum, atttypid FROM pg_attribute WHERE attrelid = {oid} AND attnum > 0 AND NOT attisdropped"
    )
    return {name: (number, type_) for name, number, type_ in rows}


def structure(session: PostgresSession, table: str) -> object:
    found = pieces(session, table)
    return found, found and attributes(session, found[0].oid)


def server_problems(session: PostgresSession, slot: str) -> Iterator[str]:
    if session.connection.info.server_version < _OLDEST_VERSION:
        yield "The log needs PostgreSQL 13 or later."
        return
    name = session.literal(slot)
    ((user, database, standby, level, slots, is_full, replicates, creates, publishes),) = session.rows(
        "SELECT quote_ident(current_user), quote_ident(current_database()), pg_is_in_recovery(), "
        "current_setting('wal_level'), current_setting('max_replication_slots')::int, "
        f"(SELECT count(*) FILTER (WHERE slot_name <> {name}) FROM pg_replication_slots) "
        ">= current_setting('max_replication_slots')::int, "
        "EXISTS (SELECT FROM pg_roles WHERE rolname = current_user AND (rolsuper OR rolreplication) "
        "OR rolname = 'rds_replication' AND pg_has_role(oid, 'MEMBER')), "
        "has_database_privilege(current_database(), 'CREATE'), "
        f"(SELECT pubinsert AND pubupdate AND pubdelete FROM pg_publication WHERE pubname = {name})"
    )
    if standby:
        yield "This server is a standby. Point the credential at the primary."
    if level != "logical":
        yield f"wal_level is {level}. Run: ALTER SYSTEM SET wal_level = logical; and restart the server."
    if is_full:
        yield (
            f"No replication slot is free. Run: ALTER SYSTEM SET max_replication_slots = {slots + 10}; "
            "and restart the server."
        )
    if not replicates:
        yield f"The user may not read the log. Run: ALTER ROLE {user} REPLICATION;"
    if publishes is None and not creates:
        yield f"The user may not create a publication. Run: GRANT CREATE ON DATABASE {database} TO {user};"
    if publishes is False:
        yield f"Changes are left out. Run: ALTER PUBLICATION {slot} SET (publish = 'insert,update,delete');"


def table_problems(session: PostgresSession, table: str, key: tuple[str, ...], slot: str) -> Iterator[str]:
    root, *others = pieces(session, table)
    if root.kind not in ("r", "p") or (root.kind == "r" and others) or any(one.kind == "f" for one in others):
        yield (
            f"{root.relation} is a view, or has rows in foreign or inheriting tables, so the log does not tell its "
            "changes. Follow the tables that hold its rows, or use cdc.tracking_column."
        )
        return
    if root.kind == "p" and not root.identity:
        # Or a partition that is made later could not be updated.
        yield f"{root.relation} is partitioned, and has no replica identity. {_add_key(root)}"
        return
    for piece in (one for one in (root, *others) if one.kind == "r"):
        full = f"ALTER TABLE {piece.relation} REPLICA IDENTITY FULL;"
        if not piece.is_logged:
            yield f"{piece.relation} is unlogged. Run: ALTER TABLE {piece.relation} SET LOGGED;"
        if piece.has_full_identity:
            continue
        if not piece.identity:
            yield (
                f"{piece.relation} has no replica identity, so in a publication its updates and deletes would fail. "
                f"{_add_key(piece)} or: {full}"
            )
        elif not set(key) <= set(piece.identity):
            yield f"The log does not give ({', '.join(key)}) for a deleted row of {piece.relation}. Run: {full}"
    ((user, owner, reads, owns, is_published),) = session.rows(
        "SELECT quote_ident(current_user), relowner::regrole::text, has_any_column_privilege(oid, 'SELECT'), "
        "pg_has_role(relowner, 'USAGE'), EXISTS (SELECT FROM pg_publication_rel JOIN pg_publication p "
        f"ON p.oid = prpubid WHERE pubname = {session.literal(slot)} AND prrelid = c.oid) "
        f"FROM pg_class c WHERE oid = {root.oid}"
    )
    if not reads:
        yield f"The user may not read {root.relation}. Run: GRANT SELECT ON {root.relation} TO {user};"
    if not owns and not is_published:
        exists = session.rows(f"SELECT FROM pg_publication WHERE pubname = {session.literal(slot)}")
        yield (
            f"Only its owner, {owner}, may publish {root.relation}. As a superuser, run: "
            f"{'' if exists else f'CREATE PUBLICATION {slot}; '}ALTER PUBLICATION {slot} ADD TABLE {root.relation};"
        )


def _add_key(piece: Piece) -> str:
    return f"Run: ALTER TABLE {piece.relation} ADD PRIMARY KEY (...);"
