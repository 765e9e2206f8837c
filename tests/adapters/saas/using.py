"""Writes and runs an adapter's pipelines against its fake, whose `config` points the adapter at it."""

from contextlib import closing
from datetime import UTC, datetime, timedelta

from openetl_dagster.core.partitions import Window
from openetl_dagster.project.project import Project
from openetl_dagster.runtime.observer import Observer
from tests.support.api import QUICK
from tests.support.docs import example

CDC, DELETES = {"cdc": {}}, {"cdc": {"include_deletes": True}}
SKIP = {"error_handling": {"retry_interval": 1, "on_error": "skip_row"}}


def api_key(key):
    return {"type": "api_key", "credentials": {"api_key": key}}


def where(field, value, operator="="):
    return [{"field": field, "operator": operator, "value": value}]


def window(day):
    start = datetime.fromisoformat(day).replace(tzinfo=UTC)
    return Window(start, start + timedelta(days=1))


def connector(fake, adapter, endpoint, config=None, **keys):
    """Its credential is named like the adapter."""
    own = {"adapter_id": adapter, "credential_id": adapter} | ({"endpoint_id": endpoint} if endpoint else {})
    return own | {"config": fake.config | (config or {})} | keys


def examples(fake, adapter):
    """The pipelines of the adapter's page."""
    pipelines = example(f"adapters/{adapter}", adapter)
    for side in (one[role] for one in pipelines for role in ("source", "target") if role in one):
        if side["adapter_id"] == adapter:
            side.update(credential_id=adapter, config=side.get("config", {}) | fake.config)
    return [one | QUICK for one in pipelines]


def refusal_of(workspace):
    """What `validate` says of a configuration that it must refuse."""
    outcome = workspace.cli("validate")
    assert outcome.status == 2
    return " ".join((outcome.stdout + outcome.stderr).split())


def probe(workspace):
    """What the sensor of the only table would see."""
    project = Project.load(workspace.config)
    ((plan,),) = project.plans.values()
    with closing(plan.source.adapter.open_source(plan.source.connection(project.open_vault()))) as source:
        return source.probe(plan.source.table)


class Using(Observer):
    def __init__(self, workspace, fake, adapter):
        self._workspace, self._fake, self._adapter, self.warnings = workspace, fake, adapter, []

    def warning(self, message):
        self.warnings.append(message)

    def download(self, endpoint, source=None, **keys):
        return {"id": "p", "source": connector(self._fake, self._adapter, endpoint, **source or {}), **QUICK, **keys}

    def upload(self, endpoint, rows, config=None, id="up", on_error="fail"):
        target = connector(self._fake, self._adapter, endpoint, config)
        errors = QUICK["error_handling"] | {"on_error": on_error}
        return {"id": id, "data": rows, "target": target, **QUICK, "error_handling": errors}

    def run_examples(self):
        self._workspace.pipelines(*examples(self._fake, self._adapter))
        self._workspace.run()

    def sync(self, endpoint, source=None, **keys):
        self._workspace.pipelines(self.download(endpoint, source, **keys))
        self.result = self._workspace.sync(self)
        return self.result.metrics

    def send(self, *arguments, **keys):
        self._workspace.pipelines(self.upload(*arguments, **keys))
        return self._workspace.sync(self).metrics

    def refusal(self, endpoint, source=None, **keys):
        self._workspace.pipelines(self.download(endpoint, source, **keys))
        return refusal_of(self._workspace)

    def rows(self, table, columns):
        return self._workspace.duck(f"SELECT {columns} FROM {table} ORDER BY 1")
