import pytest

from openetl_dagster.testing import AdapterContract, Store
from tests.support.workspace import duck


class TestDuckDB(AdapterContract):
    @pytest.fixture
    def store(self):
        return Store(lambda name: duck(table=name))
