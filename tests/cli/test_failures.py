"""Each common failure gives a short message, the right status, no secret and an untouched target."""

import json

import pytest

from tests.support.servers import PASSWORD, free_port
from tests.support.workspace import postgres

QUICK = {"max_retries": 2, "retry_interval": 1}
WRONG = "wr0ng-passw0rd"


def url(port, password):
    return {"type": "basic", "credentials": {"url": f"postgresql://postgres:{password}@127.0.0.1:{port}/postgres"}}


@pytest.mark.parametrize(
    ("case", "status", "code", "words"),
    [
        ("bad config", 2, None, 'openetl.yaml:11: pipelines[0].source.limt: unknown key. Did you mean "limit"?'),
        ("missing credential", 2, None, 'credential "source" was not found in vault.json'),
        ("wrong password", 1, "AUTHENTICATION_FAILED", "password authentication failed"),
        ("server down", 1, "CONNECTION_FAILED", "Connection refused"),
        ("missing table", 1, "NOT_FOUND", 'There is no table "orders" in schema "public". Did you mean "order_s"?'),
    ],
)
def test_a_failure_is_explained_and_harmless(workspace, source, monkeypatch, case, status, code, words):
    monkeypatch.delenv("DAGSTER_HOME")
    source.sql("CREATE TABLE orders AS SELECT 1 AS id")
    workspace.pipeline(postgres("source", table="orders"), error_handling=QUICK)
    workspace.sync()
    before = (workspace / "warehouse.duckdb").read_bytes()
    {
        "bad config": lambda: workspace.pipeline({**postgres("source", table="orders"), "limt": 1}),
        "missing credential": lambda: workspace.vault(other=source),
        "wrong password": lambda: workspace.vault(source=url(source.server.port, WRONG)),
        "server down": lambda: workspace.vault(source=url(free_port(), WRONG)),
        "missing table": lambda: source.sql("ALTER TABLE orders RENAME TO order_s"),
    }[case]()

    outcome = workspace.process("run", "--json")

    assert outcome.status == status
    assert words in outcome.stderr.splitlines()[-1]
    # Only an error that may pass is tried again.
    assert len(outcome.stderr.splitlines()) == (3 if case == "server down" else 1)
    assert outcome.json["ok"] is False
    assert [asset["error"]["code"] for asset in outcome.json["assets"]] == ([code] if code else [])
    assert (workspace / "warehouse.duckdb").read_bytes() == before
    stored = b"".join(path.read_bytes() for path in (workspace / ".openetl").rglob("*") if path.is_file())
    assert status == 2 or b"p_sync" in stored
    for secret in (WRONG, PASSWORD):
        assert secret not in outcome.stdout + outcome.stderr and secret.encode() not in stored


def test_debug_shows_a_traceback_and_still_no_secret(workspace):
    workspace.vault(source=url(free_port(), WRONG))
    workspace.pipeline(postgres("source", table="t"), error_handling={"max_retries": 0})
    stderr = workspace.cli("run", "--debug").stderr
    assert "Traceback" in stderr and WRONG not in stderr


@pytest.mark.parametrize(
    "text",
    [
        f"source: {{type: basic, credentials: {{password: '{WRONG}' x}}}}",
        f"source: {{type: basic, credentials: {{password: {WRONG}, password: {WRONG}2}}}}",
        f"source: {{type: basic, credentials: {{password: !{WRONG} }}}}",
        f"source: {{type: basic, credentials: {{password: *{WRONG} }}}}",
        f"source: {{type: basic, credentials: {{password: [{WRONG}]}}}}",
        json.dumps({"source": {"type": "basic", "credentials": {"url": f"postgresql://u:%zz{WRONG}@127.0.0.1:1/d"}}}),
    ],
)
def test_a_broken_vault_is_not_quoted(workspace, text):
    (workspace / "vault.yaml").write_text(text)
    workspace.pipeline(postgres("source", table="t"))
    outcome = workspace.process("test-connection")
    assert outcome.status and "error:" in outcome.stderr and WRONG not in outcome.stderr + outcome.stdout


def test_one_failing_table_does_not_stop_the_others(workspace, source):
    source.sql("CREATE TABLE b AS SELECT 1 AS id")
    workspace.pipeline(postgres("source", tables=["a", "b"]))
    outcome = workspace.cli("run")
    assert outcome.status == 1 and "NOT_FOUND" in outcome.stdout
    assert workspace.duck("FROM b") == [(1,)]


def test_a_wildcard_that_matches_nothing_is_a_failure(workspace, source):
    workspace.pipeline(postgres("source", schema="pubic", tables=["*"]))
    assert "No table matches pubic.*" in workspace.fail()
