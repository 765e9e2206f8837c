"""A bucket as a target: ownership, crashes, rival runs, and an object for each row."""

import itertools
import random
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from botocore.exceptions import ClientError, EndpointConnectionError

from openetl_dagster.engine.connections import opened_target
from openetl_dagster.project.project import Project
from openetl_dagster.runtime import lease
from openetl_dagster.runtime.observer import Observer
from openetl_dagster.types.errors import AdapterError
from tests.support.servers import wait_until
from tests.support.workspace import OPENETL, Workspace, duck, file

ONCE = {"error_handling": {"max_retries": 0}}
DAILY = {"partitions": {"every": "daily", "start": "2026-01-01", "column": "day"}}
WRITES = ("Put", "Create", "Upload", "Complete", "Abort", "Delete")


def give(workspace, *rows, name="in.csv"):
    (workspace / name).write_text("id,day\n" + "".join(f"{id},2026-01-0{day}\n" for id, day in rows))


def stored(bucket):
    return [(id, day.day) for id, day in bucket.rows("out/t", ["id", "day"])]


def elsewhere(workspace, bucket, *rows):
    """The same pipeline on another machine."""
    (other := workspace / "elsewhere").mkdir()
    other = Workspace(other)
    other.vault(s3=bucket)
    shutil.copy(workspace.config, other.config)
    give(other, *rows)
    return other


def test_only_our_own_files_and_uploads_are_removed(workspace, bucket):
    theirs = ["out/t.parquet.bak", "out/t/README", "out/t/day_day=2026-01-01/more.parquet"]
    for key in theirs:
        bucket.put(key, b"theirs")
        bucket.client.create_multipart_upload(Bucket=bucket.name, Key=key)
    workspace.pipeline(file("in.csv"), bucket("out/t.parquet"), **DAILY)
    for rows in ([(1, 1), (2, 2)], [(2, 2), (3, 3)]):
        give(workspace, *rows)
        workspace.sync()
    ours = [f"out/t/day_day=2026-01-0{day}/data.parquet" for day in (2, 3)]
    assert (bucket.names(), sorted(bucket.unfinished())) == (theirs + ours, theirs)
    bucket.put(ours[0], bucket.get(ours[1]))
    with pytest.raises(AdapterError, match="no pipeline created it"):
        workspace.sync()


def test_a_copied_table_is_still_ours(workspace, bucket):
    give(workspace, (1, 1))
    workspace.pipeline(file("in.csv"), bucket("out/t.parquet"))
    workspace.sync()
    copy = bucket.server.bucket()
    for key in ("out/t.parquet", "out/.t.parquet.openetl/manifest.json"):
        copy.client.copy_object(Bucket=copy.name, Key=key, CopySource={"Bucket": bucket.name, "Key": key})
    give(workspace, (2, 2))
    workspace.pipeline(file("in.csv"), copy("out/t.parquet"))
    workspace.sync()
    assert stored(copy) == [(2, 2)]


@pytest.mark.parametrize("extension", ["csv.zst", "tsv.gz", "json", "jsonl.gz", "xml", "xlsx"])
def test_each_format_is_written_appended_to_and_read(workspace, bucket, extension):
    workspace.pipeline(file("in.csv"), bucket(f"out/t.{extension}") | {"mode": "append"})
    for row in ((1, 1), (2, 2)):
        give(workspace, row)
        workspace.sync()
    workspace.pipeline(bucket("out/"), duck(table="t"))
    workspace.sync()
    assert workspace.duck("SELECT id, day(day::date) FROM t ORDER BY id") == [(1, 1), (2, 2)]


def test_rows_are_merged_into_someone_elses_csv(workspace, bucket):
    bucket.put("t.csv", "\ufeffid,day,note\n1,old,ü\n9,old,\n".encode())
    give(workspace, (1, 1))
    workspace.pipeline(file("in.csv"), bucket("t.csv") | {"upsert": {"keys": ["id"]}})
    workspace.sync()
    assert sorted(bucket.get("t.csv").decode().replace('"', "").split()) == ["1,2026-01-01,ü", "9,old,", "id,day,note"]


