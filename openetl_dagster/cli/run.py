"""`openetl run`."""

from contextlib import closing

import typer

from openetl_dagster.cli.options import DEFAULT_CONFIG, Config, Debug, Json, Pipelines, VaultPath, open_project


def run(
    pipelines: Pipelines = None,
    config: Config = DEFAULT_CONFIG,
    vault: VaultPath = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Sync pipelines through Dagster, in the order of the file."""
    project, chosen = open_project(config, vault, pipelines)

    from openetl_dagster.cli.output import FAILED
    from openetl_dagster.cli.report import Report
    from openetl_dagster.core.errors import AdapterError
    from openetl_dagster.orchestration.runner import Runner
    from openetl_dagster.project.discovery import discover

    report = Report()
    with closing(Runner(project, report)) as runner, report.bar:
        for pipeline_id in chosen:
            try:
                if project.has_patterns(pipeline_id):
                    discover(project, pipeline_id, report, columns=False)
                project.raise_errors(pipeline_id)
                runner.run(pipeline_id)
            except AdapterError as error:
                report.failed(pipeline_id, error)
    report.print(as_json=as_json)
    if not report.ok:
        raise typer.Exit(FAILED)
