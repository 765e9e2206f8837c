"""Records what a release stores. It runs that release's own command, and never the code of this checkout:

    OPENETL_RELEASE=CHECKOUT .venv/bin/pytest tests/golden/record.py

CHECKOUT is a clean checkout of the release, with its own .venv.
"""

import json
import os
import re
import subprocess
import tempfile
from datetime import datetime
from pathlib import Path

import pytest
import yaml

from tests.golden import folder
from tests.golden.servers import kinds
from tests.support.api import QUICK, Response
from tests.support.connectors import PEOPLE, Script, control, person, state, stream
from tests.support.workspace import duck, file

KEY = {"key": "${MASK_KEY}"}
# Rows 3 and 5 break the rule. Row 5 is at the watermark, so the next sync meets it again.
ROWS = [
    (1, "ada", "ada@example.com", 10, "2026-01-01 12:00:00"),
    (2, "bo", "bo@example.com", 20, "2026-01-02 12:00:00"),
    (3, "cy", "cy@example.com", -30, "2026-01-03 12:00:00"),
    (4, "di", "di@example.com", 40, "2026-01-04 12:00:00"),
    (5, "ed", "ed@example.com", -50, "2026-01-05 12:00:00"),
]
COLUMNS = ("id", "name", "email", "amount", "updated_at")
RECORDS = [dict(zip(COLUMNS, row, strict=True)) for row in ROWS]
WATERMARK = {"cdc": {"tracking_column": "updated_at"}}
STEPS = {
    "transform": [{"type": "uppercase", "options": {"field": "name"}}],
    "masking": [{"field": "email", "type": "hash", "options": KEY}],
}
RULE = {"validation": {"schema": {"amount": {"min": 0}}}}
QUARANTINE = {"error_handling": {"on_error": "quarantine"}}
FUNCTIONS = """\
import os


def interrupt(progress):
    if progress["extracted_count"] > int(os.environ.get("INTERRUPT_AFTER", 10**9)):
        raise KeyboardInterrupt


def double(row):
    return {**row, "doubled": row["amount"] * 2}


def keep(rows):
    return rows
"""
EVERY_TRANSFORM = """
- {type: concat, options: {properties: [name, id], to: label, glue: '-'}}
- {type: uppercase, options: {field: name, to: upper}}
- {type: lowercase, options: {field: upper, to: lower}}
- {type: trim, options: {field: name, to: trimmed}}
- {type: split, options: {field: label, delimiter: '-', to: parts}}
- {type: replace, options: {field: label, search: '-', replace: '.', literal: true, to: dotted}}
- {type: addPrefix, options: {field: id, prefix: C-, to: prefixed}}
- {type: addSuffix, options: {field: id, suffix: ',5', to: suffixed}}
- {type: extract, options: {field: name, pattern: '(.)', to: initial}}
- {type: extract, options: {field: name, start: 1, end: 2, to: second}}
- {type: toNumber, options: {field: suffixed, decimal_separator: ',', to: number}}
- {type: assignation, options: {value: '01/03/2026 10:30', output_column: spelled}}
- type: cast
  options: {field: spelled, type: timestamptz, format: '%d/%m/%Y %H:%M', timezone: Europe/Oslo, to: moment}
- {type: renameKey, options: {from: trimmed, to: nickname}}
- {type: mergeObjects, options: {fields: [initial, second], to: letters}}
- {type: flatten, options: {field: letters, separator: __, max_depth: 2}}
- {type: explode, options: {field: parts, to: part, index: place, keep_empty: false}}
- type: filter
  options: {op: OR, filters: [{field: place, operator: '=', value: 0}, {field: part, operator: IS NULL}]}
- {type: deduplicate, options: {keys: [id], keep: last}}
- {type: equality, options: {input_column: amount, output_column: copied}}
- {type: concatenation, options: {input_columns: [name, upper], separator: /, output_column: joined}}
- {type: arithmetic, options: {input_columns: [amount, id], operator: +, output_column: summed}}
- {type: comparison, options: {input_column: amount, operator: '>', value: 15, output_column: is_large}}
- {type: switching, options: {switch_column: id, mapping: {1: name}, default_column: upper, output_column: chosen}}
- {type: switching, options: {switch_column: id, mapping: {1: name}, default_value: none, output_column: picked}}
- type: casting
  options: {input_column: spelled, target_type: timestamp, format: '%d/%m/%Y %H:%M', output_column: day}
- type: application
  options: {input_columns: [id], function_str: "lambda r: r['id'] + 1", output_column: following}
- {type: python, options: {function: 'steps:double', input: row, fields: [amount]}}
- {type: drop, options: {fields: [spelled, place]}}
"""
EVERY_RULE = """
coerce: true
schema:
  id: integer
  name: {type: text, required: true, min_length: 1, max_length: 9, pattern: '\\w+'}
  amount: {min: -99, max: 99}
  is_large: {allowed: [true, false]}
"""
SENSOR_TICKS = """
import json, dagster as dg
from openetl_dagster import build_definitions

definitions = build_definitions("openetl.yaml")
with dg.instance_for_test() as instance:
    def tick(cursor):
        context = dg.build_sensor_context(instance, cursor, definitions=definitions)
        return definitions.resolve_sensor_def("inbox_sensor").evaluate_tick(context)
    first = tick(None)
    (request,) = first.run_requests
    tags = {**request.tags, "dagster/run_key": request.run_key}
    definitions.resolve_job_def("inbox_sync").execute_in_process(instance=instance, tags=tags)
    cursor = tick(first.cursor).cursor
graph, repository = definitions.resolve_asset_graph(), definitions.get_repository_def()
print(json.dumps({
    "cursor": cursor,
    "tags": request.tags,
    "assets": sorted(key.to_user_string() for key in graph.get_all_asset_keys()),
    "checks": sorted(key.to_user_string() for key in graph.asset_check_keys),
    "jobs": sorted(repository.job_names),
    "schedules": sorted(one.name for one in repository.schedule_defs),
    "sensors": sorted(one.name for one in repository.sensor_defs),
}))
"""