@pytest.mark.parametrize(
    ("source", "target"),
    [("t/day=1/data.csv", "t/day=1/data.csv"), ("t/**/*.csv", "t/new.csv"), ("t/", "t.csv")],
)
def test_a_source_is_never_the_target(workspace, bucket, source, target):
    bucket.put("t/day=1/data.csv", b"id\n1\n")
    by_name = bucket.server.url.replace("127.0.0.1", "localhost")
    workspace.pipeline(bucket(source), bucket(target, endpoint_url=by_name) | {"mode": "replace"})
    with pytest.raises(AdapterError, match="is also the source"):
        workspace.sync()
    assert bucket.names() == ["t/day=1/data.csv"]


@pytest.mark.parametrize("mode", ["replace", "append"])
def test_a_run_cut_off_at_each_write_loses_and_doubles_nothing(workspace, bucket, requests, mode):
    cdc = {} if mode == "replace" else {"cdc": {}}
    old, new = [(1, 1), (2, 2)], [(1, 2), (3, 3)]
    expected = new if mode == "replace" else sorted(old + new)
    for allowed in itertools.count():
        # A table of its own for each try.
        place, writes = bucket.server.bucket(), []
        workspace.pipeline(file("in.csv"), place("out/t.parquet") | {"mode": mode}, **cdc, **DAILY, **ONCE)
        give(workspace, *old)
        workspace.sync()
        give(workspace, *new)

        def cut(operation, parameters, writes=writes, allowed=allowed):
            # Renewing the lease changes nothing that a later run looks at.
            if operation.startswith(WRITES) and not parameters["Key"].endswith("lock.json"):
                writes.append(operation)
            if len(writes) > allowed:
                raise EndpointConnectionError(endpoint_url=bucket.server.url)

        requests.before = cut
        try:
            workspace.sync()
            break
        except AdapterError as error:
            assert error.retryable
        finally:
            del requests.before
        workspace.sync()
        assert (stored(place), place.unfinished()) == (expected, []), writes
    assert stored(place) == expected and allowed >= 8


@pytest.mark.parametrize("lost", ["CompleteMultipartUpload", "PutObject"])
def test_a_lost_answer_does_not_double_an_append(workspace, bucket, requests, lost):
    def lose(operation, parameters):
        if operation == lost and requests.of("CompleteMultipartUpload") and "lock" not in parameters["Key"]:
            del requests.after
            raise EndpointConnectionError(endpoint_url=bucket.server.url)

    requests.after = lose
    give(workspace, (1, 1))
    target = bucket("out/t.parquet") | {"mode": "append"}
    workspace.pipeline(file("in.csv"), target, error_handling={"retry_interval": 1})
    workspace.sync()
    assert stored(bucket) == [(1, 1)] and "after" not in vars(requests)


def test_a_killed_upload_is_cleared_by_the_next_run_without_waiting(workspace, bucket, requests):
    dice = random.Random(1)
    rows = [(number, dice.randbytes(1 << 16)) for number in range(400)]
    pq.write_table(pa.table(list(zip(*rows, strict=True)), ["id", "v"]), workspace / "in.parquet")
    workspace.pipeline(file("in.parquet"), bucket("out/t.parquet"))
    with subprocess.Popen([OPENETL, "run"], cwd=workspace.folder, stderr=subprocess.PIPE) as process:
        wait_until(lambda: bucket.unfinished() or process.poll() is not None)
        process.kill()
        assert process.wait() == -9, process.stderr.read()
    assert "Waiting" not in workspace.run().stderr
    assert bucket.unfinished() == [] and bucket.rows("out/t") == rows
    assert len(requests.of("UploadPart")) == 4


def test_runs_on_two_machines_wait_for_each_other(workspace, bucket, requests, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 3)
    workspace.pipeline(file("in.csv"), bucket("out/t.parquet") | {"mode": "append"}, **ONCE)
    give(workspace, (1, 1))
    other, waiting, later = elsewhere(workspace, bucket, (2, 2)), threading.Event(), []

    class Watcher(Observer):
        def waiting(self, what):
            waiting.set()

    def start_rival(operation, parameters):
        if operation == "UploadPart" and not later:
            later.append(pool.submit(other.sync, Watcher()))
            assert waiting.wait(30)
            # Longer than a lease that is not renewed would last.
            seen = len(requests.of("PutObject"))
            wait_until(lambda: len(requests.of("PutObject")) > seen + 6)
            assert not later[0].done()

    requests.before = start_rival
    with ThreadPoolExecutor(1) as pool:
        workspace.sync()
        later[0].result()
    assert stored(bucket) == [(1, 1), (2, 2)]


