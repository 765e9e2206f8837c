import contextlib
from pathlib import Path

import pytest
import yaml

from openetl_dagster import ETL
from tests.golden import folder
from tests.golden.servers import SERVERS

RELEASES = sorted(Path(__file__).with_name("releases").iterdir())


@pytest.fixture
def serve(request, workspace, monkeypatch):
    """Opens the server of a kind of store, as "server" in the vault. Gives None for a store that needs none."""
    monkeypatch.setenv("MASK_KEY", "the key of the recordings")

    def open_server(kind):
        server = stack.enter_context(SERVERS[kind]().opened(request.getfixturevalue)) if kind in SERVERS else None
        workspace.vault(**({"server": server} if server and server.credential else {}))
        return server

    with contextlib.ExitStack() as stack:
        yield open_server


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def restore(request, workspace):
    """Puts a recording into the project's folder and the server. Gives what the release showed of its own state."""

    def put_back(name, server=None):
        path = request.param / f"{name}.yaml"
        recording = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        folder.restore(workspace.folder, recording["folder"])
        if server:
            server.restore(recording["server"])
        return recording["shown"]

    return put_back


@pytest.fixture
def stored(workspace):
    """Gives some columns of a table, in order."""

    def read(connector, columns="id name"):
        with contextlib.chdir(workspace.folder):
            rows = ETL.extract(connector, vault="vault.json").collect()
        return sorted(tuple(row[name] for name in columns.split()) for row in rows)

    return read
