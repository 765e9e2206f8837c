import pytest

from openetl_dagster.testing import AdapterContract, Store

pytestmark = pytest.mark.xdist_group("opensearch")


class TestElasticsearch(AdapterContract):
    @pytest.fixture
    def store(self, opensearch_cluster):
        return Store(lambda name: opensearch_cluster.connector(index=name))
