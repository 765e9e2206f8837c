"""A source, target or HTTP connection that stays open must notice what changes at the service meanwhile."""

import threading
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from openetl_dagster.adapters.api.network.messages import Call
from openetl_dagster.adapters.api.network.transport import Transport
from openetl_dagster.engine.request import SyncRequest
from openetl_dagster.engine.sync.run import step
from openetl_dagster.engine.sync.table import TableSync
from openetl_dagster.project.project import Project
from openetl_dagster.runtime.observer import Observer
from openetl_dagster.types.errors import AdapterError
from tests.adapters.saas.fake_hubspot import HubSpot
from tests.adapters.saas.using import connector
from tests.support.flows import place, write_flow, write_project


@pytest.fixture
def connect(workspace):
    """Opens the only pipeline's connections, and gives a function that steps it and counts the loaded rows."""
    with ExitStack() as stack:

        def opened():
            project = Project.load(workspace.config)
            ((plan,),), vault = project.plans.values(), project.open_vault()
            source = stack.enter_context(closing(plan.source.adapter.open_source(plan.source.connection(vault))))
            target = stack.enter_context(closing(plan.target.adapter.open_target(plan.target.connection(vault))))
            target.lock([plan.target.table], Observer())
            sync = TableSync(plan, SyncRequest(), Observer())
            return lambda: step([sync], source, target)[0].metrics.loaded_count

        yield opened


def test_a_list_that_has_moved_is_not_taken_for_an_empty_one(shop, read, connect):
    read("/fixed", records="users", records_optional=True)
    shop.reply = {"users": [{"id": 1}]}
    sync = connect()
    assert sync() == 1
    shop.reply = {"people": [{"id": 1}]}
    with pytest.raises(AdapterError, match='it has a list at "people"'):
        sync()


def test_a_new_crm_field_can_be_written(workspace, connect):
    with HubSpot() as hub:
        workspace.vault(hubspot=hub.tokens.credential())
        (file := workspace / "people.csv").write_text("email\na@example.com\n")
        source = {"adapter_id": "file", "config": {"path": "people.csv"}}
        workspace.pipeline(source, connector(hub, "hubspot", "create-contact", {"key": "email"}))
        sync = connect()
        assert sync() == 1
        hub.properties["contacts"]["nickname"] = "string"
        file.write_text("email,nickname\nb@example.com,Bee\n")
        assert sync() == 1


def test_a_flow_reads_its_inputs_again(workspace, connect):
    (file := workspace / "sales.csv").write_text("id\n1\n")
    write_project(workspace, {"sales": place("sales.csv", id="integer")}, {"out": place("out.csv", id="integer")})
    write_flow(workspace, "out", "sales", {"operation_type": "union", "right_file_path": "sales"})
    sync = connect()
    assert sync() == 2
    file.write_text("id\n1\n2\n")
    assert sync() == 4


def test_a_request_that_cannot_be_repeated_gets_a_new_connection():
    class HangsUpOnReuse(BaseHTTPRequestHandler):
        protocol_version, is_used = "HTTP/1.1", False

        def do_POST(self):
            self.close_connection = self.is_used
            if not self.is_used:
                self.wfile.write(b"HTTP/1.1 201 Created\r\nContent-Length: 0\r\n\r\n")
            self.is_used = True

    with ThreadingHTTPServer(("127.0.0.1", 0), HangsUpOnReuse) as server, closing(Transport(5, 1)) as transport:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        call, url = Call("", method="POST", repeatable=False), f"http://127.0.0.1:{server.server_port}"
        try:
            assert [transport.send(call, url, {}, {}).status for _ in range(2)] == [201, 201]
        finally:
            server.shutdown()