class Release:
    def __init__(self, checkout, workspace):
        self.checkout, self.workspace = Path(checkout).resolve(), workspace
        assert not self._git("status", "--porcelain"), "the release's checkout has changes"
        self.recordings = Path(__file__).with_name("releases") / self._git("rev-parse", "--short=7", "HEAD")

    def _git(self, *arguments):
        return subprocess.check_output(["git", "-C", self.checkout, *arguments], text=True).strip()

    def call(self, program, *arguments, succeeds=True, **environment):
        done = subprocess.run(
            [self.checkout / ".venv/bin" / program, *arguments],
            cwd=self.workspace.folder,
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )
        assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
        return done.stdout

    def run(self, *pipelines, **options):
        self.call("openetl", "run", *pipelines, **options)

    def interrupt(self, pipeline):
        self.run(pipeline, succeeds=False, INTERRUPT_AFTER="60")

    def show(self, *command):
        return json.loads(self.call("openetl", *command, "--json"))

    def staged(self, pipeline):
        return self.show("state", "show", pipeline)["assets"][0]["checkpoint_rows"]

    def save(self, name, server=None, **shown):
        """`shown` is what the release printed about its own state."""
        recording = {"shown": shown, "folder": folder.dump(self.workspace.folder), "server": server and server.dump()}
        text = yaml.dump(recording, Dumper=_Dumper, sort_keys=False, width=10**6, allow_unicode=True)
        # The note on a binlog is filed under the server's machine and folder. A restored server starts a new note.
        text = re.sub(r"(?<=VALUES\('binlog',')[^']*", "another server", text)
        assert tempfile.gettempdir() not in text and str(self.checkout) not in text
        self.recordings.mkdir(parents=True, exist_ok=True)
        (self.recordings / f"{name}.yaml").write_text(text, "utf-8")


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag, value, style=None):
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


