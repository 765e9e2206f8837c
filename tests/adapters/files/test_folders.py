"""What a folder's files and names add to a table, and what is passed over."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from openetl_dagster.types.errors import AdapterError
from tests.support.workspace import file


def parquet(**columns):
    pq.write_table(pa.table(columns), out := io.BytesIO())
    return out.getvalue()


ONE = parquet(id=[1])


def test_what_is_passed_over_is_named(folder):
    named = {"in/notes.txt": "Ask Ann, or Bo.\nThanks, all.\n", "in/b.csv.part": "id\n9\n", "in/.c.csv": "id\n9\n"}
    markers = {"in/_SUCCESS": "", "in/.a.csv.crc": "\0"}
    assert folder.read({"in/a.csv": "id\n1\n"} | named | markers) == [{"id": 1}]
    (warning,) = folder.warnings
    assert [name for name in named | markers if name in warning] == list(named)
    assert folder.read({}, exclude=["*.txt", "*.part", ".c.csv"]) == [{"id": 1}]
    assert folder.warnings == []


@pytest.mark.parametrize(
    ("name", "content"),
    [("b.avro", "Obj"), ("b.7z", "7z"), ("b.txt", "id;n\n2;3\n"), ("b.csv.1", "id\n2\n"), ("000000_0", "\0\1")],
)
def test_a_file_that_looks_like_data_stops_the_run(disk, name, content):
    disk.put({"in/a.csv": "id\n1\n"})
    disk.pipeline(cdc={})
    disk.sync()
    # Even in an inbox that holds nothing else.
    disk.move("in/a.csv", "done/a.csv")
    disk.put({f"in/{name}": content})
    with pytest.raises(AdapterError, match=f"in/{name} looks like data.*exclude"):
        disk.sync()


def test_a_readme_is_not_data_whatever_the_format(disk):
    files = {"in/a.txt": "id\n1\n", "in/README.txt": "Orders\nof May\n", "in/b.json": "[]"}
    assert disk.read(files, format="csv") == [{"id": 1}]
    assert "in/README.txt, in/b.json" in disk.warnings[0]


def test_a_folder_that_a_glob_takes_for_a_file_stops_the_run(disk):
    with pytest.raises(AdapterError, match=r"in/b\.parquet is a folder"):
        disk.read({"in/a.parquet": ONE, "in/b.parquet/part-0.parquet": ONE}, "in/*.parquet")


def test_a_broken_link_stops_the_run(disk):
    disk.put({"in/a.csv": "id\n1\n"})
    (disk.workspace / "in/b.csv").symlink_to("unmounted/b.csv")
    with pytest.raises(AdapterError, match=r"in/b\.csv is a broken link"):
        disk.read({})


def test_a_link_to_the_latest_file_loads_no_file_twice(disk):
    disk.pipeline(cdc={})
    for number in (1, 2):
        disk.put({f"in/orders_{number}.csv": f"id\n{number}\n"})
        (link := disk.workspace / "in/latest.csv").unlink(missing_ok=True)
        link.symlink_to(f"orders_{number}.csv")
        disk.sync()
    assert [row["id"] for row in disk.rows] == [1, 2]


def test_sparks_unfinished_work_is_not_read(folder):
    files = {"in/part-0.parquet": ONE, "in/_temporary/0/task/part-0.parquet": ONE, "in/_k=2/part-0.parquet": ONE}
    assert folder.read(files) == [{"id": 1, "_k": 2}, {"id": 1, "_k": None}]
    assert "in/_temporary/" in folder.warnings[0]
    assert folder.read({}, "in/**/part-*.parquet") == folder.read({})
    assert folder.read({}, "in/_temporary") == [{"id": 1}]


def test_key_value_folders_are_columns_with_exact_values(folder):
    files = {
        "in/year=2026/month=01/day=2026-01-31/city=S%C3%A3o%2FA+B/part.parquet": ONE,
        "in/year=__HIVE_DEFAULT_PARTITION__/month=10/day=2026-10-01/city=100%/part.csv": "id\n2\n",
    }
    first = {"id": 1, "year": 2026, "month": "01", "day": "2026-01-31", "city": "São/A+B"}
    assert folder.read(files) == [first, {"id": 2, "year": None, "month": "10", "day": "2026-10-01", "city": "100%"}]
    assert folder.read({}, "in/year=2026") == [first]
    assert [row["month"] for row in folder.read({}, types={"month": "integer"})] == [1, 10]


def test_a_folders_column_can_be_filtered_masked_and_read_alone(disk):
    disk.put({"env=x/in/user=ann/day=2026-01-01/a.parquet": ONE, "env=x/in/user=bo/day=2026-01-02/a.parquet": ONE})
    source = file("env=x/in") | {"filters": [{"field": "day", "operator": ">", "value": "2026-01-01"}]}
    disk.workspace.pipeline(source | {"masking": [{"field": "user", "type": "redact"}]}, file("out.parquet"))
    disk.workspace.sync()
    written = pq.read_table(disk.workspace / "out.parquet")
    assert (written.column_names, written["day"].type) == (["id", "user", "day"], pa.date32())
    assert len(written) == 1 and written["user"][0].as_py() != "bo"
    disk.workspace.pipeline(file("env=x/in") | {"fields": ["user"]}, file("out.jsonl"))
    assert disk.sync() == [{"user": "ann"}, {"user": "bo"}]


def test_a_column_in_the_file_and_our_own_windows_add_nothing(disk):
    assert disk.read({"in/id=01/a.parquet": ONE}) == [{"id": 1}]
    disk.put({"a.csv": "id,sold on\n1,2026-03-02\n2,\n"})
    windows = {"every": "monthly", "start": "2026-03-01", "column": "sold on"}
    disk.workspace.pipeline(file("a.csv"), file("lake/orders.parquet"), partitions=windows)
    disk.workspace.sync()
    assert disk.read({}, "lake") == [{"id": 1, "sold on": "2026-03-02"}, {"id": 2, "sold on": None}]
    assert disk.warnings == []


@pytest.mark.parametrize(
    ("log", "data", "name"),
    [
        ("_delta_log/00000000000000000000.json", "", "Delta Lake"),
        ("metadata/00000-a.metadata.json", "data/", "Iceberg"),
        (".hoodie/hoodie.properties", "", "Hudi"),
    ],
)
def test_a_table_formats_folder_is_refused_by_name(folder, log, data, name):
    folder.put({f"in/t/{log}": "{}", f"in/t/{data}part-0.parquet": ONE, f"in/t/{data}k=1/part-1.parquet": ONE})
    for path in ("in", "in/t", f"in/t/{data}part-*.parquet", f"in/t/{data}k=1"):
        with pytest.raises(AdapterError, match=f"in/t is an? {name} table"):
            folder.read({}, path)
    assert folder.read({}, f"in/t/{data}part-0.parquet") == [{"id": 1}]


def test_what_other_programs_leave_beside_the_data_is_only_named(disk):
    others = {
        "in/logo.webp": "RIFF\0\0",
        "in/report.pbix": "PK\3\4\0",
        "in/a.csv.metadata": "\n\0",
        "in/a.csv.ctl": "1",
    }
    others |= {"in/a_manifest": '{"entries": []}'}
    assert disk.read({"in/a.csv": "id\n1\n"} | others) == [{"id": 1}]
    assert all(name in disk.warnings[0] for name in others)


def test_the_targets_database_may_lie_beside_the_data(disk):
    disk.put({"a.csv": "id\n1\n"})
    disk.workspace.pipeline(file(".", format="csv", table="t"), {"adapter_id": "duckdb"})
    for _ in range(2):
        disk.workspace.sync()
    assert disk.workspace.duck("FROM t") == [(1,)]


def test_a_masked_folder_column_does_not_pass_in_the_files_name(disk):
    disk.put({"in/User=ann/a.parquet": ONE})
    rule = {"field": "user", "type": "redact"}
    disk.workspace.pipeline(file("in") | {"masking": [rule]}, file("out.jsonl"), cdc={})
    with pytest.raises(AdapterError, match=r"_openetl_file.*allow_derived") as raised:
        disk.sync()
    assert "=ann" not in str(raised.value)
    disk.workspace.pipeline(file("in") | {"masking": [rule | {"allow_derived": True}]}, file("out.jsonl"), cdc={})
    assert len(disk.sync()) == 1
