"""The built-in transformations, bound directly."""

import json
import random
import re
import uuid
from collections import namedtuple
from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest
from ruamel.yaml import YAML

from openetl_dagster.transforms.registry import TRANSFORMS, find_transform
from openetl_dagster.transforms.values import patterns
from openetl_dagster.types.columns import Native, column, family
from openetl_dagster.types.errors import AdapterError
from openetl_dagster.types.records import to_batch

PAGE = (Path(__file__).parents[2] / "docs" / "transformations.md").read_text("utf-8")
EXAMPLES = [YAML(typ="safe").load(text) for text in re.findall(r"```yaml example\n(.*?)```", PAGE, re.DOTALL)]
BAD = "a bad row"
Result = namedtuple("Result", "step table rows failed")


def run(name, options, data, size=2):
    """Feeds the step slices of the data. `failed` gives the reason by row number."""
    batch = data if isinstance(data, pa.RecordBatch) else pa.record_batch(data)
    batches = [batch.slice(0, 0), *(batch.slice(start, size) for start in range(0, len(batch), size))]
    step = find_transform(name).model_validate(options).bind(batch.schema, lambda: iter(batches))
    outputs, failed, seen = [], {}, 0
    for part in batches:
        applied = step.apply(part)
        applied.batch.validate(full=True)
        assert applied.batch.schema.equals(step.schema, check_metadata=True)
        for failure in applied.failures:
            assert len(failure.rows) == len(part) == len(applied.batch) and not failure.rows.null_count
            failed |= {seen + n: failure.reason for n, bad in enumerate(failure.rows.to_pylist()) if bad}
        outputs.append(applied.batch)
        seen += len(part)
    table = pa.Table.from_batches(outputs, step.schema)
    return Result(step, table, lambda: plain_rows(table), failed)


def plain_rows(table):
    parsed = {field.name for field in table.schema if family(field.type) == "json"}
    return [{k: json.loads(v) if k in parsed and v else v for k, v in row.items()} for row in table.to_pylist()]


def values(name, array, size=2, **options):
    result = run(name, {"field": "x", "to": "y", **options}, {"x": array}, size)
    return [BAD if n in result.failed else row["y"] for n, row in enumerate(result.rows())]


def json_column(*texts):
    return pa.array(texts, pa.json_())


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example["step"]["type"])
def test_the_documented_example_holds(example):
    rows = run(example["step"]["type"], example["step"]["options"], to_batch(example["input"]), size=1).rows()
    assert [list(row.items()) for row in rows] == [list(row.items()) for row in example["output"]]


def test_every_step_has_an_example():
    assert [example["step"]["type"] for example in EXAMPLES] == list(TRANSFORMS)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example["step"]["type"])
def test_other_columns_pass_untouched_and_lineage_names_the_rest(example):
    name, options = example["step"]["type"], example["step"]["options"]
    batch = to_batch(example["input"])
    other = column("other", pa.uuid(), Native("postgresql", "uuid"))
    batch = batch.append_column(other, pa.array([uuid.UUID(int=7).bytes] * len(batch), pa.uuid()))
    result = run(name, options, batch, size=10)
    for field in result.step.schema:
        if field.name in result.step.lineage:
            assert {*result.step.lineage[field.name]} <= {*batch.schema.names} - {"other"}
            continue
        assert field.equals(batch.schema.field(field.name), check_metadata=True)
        if name not in ("explode", "filter", "deduplicate") and field.type != pa.null():
            assert result.table[field.name].chunks[-1].buffers()[-1].address == batch[field.name].buffers()[-1].address
    assert (result.step.multiplies, result.step.sequential) == (name == "explode", name == "deduplicate")


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example["step"]["type"])
def test_an_unknown_column_gives_the_nearest_name(example):
    batch = to_batch(example["input"])
    batch = batch.rename_columns([name + "s" for name in batch.schema.names])
    with pytest.raises(AdapterError, match=r'there is no column "(\w+)". Did you mean "\1s"'):
        run(example["step"]["type"], example["step"]["options"], batch)


