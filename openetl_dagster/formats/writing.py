"""How each format stores a column, and how it is written."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType

import orjson
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from openetl_dagster.formats.file import File
from openetl_dagster.formats.options import COMPRESSIONS, Format
from openetl_dagster.formats.reading import load_module
from openetl_dagster.types.columns import family, has_special_times, storage
from openetl_dagster.types.errors import BadValueError, invalid_config
from openetl_dagster.types.text import to_text

# For a format with a module of its own: that module, and its function that makes a column fit to be written.
_MODULES: dict[Format, tuple[str, str]] = {
    "json": ("documents", "fit_json"),
    "jsonl": ("documents", "fit_json"),
    "xml": ("documents", "fit_xml"),
    "excel": ("excel", "fit_excel"),
}
_SAMPLED_ROWS = 8192
_ROW_GROUP_ROWS = 128 * 1024
_ROW_GROUP_BYTES = 32 * 2**20


def stored_field(format_: Format, field: pa.Field) -> pa.Field:
    kind = family(field.type)
    if format_ == "parquet":
        return field.with_type(_parquet_type(field.type)).with_nullable(True)
    if kind in ("list", "nested"):
        return pa.field(field.name, pa.json_())
    return pa.field(field.name, pa.string()) if kind in ("null", "time") else field.with_nullable(True)


def checked_batch(format_: Format, batch: pa.RecordBatch) -> pa.RecordBatch:
    """Raises for a value that the format's readers would take for another."""
    if format_ in _MODULES:
        fit = getattr(_module(format_), _MODULES[format_][1])
        return pa.RecordBatch.from_arrays(list(map(fit, batch.schema.names, batch.columns)), schema=batch.schema)
    for name, array in zip(batch.schema.names, batch.columns, strict=True):
        if format_ == "parquet" and has_special_times(array):
            raise BadValueError(name, "holds infinity or 24:00:00, which Parquet lacks. Read the column as text.")
    return batch


def write_file(
    path: Path,
    format_: Format,
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    keys: tuple[str, ...],
    delimiter: str,
) -> int:
    """Gives the number of rows."""
    if format_ in _MODULES:
        return int(getattr(_module(format_), f"write_{format_}")(path, schema, batches))
    rows = 0
    if format_ == "parquet":
        schema = schema.with_metadata({"openetl.primary_key": orjson.dumps(keys)} if keys else {})
        with ExitStack() as stack:
            writer = None
            for group in _row_groups(batches):
                writer = writer or stack.enter_context(
                    pq.ParquetWriter(path, schema, use_dictionary=_repetitive(group))
                )
                writer.write_table(group)
                rows += group.num_rows
            if writer is None:
                pq.ParquetWriter(path, schema).close()
        return rows
    texts = pa.schema([(field.name, field.type if _prints_plainly(field.type) else pa.string()) for field in schema])
    options = pyarrow.csv.WriteOptions(delimiter=delimiter)
    with output_stream(path) as sink, pyarrow.csv.CSVWriter(sink, texts, write_options=options) as writer:
        for batch in batches:
            arrays = [array if _prints_plainly(array.type) else to_text(array) for array in batch.columns]
            writer.write_batch(pa.RecordBatch.from_arrays(arrays, schema=texts))
            rows += batch.num_rows
    return rows


def output_stream(path: Path) -> pa.NativeFile:
    return pa.output_stream(path, COMPRESSIONS.get(path.suffix.lower()))


def check_foreign(file: File, *, keeps_rows: bool) -> None:
    """Raises if someone else's file holds more than a table, which writing it afresh would lose."""
    readers = "openetl_dagster.formats"
    if file.format == "excel" and len(load_module(f"{readers}.excel.workbook").Workbook(file).names) > 1:
        raise invalid_config(f"{file.name} has several sheets, and writing would leave only one. Use another path.")
    is_document = (
        file.format == "json" and keeps_rows and load_module(f"{readers}.json.reader").first_character(file) == "{"
    )
    if is_document or (keeps_rows and file.format in ("xml", "excel")):
        raise invalid_config(
            f"{file.name} was written or changed by something else, and merging would lose all but its rows. "
            "Use another path, or mode: replace."
        )


def _module(format_: Format) -> ModuleType:
    return load_module(f"{__package__}.writers.{_MODULES[format_][0]}")


def _prints_plainly(type_: pa.DataType) -> bool:
    """Arrow writes these unquoted. It gives an exponent to decimals with more places."""
    return family(type_) in ("integer", "boolean", "float") or (family(type_) == "decimal" and 0 <= type_.scale <= 6)


def _parquet_type(type_: pa.DataType) -> pa.DataType:
    if pa.types.is_interval(type_):
        return pa.string()
    if pa.types.is_timestamp(type_) and type_.unit == "s":
        return pa.timestamp("ms", type_.tz)
    if pa.types.is_list(type_):
        return pa.list_(_parquet_type(type_.value_type))
    if pa.types.is_struct(type_):
        return (
            pa.struct([(child.name, _parquet_type(child.type)) for child in type_]) if type_.num_fields else pa.json_()
        )
    return type_


def _repetitive(rows: pa.Table) -> list[str] | bool:
    """The columns that a dictionary makes smaller. Trying one on all others would take most of the time."""
    if any(family(field.type) in ("list", "nested") or "." in field.name for field in rows.schema):
        return True
    sample = rows.slice(0, _SAMPLED_ROWS).combine_chunks()
    distinct = (len(storage(column.chunk(0)).unique()) for column in sample.columns)
    return [name for name, count in zip(rows.schema.names, distinct, strict=True) if count <= len(sample) // 2]


def _row_groups(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    group: list[pa.RecordBatch] = []
    rows = size = 0
    for batch in batches:
        group.append(batch)
        rows, size = rows + batch.num_rows, size + batch.nbytes
        if rows >= _ROW_GROUP_ROWS or size >= _ROW_GROUP_BYTES:
            yield pa.Table.from_batches(group)
            group, rows, size = [], 0, 0
    if rows:
        yield pa.Table.from_batches(group)
