"""Writes and runs the pipelines of one adapter against its fake, whose `config` points the adapter at it."""

from contextlib import closing

from openetl_dagster.core.metrics import Observer
from openetl_dagster.project.project import Project
from tests.support.api import QUICK
from tests.support.docs import example


class Using(Observer):
    def __init__(self, workspace, fake, adapter):
        self._workspace, self._fake, self._adapter, self.warnings = workspace, fake, adapter, []

    def warning(self, message):
        self.warnings.append(message)

    def _pointed(self, connector):
        own = {"adapter_id": self._adapter, "credential_id": self._adapter}
        return connector | own | {"config": connector.get("config", {}) | self._fake.config}

    def download(self, endpoint, source=None, **keys):
        return {"id": "p", "source": self._pointed({"endpoint_id": endpoint, **(source or {})}), **QUICK, **keys}

    def upload(self, endpoint, rows, config=None, id="up", on_error="fail"):
        target = self._pointed({"endpoint_id": endpoint, "config": config or {}})
        errors = QUICK["error_handling"] | {"on_error": on_error}
        return {"id": id, "data": rows, "target": target, **QUICK, "error_handling": errors}

    def examples(self):
        pipelines = example(f"adapters/{self._adapter}", self._adapter)
        for pipeline in pipelines:
            for side in ("source", "target"):
                if pipeline.get(side, {}).get("adapter_id") == self._adapter:
                    pipeline[side] = self._pointed(pipeline[side])
        self._workspace.pipelines(*(pipeline | QUICK for pipeline in pipelines))

    def sync(self, endpoint, source=None, **keys):
        self._workspace.pipelines(self.download(endpoint, source, **keys))
        self.result = self._workspace.sync(self)
        return self.result.metrics

    def send(self, *arguments, **keys):
        self._workspace.pipelines(self.upload(*arguments, **keys))
        return self._workspace.sync(self).metrics

    def refusal(self, endpoint, source=None, **keys):
        self._workspace.pipelines(self.download(endpoint, source, **keys))
        outcome = self._workspace.cli("validate")
        assert outcome.status == 2
        return " ".join((outcome.stdout + outcome.stderr).split())

    def probe(self):
        project = Project.load(self._workspace.config)
        ((plan,),) = project.plans.values()
        with closing(plan.source.adapter.open_source(plan.source.connection(project.open_vault()))) as source:
            return source.probe(plan.source.table)

    def rows(self, table, columns):
        return self._workspace.duck(f"SELECT {columns} FROM {table} ORDER BY 1")
