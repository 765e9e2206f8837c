"""`openetl airbyte`: our sources as Airbyte sources."""

import gzip
import io
import json
import re
import shlex
import subprocess
from decimal import Decimal

import jsonschema
import pytest
from ruamel.yaml import YAML

from openetl_dagster.adapters.registry import all_adapters
from openetl_dagster.adapters.saas.twitter import ids
from openetl_dagster.serving.commands import Files, serve
from openetl_dagster.testing.acceptance import CHECKS, declarations, run_check
from openetl_dagster.testing.acceptance.scenarios import Scenario
from openetl_dagster.testing.acceptance.subject import ServedSubject, Subject, Transcript
from openetl_dagster.types.records import dumps
from tests.adapters.saas.fake_google_ads import CUSTOMER, GoogleAds
from tests.adapters.saas.fake_twitter import APP_TOKEN, X
from tests.support.api import FakeApi, Response, route
from tests.support.connectors import saved
from tests.support.servers import missing
from tests.support.workspace import OPENETL, ROOT, postgres

EVERY_TYPE = r"""
CREATE TYPE mood AS ENUM ('calm');
CREATE TABLE things (
    id bigint PRIMARY KEY, words text, small smallint, price numeric(38,24), amount numeric, ratio float8, flag boolean,
    day date, wall timestamp, updated_at timestamptz, clock time, span interval, octets bytea, identifier uuid,
    document jsonb, laid_out json, numbers int[], moments timestamptz[], feeling mood, "we""ird" inet
);
INSERT INTO things VALUES
    (9223372036854775807, E'Zoë "🙂"\n\\ \u2028', -1, 0.123456789012345678901234, 1.50, 0.1::float8 + 0.2, true,
     '0001-01-01', '2026-03-29 02:30:00.000001', '2026-01-01 10:00:00.600123+02', '23:59:59.999999',
     '1 mon -2 days 3.5 s',
     '\x00ff', gen_random_uuid(), '{"n": 123456789012345678901234567890, "s": [null]}', E'{\n"a": 1}', '{1,NULL}',
     '{2026-01-01}', 'calm', '127.0.0.1'),
    (2, '', 0, -1, 1e40, 1e300, false, 'infinity', '-infinity', '2026-03-01', '00:00', '0', '', NULL, '"text"', '[]',
     '{}', '{}', NULL, NULL);
INSERT INTO things (id, updated_at) SELECT n, '2026-02-01'::timestamptz + n * interval '1 day'
    FROM generate_series(3, 9) AS n;
CREATE TABLE nothing (id int);
"""


class Served:
    """One of our adapters, in this process."""

    def __init__(self, folder, adapter, config):
        self.folder, self.adapter, self.config, self.lines, self.state = folder, adapter, config, [], None

    def call(self, command, **files):
        paths = {name: self.folder / f"{name}.json" for name in ("config", *files)}
        for name, content in {"config": self.config, **files}.items():
            paths[name].write_text(dumps(content))
        self.ok = serve(self.adapter, command, Files(**paths), sink := io.BytesIO(), debug=True)
        self.lines += (lines := sink.getvalue().splitlines())
        self.messages = [json.loads(line, parse_float=Decimal) for line in lines]
        return self.messages

    def of(self, kind):
        return [message[kind.lower()] for message in self.messages if message["type"] == kind]

    def read(self, name="t", cursor=None, mode="incremental", state=None, key="id"):
        """The ids that come, from `state` or else from the last one."""
        stream = {"stream": {"name": name}, "sync_mode": mode, "destination_sync_mode": "append"}
        state = state or self.state
        catalog = {"streams": [stream | ({"cursor_field": [cursor]} if cursor else {})]}
        self.call("read", catalog=catalog, **({"state": [saved(state, name)]} if state else {}))
        self.states = [one["stream"]["stream_state"] for one in self.of("STATE")]
        self.state = self.states[-1] if self.states else self.state
        return [record["data"][key] for record in self.of("RECORD")]

    @property
    def errors(self):
        return [trace["error"] for trace in self.of("TRACE") if trace["type"] == "ERROR"]


