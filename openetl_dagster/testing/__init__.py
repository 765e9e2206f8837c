"""Help for testing adapters and pipelines. Names load on first use, so only the contract suite needs pytest.

Every adapter passes the contract suite. Subclass it, and say how a fresh place in the store is named:

    class TestAcme(AdapterContract):
        # Type families that the store gives back in another lossless form, such as text.
        other_forms = frozenset({"uuid", "interval"})

        @pytest.fixture
        def store(self, acme_server):
            return Store(
                lambda name: {"adapter_id": "acme", "credential_id": "acme", "config": {"table": name}},
                vault={"acme": {"type": "basic", "credentials": {"url": acme_server.url}}},
            )
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from openetl_dagster.testing.acceptance.cases import AirbyteAcceptance
    from openetl_dagster.testing.contract import AdapterContract
    from openetl_dagster.testing.diff import diff_rows
    from openetl_dagster.testing.rig import Store, json_records

__all__ = ["AdapterContract", "AirbyteAcceptance", "Store", "diff_rows", "json_records"]

_MODULES = {
    "AdapterContract": "contract",
    "AirbyteAcceptance": "acceptance.cases",
    "Store": "rig",
    "json_records": "rig",
    "diff_rows": "diff",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