@pytest.mark.parametrize("stalls_at", ["CreateMultipartUpload", "CompleteMultipartUpload"])
def test_a_run_that_stalls_past_its_lease_cannot_undo_the_next(workspace, bucket, requests, monkeypatch, stalls_at):
    workspace.pipeline(file("in.csv"), bucket("out/t.parquet") | {"mode": "append"}, **ONCE)
    give(workspace, (1, 1))
    other = elsewhere(workspace, bucket, (2, 2))

    def overtake(operation, parameters):
        if operation == stalls_at:
            del requests.before
            with monkeypatch.context() as patch:
                patch.setattr(lease, "EXPIRY_SECONDS", 0.9)
                other.sync()

    requests.before = overtake
    with pytest.raises(AdapterError, match="Run again"):
        workspace.sync()
    assert stored(bucket) == [(2, 2)]
    workspace.sync()
    assert (stored(bucket), bucket.unfinished()) == ([(1, 1), (2, 2)], [])


def test_a_run_waits_while_the_table_is_read_back(workspace, bucket):
    give(workspace, (1, 1))
    workspace.pipeline(file("in.csv"), bucket("out/t.parquet"))
    workspace.sync()

    class Impatient(Observer):
        def waiting(self, what):
            raise AdapterError(f"waits for {what}")

    project = Project.load(workspace.config)
    ((plan,),) = project.plans.values()
    with opened_target(plan, plan.target.connection(project.open_vault()), Observer()) as target:
        target.reader().describe([plan.target.table])
        with pytest.raises(AdapterError, match="waits for s3:"):
            elsewhere(workspace, bucket, (2, 2)).sync(Impatient())


def test_a_store_without_conditional_writes_can_be_written(workspace, bucket, requests):
    def refuse(operation, parameters):
        if operation == "PutObject" and {"IfMatch", "IfNoneMatch"} & parameters.keys():
            reply = {"Error": {"Code": "NotImplemented"}, "ResponseMetadata": {"HTTPStatusCode": 501}}
            raise ClientError(reply, operation)

    requests.before = refuse
    give(workspace, (1, 1))
    workspace.pipeline(file("in.csv"), bucket("out/t.parquet"))
    workspace.sync()
    assert stored(bucket) == [(1, 1)]


def upload(workspace, bucket, *rows, **keys):
    pq.write_table(pa.table(list(zip(*rows, strict=True)), ["key", "content", "contentType"]), workspace / "in.parquet")
    workspace.pipeline(file("in.parquet"), bucket(prefix="up/") | {"endpoint_id": "upload-object"}, **keys)
    return workspace.sync()


def test_upload_object_writes_each_row_and_the_last_of_a_key_wins(workspace, bucket):
    bucket.put("up/other", b"theirs")
    upload(workspace, bucket, ("a ü", b"old", "a/b"), ("b", b"", None), ("a ü", b"\0\xff", "image/png"), cdc={})
    assert {key: bucket.get(key) for key in bucket.names()} == {"up/a ü": b"\0\xff", "up/b": b"", "up/other": b"theirs"}
    assert bucket.client.head_object(Bucket=bucket.name, Key="up/a ü")["ContentType"] == "image/png"
    assert workspace.sync().outcome is None
    upload(workspace, bucket, ("b", "Zoë", "text/plain"), cdc={})
    assert bucket.get("up/b") == "Zoë".encode()


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ((None, "x", "a/b"), "key"),
        (("../private", "x", "a/b"), "key"),
        ((".private.csv.openetl/manifest.json", "x", "a/b"), "key"),
        (("private", None, "a/b"), "content"),
        (("private", "x", "a/b\r\nX: y"), "contentType"),
    ],
)
def test_a_bad_row_stops_upload_object_before_anything_is_sent(workspace, bucket, row, column):
    with pytest.raises(AdapterError, match=f'column "{column}"') as caught:
        upload(workspace, bucket, ("good", "x", "a/b"), row)
    assert bucket.names() == [] and "private" not in caught.value.message


def test_a_bucket_alone_implies_appending_uploads(workspace, bucket):
    pq.write_table(pa.table({"key": ["a"], "content": [b"x"]}), workspace / "in.parquet")
    workspace.pipeline(file("in.parquet"), bucket())
    workspace.sync()
    assert bucket.get("a") == b"x"
