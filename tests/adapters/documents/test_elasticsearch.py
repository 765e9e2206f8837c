import base64
import json
import re
import ssl
import subprocess
import threading
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import requests

from openetl_dagster.adapters.documents.elasticsearch import client
from openetl_dagster.testing.rig import Rig, Store
from openetl_dagster.types.errors import AdapterError
from tests.support.servers import HOST
from tests.support.workspace import ROOT, file

pytestmark = pytest.mark.xdist_group("opensearch")
T0 = datetime(2026, 1, 1, tzinfo=UTC)
ONCE = {"error_handling": {"max_retries": 0}}


class Relay(BaseHTTPRequestHandler):
    """Stands before the real cluster, and lets a test see and spoil the traffic."""

    def relay(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.requests.append((self.command, self.path, self.headers.get("Authorization"), len(body)))

        def forward(data=body):
            headers = {"Content-Type": self.headers["Content-Type"]}
            reply = requests.request(self.command, server.cluster + self.path, data=data, headers=headers, timeout=60)
            server.hits += len(reply.json().get("hits", {}).get("hits", ()))
            return reply.status_code, reply.json()

        status, answer = server.spoil(self.path, body, forward) or forward()
        self.send_response(status)
        self.send_header("Location", f"http://{HOST}:{server.server_port}/elsewhere")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *arguments):
        pass


@pytest.fixture
def relay(opensearch):
    with ThreadingHTTPServer((HOST, 0), Relay) as server:
        server.cluster, server.requests, server.hits, server.spoil = opensearch.url, [], 0, lambda *_: None
        server.connector = lambda **config: opensearch.connector(url=f"http://{HOST}:{server.server_port}", **config)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def given(workspace, **columns):
    pq.write_table(pa.table(columns), workspace / "given.parquet")
    return file("given.parquet")


def open_scrolls(cluster):
    (node,) = cluster.call("GET", "_nodes/stats/indices/search")["nodes"].values()
    return node["indices"]["search"]["scroll_current"]


def test_all_documents_arrive_with_what_the_mapping_does_not_tell(workspace, opensearch):
    types = {"n": {"type": "long"}, "tag": {"type": "keyword"}, "at": {"type": "date"}}
    opensearch.call(
        "PUT", "a", {"settings": {"number_of_shards": 2}, "mappings": {"dynamic": False, "properties": types}}
    )
    last = {"n": 10_049, "tag": ["x", "y"], "at": "2026-01-01T01:00:00.000123+01:00", "unmapped": 10**25}
    opensearch.put("a", {str(n): {"n": n, "tag": "x", "at": "2026-01-01"} for n in range(10_049)} | {"last": last})
    workspace.pipeline(opensearch.connector(indices=["*"]))
    workspace.run()
    assert workspace.duck("SELECT count(*), sum(n) FROM a") == [(10_050, sum(range(10_050)))]
    assert workspace.duck('SELECT _id, tag, epoch_us("at") % 1000, unmapped FROM a ORDER BY n DESC LIMIT 2') == [
        ("last", '["x","y"]', 123, 10**25),
        ("10048", '"x"', 0, None),
    ]
    assert open_scrolls(opensearch) == 0


def test_a_sync_transfers_only_new_documents(workspace, opensearch, relay):
    opensearch.put("a", {str(n): {"at": (T0 - timedelta(days=n)).isoformat()} for n in range(1000)})
    workspace.pipeline(relay.connector(index="a"), cdc={"tracking_column": "at"})
    workspace.sync()
    assert relay.hits < 1050
    opensearch.put("a", {"new": {"at": T0.isoformat(), "extra": 1}, "undated": {"extra": 2}})
    relay.hits = 0
    assert workspace.sync().metrics.extracted_count == 3
    assert relay.hits < 150
    assert workspace.duck("SELECT _id FROM a WHERE extra > 0 ORDER BY extra") == [("new",), ("undated",)]
    assert open_scrolls(opensearch) == 0


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        ({"timed_out": True}, "timed out"),
        ({"_shards": {"total": 2, "successful": 1, "failed": 1}}, "1 of 2 shards"),
        ({"hits": {"hits": []}}, "2,000 of 2,100"),
    ],
)
def test_an_incomplete_answer_is_an_error(workspace, opensearch, relay, damage, complaint):
    opensearch.put("a", {str(n): {"n": n} for n in range(2100)})
    relay.spoil = lambda path, body, forward: path == "/_search/scroll" and (200, forward()[1] | damage)
    workspace.pipeline(relay.connector(index="a"), file("a.parquet"), **ONCE)
    with pytest.raises(AdapterError, match=complaint):
        workspace.sync()
    assert not (workspace / "a.parquet").exists() and open_scrolls(opensearch) == 0


