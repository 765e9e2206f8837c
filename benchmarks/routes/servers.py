"""The servers, each started when a route first needs it."""

from contextlib import ExitStack
from functools import cached_property

from tests.support.mongodb import mongodb_server
from tests.support.mysql import mysql_server
from tests.support.opensearch import opensearch_server
from tests.support.proxy import Proxy, proxy_to
from tests.support.s3 import moto_server
from tests.support.servers import HOST, postgres_server

FAR_SECONDS = 0.02
# The user and the password of every contender, since dlt cannot take the tests' password, which has a space.
LOGIN = "bench"


class Servers(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._proxies: dict[int, Proxy] = {}

    @cached_property
    def postgresql(self):
        server = self.enter_context(postgres_server("-c max_wal_size=8GB -c autovacuum=off"))
        server.admin.sql(f"CREATE ROLE {LOGIN} SUPERUSER LOGIN PASSWORD '{LOGIN}'")
        return server

    @cached_property
    def mariadb(self):
        settings = ["--character-set-server=utf8mb4", "--default-time-zone=+00:00", "--innodb-file-per-table=1"]
        admin = self.enter_context(mysql_server(*settings, "--innodb-buffer-pool-size=2G"))
        admin.sql(f"GRANT ALL ON *.* TO {LOGIN}@'{HOST}' IDENTIFIED BY '{LOGIN}'")
        return admin

    @cached_property
    def s3(self):
        return self.enter_context(moto_server())

    @cached_property
    def mongodb(self) -> int:
        return self.enter_context(mongodb_server())

    @cached_property
    def opensearch(self) -> int:
        return self.enter_context(opensearch_server())

    def far(self, port: int) -> int:
        """The port at which the same server is far away."""
        if port not in self._proxies:
            self._proxies[port] = self.enter_context(proxy_to(port, FAR_SECONDS))
        return self._proxies[port].port

    @property
    def round_trips(self) -> int:
        return sum(proxy.round_trips for proxy in self._proxies.values())
