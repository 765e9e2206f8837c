"""Reads a SELECT into Arrow."""

from contextlib import closing

import pyarrow as pa

from openetl_dagster.adapters.databases.postgresql.client import PostgresClient
from openetl_dagster.adapters.databases.postgresql.copy import CopyOut
from openetl_dagster.adapters.databases.postgresql.reading.binary import Decoder
from openetl_dagster.adapters.databases.postgresql.reading.snapshots import replaced_error
from openetl_dagster.adapters.databases.postgresql.types import TEXTS, PgType
from openetl_dagster.runtime.threads import prefetch
from openetl_dagster.types.batches import Batches, joined
from openetl_dagster.types.columns import family

# A small block stays in the processor's cache, but each of its columns takes a few calls.
_BYTES_A_COLUMN, _SMALLEST_BLOCK, _LARGEST_BLOCK = 2**15, 2**20, 2**23


def expression(client: PostgresClient, field: pa.Field) -> str:
    """Selects the column as a builtin type whose binary form `Decoder` knows."""
    name, type_ = client.quote(field.name), PgType.of(field)
    if family(field.type) == "text" and type_.wire not in TEXTS:
        # Unlike a cast to text, this gives the type's own output. A composite of nulls "IS NULL" without being NULL.
        return f"CASE WHEN num_nulls({name}) = 0 THEN concat({name}) END"
    wire = (type_.element or type_).wire
    plain = {"enum": "text", "name": "text", "character": "bpchar", "money": "numeric"}.get(wire, wire)
    return f"{name}::{plain}{'[]' * bool(type_.element)}"


def fetch(
    client: PostgresClient, select: str, schema: pa.Schema, recheck: str | None = None, batch_size: int = 2**20
) -> Batches:
    """`recheck` is a query for tables that were replaced during the read. It runs last, in the same transaction."""
    decoder, block_bytes = Decoder(schema), min(max(len(schema) * _BYTES_A_COLUMN, _SMALLEST_BLOCK), _LARGEST_BLOCK)
    with closing(CopyOut(client, select, "binary", block_bytes, recheck)) as copy:

        def decoded() -> Batches:
            yield from (decoder.batch(block, sizes) for block, sizes in copy if sizes)
            if copy.rows_afterwards:
                raise replaced_error()

        with closing(prefetch(joined(decoded(), batch_size), abort=copy.stop)) as batches:
            yield from batches
