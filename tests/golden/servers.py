"""Each server at a fixed address, with a way to dump its contents and restore them. None of it uses the product."""

import json
import subprocess
from contextlib import closing, contextmanager
from urllib.parse import quote, urlsplit

import pytest
from bson import json_util

from tests.golden.addresses import forwarded
from tests.support import mongodb, mysql, servers
from tests.support.api import FakeApi, Response, route

NAME = "golden"


def at_port(credential, port):
    return credential | {"credentials": credential["credentials"] | {"port": port}}


class Postgres:
    @contextmanager
    def opened(self, fixture):
        cluster = fixture("postgres_cluster")
        cluster.admin.sql(f"CREATE DATABASE {NAME}")
        self.database = servers.Database(cluster, NAME)
        self.sql = self.database.sql
        self.url = f"postgresql://postgres:{quote(servers.PASSWORD, safe='')}@{servers.HOST}:{cluster.port}/{NAME}"
        try:
            with forwarded("postgresql", cluster.port) as port:
                self.credential = at_port(self.database.credential, port)
                yield self
        finally:
            idle = f"SELECT NOT EXISTS (SELECT FROM pg_replication_slots WHERE database = '{NAME}' AND active)"
            servers.wait_until(lambda: cluster.admin.sql(idle)[0][0])
            cluster.admin.sql(f"DROP DATABASE {NAME} WITH (FORCE)")

    def connector(self, table):
        return {"adapter_id": "postgresql", "credential_id": "server", "config": {"table": table}}

    def dump(self):
        command = [servers.postgres_program("pg_dump"), "--inserts", "--no-owner", self.database.dsn]
        lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines(keepends=True)
        return "".join(line for line in lines if not line.startswith(("--", "\\", "\n", "SET ")))

    def restore(self, dump):
        self.sql(dump + "ANALYZE")


class MySql:
    @contextmanager
    def opened(self, fixture):
        if mysql.IS_MYSQL:
            pytest.skip("the recordings are of MariaDB")
        admin = fixture("mysql_admin")
        admin.sql(f"CREATE DATABASE {NAME}")
        self.database = mysql.Database(admin.port, NAME)
        self.sql = self.database.sql
        try:
            with forwarded("mysql", admin.port) as port:
                self.credential = at_port(self.database.credential, port)
                yield self
        finally:
            admin.sql(f"DROP DATABASE {NAME}")

    def connector(self, table):
        return mysql.mysql("server", table=table)

    def dump(self):
        statements = []
        with closing(self.database.connect()) as connection:
            for table in self.database.tables():
                statements.append(self.sql(f"SHOW CREATE TABLE `{table}`")[0][1])
                columns = ", ".join(f"`{row[0]}`" for row in self.sql(f"SHOW COLUMNS FROM `{table}`"))
                rows = self.sql(f"SELECT {columns} FROM `{table}`")
                statements += [f"INSERT INTO `{table}` ({columns}) VALUES {connection.escape(row)}" for row in rows]
        return ";\n".join(statements)

    def restore(self, dump):
        self.sql(dump)


class Mongo:
    """State is filed under its collection's id, which the server picks. So a restore puts in the new id."""

    @contextmanager
    def opened(self, fixture):
        client = fixture("mongodb_client")
        self.database = client[NAME]
        with forwarded("mongodb", client.address[1]) as port:
            self.credential = mongodb.credential(self.database, port=port)
            try:
                yield self
            finally:
                client.drop_database(NAME)

    def connector(self, table):
        return mongodb.mongo("server", table=table)

    def ids(self):
        return {entry["name"]: entry["info"]["uuid"].hex() for entry in self.database.list_collections()}

    def dump(self):
        def lines(documents):
            return "\n".join(json_util.dumps(one, json_options=json_util.CANONICAL_JSON_OPTIONS) for one in documents)

        return {
            name: {
                "id": id_,
                "indexes": lines(self.database[name].list_indexes()),
                "documents": lines(self.database[name].find()),
            }
            for name, id_ in sorted(self.ids().items())
        }

    def restore(self, dump):
        for name, collection in dump.items():
            indexes = list(map(json_util.loads, collection["indexes"].splitlines()))
            self.database.command("createIndexes", name, indexes=indexes)
        new_ids = {dump[name]["id"]: id_ for name, id_ in self.ids().items()}
        for name, collection in dump.items():
            if lines := replaced(collection["documents"], new_ids).splitlines():
                self.database[name].insert_many(map(json_util.loads, lines))