def test_names():
    assert find_transform("rename_key") is find_transform("renameKey")
    with pytest.raises(ValueError, match='Did you mean "uppercase"'):
        find_transform("upercase")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("concat", {"properties": [], "to": "y"}, "at least 1"),
        ("addPrefix", {"field": "x", "prefix": ""}, "at least 1"),
        ("replace", {"field": "x", "search": "a"}, "required"),
        ("replace", {"field": "x", "search": ".", "replace": "-"}, "literal: true"),
        ("replace", {"field": "x", "search": "(", "replace": ""}, "not a valid regular.*literal: true"),
        ("replace", {"field": "x", "search": r"a\Z", "replace": ""}, "no meaning"),
        ("replace", {"field": "x", "search": "(?<a>b)", "replace": "$<c>"}, "names no group"),
        ("extract", {"field": "x", "to": "y", "start": 1}, "both start and end"),
        ("extract", {"field": "x", "to": "y", "pattern": "a", "start": 1, "end": 2}, "either pattern"),
        ("cast", {"field": "x", "type": "date", "timezone": "Europe/Olso"}, "Europe/Oslo"),
        ("cast", {"field": "x", "type": "integer", "format": "%Y"}, "format is for"),
        ("filter", {"field": "x", "operator": "IN", "value": 1}, "takes a list"),
    ],
)
def test_bad_options_are_refused_before_any_row(name, options, message):
    with pytest.raises(ValueError, match=message):
        find_transform(name).model_validate(options)


def test_a_rewritten_column_loses_its_native_type_and_a_renamed_one_keeps_it():
    code = column("code", pa.string(), Native("postgresql", "varchar(3)", limit=3))
    batch = pa.record_batch([["abc"], [1]], pa.schema([code, ("id", pa.int64())]))
    prefixed = run("addPrefix", {"field": "CODE", "prefix": "x"}, batch).step
    assert (prefixed.schema.names, prefixed.schema[0].metadata, prefixed.copies) == (["code", "id"], None, {})
    renamed = run("renameKey", {"from": "code", "to": "sku"}, batch).step
    assert (renamed.schema.names, renamed.schema[0].metadata) == (["sku", "id"], code.metadata)
    assert (renamed.copies, renamed.lineage) == ({"sku": "code"}, {"sku": ("code",)})
    with pytest.raises(AdapterError, match='the column "id" and "code" would both'):
        run("renameKey", {"from": "code", "to": "id"}, batch)


@pytest.mark.parametrize("type_", [pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string())], ids=str)
def test_text_steps_agree_with_python(type_):
    rng = random.Random(4)
    texts = [
        None if rng.random() < 0.1 else "".join(rng.choices("ab1 ,.\tßΣİé😀", k=rng.randrange(7))) for _ in range(600)
    ]
    cases = [
        ("uppercase", {}, str.upper),
        ("lowercase", {}, str.lower),
        ("trim", {}, str.strip),
        ("addPrefix", {"prefix": "$1\\é"}, lambda text: "$1\\é" + text),
        ("addSuffix", {"suffix": "%s'"}, lambda text: text + "%s'"),
        ("split", {"delimiter": "."}, lambda text: text.split(".")),
        ("replace", {"search": ".", "replace": "$&\\1", "literal": True}, lambda text: text.replace(".", "$&\\1")),
        ("replace", {"search": "^.|(a)b*", "replace": "<$1\\>"}, lambda text: re.sub("^.|(a)b*", r"<\1\\>", text)),
        ("extract", {"pattern": "a(b*)"}, lambda text: (m := re.search("a(b*)", text)) and (m[1] or m[0])),
        *(
            ("extract", {"start": start, "end": end}, lambda text, start=start, end=end: text[start:end])
            for start in (-9, -2, 0, 2)
            for end in (-9, -1, 0, 1, 9)
        ),
    ]
    for name, options, reference in cases:
        expected = [None if text is None else reference(text) for text in texts]
        assert values(name, pa.array(texts).cast(type_), 3 if "case" in name else 250, **options) == expected, options


