"""Removes the steps that the output does not depend on."""

from dataclasses import replace

from openetl_dagster.flows.generation.answers import BadAnswerError
from openetl_dagster.flows.generation.draft import Draft, Trials
from openetl_dagster.flows.model import Aggregate, Bind, Filter, Fold, Sort, Unfold
from openetl_dagster.transforms.expressions.operations import RowOperation
from openetl_dagster.transforms.lambdas import lambda_columns


def pruned(draft: Draft, trials: Trials) -> Draft:
    needed = set(trials.job.types)
    # Whether a later step counts or sums rows. A join then matters even if none of its columns is used.
    counts_rows = False
    for index, (_, step) in reversed(list(enumerate(draft.flow.operations))):
        is_unused = isinstance(step, RowOperation) and step.output_column not in needed
        if isinstance(step, Bind):
            before, after = (trials.walk(replace(draft, steps=draft.steps[:end])).types for end in (index, index + 1))
            added = after.keys() - before.keys()
            is_unused = not (added & needed or counts_rows) and _keeps_rows(step, trials)
        shorter = replace(draft, steps=draft.steps[:index] + draft.steps[index + 1 :])
        if is_unused and _still_fits(shorter, trials):
            draft = shorter
            continue
        match step:
            case RowOperation():
                needed = (needed - {step.output_column}) | set(step.reads)
            case Bind():
                # An existing column of the same name decides whether a new one gets `_right`.
                in_the_way = {name for name in before if any(new.startswith(f"{name}_right") for new in added)}
                needed = (needed - added) | set(step.left_on) | in_the_way
            case Filter():
                needed |= set(lambda_columns(step.function_str)) if step.function_str else {str(step.input_column)}
            case Sort():
                needed |= set(step.by)
            case Fold():
                needed = {*step.id_columns, *step.value_columns}
            case Unfold():
                needed, counts_rows = {*step.index_columns, step.key_column, step.value_column}, True
            case Aggregate():
                needed = {*step.group_by, *(one.input_column for one in step.aggregations if one.input_column)}
                counts_rows = True
    return draft


def _keeps_rows(step: Bind, trials: Trials) -> bool:
    right = trials.sample(step.right_file_path)
    return step.how == "left" and not right[list(dict.fromkeys(step.right_on))].is_duplicated().any()


def _still_fits(draft: Draft, trials: Trials) -> bool:
    """A cast whose column nothing reads may still be needed to make the types of a union match."""
    try:
        return not trials.missing(draft)
    except BadAnswerError:
        return False
