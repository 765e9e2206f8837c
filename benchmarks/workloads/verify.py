"""`openetl verify` against copying the table again."""

from benchmarks.measure import OPENETL, Contender, race
from benchmarks.workloads.bench import Bench


def run(bench: Bench) -> None:
    def verify(run_command: list[str], *options: str) -> list[str]:
        return [OPENETL, "verify", *run_command[2:], *options]

    def damage() -> None:
        bench.target.sql(f"UPDATE orders SET amount = -amount - 1 WHERE id = {bench.rows // 3}")
        bench.target.sql(f"DELETE FROM orders WHERE id = {bench.rows // 2}")
        bench.target.sql("INSERT INTO orders (id) VALUES (-1)")
        assert bench.checksum(bench.target) != bench.checksum(bench.source)

    def settle() -> None:
        """As in a table that has been there for a while."""
        bench.target.sql("VACUUM (FREEZE, ANALYZE) orders")
        bench.target.sql("CHECKPOINT")

    bench.make_orders()
    copy = bench.command("copy")
    # A verify that finds a difference exits with 1, which stops the benchmark.
    contenders = [
        Contender("`openetl run` into an empty database", copy, bench.clear_target, bench.verify_copy),
        Contender("`openetl verify`", verify(copy), settle, bench.verify_copy),
        Contender("`openetl verify --repair`, three wrong rows", verify(copy, "--repair"), damage, bench.verify_copy),
    ]
    race(f"Verify, {bench.rows:,} rows in PostgreSQL", contenders, bench.folder, bench.rounds)
