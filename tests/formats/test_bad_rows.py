"""Rows that cannot be read go to the error policy, when there is one."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from openetl_dagster.types.errors import AdapterError
from tests.support.files import Files


def read(path, on_bad_row, **config):
    return [tuple(row.values()) for row in Files(path.parent, path.name, on_bad_row, **config).table().to_pylist()]


def test_bad_csv_rows_are_reported_once_and_left_out(tmp_path):
    path, errors = tmp_path / "a.csv", []
    path.write_text('id,n,m\n1,10,1\nx,2,3,4\n\n3,"te\nn",z\n4,40,4\n5\n6,60,z\n')
    assert read(path, errors.append, types={"n": "integer", "m": "integer"}) == [(1, 10, 1), (4, 40, 4)]
    assert [error.context for error in errors] == [
        {"file": "a.csv", "line": 3, "text": "x,2,3,4"},
        {"file": "a.csv", "line": 5, "column": "n", "text": '3,"te\nn",z'},
        {"file": "a.csv", "line": 8, "text": "5"},
        {"file": "a.csv", "line": 9, "column": "m", "text": "6,60,z"},
    ]
    with pytest.raises(AdapterError) as raised:
        read(path, None)
    assert raised.value.context == {"file": "a.csv", "line": 3}
    assert raised.value.message == errors[0].message


def test_an_unclosed_quote_is_no_bad_row(tmp_path):
    (path := tmp_path / "a.csv").write_text('id,name\n1,a\n2,"b\n3,c\n')
    with pytest.raises(AdapterError, match="line 3: a quote is not closed"):
        read(path, lambda error: None)


def test_a_parquet_value_that_does_not_fit_is_left_out(tmp_path):
    path, errors = tmp_path / "a.parquet", []
    pq.write_table(pa.table({"n": ["1", "x", "3"]}), path)
    assert read(path, errors.append, types={"n": "integer"}) == [(1,), (3,)]
    assert [error.context["text"] for error in errors] == ['{"n":"x"}']
