"""Which files a path selects, how they unite, and Parquet."""

import csv
import json
import uuid
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from openetl_dagster.core.query import Query
from openetl_dagster.types.errors import AdapterError, ErrorCode
from tests.support.files import Files, read_back


@pytest.fixture
def open_files(tmp_path):
    def open_files(path, files=None, **config):
        for name, content in (files or {}).items():
            (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(content) if isinstance(content, str) else pq.write_table(pa.table(content), file)
        return Files(tmp_path, path, **config)

    return open_files


def read(source, *fields):
    return source.table(*fields)


TREE = (
    "d/b.csv", "d/A.CSV", "d/year=2026/c.csv", "d/.hidden.csv", "d/_openetl_x.csv", "d/.old/e.csv",
    "d/_openetl/f.csv", "d/_SUCCESS", "d/README.md", "x[1].csv", "x1.csv", "[old] files/g.csv",
)  # fmt: skip


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("d", ["d/A.CSV", "d/b.csv", "d/year=2026/c.csv"]),
        ("d/**", ["d/A.CSV", "d/b.csv", "d/year=2026/c.csv"]),
        ("d/**/*.csv", ["d/A.CSV", "d/b.csv", "d/year=2026/c.csv"]),
        ("d/*", ["d/A.CSV", "d/b.csv"]),
        ("*/*/?.csv", ["d/year=2026/c.csv"]),
        ("d/.hidden.csv", ["d/.hidden.csv"]),
        ("x[1].csv", ["x[1].csv"]),
        ("x[0-9].csv", ["x1.csv"]),
        ("[old] files/*.csv", ["[old] files/g.csv"]),
        ("d/../x1.csv", ["x1.csv"]),
    ],
)
def test_a_path_selects_and_holds_its_files(open_files, tmp_path, path, expected):
    source = open_files(path, {name: f"file\n{name}\n" for name in TREE})
    assert read(source)["file"].to_pylist() == expected
    assert {name for name in TREE if source.source.reads("t", str(tmp_path.resolve() / name))} == set(expected)


def test_holds_files_to_come_and_sees_through_links(open_files, tmp_path):
    root = tmp_path.resolve()
    assert open_files("new/*.csv").source.reads("t", str(root / "new/out.csv"))
    assert open_files("new").source.reads("t", str(root / "new/deep/out.parquet"))
    assert open_files("new.csv").source.reads("t", str(root / "new.csv"))
    assert not open_files("new/*.csv").source.reads("t", str(root / "new/out.parquet"))
    source = open_files("in/**/*.csv", {"in/a.csv": "n\n1\n", "out/b.csv": "n\n2\n"})
    for name, target in {"latest.csv": "in/a.csv", "more": "out", "loop": "in"}.items():
        (root / "in" / name).symlink_to(root / target)
    assert read(source).to_pydict() == {"n": [1, 2]}
    assert source.source.reads("t", str(root / "out/later.csv"))


@pytest.mark.parametrize("path", ["missing.csv", "missing/*.csv", "d/*.parquet", "d"])
def test_no_match_is_not_found(open_files, path):
    with pytest.raises(AdapterError) as caught:
        open_files(path, {"d/README.md": "x"}).describe()
    assert (caught.value.code, caught.value.context) == (ErrorCode.NOT_FOUND, {"path": path})


def test_an_unknown_extension_needs_a_format(open_files):
    with pytest.raises(AdapterError, match="Set format"):
        open_files("d/a.dat", {"d/a.dat": "n\n1\n", "d/_SUCCESS": "ok\nyes\n"}).describe()
    assert read(open_files("d", format="csv")).to_pydict() == {"n": [1]}


