import pytest

from openetl_dagster.testing import AdapterContract, Store

pytestmark = pytest.mark.xdist_group("opensearch")


class TestElasticsearch(AdapterContract):
    # Each run takes this server several times as long as the others.
    history_rounds = 3

    @pytest.fixture
    def store(self, opensearch_cluster):
        return Store(lambda name: opensearch_cluster.connector(index=name))
