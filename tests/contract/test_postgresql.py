import pytest

from openetl_dagster.testing import AdapterContract, Store
from tests.support.histories import dropping_with
from tests.support.workspace import postgres


@pytest.fixture(scope="module")
def database(postgres_cluster):
    return postgres_cluster.database()


class TestPostgres(AdapterContract):
    @pytest.fixture
    def store(self, database):
        return Store(
            lambda name: postgres("db", table=name),
            vault={"db": database.credential},
            drop_column=dropping_with(database.sql),
        )
