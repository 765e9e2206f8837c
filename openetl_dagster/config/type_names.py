"""The names by which users declare a column's type."""

import re
from typing import Annotated

from pydantic import AfterValidator

from openetl_dagster.config.problems import suggest

TYPE_NAMES = (
    "text", "integer", "float", "boolean", "date", "time", "timestamp", "timestamptz", "timestamp_ns",
    "timestamptz_ns", "interval", "uuid", "json", "binary",
)  # fmt: skip
DECIMAL_TYPE = re.compile(r"(?:decimal|numeric)\((\d{1,2}),(\d{1,2})\)")
_ALIASES = {
    "string": "text",
    "int": "integer",
    "bigint": "integer",
    "double": "float",
    "bool": "boolean",
    "datetime": "timestamp",
}


def canonical_type_name(text: str) -> str:
    name = text.lower().replace(" ", "")
    name = _ALIASES.get(name, name)
    if name.startswith(("decimal", "numeric")):
        if not (size := DECIMAL_TYPE.fullmatch(name)) or not max(int(size[2]), 1) <= int(size[1]) <= 76:
            raise ValueError('expected a precision of up to 76 and a scale, in quotes: "decimal(12,2)"')
    elif name not in TYPE_NAMES:
        raise ValueError(f'there is no type "{text}". {suggest(name, [*TYPE_NAMES, "decimal(12,2)"])}')
    return name


TypeName = Annotated[str, AfterValidator(canonical_type_name)]