@pytest.fixture
def served(workspace, source):
    return Served(workspace.folder, "postgresql", source.credential["credentials"])


@pytest.fixture
def every_message(served, source):
    source.sql(EVERY_TYPE)
    served.config |= {"checkpoint_interval": 3}
    for command in ("spec", "check", "discover"):
        served.call(command)
    assert len(served.read("things")) == len(served.read("things", mode="full_refresh")) == 9
    served.read("missing")
    served.config |= {"password": "wrong"}
    served.call("check")
    return served.lines


def test_every_message_fits_the_protocols_schema(every_message):
    path = ROOT.parent / "shared/services/specs/airbyte/airbyte_protocol.yaml.gz"
    if not path.exists():
        missing("Airbyte's protocol schema is not beside this checkout")
    definitions = YAML(typ="safe").load(gzip.decompress(path.read_bytes()))["definitions"]
    validator = jsonschema.Draft7Validator({"$ref": "#/definitions/AirbyteMessage", "definitions": definitions})
    for line in every_message:
        validator.validate(json.loads(line))


def test_the_official_models_parse_every_message(every_message, source_faker):
    # The package's own __init__ would import the whole CDK, which takes seconds.
    program = (
        "import importlib.util as u, json, sys\n"
        "sys.modules['airbyte_cdk'] = u.module_from_spec(u.find_spec('airbyte_cdk'))\n"
        "from airbyte_cdk.models import AirbyteMessageSerializer as reader\n"
        "for line in sys.stdin.buffer: print(reader.load(json.loads(line)).type.value)"
    )
    command = [source_faker.with_name("python"), "-c", program]
    done = subprocess.run(command, input=b"\n".join(every_message), capture_output=True, check=True)
    assert done.stdout.decode().split() == [json.loads(line)["type"] for line in every_message]


def test_postgresql_passes_the_acceptance_checks(workspace, source):
    source.sql(EVERY_TYPE)
    config = source.credential["credentials"] | {"checkpoint_interval": 5}
    files = {"config": config, "invalid": config | {"password": "not the password"}}
    for name, content in (files | {"future": [saved({"cursor": "2999-01-01T00:00:00Z"}, "things")]}).items():
        (workspace / f"{name}.json").write_text(dumps(content))
    (example,) = re.findall(r"```yaml acceptance\n(.*?)```", (ROOT / "docs/airbyte-source.md").read_text("utf-8"), re.S)
    (workspace / "acceptance-test-config.yml").write_text(example.replace("drafts", "nothing"))
    subject = ServedSubject("postgresql", workspace / "acceptance-test-config.yml")
    verdicts = [run_check(subject, check) for check in CHECKS]
    verdicts.append(run_check(Subject([OPENETL, "airbyte", "postgresql"], subject.config), "discovery"))
    assert [(verdict.status, verdict.reasons) for verdict in verdicts] == [("passed", [])] * 7


def test_reading_it_back_gives_the_values_of_the_native_path(workspace, source, target):
    source.sql(EVERY_TYPE + "UPDATE things SET ratio = 'NaN', amount = 'NaN' WHERE id = 3")
    workspace.pipeline(postgres("source", table="things"), postgres("target", table="native"))
    workspace.sync()
    config = {"command": [OPENETL, "airbyte", "postgresql"], "streams": ["things"]}
    connector = {"adapter_id": "airbyte", "credential_id": "source", "config": config}
    workspace.pipeline(connector, postgres("target", table="served"), cdc={})
    workspace.sync()
    rows = "SELECT to_jsonb(t)::text FROM {} AS t ORDER BY id"
    assert target.sql(rows.format("served")) == target.sql(rows.format("native"))
    types = "SELECT attname, atttypid::regtype::text FROM pg_attribute WHERE attrelid = %s::regclass AND attnum > 0"
    differing = dict(set(target.sql(types, ["served"])) - set(target.sql(types, ["native"])))
    assert differing == {
        "small": "bigint",
        "numbers": "bigint[]",
        "laid_out": "jsonb",
        "feeling": "text",
        'we"ird': "text",
    }


