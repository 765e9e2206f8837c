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


def make_orders(database: Database, rows: int) -> None:
    values = ", ".join(COLUMNS.values())
    database.sql(f"CREATE TABLE orders ({DEFINITION})")
    database.sql(f"INSERT INTO orders SELECT {values} FROM generate_series(1, {rows}::bigint) AS n")
    database.sql("ALTER TABLE orders ADD PRIMARY KEY (id)")
    database.sql("VACUUM (FREEZE, ANALYZE) orders")


def checksum(database: Database, where: str = "TRUE") -> tuple[int, int]:
    return database.sql(f"SELECT count(*), sum(hash_record_extended(orders, 0)) FROM orders WHERE {where}")[0]
