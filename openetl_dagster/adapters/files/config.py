"""The `config` keys of the file adapter."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePath, PurePosixPath
from typing import Annotated, Literal, Self
from urllib.parse import quote

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr

from openetl_dagster.config.base import Name, Names
from openetl_dagster.config.type_names import TYPE_NAMES, TypeName
from openetl_dagster.core.adapter import Action, AdapterConfig

Format = Literal["csv", "parquet", "json", "jsonl", "xml", "excel"]
EXTENSIONS: dict[str, Format] = {
    ".csv": "csv", ".tsv": "csv", ".parquet": "parquet", ".pq": "parquet", ".json": "json", ".jsonl": "jsonl",
    ".ndjson": "jsonl", ".xml": "xml", ".xlsx": "excel",
}  # fmt: skip
TABLE_PLACEHOLDER = "{table}"
# Arrow reads and writes these as a stream.
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
PACKINGS = COMPRESSIONS | {".xz": "xz", ".lzma": "xz"}
# Each with the compression that its name implies.
ARCHIVES = {".zip": None, ".tar": None, ".tgz": "gzip", ".tbz": "bz2", ".tbz2": "bz2", ".txz": "xz", ".tzst": "zstd"}
# Settings that only a source follows, each with the values that describe what a target writes anyway.
_FOR_READING: dict[str, tuple[object, ...]] = {
    "records": (), "sheet": (), "types": (), "encoding": ("utf-8", "utf8", "UTF-8", "UTF8"), "quote": (), "escape": (),
    "header": (True,), "skip_rows": (0,), "skip_below_header": (0,), "skip_footer": (0,), "empty_rows": ("keep",),
    "decimal": (".",), "date_format": (("%Y-%m-%d",),), "null_values": ((), ("",)), "exclude": (), "members": (),
    "max_unpacked_mb": (),
}  # fmt: skip


def extension_of(name: str) -> str:
    """In lower case, and without that of a compression: `.csv` for ORDERS.CSV.GZ."""
    path = PurePosixPath(name.lower())
    return (path.with_suffix("") if path.suffix in PACKINGS else path).suffix


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError("expected an encoding such as utf-8, utf-16 or windows-1252") from None
    return name


def _date_formats(formats: tuple[str, ...]) -> tuple[str, ...]:
    for text in formats:
        codes = "".join(re.findall("%(.?)", text.replace("%%", "")))
        parts = codes.translate(str.maketrans("ybBI", "YmmH"))
        if len(set(parts)) < len(parts) or not set("Ymd") <= set(parts) <= set("YmdHMSfpz"):
            raise ValueError(
                'expected a year, a month and a day, as in "%d/%m/%Y". Codes: %Y %y %m %b %B %d %H %I %M %S %f %p %z'
            )
    return formats


def _mark(text: str) -> str:
    text = "\t" if text in ("\\t", "tab") else text
    if len(text) > 1 or not text.isascii() or text in ("\r", "\n", "\0"):
        raise ValueError("expected one ASCII character")
    return text


def _format(name: object) -> object:
    return {"ndjson": "jsonl", "xlsx": "excel"}.get(name, name) if isinstance(name, str) else name


Mark = Annotated[str, AfterValidator(_mark)]
Texts = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class FileConfig(AdapterConfig):
    path: Name = Field(
        description="Reading: a file, a folder or a glob. Writing: a file, where `{table}` stands for the table's "
        "name, or a folder, which gets one file for each table."
    )
    format: Annotated[Format | None, BeforeValidator(_format)] = Field(
        None, description="By default the extension decides. A target folder gets Parquet."
    )
    table: Name | None = Field(None, description="The asset's name. By default it comes from the path.")
    exclude: Texts = Field(
        (), description="Reading: files and folders to pass over, also inside archives. Each is a name or a glob."
    )
    members: Name | None = Field(None, description="Reading an archive: a name or a glob of the files in it to read.")
    max_unpacked_mb: int = Field(
        10240, gt=0, description="Reading: the most that one run unpacks from archives into the temporary folder."
    )
    delimiter: Mark | None = Field(None, min_length=1, description="CSV. Detected when reading.")
    records: Name | None = Field(
        None,
        description="Reading JSON: the dotted path to the rows, or `.` for the top level. Reading XML: the element "
        "that is a row. Detected where it is obvious.",
    )
    sheet: Name | None = Field(
        None, coerce_numbers_to_str=True, description="Reading Excel: the sheet's name, if several hold data."
    )
    types: dict[str, TypeName] = Field(
        default_factory=dict,
        description=f"Reading: the type of each named column, and under `*` of all others. {', '.join(TYPE_NAMES)} "
        "or decimal(p,s).",
    )
    encoding: Annotated[str, AfterValidator(_encoding)] | None = Field(
        None, description="Reading text formats. UTF-8, UTF-16 and Windows-1252 are detected; XML declares its own."
    )
    quote: Mark = Field('"', description="Reading CSV: what encloses a cell. Empty if quotes are ordinary text.")
    escape: Mark = Field("", description="Reading CSV: what makes the next character ordinary text, as a backslash.")
    header: bool | None = Field(
        None, description="CSV, Excel: whether the first row names the columns. If not, they are column_1, column_2..."
    )
    skip_rows: int | None = Field(None, ge=0, description="CSV, Excel: lines above the header. Detected by default.")
    skip_below_header: int | None = Field(
        None, ge=0, le=100, description="CSV, Excel: rows to leave out below the header, such as one of units."
    )
    skip_footer: int | None = Field(
        None, ge=0, le=100, description="CSV, Excel: lines to leave out at the end, not counting empty ones."
    )
    empty_rows: Literal["skip", "keep"] | None = Field(
        None, description="CSV, Excel: rows with no values. By default only a file that quotes all text keeps them."
    )
    decimal: Literal[".", ","] | None = Field(None, description="Reading: the decimal mark. Detected by default.")
    date_format: Annotated[Names, AfterValidator(_date_formats)] = Field(
        (), description="Reading: one or more spellings of dates, such as `%d/%m/%Y`. A time may follow the date."
    )
    null_values: Texts | None = Field(
        None,
        description="Reading: cells that mean NULL, in any column. By default NA, N/A, #N/A, NULL, null and \\N "
        "do, but not in text columns.",
    )
    _kept_text: frozenset[str] = PrivateAttr(frozenset())

    @property
    def kept_text(self) -> frozenset[str]:
        """Columns whose type is not to be guessed. Unlike those in `types`, they need not exist."""
        return self._kept_text

    def keeping_text(self, columns: Iterable[str]) -> Self:
        copy = self.model_copy()
        copy._kept_text = self._kept_text.union(columns)
        return copy

    def source_tables(self, endpoint: str) -> list[str]:
        if self.table:
            return [self.table]
        # "exports/orders_*.csv" is "orders", and "orders/*.csv" too.
        path = Path(self.path)
        path = path.with_suffix("") if path.suffix.lower() in PACKINGS else path
        for part in (path.stem, *reversed(path.parent.parts)):
            if name := part.split("*")[0].split("?")[0].rstrip("_-. "):
                return [name]
        return ["files"]

    def target_table(self, source_table: str) -> str:
        table = self.table or source_table
        self.target_format(self.target_path(Path(), table))
        return table

    def target_path(self, directory: Path, table: str) -> Path:
        return (directory / self.target_file(table).expanduser()).resolve()

    def target_file(self, table: str) -> Path:
        # A table's name must not lead out of the folder.
        name = "".join(quote(char, safe="") if char in '/\\%:*?"<>|' or char < " " else char for char in table)
        name = "%2E" + name[1:] if name.startswith(".") else name
        path = Path(self.path.replace(TABLE_PLACEHOLDER, name))
        if TABLE_PLACEHOLDER not in self.path and (self.path.endswith(("/", os.sep)) or not path.suffix):
            path = path / f"{name}.{'xlsx' if self.format == 'excel' else self.format or 'parquet'}"
        return path

    def target_format(self, path: PurePath) -> Format:
        compressed = path.suffix.lower() in COMPRESSIONS
        format_ = self.format or EXTENSIONS.get((path.with_suffix("") if compressed else path).suffix.lower())
        if format_ is None or "*" in self.path:
            raise ValueError(f"a target's path is a folder, or a file that ends in {', '.join(EXTENSIONS)}")
        if compressed and format_ in ("parquet", "excel"):
            raise ValueError(f"{format_.title()} compresses itself, so leave {path.suffix} out of the path")
        if extension_of(path.name) in ARCHIVES or (path.suffix.lower() in PACKINGS and not compressed):
            raise ValueError("a target is compressed only as .gz, .zst or .bz2, and is never an archive")
        for key in self.model_dump(exclude_defaults=True, include=set(_FOR_READING)):
            if getattr(self, key) not in _FOR_READING[key]:
                raise ValueError(f"{key} is for reading, and would change nothing in a target's file. Leave it out")
        return format_

    def place(self, directory: Path, table: str, action: Action) -> str:
        if action == "download":
            return self.path
        path = self.target_path(directory, table)
        return str(path.relative_to(directory) if path.is_relative_to(directory) else path)

    def claim(self, directory: Path, table: str, action: Action) -> str:
        return str(self.target_path(directory, table) if action == "upload" else (directory / self.path).resolve())

    def local_files(self, directory: Path, table: str, action: Action) -> list[Path]:
        return [self.target_path(directory, table)] if action == "upload" else []
