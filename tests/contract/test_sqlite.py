import pytest

from openetl_dagster.testing import AdapterContract, Store


class TestSqlite(AdapterContract):
    other_forms = frozenset({"interval"})

    @pytest.fixture
    def store(self):
        return Store(lambda name: {"adapter_id": "sqlite", "config": {"path": "store.db", "table": name}})
