"""Fits incoming columns to a table: which to add, which to widen, and what each is stored as."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pyarrow as pa

from openetl_dagster.core.errors import AdapterError, ErrorCode
from openetl_dagster.core.state import BOOKKEEPING
from openetl_dagster.core.target import Load
from openetl_dagster.core.types import Native, column, family, find_column, is_number_text, native_of, type_name

_UNITS = ["s", "ms", "us", "ns"]
_INTEGER_DIGITS = {8: 3, 16: 5, 32: 10, 64: 19}


@dataclass
class ColumnPlan:
    # One for each incoming column, in its order, named and typed as the table will hold it.
    fields: list[pa.Field] = field(default_factory=list)
    added: list[pa.Field] = field(default_factory=list)
    widened: list[pa.Field] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)


def plan_columns(
    load: Load,
    existing: pa.Schema | None,
    stored: Callable[[pa.Field], pa.Field],
    is_blank: Callable[[str], bool] = lambda name: False,
) -> ColumnPlan:
    """`stored` gives the name and type under which this target would hold a column.

    `is_blank` tells whether a column of the table holds only NULL.
    """
    plan = ColumnPlan()
    wanted = [stored(incoming) for incoming in load.schema]
    if existing is None:
        return ColumnPlan(wanted)
    unclaimed = set(existing.names) - {new.name for new in wanted}
    for incoming, new in zip(load.schema, wanted, strict=True):
        name = new.name if new.name in existing.names else find_column(unclaimed, new.name)
        if name is None:
            plan.fields.append(new)
            plan.added.append(new)
            if new.name != load.end_column:
                plan.changes.append(f'column "{new.name}" ({type_name(new)}) is new')
            continue
        unclaimed.discard(name)
        have = existing.field(name)
        if type_name(have) == type_name(new):
            # The same type can travel in two forms, such as an array or its text.
            plan.fields.append(have.with_type(new.type))
        elif _may_stand_in(load, have, incoming) and is_blank(name):
            plan.fields.append(new.with_name(name))
            plan.widened.append(plan.fields[-1])
            plan.changes.append(f'column "{name}" has held only NULL, and becomes {type_name(new)}')
        elif (
            load.owned
            and family(incoming.type) != "null"
            and (wider := _rezoned(load, have, incoming) or _wider(have, new, incoming)) is not None
        ):
            plan.fields.append(stored(wider.with_name(name)))
            respelled = family(plan.fields[-1].type) == "text" and family(have.type) not in ("text", "integer", "uuid")
            if (
                respelled
                and incoming.name in (*load.identity, *(load.keys if load.mode == "upsert" else ()))
                and not load.rebuilds
            ):
                raise AdapterError(
                    f'Column "{name}" tells rows apart and is now text, in which its old values may be spelled in '
                    f"another way. {'Choose a new table' if load.end_column else 'Run with --full-refresh'}.",
                    ErrorCode.VALIDATION_FAILED,
                )
            plan.widened.append(plan.fields[-1])
            plan.changes.append(f'column "{name}" widens from {type_name(have)} to {type_name(plan.fields[-1])}')
        else:
            plan.fields.append(have)
    gone = [f'column "{name}" is gone' for name in sorted(unclaimed) if load.owned and not name.startswith(BOOKKEEPING)]
    if load.frozen and (plan.changes or gone):
        raise frozen_error([*plan.changes, *gone])
    return plan


def frozen_error(changes: list[str]) -> AdapterError:
    return AdapterError(
        f"The source changed and schema_changes is freeze: {'; '.join(changes)}. "
        "Change the target table to match, or set schema_changes: evolve.",
        ErrorCode.VALIDATION_FAILED,
    )


def _may_stand_in(load: Load, have: pa.Field, incoming: pa.Field) -> bool:
    """A column that has no value to take its type from is made as text."""
    is_text = family(have.type) == "text" and not is_number_text(have)
    return load.owned and not load.frozen and is_text and family(incoming.type) not in ("null", "text")


def _rezoned(load: Load, have: pa.Field, incoming: pa.Field) -> pa.Field | None:
    """No zone is guessed for old rows, but where they all go the column can follow the source."""
    kinds = {family(have.type), family(incoming.type)}
    return incoming if load.rebuilds and kinds in ({"timestamptz", "timestamp"}, {"timestamptz", "date"}) else None


def _wider(have: pa.Field, new: pa.Field, incoming: pa.Field) -> pa.Field | None:
    """A column that holds the values of both, or None where `have` is the one to keep."""
    text = pa.field("", pa.string())
    old, fresh = native_of(have) or Native("", ""), native_of(new) or Native("", "")
    numbers = ("integer", "decimal", "float")
    if is_number_text(have):
        return None if is_number_text(new) or family(new.type) in numbers else text
    if is_number_text(new) and family(have.type) in numbers:
        return incoming
    if family(have.type) == "text":
        if old.text == "plain" and old.limit is None:
            return None
        if family(new.type) == "text" and old.limit and fresh.limit:
            return incoming if fresh.limit > old.limit else None
        return text
    type_ = common_type(have.type, new.type)
    if type_ is None:
        return column("", pa.string(), Native("", "number", "number"))
    if type_ == have.type and (old.limit is None or (fresh.limit is not None and fresh.limit <= old.limit)):
        return None
    return incoming if type_ == new.type else pa.field("", type_)


def common_type(have: pa.DataType, new: pa.DataType) -> pa.DataType | None:
    """None stands for a number of any size."""
    kinds = {family(have), family(new)}
    if have == new or (family(have) == "json" and family(new) != "text") or family(have) == "text":
        return have
    if kinds <= {"integer", "decimal"}:
        if kinds == {"integer"} and pa.types.is_signed_integer(have) == pa.types.is_signed_integer(new):
            return max(have, new, key=lambda type_: type_.bit_width)
        whole, scale = (max(pair) for pair in zip(_digits(have), _digits(new), strict=True))
        return pa.decimal128(whole + scale, scale) if whole + scale <= 38 else None
    if kinds == {"float"}:
        return max(have, new, key=lambda type_: type_.bit_width)
    if kinds <= {"integer", "decimal", "float"}:
        exact = new if family(have) == "float" else have
        # A double names every number of up to 15 digits. A longer one is checked as it arrives.
        return pa.float64() if sum(_digits(exact)) <= 15 or exact is new else None
    if "timestamptz" in kinds and kinds & {"date", "timestamp"}:
        # No zone is guessed, so the values are refused by name.
        return have
    if kinds <= {"date", "timestamp"} or kinds in ({"timestamptz"}, {"time"}):
        return max(have, new, key=lambda type_: _UNITS.index(type_.unit) if hasattr(type_, "unit") else -1)
    if kinds == {"list"}:
        return pa.list_(common_type(have.value_type, new.value_type) or pa.string())
    if pa.types.is_struct(have) and pa.types.is_struct(new):
        members = {child.name: child.type for child in have}
        for child in new:
            members[child.name] = common_type(members.get(child.name, child.type), child.type) or pa.string()
        return pa.struct(members.items())
    return pa.json_() if kinds <= {"list", "nested", "json"} else pa.string()


def _digits(type_: pa.DataType) -> tuple[int, int]:
    """Before and after the point."""
    if family(type_) == "decimal":
        return type_.precision - type_.scale, type_.scale
    return _INTEGER_DIGITS[type_.bit_width] + pa.types.is_uint64(type_), 0
