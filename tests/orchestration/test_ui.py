from tests.support.ui import served


def test_the_ui_shows_the_graph_and_the_history_of_run(workspace, page, monkeypatch):
    monkeypatch.delenv("DAGSTER_HOME")
    assert workspace.cli("demo", ".").status == 0
    with served(workspace) as url:
        page.goto(f"{url}/locations/openetl/asset-groups/shop")
        for table in ("customers", "products", "orders"):
            page.get_by_text(table, exact=True).first.wait_for()
        page.goto(f"{url}/assets/shop/products")
        page.get_by_text("DECIMAL(10,2)").first.wait_for()
        page.goto(f"{url}/runs")
        page.get_by_text("shop_sync").first.wait_for()
        assert page.get_by_text("Success", exact=True).count() >= 2
