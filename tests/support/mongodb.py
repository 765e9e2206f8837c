"""A real MongoDB server that asks for a password. It is a replica set of one, so that it has change streams."""

import os
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import pymongo
import pytest

from tests.support.servers import HOST, PASSWORD, conda_program, free_port, required, running, wait_until


def mongo(credential="mongo", **config):
    return {"adapter_id": "mongodb", "credential_id": credential, "config": config}


def credential(database, **keys):
    login = {"host": HOST, "port": database.client.address[1], "username": "root", "password": PASSWORD}
    return {"type": "basic", "credentials": {**login, "database": database.name, **keys}}


@contextmanager
def mongodb_server():
    """Gives its port."""
    if port := os.environ.get("OPENETL_TEST_MONGODB_PORT"):
        yield int(port)
        return
    program, port = conda_program("mongodb", "bin/mongod"), free_port()
    with tempfile.TemporaryDirectory(prefix="openetl-mongodb-") as folder:
        key = Path(folder, "key")
        key.write_text(uuid.uuid4().hex)
        key.chmod(0o400)
        command = [
            *(*program, "--dbpath", folder, "--bind_ip", HOST, "--port", str(port), "--nounixsocket", "--auth"),
            *("--wiredTigerCacheSizeGB", "0.25", "--setParameter", "diagnosticDataCollectionEnabled=false"),
            *("--replSet", "tests", "--keyFile", str(key), "--oplogSize", "256"),
            # The fewest that it allows, since each run logs in.
            *("--setParameter", "scramSHA256IterationCount=5000"),
        ]
        with running(command, port):
            with pymongo.MongoClient(HOST, port, directConnection=True, serverSelectionTimeoutMS=120_000) as client:
                members = [{"_id": 0, "host": f"{HOST}:{port}"}]
                settings = {"_id": "tests", "members": members, "writeConcernMajorityJournalDefault": False}
                client.admin.command("replSetInitiate", settings)
                wait_until(lambda: client.admin.command("hello")["isWritablePrimary"], what="an election")
                client.admin.command("createUser", "root", pwd=PASSWORD, roles=["root"])
            yield port


@pytest.fixture(scope="session")
def mongodb_client():
    with (
        required(mongodb_server()) as port,
        pymongo.MongoClient(
            HOST, port, username="root", password=PASSWORD, datetime_conversion="DATETIME_AUTO"
        ) as client,
    ):
        yield client


@pytest.fixture
def mongodb(mongodb_client):
    """An empty database."""
    database = mongodb_client[f"db_{uuid.uuid4().hex[:12]}"]
    yield database
    mongodb_client.drop_database(database)
