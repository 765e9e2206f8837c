import pytest

from openetl_dagster.testing import AdapterContract, Store
from tests.support.s3 import moto  # noqa: F401


class TestS3(AdapterContract):
    @pytest.fixture
    def store(self, moto):  # noqa: F811
        bucket = moto.bucket()
        return Store(lambda name: bucket(f"store/{name}.parquet"), vault={"s3": bucket.credential})
