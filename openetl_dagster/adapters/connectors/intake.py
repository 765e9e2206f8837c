"""Gathers one stream's records on disk, and knows which of them its last state stands for."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from openetl_dagster.adapters.connectors.columns import Converter
from openetl_dagster.sql.duckdb.changes import DELETED, ChangeSet
from openetl_dagster.types.bad_rows import bisect
from openetl_dagster.types.columns import family, is_number_text
from openetl_dagster.types.errors import AdapterError, ErrorCode

# Where each protocol marks a record that stands for a delete.
DELETE_MARKS = ("_ab_cdc_deleted_at", "_sdc_deleted_at")
_CHUNK_ROWS, _CHUNK_BYTES = 4096, 4 << 20


class Intake:
    def __init__(
        self,
        changes: ChangeSet,
        declared: pa.Schema,
        *,
        applies_deletes: bool,
        refuse: Callable[[AdapterError], None] | None,
        warn: Callable[[str], None],
    ) -> None:
        self.changes, self.applies_deletes, self._refuse, self._warn = changes, applies_deletes, refuse, warn
        self._records: list[dict[str, Any]] = []
        self._declared: dict[str, pa.Field] = {}
        self._bytes = 0
        self.received = 0
        self.digest = hashlib.sha256()
        # The last state, as the connector wants it back, and how many records came before it.
        self.state: Any = None
        self.covered: int | None = None
        self._refused = self._refused_before_state = 0
        # Whether a batch was lost half way, so that no state stands for what is held.
        self.is_spoilt = False
        self.has_exact_numbers = any(map(is_number_text, declared))
        self.declare(declared)

    def declare(self, schema: pa.Schema) -> None:
        self._flush()
        self._converter = Converter(schema, self._warn)
        self._declared |= {field.name: field for field in schema}
        self.changes.add(pa.record_batch({name: pa.nulls(0) for name in schema.names}))

    def add(self, record: Any) -> None:
        if type(record) is not dict:
            raise AdapterError("The connector sent a record that is no JSON object.", ErrorCode.DOWNLOAD_FAILED)
        self._records.append(record)
        self.received += 1
        if len(self._records) >= _CHUNK_ROWS:
            self._flush()

    def grow(self, size: int) -> None:
        """Hears how many bytes have been read, so that large records make small batches."""
        self._bytes += size
        if self._bytes >= _CHUNK_BYTES:
            self._flush()

    def checkpoint(self, state: Any) -> None:
        self.state, self.covered, self._refused_before_state = state, self.received, self._refused

    def finish(self, *, at_checkpoint: bool = False) -> None:
        if at_checkpoint and self.covered is not None:
            del self._records[max(self.covered - (self.received - len(self._records)), 0) :]
        self._flush()
        # Columns with no value take their declared type.
        empty = [field.name for field in self.changes.schema if family(field.type) == "null"]
        schema = pa.schema(self._declared[name] for name in empty if name in self._declared)
        self.changes.add(pa.RecordBatch.from_pylist([], schema))
        if at_checkpoint and self.covered is not None:
            self.changes.keep_first(self.covered - self._refused_before_state)

    def _flush(self) -> None:
        records, self._records, self._bytes = self._records, [], 0
        if not records:
            return
        first, self.is_spoilt = len(self.changes) + self._refused, True
        for start, result in bisect(len(records), lambda at, size: self._batch(records[at : at + size])):
            if not isinstance(result, AdapterError):
                self.changes.add(result)
                self.digest.update(result.schema.serialize())
                self.digest.update(result.serialize())
            elif self._refuse is None:
                raise AdapterError(
                    f"Record {first + start + 1:,}: {result.message}", result.code, context=result.context
                )
            else:
                self._refused += 1
                self._refused_before_state += first + start < (self.covered or 0)
                self._refuse(result)
        self.is_spoilt = False

    def _batch(self, records: Sequence[dict[str, Any]]) -> pa.RecordBatch:
        batch = self._converter.batch(records)
        if not batch.num_columns:
            raise AdapterError("The stream's records and its schema have no fields.", ErrorCode.DOWNLOAD_FAILED)
        mark = next((name for name in DELETE_MARKS if name in batch.schema.names), None)
        if not (mark and self.applies_deletes and self.changes.key):
            return batch
        return batch.append_column(DELETED, pa.array([bool(row.get(mark)) for row in records]))
