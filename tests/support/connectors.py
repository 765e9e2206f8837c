"""Real connectors from scripts/install-servers, and a scripted one for the protocols' corners."""

import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.servers import MissingServerError, required

SCRIPTED = [sys.executable, "-SI", str(Path(__file__).with_name("scripted_connector.py"))]
PEOPLE = {"id": {"type": "integer"}, "name": {"type": ["null", "string"]}, "seen": {"type": "integer"}}


@contextmanager
def _program(package, name):
    home = Path(os.environ.get("OPENETL_SERVERS", "/var/tmp/openetl-servers"), package)
    if not (home / ".complete").exists():
        raise MissingServerError(f"{package} is not installed; run scripts/install-servers")
    yield home / "bin" / name


@pytest.fixture
def source_faker():
    with required(_program("airbyte-source-faker", "source-faker")) as program:
        yield program


@pytest.fixture
def tap_jsonl():
    with required(_program("tap-jsonl", "tap-jsonl")) as program:
        yield program


class Script:
    def __init__(self, folder):
        self.folder, self._steps = folder, {}

    def on(self, command, *steps):
        self._steps[command] = steps
        (self.folder / "script.json").write_text(json.dumps(self._steps))

    def offers(self, *streams):
        self.on("discover", {"type": "CATALOG", "catalog": {"streams": streams}})

    def reads(self, *steps):
        self.on("read", *steps)

    def calls(self, command="read"):
        calls = map(json.loads, (self.folder / "calls.jsonl").read_text().splitlines())
        return [call for call in calls if call["command"] == command]

    @property
    def last(self):
        return self.calls()[-1]


@pytest.fixture
def script(workspace):
    script = Script(workspace.folder)
    script.offers(stream())
    return script


def scripted(adapter="airbyte", **config):
    return {"adapter_id": adapter, "config": {"command": SCRIPTED, "streams": ["t"], **config}}


def stream(name="t", properties=PEOPLE, key="id", cursor="seen", **more):
    return {
        "name": name,
        "json_schema": {"type": "object", "properties": properties},
        "supported_sync_modes": ["full_refresh", "incremental"],
        "source_defined_cursor": True,
        **({"source_defined_primary_key": [[key]]} if key else {}),
        **({"default_cursor_field": [cursor]} if cursor else {}),
        **more,
    }


def record(data, stream="t", **more):
    return {"type": "RECORD", "record": {"stream": stream, "data": data, "emitted_at": 1, **more}}


def person(id_, name, seen=1, **more):
    return record({"id": id_, "name": name, "seen": seen, **more})


def saved(blob, name="t"):
    return {"type": "STREAM", "stream": {"stream_descriptor": {"name": name}, "stream_state": blob}}


def state(blob, name="t"):
    return {"type": "STATE", "state": saved(blob, name)}


def status(word, name="t"):
    body = {"stream_descriptor": {"name": name}, "status": word}
    return {"type": "TRACE", "trace": {"type": "STREAM_STATUS", "emitted_at": 1, "stream_status": body}}


def error(message, **more):
    return {"type": "TRACE", "trace": {"type": "ERROR", "emitted_at": 1, "error": {"message": message, **more}}}


def control(config):
    body = {"type": "CONNECTOR_CONFIG", "emitted_at": 1, "connectorConfig": {"config": config}}
    return {"type": "CONTROL", "control": body}
