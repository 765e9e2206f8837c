"""JSON records as typed columns. They wait on disk as they came, so that a type is chosen only if all values fit it."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from openetl_dagster.sql.duckdb.changes import DELETED, ChangeSet
from openetl_dagster.types.bad_rows import bisect
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.casting import cast_exact, cast_rows
from openetl_dagster.types.columns import INSTANTS, family, named_type
from openetl_dagster.types.errors import AdapterError, BadValueError, ErrorCode
from openetl_dagster.types.records import CHUNK_BYTES, CHUNK_ROWS, chunks, size_of, to_batch
from openetl_dagster.types.text import to_json

MAX_COLUMNS = 16384
_BATCH_VALUES = 2**18
_EPOCH_UNITS = {"epoch_s": "s", "epoch_ms": "ms"}
_TIME = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d{1,6})?"
_ISO_FORMS = {"date": r"\d{4}-\d\d-\d\d", "timestamp": _TIME, "timestamptz": _TIME + r"(Z|[+-]\d\d:?\d\d)"}


class RecordTable:
    def __init__(
        self,
        key: Sequence[str],
        declared: Mapping[str, str],
        known: pa.Schema | None,
        refuse: Callable[[AdapterError], None] | None,
        *,
        strict: bool = False,
    ) -> None:
        """A column of `known`, from an earlier sync, keeps its type where the values allow."""
        self._key, self._refuse, self._strict = key, refuse, set(declared) if strict else set()
        earlier = {field.name: field for field in known or () if family(field.type) != "null"}
        # The type that each column gets, for as long as its values fit.
        self._types = {name: family(f.type) for name, f in earlier.items() if family(f.type) in INSTANTS} | {
            name: kind
            for name, kind in declared.items()
            if kind and (strict or name not in earlier or earlier[name].type == _arrow_type(kind))
        }
        self._settled = {*earlier, *declared}
        names = dict.fromkeys([*declared, *(known.names if known else ())])
        seeds = [pa.field(n, pa.null()) if n in self._types or n not in earlier else earlier[n] for n in names]
        self._changes = ChangeSet(key, pa.schema(seeds))
        self._waiting: list[Mapping[str, Any]] = []
        self._values = self._bytes = 0

    def close(self) -> None:
        self._changes.close()

    def __len__(self) -> int:
        return len(self._changes) + len(self._waiting)

    def add(self, records: Sequence[Mapping[str, Any]]) -> None:
        if (size := size_of(records)) < CHUNK_BYTES:
            self._add(records, size)
        else:
            for chunk in chunks(records):
                self._add(chunk, CHUNK_BYTES)

    def delete(self, keys: Sequence[Mapping[str, Any]]) -> None:
        self.add([{**key, DELETED: True} for key in keys])

    def flush(self) -> None:
        records, self._waiting, self._values, self._bytes = self._waiting, [], 0, 0
        for _, batch in bisect(len(records), lambda start, size: self._batch(records[start : start + size])):
            if not isinstance(batch, AdapterError):
                self._note_types(batch)
                self._changes.add(batch)
            elif self._refuse:
                self._refuse(batch)
            else:
                raise batch
        names = self._changes.schema.names
        # A key may be written in another letter case than the records have it.
        spellings = {name.casefold(): name for name in names} | {name: name for name in names}
        self._changes.key = tuple(spellings.get(name, spellings.get(name.casefold(), name)) for name in self._key)
        if len(names) > MAX_COLUMNS:
            raise AdapterError(
                f"The records have over {MAX_COLUMNS:,} fields, which is the limit.", ErrorCode.DOWNLOAD_FAILED
            )

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(
            pa.field(field.name, _arrow_type(self._types[field.name])) if field.name in self._types else field
            for field in self._changes.schema
        )

    def rows(self, fields: Sequence[str], batch_size: int = 65536, *, deleted: bool = False) -> Batches:
        schema = self.schema
        with closing((self._changes.deleted if deleted else self._changes.rows)(fields, batch_size)) as batches:
            for batch in batches:
                arrays = [_convert(n, batch[n], self._types[n]) if n in self._types else batch[n] for n in fields]
                yield pa.RecordBatch.from_arrays(arrays, schema=pa.schema(map(schema.field, fields)))

    def deleted(self, fields: Sequence[str], batch_size: int) -> Batches:
        return self.rows(fields, batch_size, deleted=True)

    def _add(self, records: Sequence[Mapping[str, Any]], size: int) -> None:
        self._waiting += records
        self._values, self._bytes = self._values + sum(map(len, records)), self._bytes + size
        if len(self._waiting) >= CHUNK_ROWS or self._values >= _BATCH_VALUES or self._bytes >= CHUNK_BYTES:
            self.flush()

    def _batch(self, records: Sequence[Mapping[str, Any]]) -> pa.RecordBatch:
        batch = to_batch(records, from_json=True)
        for name in self._strict.intersection(batch.schema.names):
            _convert(name, batch[name], self._types[name])
        return batch

    def _note_types(self, batch: pa.RecordBatch) -> None:
        for name, array in zip(batch.schema.names, batch.columns, strict=True):
            if array.null_count == len(array) or name in self._strict:
                continue
            if name not in self._settled and family(array.type) == "text":
                first = array.drop_null()[0].as_py()
                if kinds := [kind for kind, form in _ISO_FORMS.items() if re.fullmatch(form, first)]:
                    self._types[name] = kinds[0]
            self._settled.add(name)
            if name in self._types and not _fits(name, array, self._types[name]):
                del self._types[name]


def _arrow_type(kind: str) -> pa.DataType:
    return named_type("timestamptz" if kind in _EPOCH_UNITS else kind)


def _fits(name: str, array: pa.Array, kind: str) -> bool:
    try:
        _convert(name, array, kind)
    except BadValueError:
        return False
    return True


def _convert(name: str, array: pa.Array, kind: str) -> pa.Array:
    field = pa.field(name, _arrow_type(kind))
    if kind == "json" and family(array.type) == "text":
        array = to_json(array)
    if kind not in _EPOCH_UNITS:
        return cast_exact(array, field)
    ticks, failed = cast_rows(array, pa.field(name, pa.int64()))
    # Past the year 9999, it is in another unit.
    limit = 253402300800 * (1000 if kind == "epoch_ms" else 1)
    if failed.true_count or pc.any(pc.greater_equal(pc.abs(ticks), limit)).as_py():
        raise BadValueError(name, f"has a value that is no {kind} time.")
    return ticks.cast(pa.timestamp(_EPOCH_UNITS[kind], "UTC")).cast(field.type)
