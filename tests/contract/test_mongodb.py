import pytest

from openetl_dagster.testing import AdapterContract, Store
from tests.support.mongodb import credential, mongo

pytestmark = pytest.mark.xdist_group("mongodb")


class TestMongo(AdapterContract):
    # Each run takes this server several times as long as the others.
    history_rounds = 3

    @pytest.fixture
    def store(self, mongodb_client):
        return Store(lambda name: mongo(table=name), vault={"mongo": credential(mongodb_client["contract"])})
