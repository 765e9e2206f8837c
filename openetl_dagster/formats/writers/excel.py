"""Writes a workbook of one sheet. A value that an Excel number or date cannot hold exactly is written as text."""

import re
import tempfile
from collections.abc import Iterable
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import xlsxwriter
from xlsxwriter.exceptions import XlsxFileError

from openetl_dagster.formats.excel.workbook import MAX_CELLS, ROW_COUNT, TEXT_COLUMNS
from openetl_dagster.types.columns import family
from openetl_dagster.types.errors import AdapterError, BadValueError, ErrorCode
from openetl_dagster.types.text import to_text

MAX_ROWS, MAX_COLUMNS, MAX_CHARACTERS = 1_048_576, 16_384, 32_767
_DIGITS = 15
# XlsxWriter fails to protect text that looks like an Excel escape if another escape follows directly.
_RUN_TOGETHER = r"_x[[:xdigit:]]{4}(?:_x[[:xdigit:]]{4}|[\x00-\x08\x0b-\x1f\x{fffe}\x{ffff}])"
_DATE_FORMATS = {"date": "yyyy-mm-dd", "timestamp": "yyyy-mm-dd hh:mm:ss"}
# Excel keeps milliseconds, and its days are wrong before March 1900.
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d(?: [\d:]{8}(?:\.\d{3}0*)?)?")
_FIRST_DAY, _DAY_ZERO = "1900-03-01", datetime(1899, 12, 30)


class _Double(float):
    """XlsxWriter prints 16 digits, and a double may need 17."""

    def __format__(self, spec: str) -> str:
        return float.__repr__(self).removesuffix(".0")


def fit_excel(name: str, array: pa.Array) -> pa.Array:
    if family(array.type) in ("text", "json", "binary"):
        text = to_text(array)
        if pc.any(pc.match_substring_regex(text, _RUN_TOGETHER)).as_py():
            raise BadValueError(name, "holds text such as _x000D_x000A_, which Excel would change. Use another format.")
        # Excel counts an emoji as two.
        long = text.filter(pc.greater(pc.binary_length(text), MAX_CHARACTERS)).to_pylist()
        if any(len(value.encode("utf-16-le")) > 2 * MAX_CHARACTERS for value in long):
            raise BadValueError(name, f"has a value of over {MAX_CHARACTERS:,} characters, which is Excel's limit.")
    return array


def write_excel(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> int:
    _check_size(0, schema)
    rows, kinds = 0, [family(field.type) for field in schema]
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        book = xlsxwriter.Workbook(path, {"constant_memory": True, "tmpdir": folder, "use_zip64": True})
        sheet, bold = book.add_worksheet(), book.add_format({"bold": True})
        styles = {kind: book.add_format({"num_format": code}) for kind, code in _DATE_FORMATS.items()}
        try:
            sheet.freeze_panes(1, 0)
            for index, name in enumerate(schema.names):
                # A date that does not fit its column shows as ####.
                sheet.set_column(index, index, max(20 if kinds[index] in styles else 12, min(len(name) + 2, 50)))
                sheet.write_string(0, index, name, bold)
            for batch in batches:
                _check_size(rows + batch.num_rows, schema)
                for start in range(0, batch.num_rows, 4096):
                    columns = [to_text(array).to_pylist() for array in batch.slice(start, 4096).columns]
                    for texts in zip(*columns, strict=True):
                        rows += 1
                        for index, (kind, text) in enumerate(zip(kinds, texts, strict=True)):
                            if text is not None:
                                _write_cell(sheet, rows, index, kind, text, styles.get(kind))
            # A property holds 255 characters.
            texts_at = sum(1 << index for index, kind in enumerate(kinds[:1020]) if kind == "text")
            book.set_custom_property(TEXT_COLUMNS, f"{texts_at:x}")
            book.set_custom_property(ROW_COUNT, f"{rows:x}")
            book.close()
        except XlsxFileError as error:
            raise OSError(str(error)) from error
        finally:
            sheet.row_data_fh.close()
    return rows


def _write_cell(sheet: Any, row: int, index: int, kind: str, text: str, style: object) -> None:
    if kind == "boolean":
        sheet.write_boolean(row, index, text == "true")
    elif _is_number(kind, text):
        sheet.write_number(row, index, _Double(text))
    elif style and text >= _FIRST_DAY and _MOMENT.fullmatch(text):
        sheet.write_number(row, index, _Double((datetime.fromisoformat(text) - _DAY_ZERO) / timedelta(1)), style)
    else:
        # Unlike `write`, this never makes a formula or a link.
        sheet.write_string(row, index, text)


def _is_number(kind: str, text: str) -> bool:
    if kind == "float":
        return text[-1].isdigit() and (not (size := abs(float(text))) or 1e-307 < size < 1e308)
    digits = text.rstrip("0") if "." in text else text
    return kind in ("integer", "decimal") and len(digits.replace(".", "").lstrip("-0")) <= _DIGITS


def _check_size(rows: int, schema: pa.Schema) -> None:
    if rows >= MAX_ROWS or len(schema) > MAX_COLUMNS or (rows + 1) * len(schema) > MAX_CELLS:
        raise AdapterError(
            f"The table is too large for a sheet: the limits are {MAX_ROWS:,} rows with the header, "
            f"{MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells. Filter or partition it, or write CSV or Parquet.",
            ErrorCode.UPLOAD_FAILED,
        )
