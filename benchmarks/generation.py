"""Has the model in MODEL write a flow for each task, and judges the values that the flow gives.

The model and its bounds come from the environment, or from .env in the current folder.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.generation_tasks import INPUTS, TASKS
from openetl_dagster.flows.generation.answers import read_step
from openetl_dagster.flows.generation.draft import Draft
from openetl_dagster.flows.generation.settings import read_settings
from openetl_dagster.flows.generation.writer import write_flow
from openetl_dagster.flows.reading import preview
from openetl_dagster.project.project import Project
from openetl_dagster.runtime.observer import Observer
from openetl_dagster.types.errors import AdapterError, ErrorCode

RIGHT, WRONG, NO_FLOW = "right", "wrong values", "no flow"


class Commentary(Observer):
    def info(self, message):
        print(" ", message, file=sys.stderr)

    warning = info


def _schema(columns):
    parts = (column.split(": ", 2) for column in columns)
    return {"columns": {name: dict(zip(("type", "description"), rest, strict=False)) for name, *rest in parts}}


def job_of(task, folder):
    inputs = {}
    for name in sorted(task.inputs):
        columns, rows = INPUTS[name]
        inputs[name] = {"path": f"{name}.csv", "file_schema": (schema := _schema(columns))}
        (folder / f"{name}.csv").write_text(",".join(schema["columns"]) + "\n" + rows, "utf-8")
    output = {"path": "out.csv", "description": task.description, "file_schema": _schema(task.columns)}
    (folder / "config.yaml").write_text(json.dumps({"inputs": inputs, "outputs": {"result": output}}))
    return Project.load(folder / "config.yaml").jobs["result"]


def judge(task, settings, observer):
    """With no settings, it judges the task's reference flow."""
    with tempfile.TemporaryDirectory() as folder:
        job = job_of(task, Path(folder))
        try:
            flow = write_flow(job, settings, observer).flow if settings else _reference(task)
        except AdapterError as error:
            # A missing key or a server that is down says nothing about the model.
            if error.code != ErrorCode.VALIDATION_FAILED:
                raise
            observer.info(error.message)
            return NO_FLOW
        rows = preview(job, flow, len(task.expected) + 1, observer).rows()
    rows = [tuple(round(value, 9) if isinstance(value, float) else value for value in row) for row in rows]
    is_right = rows == task.expected if task.is_ordered else Counter(rows) == Counter(task.expected)
    return RIGHT if is_right else WRONG


def _reference(task):
    return Draft(task.inputs[0], tuple(read_step(json.dumps(step), task.inputs) for step in task.reference)).flow


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    parser.add_argument("--only", action="append", choices=[task.name for task in TASKS], help="by default, all")
    parser.add_argument("--reference", action="store_true", help="judge the reference flows, with no model")
    options = parser.parse_args(arguments)
    settings = None if options.reference else read_settings(Path.cwd())
    print("| Task | Result | Seconds |\n|---|---|---|")
    verdicts = Counter()
    for task in (task for task in TASKS if not options.only or task.name in options.only):
        started = time.monotonic()
        verdicts[verdict := judge(task, settings, Commentary())] += 1
        print(f"| {task.name} | {verdict} | {time.monotonic() - started:.0f} |", flush=True)
    print(
        f"\n{settings.model if settings else 'The reference flows'}: {verdicts[RIGHT]} of {verdicts.total()} right, "
        f"{verdicts[WRONG]} with wrong values, {verdicts[NO_FLOW]} with no flow.\n{settings or ''}"
    )


if __name__ == "__main__":
    try:
        main()
    except AdapterError as error:
        sys.exit(error.message)