def test_bulks_are_sized_by_bytes_and_busy_items_are_sent_again(workspace, opensearch, relay, monkeypatch):
    def busy_for_the_first_of_several(path, body, forward):
        if "_bulk" in path and (lines := body.splitlines(keepends=True))[2:]:
            items = forward(b"".join(lines[2:]))[1]["items"]
            return 200, {"items": [{"create": {"status": 429, "error": {"type": "rejected"}}}, *items]}
        return None

    monkeypatch.setattr(client, "BULK_BYTES", 5000)
    relay.spoil = busy_for_the_first_of_several
    workspace.pipeline(given(workspace, n=range(10), text=["é" * 500] * 10), relay.connector(index="b"), **ONCE)
    assert workspace.sync().metrics.loaded_count == 10
    assert sorted(one["n"] for one in opensearch.documents("b").values()) == list(range(10))
    assert max(size for _, path, _, size in relay.requests if "_bulk" in path) <= 5000


@pytest.mark.parametrize("mode", ["replace", "upsert"])
def test_a_failed_item_is_a_bad_row(workspace, opensearch, mode):
    mapping = {"properties": {"id": {"type": "long"}, "address": {"type": "ip"}}}
    opensearch.call("PUT", "b", {"mappings": mapping, "aliases": {"other": {}}, "settings": {"number_of_shards": 2}})
    opensearch.put("b", old := {"auto": {"id": 1, "address": "::1"}})
    target = (
        opensearch.connector(index="b") | {"mode": mode} | ({"upsert": {"keys": ["id"]}} if mode == "upsert" else {})
    )
    workspace.pipeline(given(workspace, id=[1, 2], address=["::2", "private words"]), target)
    complaint = workspace.fail()
    assert 'field "address"' in complaint and "private words" not in complaint
    opensearch.call("POST", "b/_refresh")
    assert opensearch.documents("b") == old

    workspace.pipeline(file("given.parquet"), target, error_handling={"on_error": "skip_row"})
    metrics = workspace.sync().metrics
    assert (metrics.loaded_count, metrics.error_count) == (1, 1)
    assert list(opensearch.documents("other").values()) == [{"id": 1, "address": "::2"}]
    (index,) = opensearch.call("GET", "b").values()
    assert (index["mappings"], index["settings"]["index"]["number_of_shards"]) == (mapping, "2")
    assert len(opensearch.indices()) == 2


def test_mappings_come_from_the_types_and_refuse_no_later_value(workspace, opensearch):
    def load(id_, text, document, ratio):
        columns = {"text": [text], "document": pa.array([document], pa.json_()), "ratio": [ratio]}
        source = given(workspace, id=[id_], price=[Decimal("1.10")], at=[T0], tags=[["a"]], **columns)
        workspace.pipeline(source, opensearch.connector() | {"upsert": {"keys": ["id"]}})
        workspace.sync()

    load(1, "2026-01-01", '{"a": 1}', 1.0)
    load(2, "x" * 40_000, '{"a": {"b": [true, "c"]}}', float("nan"))
    (index,) = opensearch.call("GET", "given").values()
    assert {name: spec["type"] for name, spec in index["mappings"]["properties"].items()} == {
        "id": "long", "price": "double", "at": "date", "tags": "text", "text": "text", "document": "object",
        "ratio": "double",
    }  # fmt: skip
    second = opensearch.documents("given")["2"]
    assert (second["price"], second["ratio"], second["document"]) == ("1.10", "NaN", {"a": {"b": [True, "c"]}})
    query = "at:2026-01-01 AND price:>1 AND tags:a"
    assert opensearch.call("GET", f"given/_count?q={query}")["count"] == 2


def test_an_alias_with_a_filter_is_no_target(workspace, opensearch):
    opensearch.call("PUT", "all", {"aliases": {"ours": {"filter": {"term": {"tenant": 1}}}}})
    workspace.pipeline(given(workspace, id=[1]), opensearch.connector(index="ours") | {"mode": "replace"})
    with pytest.raises(AdapterError, match="alias with a filter"):
        workspace.sync()
    workspace.pipeline(file("given.parquet"), opensearch.connector(index="a,b"))
    assert "cannot name an index" in workspace.fail(status=2)


