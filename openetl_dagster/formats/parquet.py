"""Parquet files."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from openetl_dagster.formats.columns import distinct_names, renamed_repeats
from openetl_dagster.formats.file import File
from openetl_dagster.formats.options import FormatOptions
from openetl_dagster.formats.plan import FilePlan, OnBadRow
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.columns import NATIVE_KEY, with_values

PRIMARY_KEY = b"openetl.primary_key"
_BATCH_BYTES = 16 << 20
_SAMPLE_ROWS = (16, 1024)


@dataclass(frozen=True)
class ParquetPlan(FilePlan):
    int96_unit: str
    # Columns with an INT96 value that this unit cannot hold. The file's other columns can still be read.
    unreadable: frozenset[str]

    def read(self, names: Sequence[str], batch_size: int, on_bad_row: OnBadRow = None) -> Batches:
        if unreadable := [name for name in names if name in self.unreadable]:
            raise self.file.error(
                f'column "{unreadable[0]}" has an INT96 timestamp that cannot be read exactly. '
                "Leave the column out with fields, or have it written as TIMESTAMP_MICROS."
            )
        schema = pa.schema(self.schema.field(name) for name in names)
        indices = [self.schema.get_field_index(name) for name in names]
        with closing(_columns(self.file, indices, self.int96_unit, batch_size)) as batches:
            for batch in batches:
                with self.file.reading():
                    # Arrow does not check that text is UTF-8.
                    batch.validate(full=True)
                    arrays = [_as(array, field.type) for array, field in zip(batch.columns, schema, strict=True)]
                    plain = pa.RecordBatch.from_arrays(arrays, schema=schema)
                yield plain


def plan(files: Sequence[File], config: FormatOptions, on_bad_row: OnBadRow) -> list[ParquetPlan]:
    return [_plan(file) for file in files]


def plan_known(file: File, schema: pa.Schema, delimiter: str | None) -> ParquetPlan:
    return _plan(file)


def estimate_rows(file: File) -> int:
    with _opened(file) as parquet:
        return _rows(parquet)


def _plan(file: File) -> ParquetPlan:
    with _opened(file) as parquet:
        stored, rows = parquet.schema_arrow, _rows(parquet)
        has_int96 = any(column.physical_type == "INT96" for column in parquet.schema)
    names, unit, unreadable = distinct_names(stored.names), "us", []
    if has_int96:
        with _opened(file, "ns") as parquet:
            in_nanoseconds = parquet.schema_arrow
        indices = [index for index, field in enumerate(stored) if field.type != in_nanoseconds.field(index).type]
        exact = {index: _exact_units(file, index) for index in indices}
        if any(units == {"ns"} for units in exact.values()):
            stored, unit = in_nanoseconds, "ns"
        unreadable = [names[index] for index, units in exact.items() if unit not in units]
    schema = pa.schema(
        pa.field(name, _plain(field.type), metadata=_only(field.metadata, NATIVE_KEY))
        for name, field in zip(names, stored, strict=True)
    )
    key = _primary_key(stored.metadata or {}, names)
    return ParquetPlan(file, schema, rows, key, unit, frozenset(unreadable), repeats=renamed_repeats(stored.names))


@contextmanager
def _opened(file: File, int96_unit: str = "us") -> Iterator[pq.ParquetFile]:
    with file.reading(), file.filesystem.open_input_file(file.path) as stream:
        # Unbuffered or pre-buffered, Arrow holds whole row groups.
        yield pq.ParquetFile(
            stream,
            buffer_size=1 << 18,
            pre_buffer=False,
            coerce_int96_timestamp_unit=int96_unit,
            page_checksum_verification=True,
        )


def _groups(parquet: pq.ParquetFile) -> list[pq.RowGroupMetaData]:
    return [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]


def _rows(parquet: pq.ParquetFile) -> int:
    """Some writers leave the footer's own total at zero."""
    return sum(group.num_rows for group in _groups(parquet))


