"""What five built-in steps and a keyed hash add to the Arrow path."""

import hashlib
import hmac

from benchmarks.bench import SOURCE, Bench
from benchmarks.measure import Contender, race

KEY = "the benchmark's key"
STEPS = [
    {"type": "uppercase", "options": {"field": "status"}},
    {"type": "trim", "options": {"field": "note"}},
    {"type": "addPrefix", "options": {"field": "status", "prefix": "S-"}},
    {"type": "concat", "options": {"properties": ["customer_id", "quantity"], "glue": "/", "to": "label"}},
    {"type": "replace", "options": {"field": "note", "search": "gift", "replace": "present"}},
]
CHECKSUM = "SELECT count(*), sum(hashtextextended(concat_ws('|', id, amount, attrs, {}), 0)) FROM orders"


def run(bench: Bench) -> None:
    def verify() -> None:
        expected = "'S-' || upper(status), replace(trim(note), 'gift', 'present'), customer_id || '/' || quantity"
        assert bench.target.sql(CHECKSUM.format("status, note, label")) == bench.source.sql(CHECKSUM.format(expected))
        sample = "SELECT email FROM orders WHERE id % 5003 = 1 ORDER BY id"
        hashes = [
            (hmac.new(KEY.encode(), e.encode(), hashlib.sha256).hexdigest(),) for (e,) in bench.source.sql(sample)
        ]
        assert bench.target.sql(sample) == hashes

    source = {**SOURCE, "transform": STEPS, "masking": [{"field": "email", "type": "hash", "options": {"key": KEY}}]}
    plain = bench.command("arrow", streaming={"passthrough": False})
    contenders = [
        Contender("Arrow path", plain, bench.clear_target, bench.verify_copy),
        Contender("With five steps and a hash", bench.command("steps", source=source), bench.clear_target, verify),
    ]
    race(f"Steps, {bench.rows:,} rows", contenders, bench.folder, bench.rounds)