def test_csv_files_unite_by_name(open_files):
    files = {
        "a.csv": "id,Amount,code,day,late\n1,5,7,01/02/2026,NA\n",
        "b.csv": "CODE; amount ;ID;day;note;late\n007;2,50;2;13/02/2026;x;3\n",
        "c.csv": "",
        "d.csv": "other\ny\n",
    }
    source = open_files("*.csv", files)
    assert read(source).to_pydict() == {
        "id": [1, 2, None],
        "Amount": [5, Decimal("2.5"), None],
        "code": ["7", "007", None],
        "day": [date(2026, 2, 1), date(2026, 2, 13), None],
        "late": [None, 3, None],
        "note": [None, "x", None],
        "other": [None, None, "y"],
    }
    assert read(source, "note", "id").to_pydict() == {"note": [None, "x", None], "id": [1, 2, None]}
    assert source.extract.estimate_rows(Query("t", ())) == 3


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (pa.array([1], pa.int8()), pa.array([2**40]), [1, 2**40]),
        (pa.array([-1]), pa.array([2**64 - 1], pa.uint64()), [-1, 2**64 - 1]),
        (pa.array([2**62]), pa.array([Decimal("0.25")]), [2**62, Decimal("0.25")]),
        (pa.array([3]), pa.array([0.5]), [3.0, 0.5]),
        (pa.array([0.5]), pa.array([2**53 + 1]), ["0.5", "9007199254740993"]),
        (pa.array([None]), pa.array([True]), [None, True]),
        (pa.array([date(2026, 1, 2)]), pa.array([datetime(2026, 1, 2, 3)]), [datetime(2026, 1, 2, h) for h in (0, 3)]),
        (
            pa.array([0], pa.timestamp("ms")),
            pa.array([0], pa.timestamp("ms", "UTC")),
            ["1970-01-01 00:00:00.000", "1970-01-01 00:00:00.000+00:00"],
        ),
        (pa.array([{"a": 1}]), pa.array([{"b": "x"}]), [{"a": 1, "b": None}, {"a": None, "b": "x"}]),
    ],
)
def test_parquet_types_unite_without_loss(open_files, first, second, expected):
    assert (
        read(open_files("*.parquet", {"a.parquet": {"x": first}, "b.parquet": {"X": second}}))["x"].to_pylist()
        == expected
    )


def test_formats_mix_and_declared_types_apply_to_both(open_files):
    source = open_files("d", {"d/a.csv": "n,m\n1,1\n", "d/b.parquet": {"m": [2], "n": [2]}}, types={"m": "text"})
    assert read(source).to_pydict() == {"n": [1, 2], "m": ["1", "2"]}


@pytest.mark.parametrize(("name", "content"), [("a.csv", "n\n" + "7\n" * 25), ("a.parquet", {"n": [7] * 25})])
def test_batch_size_and_estimate(open_files, name, content):
    source, query = open_files(name, {name: content}), Query("t", ("n",), batch_size=10)
    assert source.extract.estimate_rows(query) == 25
    assert [batch["n"].to_pylist() for batch in source.extract.rows(query)] == [[7] * 10, [7] * 10, [7] * 5]


def test_a_file_that_changes_after_describe_is_not_read(open_files, tmp_path):
    source = open_files("a.csv", {"a.csv": "zip\n94107\n"})
    source.describe()
    (tmp_path / "a.csv").write_text("zip\n94107\n01220\n")
    with pytest.raises(AdapterError, match="changed") as caught:
        read(source)
    assert caught.value.retryable


def test_parquet_testing_files(samples, open_files):
    folder = samples / "parquet-testing"
    shapes, compared = json.loads((folder / "shapes.json").read_text()), 0
    for name in shapes.keys() - {"int96_from_spark.parquet"}:
        source = open_files(folder / name)
        table, reference = read(source), pq.read_table(folder / name)
        assert table.shape == (shapes[name]["rows"], shapes[name]["columns"]), name
        assert source.extract.estimate_rows(Query("t", ())) == table.num_rows, name
        for ours, theirs in zip(table.columns, reference.columns, strict=True):
            # As text, so that NaN equals NaN.
            assert ours.equals(theirs.cast(ours.type)) or str(ours.to_pylist()) == str(theirs.to_pylist()), name
        if (expected := folder / name.replace(".parquet", "_expect.csv")).exists():
            rows = [["" if value is None else str(value) for value in row.values()] for row in table.to_pylist()]
            assert rows == list(csv.reader(expected.read_text("utf-8").splitlines()))[1:], name
            compared += 1
    assert compared == 4