@pytest.fixture
def release(workspace):
    folder.write(workspace / "steps.py", FUNCTIONS)
    return Release(os.environ["OPENETL_RELEASE"], workspace)


def sqlite(table=None, path="warehouse.db", **config):
    return {"adapter_id": "sqlite", "config": {"path": path, **({"table": table} if table else {}), **config}}


def orders_sql(table="orders", time="timestamp"):
    columns = f"id integer PRIMARY KEY, name varchar(20), email varchar(40), amount integer, updated_at {time}"
    return f"CREATE TABLE {table} ({columns}); INSERT INTO {table} VALUES {', '.join(map(str, ROWS))};"


@pytest.fixture
def orders(workspace):
    folder.sqlite(workspace / "source.db", orders_sql())
    return sqlite("orders", "source.db")


def numbers(word):
    return "id,name\n" + "".join(f"{number},{word}\n" for number in range(1, 101))


def long_load(id_, source, target, **checkpoint):
    """With steps, since a checkpoint's fingerprint covers them."""
    return {
        "id": id_,
        "source": source | {"transform": STEPS["transform"], "filters": [{"field": "id", "operator": ">", "value": 0}]},
        "target": target,
        "checkpoint": {"every": 20, **checkpoint},
        "streaming": {"chunk_size": 20, "on_chunk": "steps:interrupt"},
    }


@kinds("postgresql", "mysql", "duckdb", "sqlite", "mongodb", "elasticsearch", "parquet", "csv", "s3")
def test_target(workspace, release, serve, orders, kind):
    server = serve(kind)
    local = {"duckdb": lambda table: duck(table=table), "sqlite": sqlite}
    place = server.connector if server else local.get(kind, lambda table: file(f"out/{table}.{kind}"))
    source = orders | STEPS
    workspace.pipelines(
        {"id": "upserted", "source": source | RULE, "target": place("upserted"), **WATERMARK, **QUARANTINE},
        {"id": "appended", "source": source, "target": place("appended") | {"mode": "append"}, **WATERMARK},
        {"id": "versioned", "source": source, "target": place("versioned") | {"mode": "history"}, **WATERMARK},
        long_load("replaced", file("numbers.csv"), place("replaced")),
    )
    folder.write(workspace / "numbers.csv", "id,name\n0,old\n101,old\n")
    release.run()
    folder.write(workspace / "numbers.csv", numbers("new"))
    release.interrupt("replaced")
    release.save(f"target-{kind}", server, staged=release.staged("replaced"), **release.show("rejects", "list"))


def test_partitioned_files(workspace, release, serve, orders):
    serve(None)
    days = {"every": "daily", "start": "2026-01-01", "column": "updated_at"}
    workspace.pipeline(orders | STEPS | RULE, file("out/t.parquet"), partitions=days, **WATERMARK, **QUARANTINE)
    release.run()
    release.save("partitioned-files", **release.show("rejects", "list"))


def test_every_step(workspace, release, serve, orders):
    serve(None)
    masks = [
        {"field": "email", "type": "hash", "options": KEY},
        {"field": "dotted", "type": "hash", "options": {"keyed": False}},
        {"field": "lower", "type": "redact"},
        {"field": "joined", "type": "partial"},
        {"field": "nickname", "type": "fake", "options": KEY | {"provider": "first_name"}},
        {"field": "prefixed", "type": "encrypt", "options": KEY},
    ]
    steps = {"transform": yaml.safe_load(EVERY_TRANSFORM), "validation": yaml.safe_load(EVERY_RULE), "masking": masks}
    kept = ["id", "name", "email", "prefixed", "nickname", "dotted", "doubled", "updated_at"]
    select = {"transform": [{"type": "select", "options": {"fields": [*kept, "amount"]}}]}
    target = sqlite("t") | select | {"fields": kept, "upsert": {"keys": ["id"]}}
    workspace.pipeline(orders | steps, target, hooks={"onbeforesend": "steps:keep"}, **WATERMARK)
    release.run()
    release.save("every-step")


