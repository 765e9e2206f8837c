"""SQL that says what kind of value a row has in a column, from which the column's type is inferred."""

import pyarrow as pa

from openetl_dagster.types.columns import family, is_number_text

_EXACT_IN_FLOAT = 2**53
# A REAL holds every decimal of up to this many digits without loss.
EXACT_DIGITS = 15
_DIGIT, _HEX = "[0-9]", "[0-9a-f]"


def kind_of(value: str, field: pa.Field) -> str:
    """SQL for a value's storage class, then a space, then what `values.meaning` says about it."""
    kind = "number" if is_number_text(field) else family(field.type)
    short = f"{value} BETWEEN -{_EXACT_IN_FLOAT} AND {_EXACT_IN_FLOAT}"
    stored_as = f"CASE typeof({value}) WHEN 'integer' THEN iif({short}, 'integer', 'long') ELSE typeof({value}) END"
    if kind in ("null", "integer", "float", "text", "binary"):
        return stored_as
    sizes = f", {field.type.precision - field.type.scale}, {field.type.scale}" if kind == "decimal" else ""
    meaning = f"openetl_meaning({value}, '{kind}'{sizes})"
    if kind == "boolean":
        meaning = f"iif({value} IN (0, 1), 'boolean', '')"
    # The plus sign keeps SQLite from converting what the value is compared with.
    usual = usual_spellings(f"(+{value} COLLATE BINARY)", field)
    tests = "".join(f" WHEN {test} THEN '{found}'" for found, test in usual.items())
    return f"CASE WHEN {value} IS NULL THEN 'null'{tests} ELSE {stored_as} || ' ' || {meaning} END"


def usual_spellings(value: str, field: pa.Field) -> dict[str, str]:
    """By kind, a test that most such values pass, and no others. It saves calling Python for each of them."""
    # Text functions stop at a NUL character.
    is_text = f"typeof({value}) = 'text' AND NOT instr({value}, char(0))"
    match family(field.type):
        case "decimal":
            return _decimals(value, field.type.precision - field.type.scale, field.type.scale)
        case "date":
            return {"text date": _is_real_time(value, "date")}
        case "timestamp" | "timestamptz":
            seconds = _is_real_time(f"replace(substr({value}, 1, 19), 'T', ' ')", "datetime")

            def ends_in(*zones: str) -> str:
                endings = (fraction + zone for zone in zones for fraction in (f".{_DIGIT * 6}", "", f".{_DIGIT * 3}"))
                is_usual = " OR ".join(f"substr({value}, 20) GLOB '{ending}'" for ending in endings)
                return f"({is_usual}) AND {is_text} AND {seconds}"

            found = {"text timestamp": ends_in(""), "text timestamptz": ends_in("+00:00", "Z")}
            return dict(sorted(found.items(), reverse=bool(field.type.tz)))
        case "uuid":
            pattern = "-".join(_HEX * size for size in (8, 4, 4, 4, 12))
            return {"text uuid": f"{is_text} AND {value} GLOB '{pattern}'"}
    return {}


def _is_real_time(text: str, function: str) -> str:
    # The modifier turns 31 February into March. Old versions get the leap days of early centuries wrong.
    return f"{text} = {function}({text}, '+0 days') AND {text} > '1000'"


def _decimals(value: str, whole: int, scale: int) -> dict[str, str]:
    point = f".{_DIGIT * scale}" if scale else ""
    fraction, size = f"substr({value}, -{scale + 1})" if scale else "''", whole + scale + bool(scale)
    spelled = f"{value} = CAST({value} AS INTEGER) || {fraction} AND {fraction} GLOB '{point}'"
    tests = {"text decimal": f"typeof({value}) = 'text' AND length({value}) <= {size} AND {spelled}"}
    if scale <= EXACT_DIGITS:
        most, unit = 10 ** min(whole, EXACT_DIGITS - scale), 10**scale
        fits = f"{value} > -{most} AND {value} < {most}"
        # Dividing two whole numbers gives the REAL that is nearest to the decimal.
        tests["real decimal"] = f"typeof({value}) = 'real' AND {fits} AND round({value} * {unit}) / {unit} = {value}"
        tests["integer decimal"] = f"typeof({value}) = 'integer' AND {fits}"
    return tests
