"""The benchmark can be passed, and can be failed."""

import pytest

from benchmarks.generation import NO_FLOW, RIGHT, WRONG, judge
from benchmarks.generation_tasks import TASKS, step
from openetl_dagster.flows.generation.settings import read_settings
from openetl_dagster.runtime.observer import Observer
from tests.support import model as scripted

model, no_hosted_model = scripted.model, scripted.no_hosted_model
pytestmark = pytest.mark.xdist_group("litellm")


def verdict(task, steps, model, folder):
    model.says({"source": task.inputs[0]}, *({"operation": one} for one in steps), *[scripted.FINISH] * 6)
    return judge(task, read_settings(folder), Observer())


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
def test_a_model_that_gives_the_reference_flow_passes(task, model, tmp_path):
    assert verdict(task, task.reference, model, tmp_path) == RIGHT
    assert judge(task, None, Observer()) == RIGHT


def test_the_right_columns_are_not_enough(model, tmp_path):
    tasks = {task.name: task for task in TASKS}
    made_up = step("assignation", value=1.5, output_column="worth")
    assert verdict(tasks["multiply"], [made_up], model, tmp_path) == WRONG
    assert verdict(tasks["multiply"], [], model, tmp_path) == NO_FLOW
    unsorted = tasks["filter_and_sort"].reference[:1]
    assert verdict(tasks["filter_and_sort"], unsorted, model, tmp_path) == WRONG