def test_concat_keeps_zero_and_false():
    data = {"a": ["x", "", None, "", None], "b": [0, 1, None, None, 2], "c": [False, None, None, None, True]}
    result = run("concat", {"properties": ["a", "b", "c"], "to": "y", "glue": "-"}, data)
    assert result.table["y"].to_pylist() == ["x-0-false", "1", None, "", "2-true"]


def test_text_steps_read_plain_json_values_and_refuse_nested_ones():
    array = json_column('"a\\u00e9"', "null", "1.50", '{"a": 1}', None)
    assert values("uppercase", array) == ["AÉ", None, "1.50", BAD, None]
    assert run("uppercase", {"field": "x"}, {"x": array}).table["x"][3].as_py() == '{"a": 1}'
    assert values("split", array, delimiter=".") == [["aé"], None, ["1", "50"], BAD, None]
    with pytest.raises(AdapterError, match="needs plain values"):
        values("trim", [["a"]])


@pytest.mark.parametrize(
    ("search", "replace", "text", "expected"),
    [
        (r"(?<d>\d)", "$<d>$$$&$2$10", "a1٣", "a1$1$210٣"),
        (r"\s+", "_", "a\xa0 b", "a_b"),
        (r"[^\S\n]", "_", "a\xa0\nb", "a_\nb"),
        (r"\W", "", "é_a-", "_a"),
        (r"[\w-.]+", "x", "a-b.c d", "x x"),
        (r"a.", "x", "a\ra\nab", "a\ra\nx"),
        (r"(?<=a)b$", "x", "ab\n", "ab\n"),
        (r"(?<=a)\b", "|", "aé ab", "a|é ab"),
        (r"\B(?=(\d{3})+(?!\d))", ",", "1234567", "1,234,567"),
        (r"(.)\1", "$1", "aabbc", "abc"),
        (r"(a)?\1b", "x", "b", "x"),
        ("a*", "-", "baac", "-b--c-"),
        ("a*?", "-", "aa", "-a-a-"),
        ("b", "[$`|$']", "abc", "a[a|c]c"),
        (r"\u00e9|\ud83d\ude00|\/", "x", "é😀/", "xxx"),
        ("a{,2}[^]", "x", "a{,2}\n", "x"),
        (r"(?i)é\p{L}", "x", "Éß", "x"),
    ],
)
def test_replace_has_javascripts_meaning(search, replace, text, expected):
    assert values("replace", [text, None], search=search, replace=replace) == [expected, None]


@pytest.mark.parametrize("text", ["ab", "Åé😀 Я", "ǅŉ", "aß", "İı", "aΣ", "ΣaΣa", "ᾳ"])
def test_a_change_of_case_is_the_same_whatever_else_the_batch_holds(text):
    assert values("uppercase", [text, None]) == [text.upper(), None]
    assert values("lowercase", [text, None]) == [text.lower(), None]


def test_extract_with_a_lookaround():
    assert values("extract", ["$12", "12", None], pattern=r"(?<=\$)\d+") == ["12", None, None]


def test_a_runaway_pattern_stops_the_run(monkeypatch):
    monkeypatch.setattr(patterns, "SECONDS_A_VALUE", 0.05)
    with pytest.raises(AdapterError, match="took more than"):
        values("replace", ["a" * 80 + "!"], search=r"(?=a)(a|aa)+\1$", replace="")