def test_two_spellings(workspace, release, serve):
    serve(None)
    folder.write(workspace / "inbox/a.csv", "id,email,E-Mail\n1,ada@example.com,ada@example.com\n")
    workspace.pipeline(file("inbox/*.csv") | {"masking": STEPS["masking"]}, sqlite("t"), cdc={})
    release.run()
    release.save("two-spellings")


def test_checkpoint_in_a_file(workspace, release, serve):
    server = serve("postgresql")
    folder.write(workspace / "numbers.csv", numbers("new"))
    workspace.pipelines(long_load("p", file("numbers.csv"), server.connector("t"), storage="file"))
    release.interrupt("p")
    release.save("checkpoint-in-a-file", server, staged=release.staged("p"))


@kinds("postgresql", "mysql", "mongodb", "elasticsearch", "duckdb")
def test_source(workspace, release, serve, kind):
    server = serve(kind)
    documents = [row | {"updated_at": datetime.fromisoformat(row["updated_at"])} for row in RECORDS]
    table = server.connector if server else lambda name: duck(path="source.duckdb", table=name)
    pipelines = [{"id": "watermark", "source": table("orders") | STEPS, "target": sqlite("t"), **WATERMARK}]
    if kind == "duckdb":
        workspace.duck(orders_sql(), file="source.duckdb")
    elif kind == "mongodb":
        server.database.orders.insert_many([{"_id": row["id"], **row} for row in documents])
    elif kind == "elasticsearch":
        server.cluster.put(
            "orders", {row["id"]: row | {"updated_at": row["updated_at"].isoformat()} for row in documents}
        )
    else:
        server.sql(orders_sql(time="timestamp" if kind == "postgresql" else "datetime"))
    if kind in ("postgresql", "mysql", "mongodb"):
        pipelines.append(
            {"id": "log", "source": table("orders") | STEPS, "target": sqlite("logged"), "cdc": {"method": "log"}}
        )
    if is_split := kind in ("postgresql", "mysql"):
        # PostgreSQL's parts are ranges of pages, so few rows go on each.
        sparse, analyze = ("WITH (fillfactor = 10)", "") if kind == "postgresql" else ("", "TABLE")
        server.sql(f"CREATE TABLE numbers (id integer PRIMARY KEY, name text) {sparse}")
        server.sql("INSERT INTO numbers VALUES " + ", ".join(f"({number}, 'new')" for number in range(1, 101)))
        server.sql(f"ANALYZE {analyze} numbers")
        pipelines.append(long_load("long", table("numbers"), sqlite("resumed")))
    workspace.pipelines(*pipelines)
    release.run(*(one["id"] for one in pipelines[:2]))
    if is_split:
        release.interrupt("long")
    release.save(f"source-{kind}", server, staged=release.staged("long") if is_split else None)


def test_shared_slot(workspace, release, serve):
    server = serve("postgresql")
    server.sql(orders_sql("a") + orders_sql("b"))
    source = server.connector("") | {
        "config": {"tables": ["a", "b"]},
        "validation": {"schema": {"amount": {"max": 99}}},
    }
    workspace.pipeline(source, sqlite(), cdc={"method": "log"})
    release.run()
    release.save("shared-slot", server)


@kinds("folder", "s3")
def test_inbox(workspace, release, serve, kind):
    server = serve(kind)
    content = "id,name,email,code\n1,ada,ada@example.com,007\n"
    if server:
        server.bucket.put("inbox/a.csv", content)
    else:
        folder.write(workspace / "inbox/a.csv", content)
    source = server.bucket("inbox/*.csv") | {"credential_id": "server"} if server else file("inbox/*.csv")
    workspace.pipeline(source | STEPS, sqlite("t"), cdc={})
    release.run()
    release.save(f"inbox-{kind}", server)


