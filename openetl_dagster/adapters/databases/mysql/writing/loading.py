"""Fills a stage by LOAD DATA LOCAL or, where the server forbids that, by INSERTs of many rows."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from openetl_dagster.adapters.databases.mysql.client import MySqlClient
from openetl_dagster.adapters.databases.mysql.errors import server_error
from openetl_dagster.adapters.databases.mysql.writing.encoding import FILE_FORMAT, encode
from openetl_dagster.runtime.threads import map_ahead
from openetl_dagster.types.columns import family
from openetl_dagster.types.errors import AdapterError, ErrorCode, validation_failed

_STATEMENT_BYTES = 2**20
_UNSAFE_FOR_BINLOG = 1592


def load(client: MySqlClient, relation: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> int:
    write = _load_data if client.takes_files else _insert
    total, filled = 0, (batch for batch in batches if batch.num_rows)
    for rows in map_ahead(partial(encode, schema=schema, as_sql=not client.takes_files), filled):
        taken = 0
        for count, warnings in write(client, relation, schema, rows):
            taken += count
            # LOAD DATA LOCAL only warns of a value that it has changed, however strict the session.
            for _, number, text in client.rows("SHOW WARNINGS") if warnings else ():
                if number != _UNSAFE_FOR_BINLOG:
                    raise server_error(number, text, ErrorCode.VALIDATION_FAILED)
        if taken != len(rows):
            raise AdapterError(f"MySQL took {taken:,} of {len(rows):,} rows.", ErrorCode.UPLOAD_FAILED)
        total += taken
    return total


def _load_data(client: MySqlClient, relation: str, schema: pa.Schema, rows: pa.Array) -> Iterator[tuple[int, int]]:
    names = list(map(client.quote, schema.names))
    in_hex = [index for index, field in enumerate(schema) if family(field.type) == "binary"]
    into = ", ".join(f"@v{index}" if index in in_hex else name for index, name in enumerate(names))
    sets = " SET " * bool(in_hex) + ", ".join(f"{names[index]} = UNHEX(@v{index})" for index in in_hex)
    _, offsets, content = rows.buffers()
    data = memoryview(content)[: np.frombuffer(offsets, np.int32)[len(rows)]]
    yield client.send(f"LOAD DATA LOCAL INFILE 'openetl' INTO TABLE {relation} {FILE_FORMAT} ({into}){sets}", data)


def _insert(client: MySqlClient, relation: str, schema: pa.Schema, rows: pa.Array) -> Iterator[tuple[int, int]]:
    head = f"INSERT INTO {relation} ({client.names(schema.names)}) VALUES"
    room = client.max_packet - len(head.encode()) - 16
    ends = np.frombuffer(rows.buffers()[1], np.int32)[: len(rows) + 1] + 3 * np.arange(len(rows) + 1)
    start = 0
    while start < len(rows):
        stop = max(int(np.searchsorted(ends, ends[start] + min(room, _STATEMENT_BYTES), "right")) - 1, start + 1)
        if ends[stop] - ends[start] > room:
            message = "A row is larger than MySQL's max_allowed_packet. Raise that."
            raise validation_failed(message)
        cursor = client.run(f"{head} ({'),('.join(rows[start:stop].to_pylist())})", noted=f"{head} …")
        yield cursor.rowcount, cursor.warning_count
        start = stop
