"""A setting with no effect is refused only where ignoring it would give wrong rows."""

import pytest

from tests.adapters.api.test_reading import ALL

PARENT = {"endpoint": "a", "fields": {"user": "name"}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"paging": {"type": "page", "header": "X-Next"}}, "header has no effect with `type: page`"),
        ({"endpoints": {"a": None, "b": {"parent": PARENT}}}, "each parent would give the same request"),
        ({"endpoints": {"a": None, "b": {"parent": PARENT, "query_params": {"of": "{usr}"}}}}, 'has no "usr"'),
    ],
)
def test_on_a_source(workspace, connector, config, message):
    workspace.pipeline(connector("/x", **config))
    assert message in " ".join(workspace.fail(status=2).split())


@pytest.mark.parametrize(
    ("path", "paging", "expected"),
    [
        ("/page", {"type": "page", "read": "next", "last": "id", "max_size": 50}, ALL),
        ("/link", {"type": "link", "send": "from", "start": 5}, ALL),
        ("/link", {"type": "none", "send": "from", "start": 5, "last": "id"}, ALL[:5]),
    ],
    ids=["page", "link", "none"],
)
def test_keys_left_over_from_defaults_do_no_harm(workspace, read, loaded, path, paging, expected):
    others = {"batch_size": 5, "auth": {"param": "key", "header": "X-Key"}}
    read(path, source={"pagination": {"items_per_page": 10}}, paging=paging, **others)
    workspace.sync()
    assert loaded() == expected


def test_a_target_passes_over_the_keys_for_reading_but_refuses_a_body(workspace, shop, connector):
    rows = [{"email": "a@example.com"}]
    workspace.pipelines({"id": "p", "data": rows, "target": connector("/contacts", body={"list": 7})})
    assert "is never sent" in workspace.fail(status=2)
    target = connector("/contacts", paging={"type": "page"}, idempotency_window="2h")
    workspace.pipelines({"id": "p", "data": rows, "target": target})
    workspace.run()
    assert shop.received == rows
