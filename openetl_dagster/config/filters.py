"""Row filters and sort keys."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from openetl_dagster.config.base import Model, Name

Operator = Literal[
    "=", "!=", "<>", "<", ">", "<=", ">=", "LIKE", "ILIKE", "NOT LIKE", "NOT ILIKE",
    "IN", "NOT IN", "IS NULL", "IS NOT NULL", "BETWEEN", "NOT BETWEEN",
]  # fmt: skip

# Other spellings, the original OpenETL's among them. An underscore counts as a space.
_SPELLINGS: dict[str, Operator] = {
    "EQUALS": "=", "NOT EQUAL": "!=", "NOT EQUALS": "!=",
    "GREATER THAN": ">", "GREATER EQUAL": ">=", "LESS THAN": "<", "LESS EQUAL": "<=",
}  # fmt: skip
# These operators ignore letter case, as they do in the APIs that have them.
_SEARCHES: dict[str, tuple[Operator, str]] = {
    "CONTAINS": ("ILIKE", "%{}%"),
    "NOT CONTAINS": ("NOT ILIKE", "%{}%"),
    "STARTS WITH": ("ILIKE", "{}%"),
    "ENDS WITH": ("ILIKE", "%{}"),
}

_upper = BeforeValidator(lambda value: " ".join(value.upper().split()) if isinstance(value, str) else value)
_lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class Condition(Model):
    field: Name = Field(description="The column to test.")
    operator: Operator = Field(description="How to test it.")
    value: Any = Field(None, description="One value; a list for `IN`; two values for `BETWEEN`; none for `IS NULL`.")

    @property
    def values(self) -> list[Any]:
        return list(self.value) if isinstance(self.value, list | tuple) else [self.value]

    @model_validator(mode="before")
    @classmethod
    def _in_our_spelling(cls, data: Any) -> Any:
        if not isinstance(data, dict) or not isinstance(data.get("operator"), str):
            return data
        name, value = " ".join(data["operator"].upper().replace("_", " ").split()), data.get("value")
        if name not in _SEARCHES:
            return data | {"operator": _SPELLINGS.get(name, name)}
        if value is None or isinstance(value, list | tuple | dict):
            raise ValueError(f"{data['operator']} needs one text as its value")
        operator, pattern = _SEARCHES[name]
        return data | {"operator": operator, "value": pattern.format(re.sub(r"[\\%_]", r"\\\g<0>", str(value)))}

    @model_validator(mode="after")
    def _value_fits_operator(self) -> Self:
        operator, is_list = self.operator.removeprefix("NOT "), isinstance(self.value, list | tuple)
        if operator.endswith("NULL"):
            if self.value not in (None, ""):
                raise ValueError(f"{self.operator} takes no value")
            return self
        if any(value is None for value in self.values):
            raise ValueError(f"{self.operator} needs a value, and null matches nothing; use IS NULL to find nulls")
        if operator == "IN" and not is_list:
            raise ValueError(f"{self.operator} takes a list of values")
        if operator == "BETWEEN" and len(self.values) != 2:
            raise ValueError(f"{self.operator} takes a list of two values")
        if (is_list and operator not in ("IN", "BETWEEN")) or any(isinstance(v, list | dict) for v in self.values):
            raise ValueError(f"{self.operator} compares with plain values, not with a list or mapping")
        if any(re.search("[\0\ud800-\udfff]", str(value)) for value in self.values):
            raise ValueError("a filter value cannot hold a NUL character, or half of a surrogate pair")
        if operator.endswith("LIKE") and re.sub(r"(?s)\\.", "", str(self.value)).endswith("\\"):
            raise ValueError("a pattern cannot end in a lone backslash; write two to match one")
        return self


class Group(Model):
    op: Annotated[Literal["AND", "OR"], _upper] = Field("AND", description="How the filters combine.")
    filters: tuple["Filter", ...] = Field(min_length=1, description="Conditions and further groups.")


def _filter_kind(value: Any) -> str:
    is_group = isinstance(value, Group) or (isinstance(value, dict) and ("filters" in value or "op" in value))
    return "<group>" if is_group and not (isinstance(value, dict) and "field" in value) else "<condition>"


_ConditionOrGroup = Annotated[Condition, Tag("<condition>")] | Annotated[Group, Tag("<group>")]
Filter = Annotated[_ConditionOrGroup, Discriminator(_filter_kind)]


class SortKey(Model):
    field: Name = Field(description="The column to sort by.")
    type: Annotated[Literal["asc", "desc"], _lower] = Field("asc", description="The direction. Nulls come last.")


def all_of(*filters: Filter | None) -> Filter | None:
    present = tuple(one for one in filters if one is not None)
    return Group(op="AND", filters=present) if len(present) > 1 else next(iter(present), None)


def any_of(*filters: Filter | None) -> Filter | None:
    present = tuple(one for one in filters if one is not None)
    return Group(op="OR", filters=present) if len(present) > 1 else next(iter(present), None)


def conditions(root: Filter | None) -> Iterator[Condition]:
    if isinstance(root, Group):
        for child in root.filters:
            yield from conditions(child)
    elif root is not None:
        yield root


def rename_fields(root: Filter, names: Mapping[str, str]) -> Filter:
    if isinstance(root, Group):
        return root.model_copy(update={"filters": tuple(rename_fields(child, names) for child in root.filters)})
    return root.model_copy(update={"field": names[root.field]})


_OPPOSITES: dict[str, Operator] = {
    "=": "!=", "!=": "=", "<>": "=", "<": ">=", ">=": "<", ">": "<=", "<=": ">",
    "IS NULL": "IS NOT NULL", "IS NOT NULL": "IS NULL",
    "LIKE": "NOT LIKE", "ILIKE": "NOT ILIKE", "IN": "NOT IN", "BETWEEN": "NOT BETWEEN",
    "NOT LIKE": "LIKE", "NOT ILIKE": "ILIKE", "NOT IN": "IN", "NOT BETWEEN": "BETWEEN",
}  # fmt: skip


def complement(root: Filter) -> Filter:
    """Matches exactly the rows that `root` does not, including rows with nulls."""
    if isinstance(root, Group):
        return Group(op="OR" if root.op == "AND" else "AND", filters=tuple(map(complement, root.filters)))
    opposite = root.model_copy(update={"operator": _OPPOSITES[root.operator]})
    if root.operator.endswith("NULL") or not root.values:
        return opposite
    return Group(op="OR", filters=(opposite, Condition(field=root.field, operator="IS NULL")))
