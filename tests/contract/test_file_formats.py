import pytest

from openetl_dagster.testing import AdapterContract, Store
from tests.support.workspace import file

AS_TEXT = frozenset({"float", "time", "binary", "uuid", "json", "list", "nested"})


def stored_as(extension):
    return pytest.fixture(lambda self: Store(lambda name: file(f"store/{name}.{extension}")), name="store")


class TestJson(AdapterContract):
    other_forms = AS_TEXT | {"decimal", "date", "timestamp", "timestamptz"}
    store = stored_as("json")


class TestJsonLines(TestJson):
    store = stored_as("jsonl.gz")


class TestXml(AdapterContract):
    other_forms = AS_TEXT
    store = stored_as("xml")


class TestExcel(AdapterContract):
    other_forms = AS_TEXT
    store = stored_as("xlsx")
