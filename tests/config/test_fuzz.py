"""Damaged configurations and odd filters give an error that names the cause, and never a crash.

OPENETL_FUZZ_ROUNDS sets how long to look.
"""

import json
import os
import random
import re
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import get_args

import pytest
from ruamel.yaml import YAML

from openetl_dagster import ETL, AdapterError, ConfigError, validate_pipeline
from openetl_dagster.config.filters import Operator
from tests.support.workspace import ROOT

ROUNDS = int(os.environ.get("OPENETL_FUZZ_ROUNDS", 150))
ODD = [
    *(None, True, 0, -1, 1.5, 10**30, 1e308, "", " ", "*", "{", "{table}", "${", "${UNSET}", "\0", "a\nb", "é" * 300),
    *("1h", "2026-13-45", "0001-01-01", "9999-12-31", "NaN", "../x", "http://[", "a:b", "'; --", "%", "\\", "\ud800"),
    *([], [None], [[]], [1, "a"], [{}], {}, {"": 1}, {"a": None}, {"type": []}),
]
PIECES = ["\t", ": ", "- ", "&a ", "*a", "!!binary ", "? ", "<<: ", '"', "[", "}", "#", "\n", "---\n", "\ufeff", "\x85"]


@pytest.fixture(scope="module")
def examples():
    pages = sorted((ROOT / "docs").rglob("*.md"))
    texts = [text for page in pages for text in re.findall(r"```yaml.*?\n(.*?)```", page.read_text(), re.DOTALL)]
    return [text for text in texts if re.search(r"^(id|pipelines|outputs):", text, re.MULTILINE)]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def damaged(text, chance):
    if chance.random() < 0.25:
        at = chance.randrange(len(text))
        return text[:at] + chance.choice(PIECES) + text[at + chance.randrange(4) :]
    data = YAML(typ="safe").load(text)
    parent, key = chance.choice(list(places(data)))
    if chance.random() < 0.15:
        del parent[key]
    else:
        parent[key] = chance.choice(ODD)
    return json.dumps(data, default=str)


def test_a_damaged_configuration_is_valid_or_explained(workspace, examples):
    chance, crashes, refused = random.Random(1), {}, 0
    for _ in range(ROUNDS):
        workspace.config.write_text(text := damaged(chance.choice(examples), chance), "utf-8")
        try:
            refused += not validate_pipeline(workspace.config).valid
        except Exception as error:
            crashes.setdefault(repr(error)[:100], text)
    assert not crashes, "\n".join(f"{error}\n{case!a}" for error, case in crashes.items())
    assert refused


def test_an_odd_filter_selects_some_of_the_rows_or_is_explained():
    chance, crashes, answered = random.Random(1), {}, 0
    values = {"n": 1, "x": 1.5, "d": Decimal("1.50"), "s": "a%", "b": True, "day": date(2026, 3, 1), "j": {"a": 1}}
    rows = [{"id": 1, "at": datetime(2026, 3, 1, tzinfo=UTC), **values}, {"id": 2}]
    operands = [*ODD, *map(str, rows[0].values())]
    for _ in range(ROUNDS // 3):
        value = chance.choice([chance.choice(operands), chance.sample(operands, 2)])
        condition = {
            "field": chance.choice(list(rows[0])),
            "operator": chance.choice(get_args(Operator)),
            "value": value,
        }
        source = {"adapter_id": "memory", "config": {"data": rows}, "filters": [condition]}
        with suppress(ConfigError):
            try:
                assert {row["id"] for row in ETL.extract(source).collect()} <= {1, 2}
                answered += 1
            except AdapterError as error:
                if "Unexpected" in error.message:
                    crashes.setdefault(error.message[:60], condition)
    assert not crashes, "\n".join(f"{error}\n{case!a}" for error, case in crashes.items())
    assert answered


def test_half_a_surrogate_pair_in_a_filter_is_refused():
    filters = [{"field": "s", "operator": "=", "value": "\ud800"}]
    (error,) = validate_pipeline({"id": "p", "data": [{"s": "a"}], "source": {"filters": filters}}).errors
    assert "surrogate" in error
