"""The benchmark table: twelve columns of the kinds that an orders table has, made from the row number alone."""

from tests.support.servers import Database

COLUMNS = {
    "id bigint": "n",
    "customer_id integer": "n * 6151 % 99991",
    "quantity integer": "n % 17 + 1",
    "amount numeric(12,2)": "n * 98317 % 9999991 * 0.01",
    "status text": "('{open,paid,packed,delivered,returned}'::text[])[n % 5 + 1]",
    "email text": "format('buyer%s@example.org', n * 6151 % 99991)",
    "note text": """CASE WHEN n % 8 > 0 THEN format('gift, "%s" ø', md5(n::text)) END""",
    "is_gift boolean": "n % 4 = 1",
    "updated_at timestamptz": "to_timestamp(1735689600) + n * interval '6.300017 s'",
    "ship_date date": "CASE WHEN n % 10 > 0 THEN '2025-01-01'::date + (n % 365)::int END",
    "order_uuid uuid": "md5((-n)::text)::uuid",
    "attrs jsonb": """CASE WHEN n % 12 > 0 THEN format('{"channel": "%s", "score": %s, "tags": ["k%s", "k%s"]}',
        ('{web,phone,shop}'::text[])[n % 3 + 1], n % 97, n % 9, n % 19)::jsonb END""",
}
DEFINITION = ", ".join(COLUMNS)
TYPES = {name: {"jsonb": "json"}.get(type_, type_) for name, type_ in map(str.split, COLUMNS)}


def make_orders(database: Database, rows: int) -> None:
    values = ", ".join(COLUMNS.values())
    database.sql(f"CREATE TABLE orders ({DEFINITION})")
    database.sql(f"INSERT INTO orders SELECT {values} FROM generate_series(1, {rows}::bigint) AS n")
    database.sql("ALTER TABLE orders ADD PRIMARY KEY (id)")
    database.sql("VACUUM (FREEZE, ANALYZE) orders")


def checksum(database: Database, table: str = "orders", where: str = "TRUE", **changed: str) -> tuple[int, int]:
    """Goes by the values, whatever types the table has for them. `changed` has SQL in place of columns."""
    values = [f"({changed.get(name, name)})::{type_}" for name, type_ in map(str.split, COLUMNS)]
    hashed = f"hash_record_extended(ROW({', '.join(values)}), 0)"
    return database.sql(f"SELECT count(*), sum({hashed}) FROM {table} WHERE {where}")[0]


def portable_checksum(dialect: str, table: str) -> str:
    """A query with the same result in PostgreSQL and in DuckDB."""
    is_duck = dialect == "duckdb"
    instant = "epoch_us(updated_at)" if is_duck else "(extract(epoch FROM updated_at) * 1000000)::bigint"
    row = (
        "concat_ws('|', id, customer_id, quantity, amount::decimal(12,2), status, email, note, is_gift::int, "
        f"{instant}, ship_date, order_uuid::uuid, attrs::json->>'channel', attrs::json->>'score', "
        "attrs::json->'tags'->>1)"
    )
    number = f"('0x' || left(md5({row}), 12))::bigint" if is_duck else f"('x' || left(md5({row}), 12))::bit(48)::bigint"
    return f"SELECT count(*), sum({number}) FROM {table}"
