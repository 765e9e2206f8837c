"""Brings a column of the source and its counterpart in the target into one form, whatever types they have."""

import json
from dataclasses import dataclass
from decimal import Context, Decimal

import orjson
import pyarrow as pa
import pyarrow.compute as pc

from openetl_dagster.types.casting import cast_rows
from openetl_dagster.types.columns import INSTANTS, PADDED_NUMBER, as_integers, family, is_number_text, storage
from openetl_dagster.types.text import to_text

_DOCUMENTS = ("json", "list", "nested")
# A number that orjson might round, or that has more than one spelling.
_DOUBTFUL_NUMBER = r"\d[.eE]|\d{18}|-0"
_EXACT = Context(prec=2000)


@dataclass(frozen=True)
class ComparableType:
    # The column's name in the source's rows, with the type that both sides are cast to.
    field: pa.Field
    # Whether the texts are numbers or JSON, which are equal even if they are written differently.
    is_number: bool = False
    is_document: bool = False

    @classmethod
    def of(cls, given: pa.Field, stored: pa.Field | None) -> "ComparableType":
        """Compares in the stored type. Stored text is parsed as the source's type, since its spelling can vary."""
        if stored is None or family(stored.type) == "null":
            stored = given
        kinds = family(given.type), family(stored.type)
        is_document = bool({*kinds} & {*_DOCUMENTS})
        type_ = pa.string() if kinds[1] in ("text", "null") else stored.type
        if kinds[1] == "text" and kinds[0] not in ("text", "null") and not is_document:
            type_ = given.type
        is_number = family(type_) == "text" and (is_number_text(given) or is_number_text(stored))
        return cls(pa.field(given.name, type_), is_number, is_document)

    def values(self, array: pa.Array) -> tuple[pa.Array, pa.Array]:
        """Gives numbers, bytes or text that are equal for equal values, and a mask of the values that do not fit."""
        cast, unfit = cast_rows(array, self.field)
        kind = family(cast.type)
        if kind in (*INSTANTS, "time"):
            return as_integers(storage(cast)), unfit
        if kind == "decimal":
            return storage(cast).view(pa.binary(cast.type.byte_width)).cast(pa.binary()), unfit
        if kind in ("uuid", "binary"):
            return storage(cast).cast(pa.binary()), unfit
        if kind in ("integer", "boolean", "float"):
            return storage(cast).cast(pa.float64()) if kind == "float" else storage(cast), unfit
        return self._normal(to_text(cast)), unfit

    def texts(self, array: pa.Array) -> pa.Array:
        """Gives a key's values as text, which is shown to people and parsed again by a repair."""
        cast, unfit = cast_rows(array, self.field)
        text = self._normal(to_text(cast))
        return pc.if_else(unfit, to_text(array), text) if unfit.true_count else text

    def _normal(self, text: pa.Array) -> pa.Array:
        if self.is_number:
            return pc.replace_substring_regex(text, PADDED_NUMBER, r"\1\2")
        if not self.is_document:
            return text
        encoded = text.dictionary_encode()
        doubtful = pc.match_substring_regex(encoded.dictionary, _DOUBTFUL_NUMBER).to_pylist()
        documents = map(_normal_json, encoded.dictionary.to_pylist(), doubtful)
        return pa.array(documents, pa.string()).take(encoded.indices)


def _normal_json(text: str, has_doubtful_number: bool) -> str:
    """Databases reorder keys, and rewrite whitespace, escapes and numbers."""
    try:
        if has_doubtful_number:
            value = json.loads(text, parse_float=_normal_number, parse_int=_normal_number)
        else:
            value = orjson.loads(text)
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS).decode()
    except (ValueError, TypeError, ArithmeticError, RecursionError):
        return text


def _normal_number(text: str) -> orjson.Fragment:
    number = Decimal(text).normalize(_EXACT) or Decimal(0)
    return orjson.Fragment(format(number, "f" if abs(number.adjusted()) < 100 else "E"))
