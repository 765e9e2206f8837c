"""Opens a load's stage and fills it: over several connections, in parts that can be resumed, or in one go."""

from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, Literal

from openetl_dagster.core.load import Load
from openetl_dagster.core.source import ChunkedExtract
from openetl_dagster.core.state import fingerprint
from openetl_dagster.core.steps import signature_of
from openetl_dagster.core.target import ResumableStage, Target
from openetl_dagster.engine.history import stamped_load
from openetl_dagster.engine.load.checkpoints import CheckpointStore
from openetl_dagster.engine.load.parallel import ParallelRead
from openetl_dagster.engine.load.resume import ResumableRead
from openetl_dagster.engine.load.writer import StageWriter
from openetl_dagster.engine.transform.feed import Feed
from openetl_dagster.types.columns import encode_schema


def stage_rows(feed: Feed, target: Target[Any], load: Load, stages: ExitStack) -> StageWriter:
    plan, query, extract = feed.plan, feed.selection.query, feed.selection.extract
    settings, expected = plan.pipeline.checkpoint, feed.expected or 0

    def open_stage(staging: Literal["plain", "resumable", "parallel"]) -> StageWriter:
        planned = replace(load, staging=staging)
        return StageWriter(feed, planned, stages.enter_context(closing(target.stage(stamped_load(planned)))))

    can_be_split = not (feed.chain.spool or feed.after or plan.source.connector.pagination.page_offset_key)
    if can_be_split and (readers := plan.pipeline.streaming.readers or 1) > 1 and isinstance(extract, ChunkedExtract):
        parallel = ParallelRead(extract, query, readers, expected)
        if parallel.readers > 1:
            feed.events.info(f"Reading over {parallel.readers} connections.")
            parallel.stage(writer := open_stage("parallel"))
            return writer
    is_long = can_be_split and settings.enabled and expected > settings.every
    parts = ResumableRead(extract, query, settings.every) if is_long else None
    writer = open_stage("resumable" if parts and parts.is_possible else "plain")
    if parts and parts.is_possible and isinstance(writer.stage, ResumableStage):
        used = [plan.source.config.checkpoint_settings(), signature_of(plan.steps), load.key.columns]
        same_load = fingerprint(used, repr(query), encode_schema(feed.chain.schemas[0]))
        parts.stage(writer, writer.stage, CheckpointStore(plan, target, feed.events), same_load)
    else:
        writer.write(query)
    return writer
