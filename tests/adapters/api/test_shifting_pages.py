"""Lists that change while their pages are read."""

import pytest

from openetl_dagster.types.errors import AdapterError
from tests.adapters.api.test_reading import ALL, CURSOR
from tests.adapters.saas.using import probe
from tests.support.api import Response

CHANGES = {
    "moved earlier": lambda shop: shop.rows.insert(0, shop.rows.pop(17)),
    "moved later": lambda shop: shop.rows.append(shop.rows.pop(1)),
    "deleted": lambda shop: shop.rows.pop(1),
    "inserted": lambda shop: shop.rows.insert(0, shop.row(99)),
}
OFFSET = {"type": "offset"}


def listed(shop):
    return sorted((row["id"], row["name"]) for row in shop.rows)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    ("path", "config"),
    [("/page", {"paging": {"type": "page"}, "key": "id"}), ("/offset", {"paging": OFFSET})],
    ids=["with a key and a total", "with neither"],
)
def test_a_change_during_the_read_loses_and_doubles_no_record(workspace, shop, read, loaded, path, config, change):
    read(path, **config)
    shop.fault(lambda: CHANGES[change](shop), after=2)
    workspace.sync()
    assert loaded() == listed(shop)


@pytest.mark.parametrize("paging", [{"type": "link", "read": "url"}, {"type": "cursor", "read": "n", "send": "skip"}])
def test_a_link_or_cursor_that_is_an_offset_shifts_too(workspace, shop, read, loaded, paging):
    def reply(request):
        end = int(request.query.get("skip", 0)) + 5
        return {"data": shop.rows[end - 5 : end]} | ({"url": f"?skip={end}", "n": end} if shop.rows[end:] else {})

    shop.reply = reply
    read("/fixed", paging=paging, records="data", key="id")
    shop.fault(lambda: shop.rows.pop(1), after=2)
    workspace.sync()
    assert loaded() == listed(shop)


def test_a_list_that_grows_at_its_top_all_the_time_is_read_whole(workspace, shop, read, loaded):
    def reply(request):
        if len(shop.requests) % 2:
            shop.rows.insert(0, shop.row(100 + len(shop.requests)))
        return shop.rows[int(request.query["offset"]) :][:5]

    shop.reply = reply
    read("/fixed", {"error_handling": {"max_retries": 0}}, paging=OFFSET, key="id")
    shop.fault(lambda: shop.rows.insert(0, shop.rows.pop()), after=2)
    workspace.sync()
    assert loaded()[:23] == ALL and len(set(loaded())) == len(loaded())


def test_an_order_that_hides_records_on_every_read_is_refused(workspace, shop, read):
    pages = {"0": shop.rows[:3], "3": shop.rows[2:5]}
    shop.reply = lambda request: Response(200, pages.get(request.query["offset"], []), {"X-Total-Count": 6})
    read("/fixed", paging=OFFSET, key="id")
    with pytest.raises(AdapterError, match="only 5 different ones of 6"):
        workspace.sync()


def test_records_that_the_list_itself_repeats_are_kept(workspace, shop, read, loaded):
    shop.rows.insert(5, shop.rows[4])
    read("/offset", paging=OFFSET)
    workspace.sync()
    assert loaded() == listed(shop)


@pytest.mark.parametrize(
    ("path", "paging"), [("/page", {"type": "page"}), ("/offset", OFFSET | {"recheck": False})], ids=["total", "off"]
)
def test_a_steady_total_or_the_setting_saves_the_second_read(workspace, shop, read, loaded, path, paging):
    read(path, paging=paging, key="id")
    workspace.sync()
    assert (loaded(), len(shop.requests)) == (ALL, 6)


def test_a_numeric_watermark_passes_no_edit_that_the_read_missed(workspace, shop, read, loaded):
    def reply(request):
        rows = [row for row in shop.rows if row["ms"] > int(request.query.get("since", 0))]
        rows = [row for row in rows if row["id"] > int(request.query.get("after", 0))]
        return {"data": rows[:10], "next": rows[9]["id"] if rows[10:] else None}

    def edit():
        shop.rows[0].update(name="edited", ms=50_000)
        shop.rows[15].update(ms=60_000)

    shop.rows, shop.reply = [shop.row(number, ms=number) for number in range(1, 24)], reply
    read("/fixed", {"cdc": {"tracking_column": "ms"}}, key="id", paging=CURSOR, incremental={"since": "since"})
    shop.fault(edit, after=1)
    assert [workspace.sync().metrics.extracted_count for _ in range(3)] == [23, 23, 1]
    assert loaded() == listed(shop)


def test_a_key_in_another_letter_case_still_merges_what_a_shift_repeats(workspace, shop, read, loaded):
    read("/page", {"target": {"mode": "append"}}, paging={"type": "page"}, key="ID")
    shop.fault(lambda: CHANGES["inserted"](shop), after=2)
    workspace.sync()
    assert loaded() == listed(shop)


def test_with_no_key_rows_that_a_numeric_watermark_reads_again_are_appended_once(workspace, shop, read, loaded):
    shop.rows = [shop.row(number, ms=number * 7 % 24 * 5000) for number in range(1, 24)]
    read("/link", {"cdc": {"tracking_column": "ms"}})
    for _ in range(2):
        workspace.sync()
    assert loaded() == ALL


@pytest.mark.parametrize("name", ["Id", "uuid"])
def test_a_value_that_differs_on_each_request_is_no_shift(workspace, shop, read, loaded, name):
    def reply(request):
        rows = shop.rows[int(request.query["offset"]) :][:10]
        return [{name: row["id"], "name": row["name"], "signed_url": f"/{len(shop.requests)}"} for row in rows]

    shop.reply = reply
    read("/fixed", paging=OFFSET)
    workspace.sync()
    assert loaded(f"{name}, name") == ALL


def test_children_that_fill_less_than_a_page_are_read_once(workspace, shop, connector):
    def reply(request):
        count = 7 if request.query["of"] == "1" else 2
        return [{"n": number} for number in range(count)][int(request.query["offset"]) :][:5]

    shop.rows, shop.reply = shop.rows[:2], reply
    child = {"query_params": {"of": "{of}"}, "paging": OFFSET, "parent": {"endpoint": "link", "fields": {"of": "id"}}}
    source = connector("", endpoints={"link": None, "fixed": child})
    workspace.pipeline(source, rate_limiting={"concurrent_requests": 1})
    workspace.run()
    assert workspace.duck("SELECT count(*) FROM fixed") == [(9,)]
    assert [request.query["offset"] for request in shop.requests if request.query.get("of") == "2"] == ["0", "2"]


def test_a_sensor_reads_the_pages_once(workspace, shop, read):
    read("/offset", paging=OFFSET, key="id")
    probe(workspace)
    assert len(shop.requests) == 6
