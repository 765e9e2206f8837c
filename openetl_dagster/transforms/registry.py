"""The built-in transformations, by the names that users write."""

from pydantic.alias_generators import to_snake

from openetl_dagster.config.problems import suggest
from openetl_dagster.core.steps import Transform
from openetl_dagster.transforms.builtin import cast, columns, nested, rows, text
from openetl_dagster.transforms.expressions import operations

TRANSFORMS: dict[str, type[Transform]] = {
    "concat": text.Concat,
    "uppercase": text.Uppercase,
    "lowercase": text.Lowercase,
    "trim": text.Trim,
    "split": text.Split,
    "replace": text.ReplaceText,
    "addPrefix": text.AddPrefix,
    "addSuffix": text.AddSuffix,
    "extract": text.ExtractText,
    "toNumber": cast.ToNumber,
    "cast": cast.Cast,
    "renameKey": columns.RenameKey,
    "select": columns.Select,
    "drop": columns.Drop,
    "mergeObjects": columns.MergeObjects,
    "flatten": nested.Flatten,
    "explode": nested.Explode,
    "filter": rows.FilterRows,
    "deduplicate": rows.Deduplicate,
}
STEPS: dict[str, type[Transform]] = {**TRANSFORMS, **operations.ROW_OPERATIONS}
# The name by which a step's stored signature knows it. If that changed, every pipeline with the step would read all
# its rows again. So it comes from the name that users write, and not from the class.
STORED_NAMES = {step: "FilterRows" if name == "filter" else name[0].upper() + name[1:] for name, step in STEPS.items()}


def find_transform(name: str) -> type[Transform]:
    """Takes a name or its snake_case form."""
    for known, transform in STEPS.items():
        if name in (known, to_snake(known)):
            return transform
    raise ValueError(f'there is no transformation "{name}". {suggest(name, STEPS)}')
