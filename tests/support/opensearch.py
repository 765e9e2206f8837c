"""A real OpenSearch server, with no TLS and no login."""

import json
import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import requests

from tests.support.servers import HOST, MissingServerError, conda_program, free_port, required, running, wait_until

# The server lives for minutes and holds few rows, so it should start quickly and do little in the background.
JAVA_OPTIONS = "-Xms512m -Xmx512m -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-AlwaysPreTouch -Xverify:none"


class Cluster:
    def __init__(self, port):
        self.url = f"http://{HOST}:{port}"

    def connector(self, **config):
        return {"adapter_id": "elasticsearch", "config": {"url": self.url, **config}}

    def call(self, method, path, body=None):
        reply = requests.request(method, f"{self.url}/{path}", json=body, timeout=60)
        assert reply.ok, reply.text
        return reply.json()

    def put(self, index, documents):
        """`documents` are by id."""
        lines = "".join(f"{json.dumps({'index': {'_id': id_}})}\n{json.dumps(one)}\n" for id_, one in documents.items())
        headers = {"Content-Type": "application/x-ndjson"}
        reply = requests.post(f"{self.url}/{index}/_bulk?refresh", lines.encode(), headers=headers, timeout=60)
        assert not reply.json()["errors"], reply.text

    def documents(self, index):
        return {hit["_id"]: hit["_source"] for hit in self.call("GET", f"{index}/_search?size=10000")["hits"]["hits"]}

    def indices(self):
        return sorted(self.call("GET", "_alias"))

    def clear(self):
        self.call("DELETE", "*?expand_wildcards=all")


@contextmanager
def opensearch_server():
    """Gives its port."""
    if port := os.environ.get("OPENETL_TEST_OPENSEARCH_PORT"):
        yield int(port)
        return
    # Plain Java, so it needs no emulator.
    program = Path(conda_program("opensearch", "libexec/opensearch/bin/opensearch")[-1])
    if not (java := shutil.which("java")):
        raise MissingServerError("Java is not installed; run scripts/install-servers")
    home, port = program.parents[1], free_port()
    (home / "plugins").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="openetl-opensearch-") as folder:
        config = shutil.copytree(home / "config", Path(folder, "config"))
        options = (config / "jvm.options").read_text().splitlines()
        kept = [line for line in options if "gc.log" not in line and "G1" not in line]
        (config / "jvm.options").write_text("\n".join(kept))
        # It refuses to run as root.
        user = "nobody" if os.geteuid() == 0 else None
        for path in [folder, *Path(folder).rglob("*")] if user else ():
            shutil.chown(path, user)
        environment = {
            "PATH": os.environ["PATH"],
            "OPENSEARCH_JAVA_HOME": str(Path(java).resolve().parents[1]),
            "OPENSEARCH_PATH_CONF": str(config),
            "OPENSEARCH_TMPDIR": folder,
            "OPENSEARCH_JAVA_OPTS": JAVA_OPTIONS,
        }
        settings = [
            *("discovery.type=single-node", f"network.host={HOST}", f"http.port={port}"),
            *(f"transport.port={free_port()}", f"path.data={folder}/data", f"path.logs={folder}/logs"),
            "cluster.routing.allocation.disk.threshold_enabled=false",
        ]
        command = [str(program), *(f"-E{setting}" for setting in settings)]
        with running(command, port, 240, env=environment, user=user, cwd=folder):
            health = f"http://{HOST}:{port}/_cluster/health?wait_for_status=yellow"
            wait_until(lambda: requests.get(health, timeout=60).ok, what="OpenSearch")
            yield port


@pytest.fixture(scope="session")
def opensearch_cluster():
    with required(opensearch_server()) as port:
        yield Cluster(port)


@pytest.fixture
def opensearch(opensearch_cluster):
    """An empty cluster."""
    opensearch_cluster.clear()
    return opensearch_cluster
