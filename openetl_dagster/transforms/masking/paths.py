"""Follows a dotted path into a column, and replaces what stands at its end."""

import json
import re

import orjson
import pyarrow as pa

from openetl_dagster.config.problems import suggest
from openetl_dagster.transforms.masking.masks import Hide
from openetl_dagster.transforms.masking.matching import Path, enter
from openetl_dagster.types.columns import bare_name, family, storage, with_values
from openetl_dagster.types.text import to_text

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)
_SEPARATORS = re.compile(r"[ \t\r\n,:]*")


class NotJsonError(Exception):
    """Unlike the parser's own error, this one does not quote the document."""


class PathMasker:
    """One pass over a column. All keys that match the path are masked. Without `hide`, it only looks for them."""

    def __init__(self, hide: Hide = lambda text: text) -> None:
        self._hide = hide
        self.found = False
        # Whether the path leads into JSON or a map, whose keys depend on the rows, and whether such a value was seen.
        self.open_ended = False
        self.saw_document = False
        # The field names of the column's type, for suggestions. A document's keys may be data, so they are never shown.
        self._names: list[str] = []

    def hint(self, path: Path) -> str:
        return suggest(path.text.rpartition(".")[2], self._names) if self._names else ""

    def masked(self, array: pa.Array, path: Path | None) -> pa.Array:
        """With no path, this value itself is masked."""
        kind, plain = family(array.type), storage(array)
        if path is None:
            self.found = True
            return self._hide(to_text(array))
        if kind == "list":
            return with_values(plain, self.masked(plain.flatten(), path))
        if pa.types.is_struct(plain.type):
            return self._struct(plain, path)
        if kind in ("json", "text") or pa.types.is_map(plain.type):
            self.open_ended = True
            documents = self._documents(to_text(array).to_pylist(), path)
            # A map has one type for all values, so only JSON can hold masked ones beside exact ones.
            return documents if kind == "text" else pa.ExtensionArray.from_storage(pa.json_(), documents)
        self.open_ended |= kind == "null"
        return array

    def _struct(self, array: pa.Array, path: Path) -> pa.Array:
        fields, children = list(array.type), array.flatten()
        matches = {index: rest for index, one in enumerate(fields) for rest in enter(one.name, path)}
        if not matches:
            self._names += array.type.names
            return array
        for index, rest in matches.items():
            children[index] = self.masked(children[index], rest)
            fields[index] = pa.field(fields[index].name, children[index].type)
        # Under a NULL struct, `flatten` gives NULL also for a field that forbids it.
        fields = [one.with_nullable(True) for one in fields]
        return pa.StructArray.from_arrays(children, fields=fields, mask=array.is_null())

    def _documents(self, documents: list[str | None], path: Path) -> pa.Array:
        """Splices the masked values into the text, so that every other character stays as it is."""
        spans = [self._spans(text, path) if text and text.strip() not in ("", "null") else [] for text in documents]
        values = [value for found in spans for _, _, value in found]
        hidden = iter(self._hide(pa.array(values, pa.string())).to_pylist())
        results = []
        for text, found in zip(documents, spans, strict=True):
            if text and found:
                pieces, done = [], 0
                for start, end, _ in found:
                    pieces += [text[done:start], orjson.dumps(next(hidden)).decode()]
                    done = end
                text = "".join([*pieces, text[done:]])
            results.append(text)
        return pa.array(results, pa.string())

    def _spans(self, text: str, path: Path) -> list[tuple[int, int, str | None]]:
        self.saw_document = True
        spans: list[tuple[int, int, str | None]] = []
        try:
            _DECODER.decode(text)
            _scan(text, _skip(text, 0), path, spans)
        except (ValueError, RecursionError):
            raise NotJsonError from None
        self.found |= bool(spans)
        return spans


def _scan(text: str, start: int, path: Path | None, spans: list[tuple[int, int, str | None]]) -> int:
    """Adds the span and text of each value at `path`. Returns the end of the JSON value that begins at `start`."""
    opener = text[start]
    if path is None or opener not in "[{":
        value, end = _DECODER.raw_decode(text, start)
        if path is None or (opener == '"' and _embeds(value, path)):
            spans.append((start, end, value if opener in '"n' else text[start:end]))
        return end
    at = _skip(text, start + 1)
    while text[at] not in "]}":
        rests: tuple[Path | None, ...] = (path,)
        if opener == "{":
            key, at = _DECODER.raw_decode(text, at)
            at, rests = _skip(text, at), enter(key, path)
        at = _skip(text, _scan(text, at, rests[0], spans) if rests else _DECODER.raw_decode(text, at)[1])
    return at + 1


def _embeds(value: str, path: Path) -> bool:
    """Whether a string holds a JSON document that may have the field. Such a string is masked whole."""
    return value.lstrip().startswith(("{", "[")) and bare_name(path.text.rpartition(".")[2]) in bare_name(value)


def _skip(text: str, at: int) -> int:
    found = _SEPARATORS.match(text, at)
    assert found
    return found.end()
