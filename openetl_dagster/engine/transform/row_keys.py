"""Names a bad row by its key, unless the pipeline masks or drops that key."""

from collections.abc import Sequence

import pyarrow as pa

from openetl_dagster.engine.transform.chain import Chain
from openetl_dagster.types.columns import find_column
from openetl_dagster.types.text import to_text

_SHOWN_CHARACTERS = 80


def name_key(
    chain: Chain, stage: int, row: pa.RecordBatch, target_key: Sequence[str], source_key: Sequence[str]
) -> str:
    """A sentence about the first of these rows, as they were after `stage` steps. Empty if no key may be shown."""
    lineage = chain.lineage
    # Before a mask is bound to its columns, it is not known what the mask covers.
    if any(spec.masks for spec in chain.specs[len(chain.steps) :]):
        return ""
    hidden = {name for number in range(len(lineage.stages)) for name in lineage.sensitive(number)}
    # A column that a step drops may be dropped for being private.
    shown = {trace.identity for name, trace in lineage.output.items() if not trace.masks and name not in hidden}
    names = {trace.identity: name for name, trace in lineage.stages[stage].items() if trace.identity in shown}
    found = (find_column(lineage.output, name) for name in target_key)
    by_target = [names.get(lineage.output[name].identity, "") if name else "" for name in found]
    by_source = [names.get((0, name), "") for name in source_key]
    for columns in filter(None, (by_target, by_source)):
        if all(name in row.schema.names and name not in hidden for name in columns):
            return f"The first bad row has the key {', '.join(f'{name}={_text(row[name])}' for name in columns)}."
    return ""


def _text(values: pa.Array) -> str:
    if (text := to_text(values.slice(0, 1))[0].as_py()) is None:
        return "NULL"
    text = text[:_SHOWN_CHARACTERS] + "…" * (len(text) > _SHOWN_CHARACTERS)
    return text if text.isprintable() else repr(text)