def test_ties_null_cursors_and_late_commits_each_arrive_once(served, source):
    source.sql(
        "CREATE TABLE t (id int, updated_at timestamptz); INSERT INTO t VALUES (1, '2026-01-01'), (1, '2026-01-01')"
    )
    served.config |= {"lookback": "0"}
    assert served.read() == [1, 1]
    source.sql("INSERT INTO t VALUES (2, '2026-01-01'), (3, NULL)")
    assert served.read() == [2, 3]
    with source.connect(autocommit=False) as late:
        late.execute("INSERT INTO t VALUES (4, '2026-02-01')")
        source.sql("INSERT INTO t VALUES (5, '2026-03-01')")
        assert served.read() == [5]
    assert served.read() == [4]
    before = served.state
    assert served.read() == [] and served.state == before
    assert served.read(state=before | {"cursor": "2026-02-01"}) == [4, 5]


def test_a_read_can_go_on_from_each_checkpoint(served, source):
    source.sql("CREATE TABLE t AS SELECT n AS id, n / 2 AS version FROM generate_series(11, 2, -1) AS n")
    served.config |= {"checkpoint_interval": 3, "lookback": "0"}
    served.read()
    assert "needs a cursor_field" in served.errors[0]["message"]
    ids = served.read(cursor="version")
    assert [one["sourceStats"]["recordCount"] for one in served.of("STATE")] == [3, 3, 3, 1]
    for number, state in enumerate(served.states, 1):
        again = served.read(cursor="version", state=state)
        assert set(ids[3 * number :]) <= set(again) and len(again) <= len(ids[3 * number :]) + 2


def test_files_are_sent_once_with_a_state_after_each(workspace):
    (workspace / "in").mkdir()
    for name, text in {"b": "1\n2", "c": "3\n4"}.items():
        (workspace / f"in/{name}.csv").write_text(f"id\n{text}\n")
    served = Served(workspace.folder, "file", {"path": str(workspace / "in/*.csv"), "checkpoint_interval": 2})
    assert served.read("in") == [1, 2, 3, 4]
    assert served.read("in", state=served.states[0]) == [3, 4]
    (workspace / "in/a.csv").write_text("id\n5\n")
    assert served.read("in") == [5] and served.of("RECORD")[0]["data"] == {"id": 5}
    assert served.read("in") == [] and served.ok and served.states


class Tickets(FakeApi):
    def __init__(self):
        super().__init__()
        self.rows = [{"id": 1, "updated_at": "2026-01-01T00:00:00Z"}, {"id": 2, "updated_at": "2026-02-01T00:00:00Z"}]

    def authenticate(self, request):
        if request.token not in self.tokens.live:
            raise Response(401, {})

    @route("GET", "/t")
    def tickets(self, request):
        return [row for row in self.rows if row["updated_at"] >= request.query.get("since", "")]


def test_an_api_is_followed_and_its_rotated_token_is_handed_out(workspace, monkeypatch):
    monkeypatch.chdir(workspace.folder)
    with Tickets() as api:
        api.tokens.rotates = True
        config = {"url": f"{api.url}/t", "key": ["id"], "incremental": {"since": "since"}, **api.tokens.config}
        served = Served(workspace.folder, "http", config | api.tokens.credential()["credentials"])
        (stream,) = served.call("discover")[-1]["catalog"]["streams"]
        assert (stream["default_cursor_field"], stream["source_defined_primary_key"]) == (["updated_at"], [["id"]])
        (update,) = served.of("CONTROL")
        served.config = update["connectorConfig"]["config"]
        assert {served.config["refresh_token"]} == api.tokens.refresh_tokens != {"refresh-token-0"}
        assert served.read() == [1, 2]
        api.rows.append({"id": 3, "updated_at": "2026-02-01T00:00:00Z"})
        assert served.read() == [3] and api.requests[-1].query["since"].startswith("2026-01-31T2")