def _columns(file: File, indices: Sequence[int], int96_unit: str, batch_size: int) -> Batches:
    with _opened(file, int96_unit) as parquet:
        stored = parquet.schema_arrow.names
        # Arrow takes a dot in a name for a path, and cannot choose between equal names.
        by_name = len(set(stored)) == len(stored) and not any("." in name for name in stored)
        names = [stored[index] for index in indices]
        groups, missing = _groups(parquet), _rows(parquet)
        row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
        batch_size = min(batch_size, _BATCH_BYTES // max(row_bytes, 1) + 1)
        columns, rows = names if by_name else None, batch_size
        # Whether a batch could be too large, given that no value is larger than its row group.
        may_expand = any(group.total_byte_size * min(rows, group.num_rows) > _BATCH_BYTES for group in groups)
        # A long value that repeats is stored once, so the size of rows is known only after reading some.
        for sample in _SAMPLE_ROWS if may_expand else ():
            if sample < rows and (first := next(parquet.iter_batches(sample, columns=columns), None)):
                rows = min(rows, _rows_that_fit(first))
        for batch in parquet.iter_batches(rows, columns=columns):
            missing -= len(batch)
            parquet.reader.set_batch_size(min(batch_size, _rows_that_fit(batch)))
            yield batch.select(names if by_name else list(indices))
        if missing:
            raise file.error("the file is damaged: it does not hold the rows that it lists. Get a new copy.")


def _rows_that_fit(batch: pa.RecordBatch) -> int:
    return int(_BATCH_BYTES * len(batch) // max(batch.nbytes, 1) + 1)


def _exact_units(file: File, index: int) -> set[str]:
    """The units in which a column's INT96 values are right.

    Arrow silently drops finer digits, and silently wraps around on overflow. Comparing three units reveals both.
    """
    units = {"us", "ns"}
    for batches in zip(*(_columns(file, [index], unit, 65536) for unit in ("ms", "us", "ns")), strict=True):
        for leaves in zip(*(_timestamps(batch.column(0)) for batch in batches), strict=True):
            if leaves[0].type != leaves[1].type:
                ms, us, ns = (leaf.drop_null().view(pa.int64()).to_numpy() for leaf in leaves)
                if (us // 1000 != ms).any():
                    return set()
                units -= {"ns"} if (ns // 1000 != us).any() else set()
                units -= {"us"} if (us * 1000 != ns).any() else set()
    return units


def _timestamps(array: pa.Array) -> list[pa.Array]:
    if pa.types.is_struct(array.type):
        return [leaf for child in array.flatten() for leaf in _timestamps(child)]
    if pa.types.is_nested(array.type):
        return _timestamps(array.values)
    return [array] if pa.types.is_timestamp(array.type) else []


def _plain(type_: pa.DataType) -> pa.DataType:
    is_ = pa.types
    if isinstance(type_, pa.BaseExtensionType):
        kept = {"arrow.uuid": pa.uuid(), "arrow.json": pa.json_(), "arrow.bool8": pa.bool_()}
        return kept.get(type_.extension_name) or _plain(type_.storage_type)
    if is_.is_dictionary(type_):
        return _plain(type_.value_type)
    if is_.is_struct(type_):
        return pa.struct([(field.name, _plain(field.type)) for field in type_])
    if is_.is_map(type_):
        return pa.map_(_plain(type_.key_type), _plain(type_.item_type))
    if is_.is_nested(type_):
        return pa.list_(_plain(type_.value_type))
    if is_.is_decimal(type_) and type_.precision <= 38:
        return pa.decimal128(type_.precision, type_.scale)
    if is_.is_large_string(type_) or is_.is_string_view(type_):
        return pa.string()
    if is_.is_large_binary(type_) or is_.is_binary_view(type_):
        return pa.binary()
    return pa.float32() if is_.is_float16(type_) else type_


def _as(array: pa.Array, type_: pa.DataType) -> pa.Array:
    if array.type == type_:
        return array
    if isinstance(array, pa.ExtensionArray):
        return _as(array.storage, type_)
    # Arrow's own cast of a list view gives a broken array, so nested values are rebuilt.
    if pa.types.is_list(type_):
        return with_values(array, _as(array.flatten(), type_.value_type))
    if pa.types.is_struct(type_):
        children = [_as(child, field.type) for child, field in zip(array.flatten(), type_, strict=True)]
        return pa.StructArray.from_arrays(children, fields=list(type_), mask=array.is_null())
    return array.cast(type_)


def _only(metadata: Mapping[bytes, bytes] | None, key: bytes) -> dict[bytes, bytes] | None:
    return {key: metadata[key]} if metadata and key in metadata else None


def _primary_key(metadata: Mapping[bytes, bytes], names: Sequence[str]) -> tuple[str, ...]:
    """Another tool may have dropped a key column and kept the metadata."""
    try:
        key = orjson.loads(metadata.get(PRIMARY_KEY, b"[]"))
    except orjson.JSONDecodeError:
        return ()
    return tuple(key) if isinstance(key, list) and all(name in names for name in key) else ()
