"""A first load from MariaDB into DuckDB, beside dlt with its pyarrow backend."""

import json
import shutil
from functools import partial
from urllib.parse import quote

import duckdb

from benchmarks.bench import OPENETL, Bench
from benchmarks.measure import Contender, race
from tests.support.mysql import Database, mysql, mysql_server
from tests.support.servers import HOST, PASSWORD

# Each column's definition, its value for row `seq`, and a text of it that both databases spell alike.
COLUMNS = [
    ("id bigint PRIMARY KEY", "seq", "id"),
    ("customer_id int", "seq * 6151 % 99991", "customer_id"),
    ("quantity int", "seq % 17 + 1", "quantity"),
    ("amount decimal(12,2)", "seq * 98317 % 9999991 * 0.01", "amount"),
    ("status varchar(20)", "ELT(seq % 5 + 1, 'open', 'paid', 'packed', 'delivered', 'returned')", "status"),
    ("email varchar(99)", "CONCAT('buyer', seq * 6151 % 99991, '@example.org')", "email"),
    ("note text", """IF(seq % 8, CONCAT('gift, "', MD5(seq), '" ø'), NULL)""", "note"),
    ("is_gift tinyint(1)", "seq % 4 = 1", "CAST(is_gift AS INTEGER)"),
    (
        "updated_at datetime(6)",
        "TIMESTAMP '2025-01-01 00:00:00' + INTERVAL seq * 6300017 MICROSECOND",
        "{microseconds}",
    ),
    ("ship_date date", "IF(seq % 10, DATE '2025-01-01' + INTERVAL seq % 365 DAY, NULL)", "ship_date"),
    ("order_uuid char(32)", "MD5(CONCAT('-', seq))", "order_uuid"),
    ("attrs text", "IF(seq % 12, JSON_OBJECT('score', seq % 97, 'tags', JSON_ARRAY(seq % 9)), NULL)", "attrs"),
]
DLT = """
import sys
import dlt
from dlt.sources.sql_database import sql_table

table = sql_table(credentials=sys.argv[1], table="orders", backend="pyarrow", chunk_size=100_000)
destination = dlt.destinations.duckdb("theirs.duckdb")
pipeline = dlt.pipeline("bench", pipelines_dir="dlt-work", destination=destination, dataset_name="shop")
pipeline.run(table, loader_file_format="parquet")
"""


def run(bench: Bench) -> None:
    folder = bench.folder / "mysql"
    folder.mkdir()
    python = bench.dlt
    with mysql_server("--character-set-server=utf8mb4", "--innodb-buffer-pool-size=2G") as admin:
        source = admin.database()
        definitions, values, texts = (", ".join(part) for part in zip(*COLUMNS, strict=True))
        source.sql(
            f"CREATE TABLE orders ({definitions}); INSERT INTO orders SELECT {values} FROM seq_1_to_{bench.rows}"
        )
        source.sql("ANALYZE TABLE orders")
        row = texts.format(microseconds="TIMESTAMPDIFF(MICROSECOND, '1970-01-01', updated_at)")
        digits = f"CAST(CONV(LEFT(MD5(CONCAT_WS('|', {row})), 12), 16, 10) AS UNSIGNED)"
        expected = source.sql(f"SELECT count(*), sum({digits}) FROM orders")

        def verify(file: str, table: str) -> None:
            row = texts.format(microseconds="epoch_us(updated_at)")
            digits = f"CAST('0x' || left(md5(concat_ws('|', {row})), 12) AS BIGINT)"
            with duckdb.connect(folder / file) as target:
                found = target.sql(f"SELECT count(*), sum({digits}) FROM {table}").fetchall()
            assert found == expected, f"{file} differs from the source"

        def clear() -> None:
            shutil.rmtree(folder / "dlt-work", ignore_errors=True)
            for file in folder.glob("*.duckdb*"):
                file.unlink()

        (folder / "vault.json").write_text(json.dumps({"mysql": source.credential}))
        (folder / "openetl.yaml").write_text(json.dumps({"id": "bench", "source": mysql(table="orders")}))
        theirs, ours = [python, "-c", DLT, _url(source)], [OPENETL, "run"]
        contenders = [
            Contender("dlt, pyarrow backend", theirs, clear, partial(verify, "theirs.duckdb", "shop.orders")),
            Contender("`openetl run`", ours, clear, partial(verify, "warehouse.duckdb", "orders")),
        ]
        race(f"MariaDB to DuckDB, {bench.rows:,} rows", contenders, folder, bench.rounds)


def _url(database: Database) -> str:
    return f"mysql+pymysql://root:{quote(PASSWORD, safe='')}@{HOST}:{database.port}/{database.name}"
