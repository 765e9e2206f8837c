"""The quick ways to and from text give what Python gives."""

import random
import struct
import uuid

import pyarrow as pa
import pytest

from openetl_dagster.types.casting import cast_exact
from openetl_dagster.types.errors import BadValueError
from openetl_dagster.types.text import to_text


@pytest.mark.parametrize(("start", "end"), [(0, 50), (3, 20), (7, 7)])
def test_a_uuid_is_written_as_python_writes_it(start, end):
    chance = random.Random(1)
    values = [None if chance.random() < 0.2 else uuid.UUID(bytes=chance.randbytes(16)) for _ in range(50)]
    array = pa.array([value and value.bytes for value in values], pa.uuid())[start:end]
    assert to_text(array).to_pylist() == [value and str(value) for value in values[start:end]]


def test_a_long_float_is_read_exactly_or_refused():
    chance, field = random.Random(2), pa.field("x", pa.float64())
    floats = [chance.random() for _ in range(50)] + list(struct.unpack("50d", chance.randbytes(400)))
    texts = [form.format(number) for form in ("{!r}", "{:.17g}") for number in floats]
    assert cast_exact(pa.array([*texts, None]), field).to_pylist() == [*floats, *floats, None]
    for rounded in ("0.30000000000000003", "9007199254740993", "1e-400"):
        with pytest.raises(BadValueError, match="rounded"):
            cast_exact(pa.array([*texts, rounded]), field)


def test_a_whole_number_is_not_rounded_to_a_single_float_that_prints_alike():
    with pytest.raises(BadValueError, match="rounded"):
        cast_exact(pa.array(["123456790"]), pa.field("a", pa.float32()))
