"""Rewrites the rows that a comparison found wrong, in one load that leaves the state as it is."""

from dataclasses import replace

import pyarrow as pa

from openetl_dagster.core.state import TableState
from openetl_dagster.engine.load.staging import begin
from openetl_dagster.engine.modes import mask_fingerprints, not_ours
from openetl_dagster.engine.rejects.quarantine import Rejects
from openetl_dagster.engine.transform.chain import Chain
from openetl_dagster.engine.transform.policy import Policy
from openetl_dagster.engine.verify.comparison import Comparison
from openetl_dagster.engine.verify.report import Report
from openetl_dagster.types.errors import invalid_config


def rewrite(comparison: Comparison, found: Report) -> None:
    planned, tally, rows = comparison.load, comparison.tally, comparison.expected.batches()
    is_keyed = bool(planned.table_key)
    stored = comparison.target.rejects(planned.table, planned.pipeline)
    no_steps = Chain([], planned.schema, Policy("fail", 0), comparison.plan.pipeline.streaming)
    rejects = Rejects(stored, no_steps, planned.departure_keys or planned.keys, start_over=False)

    def outdating(batch: pa.RecordBatch) -> pa.RecordBatch:
        rejects.outdate(rejects.among(batch))
        return batch

    load = replace(
        planned,
        mode="upsert" if is_keyed else "append",
        on_conflict="ignore" if planned.on_conflict == "ignore" else "update",
        overrules=True,
        departure_keys=(),
        scope=None,
        # With no key, one row cannot be deleted on its own.
        clears=not is_keyed and found.counts["extra"] > 0,
        prunes=False,
        rekeys=False,
        identity=(),
        # The second comparison finds such rows again.
        refuse=(lambda rows, error: None) if comparison.policy.is_lenient else None,
        rejects=rejects.final,
    )
    place = comparison.plan.target.place
    if planned.clears and not planned.may_delete:
        raise not_ours(place)
    if load.end_column and comparison.state is None:
        raise invalid_config(f"This pipeline has not written {place}. Run it first.")
    staging = begin(comparison.target, load)
    staging.write(map(outdating, rows if load.clears else tally.to_write(rows)))
    if is_keyed and found.counts["extra"]:
        staging.write_departed(_without_version(outdating(keys), load.departure_columns) for keys in tally.to_delete())
    # The merge needs its memory.
    tally.close()
    staging.publish(
        # The count of the newest appended rows is void once rows are added.
        comparison.state.model_copy(update={"appended": None})
        if comparison.state
        else TableState(
            pipeline=load.pipeline,
            created=False,
            shared=comparison.plan.target.connector.shared,
            mode=planned.mode,
            keys=list(load.table_key),
            masks=mask_fingerprints(comparison.plan),
        )
    )


def _without_version(keys: pa.RecordBatch, names: tuple[str, ...]) -> pa.RecordBatch:
    return pa.record_batch([keys[name] if name in keys.schema.names else pa.nulls(len(keys)) for name in names], names)
