import pytest

from openetl_dagster.testing import AdapterContract, Store
from tests.support.mysql import mysql

pytestmark = pytest.mark.xdist_group("mysql")


class TestMySql(AdapterContract):
    other_forms = frozenset({"interval"})

    @pytest.fixture
    def store(self, mysql_admin):
        return Store(lambda name: mysql(table=name), vault={"mysql": mysql_admin.database().credential})