@pytest.mark.parametrize(
    ("entry", "header"),
    [
        ({"type": "api_key", "credentials": {"api_key": "the-key=="}}, "ApiKey the-key=="),
        (
            {"type": "basic", "credentials": {"username": "ada", "password": "pä:ß"}},
            "Basic " + base64.b64encode("ada:pä:ß".encode()).decode(),
        ),
    ],
)
def test_a_login_is_sent_and_follows_no_redirect(workspace, relay, entry, header):
    relay.spoil = lambda *_: (307, {})
    workspace.vault(search=entry)
    workspace.pipeline(relay.connector(index="a") | {"credential_id": "search"})
    with pytest.raises(AdapterError, match="redirects"):
        workspace.sync()
    assert [request[2] for request in relay.requests] == [header]


def test_a_certificate_is_verified(workspace, opensearch, relay):
    make = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-keyout", "key.pem", "-out", "ca.pem"]
    subprocess.run(
        [*make, "-subj", "/CN=test", "-addext", f"subjectAltName=IP:{HOST}"], cwd=workspace.folder, check=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(workspace / "ca.pem", workspace / "key.pem")
    relay.socket = context.wrap_socket(relay.socket, server_side=True)
    opensearch.put("a", {"1": {"n": 1}})
    url = f"https://{HOST}:{relay.server_port}"
    workspace.pipeline(opensearch.connector(url=url, index="a"))
    with pytest.raises(AdapterError, match="ca_file"):
        workspace.sync()
    workspace.pipeline(opensearch.connector(url=url, index="a", ca_file="ca.pem"))
    workspace.sync()
    assert workspace.duck("FROM a") == [("1", 1)]


def test_routed_documents_cross_to_another_index(workspace, opensearch):
    workspace.pipeline(opensearch.connector(index="a"), opensearch.connector(index="b") | {"mode": "upsert"})
    opensearch.put("a", {"plain": {"n": 0}})
    for n in (1, 2):
        opensearch.call("PUT", "a/_doc/routed?routing=tenant", {"n": n})
        assert workspace.sync().metrics.loaded_count == 3 - n
    assert opensearch.documents("b") == {"plain": {"n": 0}, "routed": {"n": 2}}
    assert opensearch.call("GET", "b/_doc/routed?routing=tenant")["_routing"] == "tenant"


def test_the_examples_in_the_manual_run(workspace, source, opensearch):
    source.sql("CREATE TABLE products (id int PRIMARY KEY, name text, updated_at timestamptz)")
    source.sql("INSERT INTO products VALUES (1, 'Lamp', '2026-03-01')")
    opensearch.put("logs", {"1": {"@timestamp": "2026-03-01T12:00:00Z", "level": "error"}})
    workspace.vault(shop=source)
    page = (ROOT / "docs/adapters/elasticsearch.md").read_text().replace("http://localhost:9200", opensearch.url)
    examples = re.findall(r"```yaml elasticsearch\n(.*?)```", page, re.DOTALL)
    assert examples
    for example in examples:
        workspace.config.write_text(example)
        assert workspace.run().asset["loaded_count"] == 1


def hiding_vectors(path, body, forward):
    """As Elasticsearch does from 9.2, for a field `vector` of the type dense_vector."""
    if "/_search" not in path:
        status, answer = forward(body.replace(b"dense_vector", b"float"))
        for index in answer.values() if "flat_settings" in path and status == 200 else ():
            if "vector" in (properties := index["mappings"].get("properties", {})):
                properties["vector"] = {"type": "dense_vector"}
        return status, answer
    search = json.loads(body)
    is_asked = isinstance(search.get("_source"), dict) and search["_source"].pop("exclude_vectors", None) is False
    status, answer = forward(json.dumps(search))
    for hit in () if is_asked else answer.get("hits", {}).get("hits", ()):
        hit.get("_source", {}).pop("vector", None)
    return status, answer


@pytest.mark.parametrize("knows_the_option", [True, False], ids=["hidden unless asked", "an older cluster"])
def test_vectors_are_read_and_survive_an_upsert(workspace, opensearch, relay, knows_the_option):
    opensearch.put("a", {"1": {"id": 1, "name": "old", "vector": [0.5, 1.5]}})
    relay.spoil = lambda path, *rest: (knows_the_option or "/_search" not in path) and hiding_vectors(path, *rest)
    workspace.pipeline(
        given(workspace, id=[1], name=["new"]), relay.connector(index="a") | {"upsert": {"keys": ["id"]}}
    )
    workspace.sync()
    assert opensearch.documents("a") == {"1": {"id": 1, "name": "new", "vector": [0.5, 1.5]}}
    workspace.pipeline(relay.connector(index="a"))
    workspace.sync()
    assert workspace.duck("SELECT name, vector FROM a") == [("new", "[0.5,1.5]")]


def serverless(path, body, forward):
    if "/_stats" in path:
        return 410, {"error": {"type": "api_not_available_exception"}}
    if path == "/openetl-state" and (b"number_of_shards" in body or b"auto_expand_replicas" in body):
        return 400, {"error": {"type": "illegal_argument_exception"}}
    return None


def test_serverless_gets_its_state_index_and_can_be_watched(workspace, opensearch, relay):
    relay.spoil = serverless
    workspace.pipeline(given(workspace, id=[1]), relay.connector(index="b"))
    workspace.sync()
    (state,) = opensearch.call("GET", "openetl-state").values()
    assert (state["mappings"], state["settings"]["index"].get("hidden")) == ({"enabled": False}, "true")

    opensearch.put("a", {"1": {"n": 1}, "2": {"n": 2}})
    with Rig(Store(lambda _: relay.connector(index="a")), workspace.folder).source() as (source, _):
        seen = [source.probe("a"), source.probe("a")]
        opensearch.put("a", {"1": {"n": 3}})
        seen.append(source.probe("a"))
        opensearch.call("DELETE", "a/_doc/2?refresh")
        assert seen[0] == seen[1] and len({*seen, source.probe("a")}) == 3


def test_documents_and_fields_that_are_hidden_from_us_are_refused(workspace, opensearch, relay):
    opensearch.call("PUT", "a", {"mappings": {"_source": {"excludes": ["dropped"]}}})
    opensearch.put("a", {"1": {"n": 1, "dropped": 2}})
    workspace.pipeline(opensearch.connector(index="a"))
    with pytest.raises(AdapterError, match=r"leaves them out of _source.*source\.fields"):
        workspace.sync()

    grants = [{"names": ["a*"], "privileges": ["read"], "query": ['{"term": {"n": 1}}']}]
    relay.spoil = lambda path, *_: path == "/_security/user/_privileges" and (200, {"indices": grants})
    workspace.vault(search={"type": "api_key", "credentials": {"api_key": "the-key"}})
    listed = {"credential_id": "search", "fields": ["n"]}
    workspace.pipeline(relay.connector(index="a") | listed)
    with pytest.raises(AdapterError, match="row_security: true"):
        workspace.sync()
    workspace.pipeline(relay.connector(index="a", row_security=True) | listed)
    workspace.sync()
    grants.append({"names": ["*"], "privileges": ["all"]})
    workspace.pipeline(relay.connector(index="a") | listed)
    workspace.sync()
    assert workspace.duck("FROM a") == [(1,)]


def test_an_alias_that_comes_to_show_other_documents_is_read_again(workspace, opensearch):
    opensearch.put("a", {"old": {"n": 1, "tenant": 2}, "new": {"n": 9000, "tenant": 1}})
    workspace.pipeline(opensearch.connector(index="ours"), cdc={"tracking_column": "n"})
    for tenants in ([1], [1, 2]):
        opensearch.call("PUT", "a/_alias/ours", {"filter": {"terms": {"tenant": tenants}}})
        workspace.sync()
    assert workspace.duck("SELECT _id FROM ours ORDER BY n") == [("old",), ("new",)]


def test_pages_shrink_where_later_documents_are_much_larger(workspace, opensearch, relay, monkeypatch):
    monkeypatch.setattr(client, "LARGEST_REPLY_BYTES", 50_000, raising=False)
    opensearch.put("a", {str(n): {"n": n, "text": "x" * 1000 * (n >= 10)} for n in range(100)})
    sizes, loads = [], client.loads
    monkeypatch.setattr(client, "loads", lambda content: sizes.append(len(content)) or loads(content))
    workspace.pipeline(relay.connector(index="a"))
    workspace.sync()
    assert workspace.duck("SELECT count(*), sum(n), sum(length(text)) FROM a") == [(100, 4950, 90_000)]
    assert max(sizes) <= 50_000
    # The searches of one run all go to the same copies of the shards.
    assert len({re.search(r"preference=\w+", path)[0] for _, path, *_ in relay.requests if "/a/_search" in path}) == 1


def test_a_key_that_their_index_cannot_find_is_never_doubled(workspace, opensearch):
    key, upsert = "k" * 300, {"upsert": {"keys": ["id"]}}
    opensearch.call("PUT", "unmapped", {"mappings": {"dynamic": False}})
    for index in ("long", "unmapped"):
        opensearch.put(index, {"theirs": {"id": key, "v": 1}})
    workspace.pipeline(given(workspace, id=[key], v=[2]), opensearch.connector(index="long") | upsert)
    workspace.sync()
    assert opensearch.documents("long") == {"theirs": {"id": key, "v": 2}}
    workspace.pipeline(file("given.parquet"), opensearch.connector(index="unmapped") | upsert)
    with pytest.raises(AdapterError, match='cannot be searched for the key "id"'):
        workspace.sync()