def test_to_number_reads_only_whole_numbers():
    bad = ["abc", "$5", "12px", "true", "1,234", "1,5", "1.234,5", "0x10", "NaN", "-", ".", "1e", "1e999", "1 2", "--1"]
    good = {"1,234.5": 1234.5, "1,234,567": 1234567, "+.5": 0.5, "1e3": 1000, "007": 7, "1 000": 1000, " ": None}
    assert values("toNumber", [*bad, *good, None]) == [BAD] * len(bad) + [*good.values(), None]
    assert "decimal_separator" in run("toNumber", {"field": "x"}, {"x": ["1,234"]}).failed[0]
    assert values("toNumber", ["1,234"], decimal_separator=".") == [1234]
    assert values("toNumber", ["1.234,5", "1,234", "1.5"], decimal_separator=",") == [1234.5, 1.234, BAD]
    assert values("toNumber", json_column('"5"', "6", "null", "[7]")) == [5, 6, None, BAD]


@pytest.mark.parametrize(
    ("texts", "type_"),
    [
        (["1", "abc", "9007199254740993"], pa.int64()),
        (["1", "2", "0.30000000000000004", "1e300"], pa.float64()),
        (["9007199254740993", "1", "0.5"], pa.decimal128(38, 1)),
        (["1", "2", "9223372036854775808"], pa.decimal128(38, 0)),
        (["9" * 50, "0.25"], pa.decimal256(76, 2)),
    ],
)
def test_to_number_takes_its_type_from_all_rows(texts, type_):
    assert run("toNumber", {"field": "x"}, {"x": texts}).step.schema[0].type == type_


def test_numbers_are_never_rounded():
    rng = random.Random(4)

    def digits(most):
        return "".join(rng.choices("0019", k=rng.randint(1, most)))

    for _ in range(150):
        whole, scale, exponent = rng.choice([3, 17, 30]), rng.choice([0, 3, 20]), rng.choice(["", "", "e5", "E-7"])
        texts = [rng.choice(["", "-"]) + digits(whole) + ("." + digits(scale) if scale else "") for _ in range(5)]
        texts[-1] += exponent
        numbers = list(map(Decimal, texts))
        assert [Decimal(str(number)) for number in values("toNumber", texts)] == numbers
        fitting = [n if abs(n) < 10**4 and n == round(n, 2) else BAD for n in numbers]
        assert values("cast", texts, type="decimal(6,2)") == fitting
        assert values("cast", texts, type="int") == [n if n == int(n) and abs(n) < 2**63 else BAD for n in numbers]


NOON = datetime(2050, 7, 1, 12)
NOON_IN_OSLO = datetime(2050, 7, 1, 10, tzinfo=UTC)
OSLO = {"timezone": "Europe/Oslo"}


@pytest.mark.parametrize(
    ("array", "options", "expected"),
    [
        (["5", "5.0", "5.5", "0x10", "", None], {"type": "integer"}, [5, 5, BAD, BAD, BAD, None]),
        ([1.0, 1.5], {"type": "integer"}, [1, BAD]),
        (["0.1", "9007199254740993", "-Infinity"], {"type": "float"}, [0.1, BAD, float("-inf")]),
        (["true", "0", "maybe"], {"type": "bool"}, [True, False, BAD]),
        (['{"a": 1}', "{a", "", None], {"type": "json"}, [{"a": 1}, BAD, BAD, None]),
        ([[1], None], {"type": "text"}, ["[1]", None]),
        (pa.nulls(1), {"type": "uuid"}, [None]),
        ([str(uuid.UUID(int=1)), "x"], {"type": "uuid"}, [uuid.UUID(int=1), BAD]),
        (json_column('"2026-03-01"', "null", "{}"), {"type": "date"}, [date(2026, 3, 1), None, BAD]),
        (
            ["1/3/2026", "30/02/2026", "01/03/26", "01/03/2026 x", "31/12/9999"],
            {"type": "date", "format": "%d/%m/%Y"},
            [date(2026, 3, 1), BAD, BAD, BAD, date(9999, 12, 31)],
        ),
        ([20260301], {"type": "date", "format": "%Y%m%d"}, [date(2026, 3, 1)]),
        (["01:30 PM", "x"], {"type": "time", "format": "%I:%M %p"}, [time(13, 30), BAD]),
        (
            ["1.7.2050 12:00:00.5", "1.7.2050 12:00:00.1234567"],
            {"type": "timestamp", "format": "%d.%m.%Y %H:%M:%S.%f"},
            [NOON.replace(microsecond=500000), BAD],
        ),
        (["1.7.2050 12:00 +0200"], {"type": "timestamptz", "format": "%d.%m.%Y %H:%M %z"}, [NOON_IN_OSLO]),
        (["1.7.2050 12:00"], {"type": "timestamptz", "format": "%d.%m.%Y %H:%M", **OSLO}, [NOON_IN_OSLO]),
        (
            [NOON, datetime(2026, 3, 29, 2, 30), datetime(2026, 10, 25, 2, 30), None],
            {"type": "timestamptz", **OSLO},
            [NOON_IN_OSLO, BAD, BAD, None],
        ),
        ([NOON_IN_OSLO], {"type": "timestamp", **OSLO}, [NOON]),
        (
            ["2050-07-01 12:00", "2050-07-01T10:00:00Z", "x"],
            {"type": "timestamptz", **OSLO},
            [*[NOON_IN_OSLO] * 2, BAD],
        ),
        ([NOON], {"type": "date"}, [BAD]),
    ],
)
def test_cast(array, options, expected):
    assert values("cast", array, **options) == expected


