"""Reads a SELECT into Arrow through ADBC, and repairs the values that ADBC would silently change."""

import re
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from openetl_dagster.adapters.databases.postgresql.client import PostgresClient
from openetl_dagster.adapters.databases.postgresql.errors import server_error
from openetl_dagster.adapters.databases.postgresql.reading.snapshots import replaced_error
from openetl_dagster.adapters.databases.postgresql.types import TEXTS, PgType
from openetl_dagster.adapters.databases.postgresql.writing.encoding import EPOCH_SHIFT
from openetl_dagster.runtime.threads import prefetch
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.casting import cast_exact
from openetl_dagster.types.columns import INSTANTS, as_integers, family, infinity, storage, with_values
from openetl_dagster.types.errors import BadValueError


def expression(client: PostgresClient, field: pa.Field) -> str:
    """Selects the column as a builtin type that ADBC decodes."""
    name, type_ = client.quote(field.name), PgType.of(field)
    if family(field.type) == "text" and type_.wire not in TEXTS:
        # Unlike a cast to text, this gives the type's own output. A composite of nulls "IS NULL" without being NULL.
        return f"CASE WHEN num_nulls({name}) = 0 THEN concat({name}) END"
    wire = (type_.element or type_).wire
    plain = {"enum": "text", "name": "text", "character": "bpchar", "money": "numeric"}.get(wire, wire)
    return f"{name}::{plain}{'[]' * bool(type_.element)}"


def fetch(
    client: PostgresClient, snapshot_id: str | None, select: str, schema: pa.Schema, recheck: str | None = None
) -> Batches:
    """`recheck` is a query for tables that were replaced during the read. It runs last, in the same transaction."""
    # Imported late, since a raw COPY from PostgreSQL to PostgreSQL never needs it.
    import adbc_driver_manager

    from openetl_dagster.adapters.databases.postgresql.reading.arrow_connection import connected

    try:
        # ADBC can send no heartbeat while the last batches wait for a slow target.
        timeout = ["SET LOCAL idle_in_transaction_session_timeout = '1d'"] if recheck else []
        with connected(client, [*client.snapshot_statements(snapshot_id), *timeout]) as connection:
            client.note(select)

            def decoded() -> Batches:
                with closing(connection.read(select)) as batches:
                    for batch in batches:
                        arrays = [_repair(array, field) for array, field in zip(batch.columns, schema, strict=True)]
                        yield pa.RecordBatch.from_arrays(arrays, schema=schema)
                if recheck and sum(batch.num_rows for batch in connection.read(recheck)):
                    raise replaced_error()

            with closing(decoded()) as read, closing(prefetch(read, abort=connection.abort)) as batches:
                yield from batches
    except (adbc_driver_manager.Error, OSError, pa.ArrowException) as error:
        text = str(error)
        said = re.search(r"\b(ERROR|FATAL): +(.*)", text)
        lost = said[1] == "FATAL" if said else re.search("onnect|server closed", text)
        state = getattr(error, "sqlstate", None) or ("08" if lost else "22" if said else "")
        if "would overflow" in text:
            text = "an interval is longer than 292 years of hours; list its column under config.as_text"
        raise server_error(state, said[2] if said else text, client.failure, cause=error) from None


def _repair(array: pa.Array, field: pa.Field) -> pa.Array:
    kind = family(field.type)
    if kind == "list":
        return with_values(array, _repair(array.flatten(), pa.field(field.name, field.type.value_type)))
    if kind in INSTANTS:
        return _unwrap_infinity(array, field)
    if kind == "decimal":
        array = storage(array)
        if pc.any(pc.match_substring(array, "n")).as_py():
            raise BadValueError(field.name, "holds NaN, which is no decimal. List the column under config.as_text.")
    return cast_exact(array, pa.field(field.name, field.type))


def _unwrap_infinity(array: pa.Array, field: pa.Field) -> pa.Array:
    """Restores infinite times. They are the largest and smallest numbers, which ADBC's epoch shift overflows."""
    ticks, end, shift = as_integers(array), infinity(array.type), EPOCH_SHIFT[array.type.bit_width]
    wrapped_end = shift - end - 2
    if (pc.min(ticks).as_py() or 0) > wrapped_end + 1:
        return array.view(field.type)
    values = ticks.fill_null(0).to_numpy()
    if (values < wrapped_end).any():
        raise BadValueError(field.name, "has a time after the year 294246. List the column under config.as_text.")
    repaired = np.where(values == wrapped_end, end, np.where(values == wrapped_end + 1, -end, values))
    return pa.array(repaired, ticks.type, mask=array.is_null().to_numpy(zero_copy_only=False)).view(field.type)
