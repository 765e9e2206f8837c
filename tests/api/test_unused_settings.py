"""A setting that would have no effect is refused."""

import pytest

PARENT = {"endpoint": "a", "fields": {"user": "name"}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"paging": {"type": "page", "read": "next"}}, "read has no effect with `type: page`"),
        ({"paging": {"type": "link", "send": "after"}}, "send has no effect with `type: link`"),
        ({"paging": {"type": "page", "max_size": 50}}, "max_size has no effect"),
        ({"incremental": {"start": "2026-01-01"}}, "incremental.start has no effect"),
        ({"batch_size": 5}, "no effect on a source"),
        ({"auth": {"param": "key", "header": "X-Key"}}, "the key goes to one place"),
        ({"endpoints": {"a": None, "b": {"parent": PARENT}}}, "each parent would give the same request"),
        ({"endpoints": {"a": None, "b": {"parent": PARENT, "query_params": {"of": "{usr}"}}}}, 'has no "usr"'),
    ],
)
def test_on_a_source(workspace, connector, config, message):
    workspace.pipeline(connector("/x", **config))
    assert message in " ".join(workspace.fail(status=2).split())


def test_a_page_size_needs_its_parameter(workspace, connector):
    workspace.pipeline(connector("/x") | {"pagination": {"items_per_page": 10}})
    assert "without config.paging.size" in workspace.fail(status=2)


@pytest.mark.parametrize("config", [{"body": {"list": 7}}, {"idempotency_window": "2h"}])
def test_on_a_target(workspace, connector, config):
    workspace.pipelines({"id": "p", "data": [{"email": "a@example.com"}], "target": connector("/contacts", **config)})
    assert "has no effect" in workspace.fail(status=2)
