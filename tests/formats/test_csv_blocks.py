"""A CSV block that a pattern vouches for gives what its cells give one by one: types, values and errors."""

import random

import pytest

from openetl_dagster.formats import decoding
from openetl_dagster.formats.csv import blocks
from openetl_dagster.formats.csv.dialect import CsvDialect
from openetl_dagster.formats.inference.grid import Cells
from tests.support.files import Files, outcome

# For each type, the usual cells, and those that look like them but change the type or are refused.
CELLS = {
    "integer": (["0", "7", "-12"], ["007", "1.5", "+1", "0x1F", " 1", "1e3", "9" * 18, "9" * 19, "1,200", "-"]),
    "decimal(4,2)": (["1.5", "-17.25", "3"], ["1.125", "123.5", "1" * 17 + ".5", "01.5", "1.", ".5", "NaN", "1,5"]),
    "decimal(2,2)": (["0.5", "0.25"], ["1.5", "1"]),
    "float": (["0.30000000000000004", "1.5"], ["0.30000000000000005", "inf", "1e-400", "1e400"]),
    "boolean": (["true", "False"], ["tRue", "1", "yes"]),
    "date": (
        ["2026-03-25", "2024-02-29", "1999-12-31"],
        ["2026-02-29", "1900-02-29", "2026-04-31", "9999-12-31", "2026-03-25 10:00", "25.03.2026", "infinity"],
    ),
    "timestamp": (
        ["2026-03-25 10:00:00", "2026-03-25T23:59:59.123456", "2026-03-25 10:00", "2026-03-25"],
        ["2026-03-25 24:00:00", "2026-03-25 10:00:60", "2026-03-25 10:00:00Z", "1600-01-01 10:00:00.1234567"],
    ),
    "timestamptz": (
        ["2026-03-25T10:00:00Z", "2026-03-25 10:00+02", "2026-03-25 10:00:00.5-0530", "2026-03-25 10:00:00+14:59"],
        ["2026-03-25 10:00:00", "2026-03-25", "2026-03-25 10:00:00.123456789Z", "2026-03-25 10:00:00+25:00"],
    ),
    "text": (["a", "é b", "x,y;z", 'say "no"', "two\nlines"], [" a", "\r", "\n\n", "1"]),
    "null": ([""], ["1", "a"]),
}
# These are written as they stand.
ODD = ["", '""', "NA", "null", '"NA"', 'a"b', '"a" ', '"a"b', '"', "1,2;3", "\udcff", "\n"]


def document(rng):
    """A file's bytes and its settings."""
    kinds, delimiter = rng.choices(list(CELLS), k=rng.randint(2, 3)), rng.choice(",,;\t")
    oddness, quoting, missing = rng.choice([0, 0.01, 0.03]), rng.choice([0, 0, 0.3, 1]), rng.choice(["", "", "NA"])

    def cell(kind):
        if rng.random() < oddness / 2:
            return rng.choice(ODD)
        if rng.random() < 0.1:
            return missing
        text = rng.choice(CELLS[kind][rng.random() < oddness])
        is_quoted = set(text) & {*'"\r\n', delimiter} or (text and rng.random() < quoting)
        return '"' + text.replace('"', '""') + '"' if is_quoted else text

    header = [f'"c{n}"' if quoting == 1 else f"c{n}" for n in range(len(kinds))]
    rows, end = [header, *(map(cell, kinds) for _ in range(40))], rng.choice(["\n", "\n", "\r\n"])
    config = {"delimiter": delimiter, "encoding": "utf-8", "null_values": rng.choice([None] * 5 + [["7", "NA"]])}
    if rng.random() < 0.4:
        config["types"] = {f"c{n}": kind for n, kind in enumerate(kinds) if kind != "null" and rng.random() < 0.8}
    return "".join(delimiter.join(row) + end for row in rows).encode(errors="surrogateescape"), config


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(decoding, "CHUNK_BYTES", 120)
    monkeypatch.setattr(blocks, "CHUNK_BYTES", 120)
    # One block at a time, so that each is checked against all before it.
    monkeypatch.setattr(blocks, "map_blocks", lambda work, blocks, size: ((one, work(one)) for one in blocks))


def test_any_file_reads_the_same(tmp_path, monkeypatch):
    values = blocks.Block.values
    for seed in range(40):
        content, config = document(random.Random(seed))
        (tmp_path / "a.csv").write_bytes(content)
        fast = outcome(tmp_path, "a.csv", skips=seed % 2, **config)
        with monkeypatch.context() as patch:
            patch.setattr(blocks.Block, "count_if_matching", Cells.count_if_matching)
            patch.setattr(blocks.Block, "values", lambda block, indices, types: values(block, indices, {}))
            patch.setattr(CsvDialect, "_is_usual", lambda *_: False)
            assert fast == outcome(tmp_path, "a.csv", skips=seed % 2, **config), seed


@pytest.mark.parametrize("kind", CELLS)
def test_a_late_cell_counts_as_much_as_an_early_one(tmp_path, kind):
    usual, odd = CELLS[kind]
    for cell in odd:
        found = []
        for cells in ([cell, *usual * 4], [*usual * 4, cell]):
            rows = ("x" * 60 + '\t"' + one.replace('"', '""') + '"\n' for one in [*usual, *cells])
            (tmp_path / "a.tsv").write_text("a\tb\n" + "".join(rows), "utf-8", newline="")
            found.append(outcome(tmp_path, "a.tsv", skips=False)[0])
        assert found[0] == found[1], cell


def test_the_first_pass_parses_only_blocks_with_something_new(tmp_path, monkeypatch):
    row = '12,"two\nlines",-1.50,2026-03-25,2026-03-25 10:00:00Z,true,\n'
    (tmp_path / "a.csv").write_text("a,b,c,d,e,f,g\n" + row * 50)
    parsed, columns = [], blocks.Block.columns
    monkeypatch.setattr(blocks.Block, "columns", lambda *args: parsed.append(1) or columns(*args))
    extract = Files(tmp_path, "a.csv").extract
    assert len(parsed) == 1 and extract.estimate_rows(None) == 50
