import datetime as dt
from contextlib import closing
from decimal import Decimal

import pytest

from openetl_dagster.runtime.disk.spool import Spool
from openetl_dagster.types.records import dumps, loads, to_batch

NOON = dt.datetime(2026, 1, 1, 12)


@pytest.mark.parametrize("batch_size", [1, 9])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, None, 2.5], [1.0, None, 2.5]),
        ([1, 10**30], [1, 10**30]),
        ([1, Decimal("0.10")], [1, Decimal("0.10")]),
        ([1, "n/a", True], ["1", "n/a", "true"]),
        (["a", {"b": [1, None]}, 2], ['"a"', '{"b":[1,null]}', "2"]),
        ([NOON, NOON.replace(tzinfo=dt.UTC)], ["2026-01-01 12:00:00.000000", "2026-01-01 12:00:00.000000+00:00"]),
    ],
)
def test_values_unite_without_loss_however_they_are_batched(values, expected, batch_size):
    with closing(Spool()) as spool:
        for start in range(0, len(values), batch_size):
            spool.add(to_batch([{"v": value} for value in values[start : start + batch_size]]))
        spool.add(to_batch([{}]))
        spool.add(to_batch([{"late": 1}]))
        rows = [row for batch in spool.batches(2) for row in batch.to_pylist()]
    assert rows == [*({"v": v, "late": None} for v in [*expected, None]), {"v": None, "late": 1}]


def test_an_integer_is_not_rounded_into_a_float_column():
    with closing(Spool()) as spool:
        spool.add(to_batch([{"v": 2**53 + 1}]))
        spool.add(to_batch([{"v": 0.5}]))
        assert next(spool.batches())["v"].to_pylist() == ["9007199254740993", "0.5"]


def test_json_keeps_every_digit_and_nan():
    text = "[0.123456789012345678901234,123456789012345678901234567890,1E+400,0.1,null]"
    assert dumps(loads(text.encode())) == text
    assert dumps({"a": float("nan"), 1: b"\0"}) == '{"a":"NaN","1":"\\\\x00"}'
