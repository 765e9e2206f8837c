"""Records become batches by their size as well as by their number."""

import pytest

from openetl_dagster.adapters.api.reading import table
from openetl_dagster.adapters.python import memory

WIDE = [{"id": number, "text": str(number) * 3_000_000} for number in range(8)]


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes = []
    for module in (table, memory):

        def noted(records, to_batch=module.to_batch, **options):
            sizes.append(len(records))
            return to_batch(records, **options)

        monkeypatch.setattr(module, "to_batch", noted)
    return sizes


def test_wide_records_of_an_api_make_small_batches(workspace, shop, read, loaded, batch_sizes):
    shop.reply = lambda request: {
        "data": WIDE[(at := int(request.query.get("after", 0))) :][:4],
        "next": None if at else 4,
    }
    read("/fixed", paging={"type": "cursor", "read": "next", "send": "after"})
    workspace.sync()
    assert loaded("id, text") == [tuple(row.values()) for row in WIDE]
    assert max(batch_sizes) == 3


def test_a_generator_may_yield_wide_rows_in_one_dict(batch_sizes):
    def rows():
        row = {}
        for values in WIDE:
            row.update(values)
            yield row

    records = memory.IterableRows(rows())
    assert [row for batch in records.spool.batches() for row in batch.to_pylist()] == WIDE
    assert max(batch_sizes) == 3