def test_an_int96_value_that_arrow_misreads_is_refused_by_name(samples, open_files):
    with pytest.raises(AdapterError, match=r'int96_from_spark\.parquet: column "a"'):
        read(open_files(samples / "parquet-testing" / "int96_from_spark.parquet"))


@pytest.mark.parametrize(
    "values",
    [
        pa.array([datetime(9999, 12, 31, 3), None, datetime(1, 1, 1, 0, 0, 0, 1)]),
        pa.array([1_700_000_000_123_456_789, -1], pa.timestamp("ns")),
        pa.array([[datetime(9999, 12, 31)], None]),
        pa.array([[123_456_789]], pa.list_(pa.timestamp("ns"))),
    ],
)
@pytest.mark.parametrize("store_schema", [False, True])
def test_int96_keeps_far_years_and_nanoseconds(open_files, tmp_path, values, store_schema):
    table = pa.table({"at": values})
    pq.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True, store_schema=store_schema)
    assert read(open_files("a.parquet")).equals(table)


def test_parquet_gives_plain_types_and_keeps_what_we_wrote(open_files, tmp_path):
    plain = pa.table(
        {
            "label": ["a", None],
            "large": ["b", None],
            "view": [b"c", None],
            "list": [["d"], None],
            "listview": [[1], None],
            "a.b": [{"c": "e"}, None],
            "uuid": pa.array([uuid.UUID(int=1).bytes, None], pa.uuid()),
            "json": pa.array(["{}", None], pa.json_()),
        }
    )
    fancy = {
        "label": plain["label"].dictionary_encode(),
        "large": plain["large"].cast(pa.large_string()),
        "view": plain["view"].cast(pa.binary_view()),
        "list": plain["list"].cast(pa.large_list(pa.large_string())),
        "listview": pa.array([[1], None], pa.list_view(pa.int64())),
        "a.b": plain["a.b"].cast(pa.struct([("c", pa.large_string())])),
        "uuid": plain["uuid"],
        "json": pa.array(["{}", None], pa.json_(pa.large_string())),
    }
    native = {b"openetl": b'{"dialect": "postgresql", "sql": "mood"}'}
    schema = pa.table(fancy).schema
    schema = schema.set(0, schema.field(0).with_metadata(native)).with_metadata({"openetl.primary_key": '["label"]'})
    stored = pa.table(fancy, schema)
    source = open_files("a.parquet", {"a.parquet": stored, "b.parquet": stored})
    assert read(source).equals(plain)
    assert read(source, "uuid", "a.b").equals(plain.select(["uuid", "a.b"]))
    assert pa.Table.from_batches(read_back(tmp_path / "a.parquet", "parquet", plain.schema, None)).equals(plain)
    assert source.describe().columns.field("label").metadata == native
    assert source.describe().primary_key == ("label",)
    assert open_files("*.parquet").describe().primary_key == ()


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-20], lambda data: b"", lambda data: data[:60] + b"\xff" * 40 + data[100:]]
)
def test_a_corrupt_parquet_file_is_named(open_files, tmp_path, damage):
    source = open_files("*.parquet", {"a.parquet": {"n": [1]}})
    pq.write_table(pa.table({"n": range(1000)}), file := tmp_path / "b.parquet", write_page_checksum=True)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(AdapterError, match=r"b\.parquet: .*damaged") as caught:
        read(source)
    assert caught.value.code == ErrorCode.VALIDATION_FAILED