def test_cast_keeps_infinity_across_zones():
    ends = pa.array([2**63 - 1, 1 - 2**63])
    result = run("cast", {"field": "x", "type": "timestamptz", **OSLO}, {"x": ends.view(pa.timestamp("us"))})
    assert result.table["x"].combine_chunks().view(pa.int64()) == ends


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        ([NOON], {"type": "timestamptz"}, "needs options.timezone"),
        ([NOON], {"type": "integer"}, "cannot become integer"),
        (["x"], {"type": "timestamp", "format": "%Y-%m-%d %H"}, "options.format"),
    ],
)
def test_a_cast_that_no_row_could_pass_is_refused(array, options, message):
    with pytest.raises(AdapterError, match=message):
        values("cast", array, **options)


ORDERS = [
    {"to": {"city": "Oslo"}, "items": [1, 2]},
    None,
    {"to": None, "items": []},
    {"to": {"city": "Rome"}, "items": [3]},
]
NESTED = [pa.array(ORDERS), json_column(*(order and json.dumps(order) for order in ORDERS))]


@pytest.mark.parametrize("array", NESTED, ids=["struct", "json"])
def test_nested_steps_treat_structs_and_json_alike(array):
    def reach(path):
        return run("renameKey", {"from": path, "to": "y"}, {"x": array}).table["y"].to_pylist()

    assert reach("x.to.city") == ["Oslo", None, None, "Rome"]
    assert reach("x.items.0") == [1, None, None, 3]
    assert reach("x.items.1") == [2, None, None, None]
    flat = run("flatten", {}, {"x": array, "id": [1, 2, 3, 4]})
    assert flat.step.lineage == {"x_to_city": ("x",), "x_items": ("x",)}
    batch = flat.table.combine_chunks().to_batches()[0]
    rows = run("explode", {"field": "x_items"}, batch).rows()
    assert [(row["id"], row["x_to_city"], row["x_items"]) for row in rows] == [
        (1, "Oslo", 1), (1, "Oslo", 2), (2, None, None), (3, None, None), (4, "Rome", 3),
    ]  # fmt: skip
    assert run("explode", {"field": "x_items", "keep_empty": False}, batch).table["id"].to_pylist() == [1, 1, 4]
    assert run("flatten", {"max_depth": 1, "separator": "."}, {"x": array}).rows()[0] == {
        "x.to": {"city": "Oslo"},
        "x.items": [1, 2],
    }
    with pytest.raises(AdapterError, match=r'the key "items" of "x" and the column "x_items" would both'):
        run("flatten", {"field": "x"}, {"x": array, "x_items": [1, 2, 3, 4]})


