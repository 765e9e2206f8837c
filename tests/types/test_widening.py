import pyarrow as pa
import pytest

from openetl_dagster.types.widening import widen

INT, FLOAT, MONEY = pa.int64(), pa.float64(), pa.decimal128(10, 2)


@pytest.mark.parametrize(
    ("types", "options", "expected"),
    [
        ([pa.int8(), INT, MONEY], {}, pa.decimal128(21, 2)),
        ([INT, pa.decimal128(38, 30), pa.int8()], {}, None),
        ([INT, pa.decimal128(38, 30)], {"whole_digits": 8}, pa.decimal128(38, 30)),
        ([INT, pa.decimal128(38, 30)], {"whole_digits": 9}, None),
        ([FLOAT, INT], {}, FLOAT),
        ([INT, FLOAT], {}, None),
        ([INT, FLOAT], {"fits_float": True}, FLOAT),
        ([FLOAT, MONEY], {"fits_float": False}, None),
        ([pa.date32(), pa.timestamp("us")], {}, pa.timestamp("us")),
        ([pa.date32(), pa.timestamp("us")], {"mixed": pa.json_()}, pa.json_()),
        ([pa.int8(), MONEY], {"mixed": pa.json_()}, MONEY),
        ([pa.list_(pa.int8()), pa.list_(INT)], {"mixed": pa.json_()}, pa.list_(INT)),
        ([pa.bool_(), INT], {}, pa.string()),
    ],
)
def test_the_result_depends_on_what_is_known_of_the_values(types, options, expected):
    assert widen(types, **options) == expected
