"""Names and values come back as they went in. A store may refuse an awkward one if it names the column."""

import uuid
from collections.abc import Collection
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

from openetl_dagster.config.problems import ConfigError
from openetl_dagster.testing.rig import Rig, people
from openetl_dagster.types.errors import AdapterError, ErrorCode

ORDINARY = {
    "words": pa.array(["Zoë 名前 🙂", 'it\'s "quoted", twice; -- %s ? \\', "two\nlines"]),
    "zip": pa.array(["01220", "94107"]),
    "count": pa.array([0, -7, 2**40]),
    "price": pa.array([Decimal("0.10"), Decimal("-12345678.99")], pa.decimal128(10, 2)),
    "ratio": pa.array([0.1, -2.5e-7, 3.0]),
    "flag": pa.array([True, False]),
    "day": pa.array([date(2024, 2, 29), date(1969, 12, 31)]),
    "wall_time": pa.array([datetime(2026, 3, 29, 2, 30), datetime(1969, 12, 31, 23, 59, 59, 123000)]),
    "instant": pa.array([datetime(2026, 10, 25, 0, 30, tzinfo=UTC)], pa.timestamp("us", "Europe/Oslo")),
}
# One column for each difficulty, so that refusing one hides no other.
AWKWARD = {
    "text": {
        "blank": pa.array(["", "x"]),
        "null_words": pa.array(["NULL", "\\N", "NA", "x"]),
        "spaces": pa.array([" a", "a ", " ", "\ta"]),
        "line_ends": pa.array(["a\r\nb", "a\rb", "\\."]),
        "nul_character": pa.array(["a\0b"]),
        "control": pa.array(["a\x01\x1bb"]),
        "markup": pa.array(["=1+1", "<a>&amp;</a>", '{"$gt": ""}', "_x0041_"]),
        "like_a_date": pa.array(["1990-01-02", "x"]),
        "lengthy": pa.array(["é" * 70_000]),
    },
    "numbers": {
        "int64_ends": pa.array([-(2**63), 2**63 - 1, 2**53 + 1]),
        "uint64_end": pa.array([2**64 - 1, 0], pa.uint64()),
        "many_places": pa.array([Decimal("0.123456789012345678901234")], pa.decimal128(38, 24)),
        "many_digits": pa.array([Decimal("123456789012345678901234567890")], pa.decimal128(30, 0)),
        "very_wide": pa.array([Decimal("1" * 35 + "." + "7" * 30)], pa.decimal256(65, 30)),
        "float_digits": pa.array([0.1 + 0.2, 1 / 3]),
        "float_ends": pa.array([1.7976931348623157e308, 5e-324]),
        "not_a_number": pa.array([float("nan"), 1.5]),
        "infinite": pa.array([float("inf"), float("-inf"), 1.5]),
    },
    "times": {
        "microseconds": pa.array([datetime(2026, 1, 1, 10, 0, 0, 600123)]),
        "nanoseconds": pa.array([1_767_261_600_123_456_789], pa.timestamp("ns", "UTC")),
        "far_days": pa.array([date(1, 1, 1), date(1582, 10, 10), date(9999, 12, 31)]),
        "far_times": pa.array([datetime(1000, 1, 1, 0, 0, 1), datetime(9999, 12, 31, 23, 59, 59)]),
        "clock": pa.array([time(0), time(23, 59, 59, 999999)]),
        "span": pa.array([timedelta(days=40, microseconds=1), timedelta(seconds=-1)]),
    },
    "others": {
        "octets": pa.array([b"\x00\xff\\x", b"a"]),
        "identifier": pa.array([uuid.UUID(int=2**127 + 1).bytes], pa.uuid()),
        "document": pa.array(['{"a": [1, "é", null], "b": {"c": 1.5}}'], pa.json_()),
        "items": pa.array([[1, None, 3], []]),
        "members": pa.array([{"city": 'O"slo', "floor": 2}]),
        "nothing": pa.nulls(1),
    },
}
NAMES = ("select", "Mixed Case", 'quo"te', "it's", "back`tick", "a;b,c", "dot.ted", "$set", "%s ?", "名前", "1st")


class ValueCases:
    def test_ordinary_values_come_back(self, rig: Rig) -> None:
        _round_trip(rig, _table(ORDINARY), refusable=())

    @pytest.mark.parametrize("kind", AWKWARD)
    def test_awkward_values_come_back_or_are_refused_by_name(self, rig: Rig, kind: str) -> None:
        _round_trip(rig, _table(AWKWARD[kind]), refusable=AWKWARD[kind])

    def test_awkward_column_names_come_back_or_are_refused(self, rig: Rig) -> None:
        _round_trip(rig, _table({name: pa.array([f"value {n}"]) for n, name in enumerate(NAMES)}), refusable=NAMES)

    @pytest.mark.parametrize("names", [("userId", "USERID"), ("n" * 70 + "1", "n" * 70 + "2")], ids=["case", "length"])
    def test_alike_column_names_stay_apart_or_are_both_named(self, rig: Rig, names: tuple[str, str]) -> None:
        try:
            rig.fill(pa.table({"id": [1], names[0]: ["first"], names[1]: ["second"]}))
        except AdapterError as error:
            assert all(name in error.message for name in names)
        else:
            (row,) = rig.read().to_pylist()
            assert sorted(value for value in row.values() if value in ("first", "second")) == ["first", "second"]

    def test_an_awkward_table_name_works_or_is_refused(self, rig: Rig) -> None:
        rig.name += ' It\'s `a` "é"; --'
        try:
            rig.fill(people((1, "Ada")))
        except (AdapterError, ConfigError) as error:
            assert isinstance(error, ConfigError) or error.code == ErrorCode.INVALID_CONFIG
        else:
            rig.expect(people((1, "Ada")))

    def test_rows_of_many_batches_come_back(self, rig: Rig) -> None:
        rig.needs("download")
        rows = people(*((n, f"name {n}") for n in range(2500)))
        rig.fill(rows)
        result = rig.sync(rig.place, rig.parquet("found"), streaming={"chunk_size": 1000})
        rig.expect(rows, rig.found())
        assert result.metrics.extracted_count == 2500


def _table(columns: dict[str, pa.Array]) -> pa.Table:
    """Pads the columns to one length with NULL, and gives each column at least one NULL."""
    size = max(map(len, columns.values())) + 1
    padded = {name: pa.concat_arrays([one, pa.nulls(size - len(one), one.type)]) for name, one in columns.items()}
    return pa.table({"id": range(1, size + 1), **padded})


def _round_trip(rig: Rig, rows: pa.Table, refusable: Collection[str]) -> None:
    while True:
        try:
            rig.fill(rows)
            break
        except AdapterError as error:
            named = [name for name in rows.column_names if name in refusable and f'"{name}"' in error.message]
            if not named or error.code not in (ErrorCode.VALIDATION_FAILED, ErrorCode.INVALID_CONFIG):
                raise
            rows = rows.drop_columns(named)
    rig.expect(rows)
