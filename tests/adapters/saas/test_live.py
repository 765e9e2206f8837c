"""Reads a few rows from each real service, and never uploads. It runs only where credentials are given.

OPENETL_LIVE_VAULT names a vault whose credential ids are adapter ids. OPENETL_LIVE_CONFIG may name a YAML or JSON
file with further source keys for each adapter, such as `github: {endpoint_id: issues, config: {owner: o, repo: r}}`.
"""

import json
import os
import tempfile
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from openetl_dagster.config.vault import Vault
from tests.support.workspace import duck

ADAPTERS = ("hubspot", "stripe", "xero", "google-ads", "github", "gmail", "twitter", "chartmogul", "zoho")
ROWS = 5
# What needs no setting of the account's own, where the adapter's first endpoint does.
SOURCES = {"twitter": {"endpoint_id": "user_lookup", "config": {"usernames": "XDevelopers"}}}


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_few_rows_arrive(workspace, adapter):
    if not os.environ.get("OPENETL_LIVE_VAULT"):
        pytest.skip("OPENETL_LIVE_VAULT is not set")
    vault = Path(os.environ["OPENETL_LIVE_VAULT"]).resolve()
    if adapter not in Vault(vault.parent, vault).ids():
        pytest.skip(f'the vault has no "{adapter}"')
    given = YAML(typ="safe").load(Path(path)) if (path := os.environ.get("OPENETL_LIVE_CONFIG")) else {}
    source = (SOURCES | given).get(adapter, {}) | {"adapter_id": adapter, "credential_id": adapter, "limit": ROWS}
    target = duck(path=str(workspace / "warehouse.duckdb"), table="live")
    # Tokens are stored beside the configuration, and one that rotates must outlive the test.
    with tempfile.NamedTemporaryFile("w", suffix=".json", dir=vault.parent) as config:
        json.dump({"id": "live", "source": source, "target": target}, config, default=str)
        config.flush()
        files = "--config", config.name, "--vault", str(vault)
        tried = workspace.cli("test-connection", *files)
        assert tried.status == 0, tried.stdout + tried.stderr
        loaded = workspace.run(*files).asset["loaded_count"]
    assert 0 < loaded <= ROWS, "The endpoint is empty in this account. Choose another in OPENETL_LIVE_CONFIG."
    assert workspace.duck("SELECT count(*) FROM live") == [(loaded,)]