class Search:
    """State is filed under its index's id, which the server picks. So a restore puts in the new id."""

    credential = None
    _SET_BY_THE_SERVER = ("index.uuid", "index.creation_date", "index.provided_name", "index.version.created")

    @contextmanager
    def opened(self, fixture):
        self.cluster = fixture("opensearch")
        with forwarded("elasticsearch", urlsplit(self.cluster.url).port) as port:
            self.url = f"http://{servers.HOST}:{port}"
            yield self

    def connector(self, table):
        return {"adapter_id": "elasticsearch", "config": {"url": self.url, "index": table}}

    def _indices(self):
        found = self.cluster.call("GET", "*?expand_wildcards=all&flat_settings=true")
        return {name: index for name, index in sorted(found.items()) if not name.startswith(".")}

    def dump(self):
        self.cluster.call("POST", "*/_refresh?expand_wildcards=all")
        return {
            name: {"definition": json.dumps(index), "documents": json.dumps(self.cluster.documents(name), indent=1)}
            for name, index in self._indices().items()
        }

    def restore(self, dump):
        old_ids = {}
        for name, index in dump.items():
            definition = json.loads(index["definition"])
            old_ids[name], *_ = [definition["settings"].pop(key) for key in self._SET_BY_THE_SERVER]
            self.cluster.call("PUT", name, definition)
        new_ids = {old_ids[name]: index["settings"]["index.uuid"] for name, index in self._indices().items()}
        for name, index in dump.items():
            if documents := json.loads(replaced(index["documents"], new_ids)):
                self.cluster.put(name, documents)


class S3:
    @contextmanager
    def opened(self, fixture):
        server = fixture("moto")
        self.bucket = server.bucket(NAME)
        try:
            with forwarded("s3", urlsplit(server.url).port) as port:
                self.credential = server.credential(endpoint_url=f"http://{servers.HOST}:{port}")
                yield self
        finally:
            for key in self._keys():
                self.bucket.delete(key)

    def connector(self, table):
        return self.bucket(f"lake/{table}.parquet") | {"credential_id": "server"}

    def _keys(self):
        return [item["Key"] for item in self.bucket.client.list_objects_v2(Bucket=NAME).get("Contents", [])]

    def dump(self):
        objects = {key: self.bucket.client.get_object(Bucket=NAME, Key=key) for key in self._keys()}
        return {key: {"metadata": o["Metadata"], "body": as_text(o["Body"].read())} for key, o in objects.items()}

    def restore(self, dump):
        for key, one in dump.items():
            self.bucket.client.put_object(Bucket=NAME, Key=key, Body=one["body"], Metadata=one["metadata"])


class Api(FakeApi):
    """Each refresh token works once, so only the stored one can renew the access token."""

    def __init__(self):
        super().__init__()
        self.tokens.rotates, self.credential = True, self.tokens.credential()
        self.rows, self.received = [], []

    @contextmanager
    def opened(self, fixture):
        with self, forwarded("api", urlsplit(self.url).port) as port:
            self.url = f"http://{servers.HOST}:{port}"
            yield self

    def connector(self, path, **config):
        config = {"url": f"{self.url}/{path}", "token_url": self.tokens.config["token_url"], **config}
        return {"adapter_id": "http", "credential_id": "server", "config": config}

    def authenticate(self, request):
        if request.token not in self.tokens.live:
            raise Response(401)

    @route("GET", "/orders")
    def orders(self, request):
        return [row for row in self.rows if row["updated_at"] >= request.query.get("since", "")]

    @route("POST", "/{name}")
    def receive(self, request, name):
        self.received.append((name, request.json))
        return Response(201, {})

    def dump(self):
        return {"rows": self.rows, "refresh_tokens": sorted(self.tokens.refresh_tokens)}

    def restore(self, dump):
        self.rows, self.tokens.refresh_tokens = dump["rows"], set(dump["refresh_tokens"])


SERVERS = {"postgresql": Postgres, "mysql": MySql, "mongodb": Mongo, "elasticsearch": Search, "s3": S3, "api": Api}
_GROUPS = {"mysql": "mysql", "mongodb": "mongodb", "elasticsearch": "opensearch"}


def kinds(*names):
    """Runs a test for each kind of store, on the worker that has its server."""
    marks = {name: [pytest.mark.xdist_group(group)] for name, group in _GROUPS.items()}
    return pytest.mark.parametrize("kind", [pytest.param(name, marks=marks.get(name, [])) for name in names])


def replaced(text, changes):
    for old, new in changes.items():
        text = text.replace(old, new)
    return text


def as_text(content):
    try:
        return content if b"\0" in content else content.decode()
    except UnicodeDecodeError:
        return content
