"""MariaDB on loopback or, with OPENETL_TEST_MYSQL=1, MySQL."""

import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import closing, contextmanager, suppress

import pymysql
import pytest
from pymysql.constants import CLIENT

from tests.support.servers import (
    HOST,
    PASSWORD,
    MissingServerError,
    conda_program,
    free_port,
    required,
    running,
    wait_until,
)

IS_MYSQL = os.environ.get("OPENETL_TEST_MYSQL") == "1"


def mysql(credential="mysql", **config):
    return {"adapter_id": "mysql", "credential_id": credential, "config": config}


class Database:
    def __init__(self, port, name=None, password=PASSWORD):
        self.port, self.name, self._password = port, name, password

    @property
    def credential(self):
        keys = {"host": HOST, "port": self.port, "username": "root", "password": PASSWORD, "database": self.name}
        return {"type": "basic", "credentials": keys}

    def connect(self):
        return pymysql.connect(
            host=HOST,
            port=self.port,
            user="root",
            password=self._password,
            database=self.name,
            autocommit=True,
            # Each TLS context takes the driver 30 ms. MySQL needs one to log in.
            ssl_disabled=not IS_MYSQL,
            client_flag=CLIENT.MULTI_STATEMENTS,
            init_command="SET time_zone = '+00:00', sql_mode = 'ALLOW_INVALID_DATES'",
        )

    def sql(self, statements, parameters=None):
        """Gives the rows of the last statement."""
        with closing(self.connect()) as connection, connection.cursor() as cursor:
            cursor.execute(statements, parameters)
            rows = cursor.fetchall()
            while cursor.nextset():
                rows = cursor.fetchall()
            return list(rows)

    def database(self):
        name = f"db_{uuid.uuid4().hex[:12]}"
        self.sql(f"CREATE DATABASE {name}")
        return Database(self.port, name)

    def tables(self):
        return sorted(name for (name,) in self.sql("SHOW TABLES"))


@contextmanager
def mysql_server(*settings):
    """Its defaults are unkind: a zone far from UTC, no strict mode, and Latin-1 that ignores case."""
    with tempfile.TemporaryDirectory(prefix="openetl-mysql-") as folder:
        own = ["--no-defaults", f"--datadir={folder}/data", *(["--user=root"] if os.geteuid() == 0 else [])]
        if IS_MYSQL:
            server = [*conda_program("mysql-server", "bin/mysqld"), *own]
            subprocess.run([*server, "--initialize-insecure"], check=True, capture_output=True)
            server += ["--mysqlx=OFF", "--sync-binlog=0"]
        else:
            if not (program := shutil.which("mariadbd", path=f"{os.environ['PATH']}:/usr/sbin")):
                raise MissingServerError("MariaDB is not installed; run scripts/install-servers")
            options = ["--auth-root-authentication-method=normal", "--skip-test-db"]
            subprocess.run(["mariadb-install-db", *own, *options], check=True, capture_output=True)
            server = [program, *own, "--debug-no-sync"]
        port = free_port()
        server += [f"--socket={folder}/socket", f"--bind-address={HOST}", f"--port={port}", "--local-infile=1"]
        server += ["--default-time-zone=+09:00", "--sql-mode=", "--character-set-server=latin1"]
        quick = ["--innodb-flush-log-at-trx-commit=0", "--innodb-file-per-table=0", "--innodb-flush-method=nosync"]
        with running([*server, *quick, *settings], port):
            unlocked = Database(port, password="")
            accounts = wait_until(lambda: _accounts(unlocked))
            unlocked.sql(";".join(f"ALTER USER root@'{host}' IDENTIFIED BY '{PASSWORD}'" for (host,) in accounts))
            yield Database(port)


def _accounts(admin):
    with suppress(pymysql.OperationalError):
        return admin.sql("SELECT host FROM mysql.user WHERE user = 'root'")


@pytest.fixture(scope="session")
def mysql_admin():
    with required(mysql_server("--server-id=1", "--log-bin=binlog", "--binlog-format=ROW")) as admin:
        yield admin


@pytest.fixture
def mysql_database(mysql_admin, workspace):
    """An empty database, in the vault as "mysql"."""
    database = mysql_admin.database()
    workspace.vault(mysql=database)
    yield database
    mysql_admin.sql(f"DROP DATABASE {database.name}")
