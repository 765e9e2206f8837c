"""What a sync makes of the one before it."""

from datetime import datetime, timedelta
from decimal import Decimal

import pytest

from tests.adapters.api.test_reading import BY_TIME, CDC
from tests.adapters.saas.fake_hubspot import START, HubSpot
from tests.adapters.saas.using import Using


@pytest.mark.parametrize("store", ["postgresql", "duckdb"], indirect=True)
def test_a_column_of_only_null_takes_the_type_of_its_first_values(workspace, shop, connector, store):
    late = {"count": 7, "price": Decimal("1.5"), "vip": True, "seen": "2026-03-01T10:00:00", "code": 8}
    shop.rows = [shop.row(1, **dict.fromkeys(late) | {"code": "007"})]
    workspace.pipeline(connector("/link", **BY_TIME) | {"credential_id": None}, store.target, **CDC)
    shop.authenticate = lambda request: None
    workspace.sync()
    shop.rows.append(shop.row(2, **late))
    workspace.sync()
    assert store.rows("id, count, price, vip, seen, code") == [
        (1, None, None, None, None, "007"),
        (2, 7, 1.5, True, datetime(2026, 3, 1, 10), "8"),
    ]


def test_a_quiet_sync_stops_reading_a_vendors_last_import_again(workspace):
    with HubSpot() as hub:
        workspace.vault(hubspot=hub.tokens.credential())
        hub.add("contacts", START, email="imported@example.com")
        workspace.pipelines(Using(workspace, hub, "hubspot").download("contacts", cdc={}))
        first, _, quiet = (workspace.sync() for _ in range(3))
        assert (quiet.metrics.extracted_count, quiet.state.progress.watermark) == (0, first.state.progress.watermark)
        hub.add("contacts", START + timedelta(minutes=1), email="new@example.com")
        workspace.sync()
        assert workspace.duck("SELECT email FROM contacts ORDER BY 1") == [
            ("imported@example.com",),
            ("new@example.com",),
        ]
