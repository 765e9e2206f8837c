"""Pipelines in other people's Dagster projects and editors."""

import json
import re

import dagster as dg
import jsonschema
import pytest
from ruamel.yaml import YAML

from openetl_dagster import build_definitions
from scripts.reference import DOCS, SCHEMA, schema_text
from tests.support.workspace import postgres


def test_a_component_adds_pipelines_under_keys_that_dbt_knows(workspace, source, target, monkeypatch):
    source.sql("CREATE TABLE orders AS SELECT 7 AS id")
    folder = workspace / "my_project" / "defs"
    for name in ("shop", "inline"):
        (folder / name).mkdir(parents=True)
    (text,) = re.findall(r"```yaml component\n(.*?)```", (DOCS / "dagster.md").read_text(), re.DOTALL)
    (folder / "inline/defs.yaml").write_text(text)
    (folder / "inline/vault.json").write_text(json.dumps({"shop": source.credential}))
    (folder / "shop/defs.yaml").write_text(
        "type: openetl_dagster.OpenETLComponent\nattributes: {vault: ../../../vault.json}"
    )
    pipeline = {"id": "filed", "source": postgres("source", table="orders"), "target": postgres("target")}
    (folder / "shop/openetl.yaml").write_text(json.dumps(pipeline))
    (workspace / "pyproject.toml").write_text(
        '[tool.dg]\ndirectory_type = "project"\n[tool.dg.project]\nroot_module = "my_project"'
    )
    monkeypatch.syspath_prepend(workspace.folder)

    @dg.asset(ins={"orders": dg.AssetIn(["raw", "orders"])})
    def model(orders):
        return orders["id"].tolist()

    loaded = dg.load_from_defs_folder(project_root=workspace.folder)
    definitions = dg.Definitions.merge(loaded, dg.Definitions([model], executor=dg.in_process_executor))
    result = definitions.resolve_implicit_global_asset_job_def().execute_in_process()
    assert result.output_for_node("model") == [7]
    assert (
        target.sql("TABLE orders") == workspace.duck("FROM orders", file=folder / "inline/warehouse.duckdb") == [(7,)]
    )


def test_a_sensor_settles_under_a_mapped_key_and_keys_must_differ(workspace, source):
    source.sql("CREATE TABLE a AS SELECT 1 AS id")
    workspace.pipeline(postgres("source", table="a"), asset_key="raw/{pipeline}_{table}", sensor={})
    definitions = build_definitions(workspace.config)
    with dg.DagsterInstance.ephemeral() as instance:
        context = dg.build_sensor_context(instance, definitions=definitions)
        tick = definitions.resolve_sensor_def("p_sensor").evaluate_tick(context)
        (request,) = tick.run_requests
        assert request.asset_selection == [dg.AssetKey(["raw", "p_a"])]
        tags = {**request.tags, "dagster/run_key": request.run_key}
        definitions.resolve_job_def("p_sync").execute_in_process(instance=instance, tags=tags)
        context = dg.build_sensor_context(instance, tick.cursor, definitions=definitions)
        assert json.loads(definitions.resolve_sensor_def("p_sensor").evaluate_tick(context).cursor)[
            "synced"
        ].keys() == {"a"}
    workspace.pipeline(postgres("source", tables=["a", "b"]), asset_key="raw")
    assert "p/a has the key raw too" in workspace.fail(status=2)


@pytest.fixture(scope="module")
def editor():
    assert SCHEMA.read_text("utf-8") == schema_text(), "run `make docs`"
    schema = json.loads(SCHEMA.read_text("utf-8"))
    jsonschema.Draft7Validator.check_schema(schema)
    return lambda data: [error.message for error in jsonschema.Draft7Validator(schema).iter_errors(data)]


def test_the_json_schema_takes_every_example_of_the_docs(editor):
    texts = [
        text for page in DOCS.rglob("*.md") for text in re.findall(r"```yaml.*?\n(.*?)```", page.read_text(), re.S)
    ]
    examples = [json.loads(json.dumps(YAML(typ="safe").load(text), default=str)) for text in texts]
    configs = [one for one in examples if isinstance(one, dict) and one.keys() & {"pipelines", "id", "outputs"}]
    assert len(configs) > 30
    assert [problem for config in configs for problem in editor(config)] == []


@pytest.mark.parametrize(
    "mistake",
    [
        {"shedule": {}},
        {"target": {"mode": "merge"}},
        {"source": {"adapter_id": "postgresql", "config": {"tabel": "t"}}},
        {"overrides": {"t": {"source": {"transform": [{"type": "trim", "options": {"feild": "x"}}]}}}},
    ],
)
def test_the_json_schema_finds_a_mistake(editor, mistake):
    assert editor({"pipelines": [{"id": "p", **mistake}]})
