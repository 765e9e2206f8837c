import pytest

from openetl_dagster.testing import AdapterContract, Store


class TestS3(AdapterContract):
    @pytest.fixture
    def store(self, moto):
        bucket = moto.bucket()
        return Store(lambda name: bucket(f"store/{name}.parquet"), vault={"s3": bucket.credential})