def test_a_report_takes_its_fields_and_sends_restated_days_under_their_key(workspace, monkeypatch):
    monkeypatch.chdir(workspace.folder)
    with GoogleAds() as ads:
        fields = ["campaign.id", "segments.date", "metrics.clicks"]
        config = {"customer_id": CUSTOMER, "table": "campaign", "endpoint_id": ["table_query"], "fields": fields}
        config |= {"base_url": ads.url, **ads.tokens.config, **ads.tokens.credential()["credentials"]}
        served = Served(workspace.folder, "google-ads", config)
        (stream,) = served.call("discover")[-1]["catalog"]["streams"]
        assert list(stream["json_schema"]["properties"]) == [*fields, "row_id"]
        assert stream["source_defined_primary_key"] == [["row_id"]]
        keys = served.read("campaign", key="row_id")
        assert len(set(keys)) == len(ads.facts)
        max(ads.facts, key=lambda fact: fact["segments.date"])["metrics.clicks"] = 987654
        (key,) = served.read("campaign", key="row_id")
        assert key in keys and served.of("RECORD")[0]["data"]["metrics.clicks"] == 987654


def test_a_billed_search_needs_a_limit_and_keeps_to_it(workspace, monkeypatch):
    monkeypatch.chdir(workspace.folder)
    with X() as x:
        monkeypatch.setattr(ids, "now", x.now)
        posts = [x.add(f"etl {number}") for number in range(15)]
        served = Served(workspace.folder, "twitter", x.config | {"api_key": APP_TOKEN, "query": "etl"})
        assert served.read("tweets_search", mode="full_refresh") == [] == x.requests
        assert "Set limit" in served.errors[0]["message"]
        served.config |= {"limit": 10}
        first, second = served.read("tweets_search"), served.read("tweets_search")
        assert len(first) == 10 and sorted(first + second) == sorted(posts)


def test_mistakes_become_messages_with_no_secret(served, source):
    served.config |= {"tabel": "t"}
    (answer,) = served.call("check")
    assert served.ok and answer["connectionStatus"] == {
        "status": "FAILED",
        "message": 'tabel: unknown key. Did you mean "table"?',
    }
    del served.config["tabel"]
    served.read("missing")
    assert not served.ok and served.errors[0]["failure_type"] == "config_error"
    assert served.of("TRACE")[-1]["stream_status"]["status"] == "INCOMPLETE"
    served.config |= {"custom_query": "SELECT '${HOME}' AS id"}
    assert served.read("custom_query", mode="full_refresh") == ["${HOME}"]
    served.config |= {"database": served.config["password"]}
    served.call("discover")
    assert "***" in served.errors[0]["message"] and b"s3cret" not in b"".join(served.lines)


@pytest.mark.parametrize("adapter", [name for name, one in all_adapters().items() if "download" in one.actions])
def test_each_sources_spec_is_acceptable(workspace, adapter):
    (message,) = Served(workspace.folder, adapter, {}).call("spec")

    class Known:
        config = workspace / "acceptance.yml"

        def call(self, *_):
            return Transcript("spec", [("SPEC", message["spec"])])

    Known.config.write_text("tests: {}")
    assert list(declarations.spec(Known(), Scenario())) == []
    assert "$ref" not in json.dumps(message, default=str)


def test_the_dockerfile_meets_airbytes_terms():
    lines = (ROOT / "deploy/airbyte/Dockerfile").read_text().replace("\\\n", " ").splitlines()
    steps = [line.split(" ", 1) for line in lines if line and not line.startswith("#")]
    last = dict(steps)
    (entrypoint,) = json.loads(last["ENTRYPOINT"])
    assert last["ENV"].startswith(f"AIRBYTE_ENTRYPOINT={entrypoint}") and entrypoint.startswith("/")
    assert (last["USER"], last["WORKDIR"]) == ("airbyte", "/airbyte")
    for kind, text in steps:
        if kind == "RUN":
            subprocess.run(["sh", "-n", "-c", text], check=True)
        if kind == "COPY" and "--from" not in text:
            assert all((ROOT / path).exists() for path in shlex.split(text)[:-1])