def test_maps():
    data = {"x": pa.array([[(1, "a")], None, [], [(2, "b"), (1, "c")]], pa.map_(pa.int32(), pa.string()))}
    assert run("flatten", {}, data).table.to_pydict() == {"x_1": ["a", None, None, "c"], "x_2": [None, None, None, "b"]}
    assert run("renameKey", {"from": "x.2", "to": "x"}, data).table.to_pydict() == {"x": [None, None, None, "b"]}
    assert [row["x"] and row["x"]["value"] for row in run("explode", {"field": "x"}, data).rows()] == [
        "a", None, None, "b", "c",
    ]  # fmt: skip


@pytest.mark.parametrize("size", [1, 2, 9])
def test_json_keys_and_types_come_from_all_rows(size):
    array = json_column(
        '{"n": 1, "zip": 123, "any": 1}',
        '{"n": 9007199254740993, "zip": "A1", "any": "1"}',
        '{"any": [1], "late": true}',
        "7",
    )
    assert run("flatten", {"field": "x"}, {"x": array}, size).rows() == [
        {"x": None, "x_n": 1, "x_zip": "123", "x_any": 1, "x_late": None},
        {"x": None, "x_n": 9007199254740993, "x_zip": "A1", "x_any": "1", "x_late": None},
        {"x": None, "x_n": None, "x_zip": None, "x_any": [1], "x_late": True},
        {"x": 7, "x_n": None, "x_zip": None, "x_any": None, "x_late": None},
    ]


def test_flatten_refuses_keys_without_end():
    with pytest.raises(AdapterError, match="more than 2000 different keys"):
        run("flatten", {}, {"x": json_column(json.dumps(dict.fromkeys(range(3000))))})


def test_a_path_is_checked_and_a_dotted_column_name_wins():
    with pytest.raises(AdapterError, match='Did you mean "city"'):
        run("renameKey", {"from": "x.to.ctiy", "to": "y"}, {"x": NESTED[0]})
    assert run("renameKey", {"from": "a.b", "to": "y"}, {"a": [{"b": 1}], "a.b": [2]}).rows() == [
        {"a": {"b": 1}, "y": 2}
    ]


def test_filter_takes_a_group():
    conditions = [{"field": "X", "operator": "LIKE", "value": "'%"}, {"field": "x", "operator": "is null"}]
    result = run("filter", {"op": "or", "filters": conditions}, {"x": ["a", None, "'b"]})
    assert result.table["x"].to_pylist() == [None, "'b"]


@pytest.mark.parametrize("keep", ["first", "last"])
@pytest.mark.parametrize(
    "pool",
    [
        pa.array(["a", "A", "a ", "", None]),
        pa.array([1, 2, 1001, None], pa.timestamp("ns")),
        pa.array([(1, 0, 0), (0, 30, 0), (0, 30, 1)], pa.month_day_nano_interval()),
        pa.array([uuid.UUID(int=1).bytes, uuid.UUID(int=2).bytes, None], pa.uuid()),
        pa.array([[1], [1, None], [], None]),
    ],
    ids=lambda pool: family(pool.type),
)
def test_deduplicate_agrees_with_python(keep, pool):
    rng = random.Random(4)
    keys = [(rng.randrange(len(pool)), rng.randrange(9)) for _ in range(200)]
    data = {"a": pool.take([a for a, _ in keys]), "place": [b for _, b in keys], "n": range(200)}
    order = range(200) if keep == "last" else reversed(range(200))
    result = run("deduplicate", {"keys": ["a", "place"], "keep": keep}, data, size=37)
    assert result.table["n"].to_pylist() == sorted({keys[n]: n for n in order}.values())


def test_deduplicate_compares_whole_rows_by_default():
    assert len(run("deduplicate", {}, {"a": [1, 1, 1], "b": [0.5, 1.5, 0.5]}).table) == 2
    assert len(run("deduplicate", {}, {"a": pa.array([], pa.int64())}).table) == 0
