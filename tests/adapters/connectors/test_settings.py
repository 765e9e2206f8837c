"""A connector's secrets, its config updates, and its installation."""

import json
import stat
import sys
import zipfile
from pathlib import Path

import pytest

from openetl_dagster.types.errors import AdapterError
from tests.support.connectors import SCRIPTED, control, error, person, record, scripted
from tests.support.flows import make, place, write_flow, write_project

VAULTED, FROM_ENV, ROTATED = "v4ulted-pem\nsecond-line-of-it", 'from "the" env/1', "r0tated-t0ken"


def with_token(workspace, token="first-token", **settings):
    workspace.vault(api={"type": "oauth2", "credentials": {"credentials": {"refresh_token": token}}})
    source = scripted(settings={"credentials": {"client_id": "app"}, **settings}) | {"credential_id": "api"}
    workspace.pipeline(source)


def test_secrets_pass_in_a_private_file_and_appear_nowhere(workspace, script, dagster_home, monkeypatch):
    monkeypatch.setenv("HARMLESS", FROM_ENV)
    workspace.vault(api={"type": "basic", "credentials": {"login": {"pem": VAULTED}}})
    source = scripted(streams=[], settings={"login": {"site": "${HARMLESS}"}, "rate": 0.5})
    workspace.pipeline(source | {"credential_id": "api", "debug": True})
    said = f"{VAULTED} {json.dumps(FROM_ENV)} {FROM_ENV} {ROTATED}"
    log = {"type": "LOG", "log": {"level": "ERROR", "message": said}}
    script.reads(control({"session": ROTATED}), log, {"stderr": said}, error(f"Refused {said}"), {"exit": 1})
    outcome = workspace.cli("run", "--json", "--debug")
    assert outcome.status == 1 and 'Refused <login.pem> "<login.site>" <login.site> <session>' in outcome.stderr
    assert script.last["config"] == {"login": {"site": FROM_ENV, "pem": VAULTED}, "rate": 0.5}
    assert script.last["config_mode"] == 0o600 and not Path(script.last["paths"]["config"]).exists()
    stored = [path for path in dagster_home.rglob("*") if path.is_file()] + [workspace / "openetl.catalog.json"]
    texts = [outcome.stdout.encode(), outcome.stderr.encode(), *(path.read_bytes() for path in stored)]
    for secret in (b"v4ulted", b"second-line", b"env/1", b"r0tated"):
        assert not any(secret in text for text in texts)


def test_with_masks_the_connectors_words_are_withheld(workspace, script):
    script.reads(error("cannot parse ada@example.com"))
    workspace.pipeline(scripted() | {"masking": [{"field": "name", "type": "redact"}]})
    with pytest.raises(AdapterError, match="withheld") as caught:
        workspace.sync()
    assert "ada@" not in caught.value.message


def test_the_masks_of_a_flow_withhold_the_words_of_its_input(workspace, script):
    script.reads(error("cannot parse ada@example.com"))
    masks = {"target": {"masking": [{"field": "name", "type": "redact"}]}, "error_handling": {"max_retries": 0}}
    inputs = {"t": place(None, {"source": scripted()}, name="string")}
    write_project(workspace, inputs, {"out": place("out.csv", masks, name="string")})
    write_flow(workspace, "out", "t")
    with pytest.raises(AdapterError, match="withheld") as caught:
        make(workspace)
    assert "ada@" not in caught.value.message


ROTATION = {"credentials": {"refresh_token": ROTATED}, "migrated": True}


@pytest.mark.parametrize(
    "steps",
    [
        [control(ROTATION), {"exit": 1}],
        [{"rewrite": ROTATION}, {"exit": 1}],
        # We give up at the first record, and never read as far as the update.
        [{"raw": "".join(json.dumps(one) + "\n" for one in (record(5), control(ROTATION)))}],
    ],
    ids=["message", "file", "unread"],
)
def test_an_update_outlasts_a_failure_until_the_user_gives_another_value(workspace, script, steps):
    def given():
        workspace.sync()
        config = script.last["config"]
        return config["credentials"], config.get("migrated")

    with_token(workspace)
    script.reads(*steps)
    with pytest.raises(AdapterError):
        workspace.sync()
    script.reads(person(1, "Ada"))
    assert given() == ({"client_id": "app", "refresh_token": ROTATED}, True)
    with_token(workspace, start_date="2026-01-01")
    assert given() == ({"client_id": "app", "refresh_token": ROTATED}, None)
    with_token(workspace, "fresh-token")
    assert given() == ({"client_id": "app", "refresh_token": "fresh-token"}, None)


def test_a_check_reports_its_status_and_keeps_its_update(workspace, script):
    with_token(workspace)
    answer = {"type": "CONNECTION_STATUS", "connectionStatus": {"status": "FAILED", "message": "No such account"}}
    script.on("check", control(ROTATION), answer)
    outcome = workspace.cli("test-connection")
    assert outcome.status == 1 and "No such account" in outcome.stderr
    script.on("check", {"type": "CONNECTION_STATUS", "connectionStatus": {"status": "SUCCEEDED"}})
    assert workspace.cli("test-connection").status == 0
    assert script.calls("check")[-1]["config"]["credentials"]["refresh_token"] == ROTATED


def test_a_docker_line_gets_the_files_mounted(workspace, script):
    stand_in = workspace / "docker"
    stand_in.write_text(
        f'#!/bin/sh\necho "$@" > line; stat -c %a "${{3%%:*}}/.." > mode; shift 5; exec {" ".join(SCRIPTED)} "$@"\n'
    )
    stand_in.chmod(0o755)
    script.reads(person(1, "Ada"))
    workspace.pipeline(scripted(command=["./docker", "run", "--rm", "image"]))
    workspace.sync()
    folder = Path(script.last["paths"]["config"]).parent
    assert (workspace / "line").read_text().startswith(f"run -v {folder}:{folder} --rm image read --config {folder}")
    assert script.last["config_mode"] & stat.S_IROTH and (workspace / "mode").read_text() == "700\n"


def test_a_package_is_installed_only_by_its_command_and_apart_from_us(workspace, script, monkeypatch):
    info = "source_toy-1.dist-info"
    with zipfile.ZipFile(workspace / "source_toy-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(
            "source_toy.py", Path(SCRIPTED[-1]).read_text() + "def main(): open('prefix', 'w').write(sys.prefix)"
        )
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: source-toy\nVersion: 1\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/entry_points.txt", "[console_scripts]\nsource-toy = source_toy:main\n")
        wheel.writestr(f"{info}/RECORD", "")
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_NO_CACHE", "1")
    settings = {"token": "${NOT_SET_WHILE_INSTALLING}"}
    workspace.pipeline(scripted(command=[], package="./source_toy-1-py3-none-any.whl", settings=settings))
    for expected in ("installed", "present"):
        assert workspace.cli("connectors", "install", "--json").json["connectors"][0]["status"] == expected

    (workspace / "source_toy-1-py3-none-any.whl").unlink()
    failed = workspace.cli("connectors", "install", "--reinstall")
    assert failed.status == 1 and "could not be installed" in failed.stderr
    script.reads(person(1, "Ada"))
    workspace.sync()
    assert workspace.duck("SELECT name FROM t") == [("Ada",)]
    assert Path((workspace / "prefix").read_text()).parent == workspace / ".openetl/connectors" != Path(sys.prefix)