@pytest.mark.parametrize("store", ["local", "shared"])
def test_api(workspace, release, serve, orders, monkeypatch, store):
    api, shared = serve("api"), None
    if store == "shared":
        shared = serve("postgresql")
        workspace.vault(server=api)
        monkeypatch.setenv("OPENETL_STORE_URL", shared.url)
        monkeypatch.setenv("OPENETL_SHARED_FOLDER", str(workspace.folder))
    api.rows = [row | {"updated_at": row["updated_at"].replace(" ", "T") + "Z"} for row in RECORDS]
    download = api.connector("orders", key="id", incremental={"since": "since"})
    folder.write(workspace / "names.csv", "name,amount\nada,1.50\nada,1.50\n")
    keyed = {"source": orders | STEPS | RULE, "target": api.connector("keyed"), **QUICK, **QUARANTINE}
    workspace.pipelines(
        {"id": "download", "source": download | STEPS, "target": sqlite("t"), **WATERMARK, **QUICK},
        {"id": "keyed", **keyed},
        {"id": "keyless", "source": file("names.csv"), "target": api.connector("keyless"), **QUICK},
        {"id": "doubtful", "source": orders | {"limit": 1}, "target": api.connector("doubtful"), **QUICK},
    )
    release.run("download", "keyed", "keyless")
    api.fault(Response(500))
    release.run("doubtful", succeeds=False)
    shown = release.show("rejects", "list") | release.show("uploads", "list")
    release.save(f"api-{store}", api, store=shared and shared.dump(), **shown)


@pytest.mark.parametrize("protocol", ["airbyte", "singer"])
def test_connector(workspace, release, serve, protocol):
    serve(None)
    folder.add_connector(workspace.folder)
    script, updates = Script(workspace.folder), {"refresh_token": "rotated-token", "migrated": True}
    if protocol == "airbyte":
        script.offers(stream())
        script.reads(control(updates), person(1, "ada"), state({"seen": 1}))
    else:
        notes = [{"breadcrumb": [], "metadata": {"valid-replication-keys": ["seen"]}}]
        catalog = {
            "streams": [{"tap_stream_id": "t", "stream": "t", "schema": {"properties": PEOPLE}, "metadata": notes}]
        }
        script.on("discover", catalog)
        script.reads(
            {"type": "SCHEMA", "stream": "t", "schema": {"properties": PEOPLE}, "key_properties": ["id"]},
            {"type": "RECORD", "stream": "t", "record": {"id": 1, "name": "ada", "seen": 1}},
            {"type": "STATE", "value": {"seen": 1}},
            {"rewrite": updates},
        )
    config = {"command": ["./connector"], "streams": ["t"], "settings": {"refresh_token": "first-token"}}
    workspace.pipeline({"adapter_id": protocol, "config": config, "transform": STEPS["transform"]}, sqlite("t"), cdc={})
    release.run()
    release.save(f"connector-{protocol}", script=(workspace / "script.json").read_text())


def test_served_stream(workspace, release, serve, orders):
    serve(None)
    wanted = {"stream": {"name": "orders"}, "sync_mode": "incremental", "destination_sync_mode": "append"}
    folder.write(workspace / "config.json", json.dumps({"path": "source.db"}))
    folder.write(workspace / "catalog.json", json.dumps({"streams": [wanted | {"cursor_field": ["updated_at"]}]}))
    lines = release.call("openetl", "airbyte", "sqlite", "read", "--config", "config.json", "--catalog", "catalog.json")
    states = [message["state"] for message in map(json.loads, lines.splitlines()) if message["type"] == "STATE"]
    folder.write(workspace / "state.json", json.dumps(states[-1:]))
    release.save("served-stream")


def test_dagster(workspace, release, serve, orders):
    serve(None)
    folder.write(workspace / "inbox/a.csv", "id\n1\n")
    every_table = sqlite(path="source.db", tables=["*"]) | RULE
    workspace.pipelines(
        {"id": "inbox", "source": file("inbox/*.csv"), "target": sqlite("t"), "cdc": {}, "sensor": {}},
        {"id": "all", "source": every_table, "target": sqlite(), "schedule": {"frequency": "daily"}, **WATERMARK},
    )
    release.call("openetl", "discover")
    release.save("dagster", **json.loads(release.call("python", "-c", SENSOR_TICKS)))
