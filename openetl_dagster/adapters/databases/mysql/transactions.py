"""Lists the server's open transactions.

InnoDB renews that list only when nobody has looked at it for 0.1 s. So the threads of a process take turns and share
what they saw, and a list counts only if it shows the very query that asks for it.
"""

import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from openetl_dagster.adapters.databases.mysql.client import MySqlClient
from openetl_dagster.types.errors import ErrorCode

_RENEWED_AFTER_SECONDS = 0.11
_TRIES = 12


class Transaction(NamedTuple):
    # Only one that has written has a number of its own.
    number: str
    # Its connection and the second in which it began.
    origin: str
    has_written: bool
    keeps_snapshot: bool


class Listed(NamedTuple):
    transactions: list[Transaction]
    # False if another program asks so often that the server never renews the list.
    is_current: bool


@dataclass
class _LastLook:
    turn: threading.Lock = field(default_factory=threading.Lock)
    began: float = -1.0
    ended: float = -1.0
    listed: Listed | None = None


_looks: defaultdict[Hashable, _LastLook] = defaultdict(_LastLook)


def open_transactions(client: MySqlClient) -> Listed | None:
    """Those of other connections, as of now or later. None if the user lacks the PROCESS privilege."""
    asked, last = time.monotonic(), _looks[client.server, client.user]
    with last.turn:
        for _ in range(_TRIES if last.began <= asked else 0):
            time.sleep(max(last.ended + _RENEWED_AFTER_SECONDS - time.monotonic(), 0))
            began = time.monotonic()
            last.listed, last.began = _look(client), began
            last.ended = time.monotonic()
            if last.listed is None or last.listed.is_current:
                break
            # Two processes must not keep asking in step.
            time.sleep(secrets.randbelow(250) / 1000)
        return last.listed


def _look(client: MySqlClient) -> Listed | None:
    if is_outside := not client.in_transaction:
        client.queue("START TRANSACTION READ ONLY, WITH CONSISTENT SNAPSHOT")
    results = client.results(
        "SELECT trx_id, CONCAT(trx_mysql_thread_id, ' ', trx_started), "
        "trx_rows_modified > 0 OR trx_state = 'LOCK WAIT', trx_isolation_level NOT LIKE 'READ%COMMITTED', "
        f"trx_mysql_thread_id = CONNECTION_ID(), trx_query LIKE '%{secrets.token_hex(8)}%' "
        "FROM information_schema.innodb_trx",
        unless=ErrorCode.AUTHENTICATION_FAILED,
    )
    if is_outside:
        client.queue("COMMIT")
    if not results:
        return None
    rows = results[0].rows or ()
    others = [Transaction(str(row[0]), row[1], bool(row[2]), bool(row[3])) for row in rows if not row[4]]
    return Listed(others, any(row[5] for row in rows))
