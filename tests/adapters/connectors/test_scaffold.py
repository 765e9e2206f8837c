"""`openetl adapters new`."""

import json
import os
import re
import runpy
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from openetl_dagster.adapters import registry
from tests.support.workspace import Workspace


def test_a_new_adapter_installs_passes_its_tests_and_syncs_incrementally(workspace, monkeypatch, request):
    assert workspace.cli("adapters", "new", "acme-crm").status == 0
    package, site = Workspace(workspace / "openetl-acme-crm"), workspace / "site"
    install = ["pip", "install", "-q", "--offline", "--no-cache", "--no-deps", "--python", sys.executable]
    subprocess.run([Path(sys.executable).with_name("uv"), *install, "--target", site, package.folder], check=True)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=package.folder, capture_output=True, text=True)
    assert done.returncode == 0 and int(re.findall(r"(\d+) passed", done.stdout)[0]) >= 24, done.stdout
    assert "acme-crm" in [one["id"] for one in package.process("adapters", "list", "--json").json["adapters"]]

    monkeypatch.syspath_prepend(site)
    for cached in (registry._entries, registry._named):
        request.addfinalizer(cached.cache_clear)
        cached.cache_clear()
    sample = runpy.run_path(package / "sample_api.py")
    with sample["with_contacts"](sample["SampleApi"]()) as api:
        # A server that is closed and not shut down keeps a core busy for all later tests.
        request.addfinalizer(api.shutdown)
        defaults = {"source": {"config": {"base_url": api.url}}}
        package.config.write_text(f"{package.config.read_text()}defaults: {json.dumps(defaults)}\n")
        assert package.run().asset["extracted_count"] == 250
        api.add_contact(timedelta(0))
        assert package.run().asset["extracted_count"] == 2
    assert package.duck("SELECT id, name FROM contacts ORDER BY id") == [(n, f"Contact {n}") for n in range(1, 252)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["../Acme"], "An id is"), (["postgres"], "is taken"), (["acme", "."], "exists already")],
)
def test_a_bad_id_or_a_used_folder_is_refused(workspace, arguments, message):
    (workspace / "mine.txt").touch()
    outcome = workspace.cli("adapters", "new", *arguments)
    assert outcome.status == 2 and message in outcome.stderr
    assert [path.name for path in workspace.folder.iterdir()] == ["mine.txt"]
