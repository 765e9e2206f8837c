"""Feeds a file to Expat, which opens nothing that a document refers to."""

import re
from collections.abc import Iterator
from functools import lru_cache
from xml.parsers import expat

from openetl_dagster.formats.file import MAX_RECORD_SIZE, TOO_LARGE, File

# The file target sets these attributes on the root element: its format version, and the columns that are text.
VERSION, TEXT_COLUMNS = "openetl.version", "openetl.text"
INSTANCE = "http://www.w3.org/2001/XMLSchema-instance"
_SEPARATOR = "\x01"
_CHUNK_BYTES = 1 << 18
_MAX_ENTITY = 1000
_ESCAPE = re.compile("_x([0-9A-F]{4}|0[0-9A-F]{5}|10[0-9A-F]{4})_")


def escape_name(name: str) -> str:
    """As SQL/XML does: `unit price` is `unit_x0020_price`."""
    unfit = r"^[^A-Za-z_À-ÖØ-öø-ÿ]|[^A-Za-z0-9_.À-ÖØ-öø-ÿ-]|_(?=x[0-9A-F]{4})"
    return re.sub(unfit, lambda char: f"_x{ord(char[0]):0{4 if char[0] <= chr(0xFFFF) else 6}X}_", name)


def unescape_name(name: str) -> str:
    return _ESCAPE.sub(lambda code: chr(int(code[1], 16)).encode(errors="replace").decode(), name)


@lru_cache(4096)
def split_name(name: str) -> tuple[str, str, str]:
    """Namespace, local name and prefix."""
    namespace, local, prefix, *_ = [*name.split(_SEPARATOR), ""] if _SEPARATOR in name else ["", name, ""]
    return namespace, unescape_name(local), prefix


def new_parser(file: File, encoding: str | None) -> expat.XMLParserType:
    parser = expat.ParserCreate(encoding, _SEPARATOR)
    parser.buffer_text = parser.namespace_prefixes = True

    def declared(name: str, is_parameter: bool, value: str | None, *_: object) -> None:
        if value is None or is_parameter or len(value) > _MAX_ENTITY or re.search("&(?!#)|<", value):
            unknown(name, is_parameter)

    def unknown(name: str, is_parameter: bool) -> None:
        raise file.error(
            f'entity "{name}" is not read: only those that the file itself defines as short, plain text are. '
            "Export the file with its entities expanded.",
            parser.CurrentLineNumber,
        )

    parser.EntityDeclHandler, parser.SkippedEntityHandler = declared, unknown
    return parser


def feed(file: File, parser: expat.XMLParserType) -> Iterator[None]:
    """Parse the file, and yield after each chunk. An empty file has no elements."""
    fed = 0
    with file.open() as stream:
        # Expat starts an unfinished token afresh with each chunk, so chunks grow with the token.
        while (data := stream.read(max(_CHUNK_BYTES, fed - parser.CurrentByteIndex))) or fed:
            if not fed and (start := data.lstrip()).startswith(b"<?xml"):
                # Templates often leave empty lines above the declaration, where XML allows none.
                data = start.replace(b"?>", b"?>" + b"\n" * data.count(b"\n", 0, len(data) - len(start)), 1)
            try:
                parser.Parse(data, not data)
            except expat.ExpatError as error:
                reason = f"at character {error.offset + 1}: {expat.ErrorString(error.code)}. Fix it, or set encoding"
                problem = f"this is not valid XML {reason}." if data else "the file is cut short. Get a new copy."
                raise file.error(problem, error.lineno) from None
            except (LookupError, ValueError):
                raise file.error("XML cannot be read in this encoding. Save the file as UTF-8.", 1) from None
            yield
            if not data:
                return
            if (fed := fed + len(data)) - parser.CurrentByteIndex > MAX_RECORD_SIZE:
                raise file.error(TOO_LARGE, parser.CurrentLineNumber)
