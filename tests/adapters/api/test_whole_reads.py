"""APIs and settings that could end a read early, double its rows or carry a secret away."""

import pytest

from openetl_dagster.types.errors import AdapterError
from tests.adapters.api.conftest import KEY
from tests.adapters.api.test_reading import ALL, BY_TIME, CDC, CURSOR, Elsewhere
from tests.support.api import Response


@pytest.mark.parametrize(
    "link", ['</fixed?p=2;3>; rel="next"', '</fixed?p=2>; rel="next last"', '</fixed?p=2>; title="a=b"; REL=Next']
)
def test_each_spelling_of_a_next_link_is_followed(workspace, shop, read, loaded, link):
    first = Response(200, {"data": shop.rows[:5], "total": 23}, {"Link": f'</fixed>; rel="self", {link}'})
    shop.reply = lambda request: {"data": shop.rows[5:], "total": 23} if request.query else first
    read("/fixed")
    workspace.sync()
    assert loaded() == ALL


def test_a_total_that_shrinks_ends_no_cursor_early(workspace, shop, read, loaded):
    def reply(request):
        rest = [row for row in shop.rows if row["id"] > int(request.query.get("after", 0))]
        return {"data": rest[:10], "next": rest[9]["id"] if rest[10:] else None, "total": len(shop.rows)}

    shop.reply = reply
    shop.fault(lambda: shop.rows.__delitem__(slice(5)), after=1)
    read("/fixed", paging=CURSOR | {"total": "total"})
    workspace.sync()
    assert loaded() == ALL


def test_pages_that_start_at_0_are_noticed(workspace, shop, read, loaded):
    shop.reply = lambda request: {"data": shop.rows[int(request.query["page"]) * 10 :][:10], "totalElements": 23}
    read("/fixed", paging={"type": "page"})
    with pytest.raises(AdapterError, match=r"13 of 23.*paging\.start"):
        workspace.sync()
    read("/fixed", paging={"type": "page", "start": 0})
    workspace.sync()
    assert loaded() == ALL


def test_a_last_reply_with_no_list_is_no_row(workspace, shop, read, loaded):
    shop.reply = lambda request: {"next": None} if request.query else {"users": shop.rows, "next": "more"}
    read("/fixed", paging=CURSOR)
    with pytest.raises(AdapterError, match='no "users"'):
        workspace.sync()
    read("/fixed", paging=CURSOR, records_optional=True)
    workspace.sync()
    assert loaded() == ALL


def test_paging_goes_over_a_parameter_in_the_url(workspace, shop, read, loaded):
    read("/offset?offset=0&size=4", paging={"type": "offset"})
    workspace.sync()
    assert (loaded(), shop.requests[1].query) == (ALL, {"size": "4", "offset": "4"})


def test_a_key_that_a_redirect_repeats_stays_behind(workspace, shop, read):
    with Elsewhere() as other:
        shop.reply = lambda request: Response(301, None, {"Location": f"{other.url}/rows?a=1&key={KEY}"})
        read("/fixed", auth={"param": "key"})
        workspace.sync()
    assert [request.target for request in other.requests] == ["/rows?a=1"]


def test_a_body_follows_no_link_to_another_host(workspace, shop, read):
    with Elsewhere() as other:
        shop.fault(Response(200, shop.rows, {"Link": f'<{other.url}/rows>; rel="next"'}))
        read("/search", body={"secret": "in-the-body"})
        with pytest.raises(AdapterError, match="another host"):
            workspace.sync()
    assert not other.requests


def test_a_secret_in_the_url_or_body_is_in_no_message(workspace, shop, read):
    shop.fault(Response(400, {"message": "Bad url-token-1 and body-token-1"}))
    read("/search?token=url-token-1", body={"client": {"secret": "body-token-1"}})
    assert "Bad *** and ***" in workspace.fail()


def test_fields_that_leave_out_the_key_still_merge(workspace, shop, read, loaded):
    read("/link", CDC, {"fields": ["name", "updated"]}, **BY_TIME)
    workspace.sync()
    shop.rows[0] = shop.row(1, 100, name="changed")
    workspace.sync()
    assert loaded() == [(1, "changed"), *ALL[1:]]
    read("/link", CDC | {"target": {"fields": ["name", "updated"]}}, **BY_TIME)
    assert 'add "id"' in workspace.fail(status=2)


@pytest.mark.parametrize(
    ("operator", "value", "ids"),
    [
        ("contains", "0%_\\", [1]),
        ("contains", "aCm", [1, 2]),
        ("not_contains", "%", [2, 3]),
        ("starts_with", "b", [3]),
        ("not_in", ["Bo"], [1, 2]),
        ("not_equals", "Bo", [1, 2]),
        ("is_null", "", [4]),
    ],
)
def test_the_originals_operators(workspace, shop, read, loaded, operator, value, ids):
    shop.reply = [{"id": n, "name": name} for n, name in enumerate(["Acme 10%_\\", "ACME 10 a\\", "Bo", None], 1)]
    read("/fixed", source={"filters": [{"field": "name", "operator": operator, "value": value}]})
    workspace.sync()
    assert [id_ for (id_,) in loaded("id")] == ids
