"""Endpoints that are read once for each record of another."""

import pytest

from tests.support.api import QUICK, Response


@pytest.fixture
def family(workspace, shop, connector):
    def write(source=None, people=None, **parent):
        orders = {"url": "fixed", "query_params": {"of": "{user}"}}
        orders["parent"] = {"endpoint": "link", "fields": {"user": "name"}, **parent}
        workspace.pipeline(connector("", endpoints={"link": people, "orders": orders}) | (source or {}), **QUICK)

    del shop.rows[3:]
    shop.reply = lambda request: Response(404) if request.query.get("of") == "n2" else [{"name": "tea"}]
    return write


def test_a_404_names_the_parent_unless_it_may_pass(workspace, family):
    family()
    message = " ".join(workspace.fail().split())
    assert 'record 2 of link (user = "n2")' in message and "parent.skip_not_found" in message
    family(skip_not_found=True)
    assert "404 for 1 of the records of link" in workspace.run().stderr
    assert workspace.duck("SELECT * FROM orders ORDER BY 1") == [("n1", "tea"), ("n3", "tea")]


def test_a_pipeline_with_masks_shows_no_value_of_the_parent(workspace, family):
    family({"masking": [{"field": "name", "type": "redact"}]})
    message = " ".join(workspace.fail().split())
    assert "record 2 of link." in message and "n2" not in message


def test_a_parent_with_no_value_asks_for_no_records(workspace, shop, family):
    shop.rows[1]["name"] = None
    family()
    assert '"user" has no value' in workspace.fail()


def test_a_parent_that_comes_twice_brings_its_children_once(workspace, shop, family):
    shop.rows[1] = shop.rows[0]
    family(people={"key": "id"})
    workspace.cli("run")
    assert workspace.duck("SELECT * FROM orders ORDER BY 1") == [("n1", "tea"), ("n3", "tea")]
