"""Records reach the disk in bounded chunks, and a bad record costs only itself."""

import pytest

from openetl_dagster.runtime.disk.buffer import RecordBuffer
from openetl_dagster.runtime.disk.spool import Spool
from openetl_dagster.types.errors import BadValueError
from openetl_dagster.types.records import to_batch

BAD = {"v": object()}


class Buffer(RecordBuffer):
    chunk_rows, chunk_bytes = 3, 100

    def convert(self, records):
        return to_batch(records)


def test_a_chunk_is_spilled_once_it_has_enough_rows_or_bytes():
    buffer = Buffer(Spool())
    for value in range(4):
        buffer.append({"v": value})
    assert (buffer.store.rows, len(buffer.pending)) == (3, 1)
    buffer.extend([{"v": 0.5}], 100)
    assert next(buffer.store.batches())["v"].to_pylist() == [0.0, 1.0, 2.0, 3.0, 0.5]


def test_bytes_that_held_no_record_do_not_shrink_the_next_chunk():
    buffer = Buffer(Spool())
    buffer.extend([], 100)
    buffer.extend([{"v": 1}], 1)
    assert buffer.pending == [{"v": 1}]


def test_a_bad_record_is_rejected_alone():
    errors = []
    buffer = Buffer(Spool(), errors.append)
    buffer.spill([{"v": 1}, BAD | {"only_here": 1}, {"v": 2}, {"v": 3}])
    assert next(buffer.store.batches()).to_pydict() == {"v": [1, 2, 3]}
    assert [error.column for error in errors] == ["v"]


def test_a_bad_record_raises_if_nothing_takes_it():
    with pytest.raises(BadValueError):
        Buffer(Spool()).spill([BAD])
