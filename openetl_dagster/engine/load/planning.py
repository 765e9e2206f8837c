"""Turns a pipeline and its chosen rows into a Load: its keys, its guards, and which rows of the table it stands for."""

from dataclasses import replace

from openetl_dagster.config.filters import conditions, rename_fields
from openetl_dagster.config.pipeline import Mode, Upsert
from openetl_dagster.core.partitions import Partitioning
from openetl_dagster.core.plan import Plan
from openetl_dagster.core.query import ORIGIN
from openetl_dagster.core.state import VALID_FROM, TableState
from openetl_dagster.core.steps import signature_of
from openetl_dagster.core.target import Load, TableStatus
from openetl_dagster.engine.extract.selection import Request, Selection
from openetl_dagster.engine.load.staging import next_stamp
from openetl_dagster.engine.modes import mask_fingerprints, not_ours, write_mode
from openetl_dagster.engine.transform.chain import Chain
from openetl_dagster.types.columns import INSTANTS, family, find_column, require_column
from openetl_dagster.types.errors import invalid_config


def plan_load(
    plan: Plan,
    chain: Chain,
    source_key: tuple[str, ...],
    status: TableStatus,
    request: Request,
    selection: Selection,
    *,
    current: bool,
) -> Load:
    """`current` says that the source holds no stale versions."""
    target, cdc, names = plan.target.connector, plan.pipeline.cdc, chain.schema.names
    upsert, multiplies = target.upsert or Upsert(), any(step.multiplies for step in chain.steps)
    state = status.states.get(plan.pipeline.id)
    multiplies |= bool(state and state.multiplies and state.steps == signature_of(plan.steps))
    followed = [chain.lineage.follow(key) for key in source_key if ORIGIN not in names]
    kept = tuple(found[0] for found in followed if found and not found[1].rewritten)
    parent_key = kept if len(kept) == len(followed) else ()
    primary_key = () if multiplies else parent_key
    keys = tuple(require_column(names, key, "target.upsert.keys") for key in upsert.keys) or primary_key
    was_keyed = bool(source_key) and ORIGIN not in names and set(source_key) <= set(chain.schemas[0].names)
    named_mode = write_mode(plan, has_key=was_keyed)
    mode: Mode = "upsert" if named_mode == "history" else named_mode
    if mode == "upsert" and not keys:
        why = "the steps change or repeat the source's" if was_keyed else "these columns have no primary key"
        raise invalid_config(f"{named_mode} needs a key, and {why}. Set target.upsert.keys.")
    if mode != "upsert" and cdc and (cdc.include_deletes or cdc.soft_delete_column):
        raise invalid_config("Following deletes needs a key, and the source has none. Set target.upsert.keys.")
    for key in keys:
        if set(chain.lineage.output[key].masks) - {"hash"}:
            raise invalid_config(f'masking: "{key}" is a key, and a key can be masked only by hash.')
    if cdc or request.window:
        # An API is sent each row once: by its key, or else by all its values.
        sent_by = keys or tuple(name for name in names if name != ORIGIN)
        merged_by = sent_by if plan.target.adapter.capabilities.sends else keys if mode == "upsert" else ()
        by_stamp = selection.tracking_column if not plan.source.adapter.capabilities.own_cursor else None
        chain.check_unique(merged_by, by_stamp if cdc else selection.partition_column)
    unique = bool(primary_key) and set(primary_key) <= set(keys)
    updated = [require_column(names, name, "target.upsert.update_fields") for name in upsert.update_fields or ()]
    cursor = _time_column(chain, selection.tracking_column, "the tracking column")
    version = (
        cursor
        if cursor and family(chain.schema.field(cursor).type) in (*INSTANTS, "integer", "decimal", "text")
        else None
    )
    whole_keys = tuple(key for key in keys if not any(chain.steps[n].decides_by for n in chain.inputs_of([key])[0]))
    # A fetched delete may carry only the source's key.
    by_parent = any(step.decides_by for step in chain.steps) or (
        cdc and selection.delta and not set(keys) <= set(parent_key)
    )
    load = Load(
        table=plan.target.table,
        pipeline=plan.pipeline.id,
        schema=chain.schema,
        mode=mode,
        keys=keys,
        unique=unique,
        update_fields=tuple(updated) or None,
        on_conflict=upsert.on_conflict,
        # Under the lock, a later read of a current source is the newer version, whatever its stamp says.
        version=None if unique and current and not target.shared else version,
        departure_keys=(parent_key or whole_keys * multiplies) if by_parent else (),
        history=named_mode == "history",
        soft_delete=upsert.soft_delete,
        stamp=next_stamp(status),
        layout=Partitioning.of(plan.pipeline, chain.schema, _window_column(chain, selection.partition_column)),
        owned=status.owned,
        may_delete=status.owned or target.mode is not None,
        frozen=plan.pipeline.schema_changes == "freeze" and not request.full_refresh,
    )
    load = _within(load, plan, request, selection, chain, version)
    if load.clears and load.end_column and _stays_as_it_is(load, plan, status):
        # The source cannot give the old rows again, so a full refresh only puts the current ones right.
        load = replace(load, clears=False, prunes=True, overrules=True)
    _check_old_rows(load, plan, status, request)
    _check_lost_columns(load, plan, status)
    if load.clears and not load.may_delete:
        raise not_ours(plan.target.place)
    # A file's types are guessed, so there even our own text may have been spelled in another way.
    if mode == "upsert" and (not load.owned or plan.source.adapter.capabilities.own_cursor) and not load.clears:
        _check_key_spelling(load, status, plan.target.place)
    if (
        load.identity
        and not set(load.identity) <= {*keys, version}
        and state
        and state.steps != signature_of(plan.steps)
        and not status.lacks_rows
    ):
        raise invalid_config(
            f"The steps have changed, so the rows of {plan.target.place} would be appended again in their new form. "
            "Run with --full-refresh."
        )
    if load.owned and state and state.keys != list(load.table_key):
        if not load.rebuilds and state.keys:
            raise invalid_config(
                f"{plan.target.place} has the key ({', '.join(state.keys)}), which does not fit {named_mode}"
                f"{' by (' + ', '.join(keys) + ')' if mode != 'append' else ''}. Run with --full-refresh."
            )
        load = replace(load, rekeys=load.rebuilds)
    if state and not cdc and load.only_adds and request.has_failed(state.load_id):
        load = _after_failed_run(load, plan, state)
    return load


def _after_failed_run(load: Load, plan: Plan, state: TableState) -> Load:
    """Leaves out the rows that the failed run has appended."""
    if plan.target.adapter.capabilities.sends or state.mode != "append" or state.window:
        return load
    names = load.schema.names
    known = tuple(name for name in state.columns if name in names) or tuple(names)
    if load.keys and state.steps != signature_of(plan.steps):
        # Other steps give other values, so only the key can tell a row.
        known = load.keys
    # Where others add rows too, or rows are spread over partitions, the newest need not be that run's.
    is_ordered = load.owned and not plan.target.connector.shared and not load.layout
    return replace(load, identity=known, newest=state.appended if is_ordered else None)


def _check_lost_columns(load: Load, plan: Plan, status: TableStatus) -> None:
    """A column that was dropped from the target comes back empty, unless the load writes it in every row."""
    # A plain append never held the source's present rows, so there is nothing to fill the column from.
    if load.clears or (load.mode == "append" and not plan.pipeline.cdc):
        return
    updates = load.mode == "upsert" and load.on_conflict == "update"
    for name in status.lost_columns:
        if name in load.schema.names and not (updates and name in load.tracked_columns):
            raise invalid_config(
                f'{plan.target.place} has lost the column "{name}", and this pipeline does not update it in rows that '
                "are loaded already. Run with --full-refresh, or leave the column out with source.fields."
            )


def _stays_as_it_is(load: Load, plan: Plan, status: TableStatus) -> bool:
    """Whether the table's old rows were written with the same key and masks."""
    if (state := status.states.get(load.pipeline)) is None:
        return status.exists
    return state.keys == list(load.table_key) and state.masks == mask_fingerprints(plan)


def _check_old_rows(load: Load, plan: Plan, status: TableStatus, request: Request) -> None:
    """A table does not start or stop keeping old rows by a mere change of the configuration."""
    place = plan.target.place
    if request.full_refresh and load.clears:
        return
    advice = (
        "Give all its pipelines the same." if plan.target.connector.shared else "To rebuild it, use --full-refresh."
    )
    for state in status.states.values():
        if state.mode == "history" and not load.history:
            raise invalid_config(f"{place} holds a history, which only mode: history keeps. {advice}")
        if state.soft_delete and not load.soft_delete:
            raise invalid_config(f"{place} holds deleted rows, which only upsert.soft_delete keeps. {advice}")
        if load.history and state.mode != "history":
            raise invalid_config(f"{place} was not written with mode: history. {advice}")
    if load.history and status.exists and not status.states:
        names = [column.name for column in status.columns()]
        if names and VALID_FROM not in names:
            raise invalid_config(f"{place} exists and holds no history. Choose a new table for mode: history.")


def _time_column(chain: Chain, source_column: str | None, role: str) -> str | None:
    found = chain.lineage.follow(source_column) if source_column else None
    if found and found[1].masks:
        raise invalid_config(f'masking: "{found[0]}" is {role}, which cannot be masked.')
    return found[0] if found else None


def _window_column(chain: Chain, source_column: str | None) -> str | None:
    name = _time_column(chain, source_column, "the partition column")
    if source_column and (name is None or chain.lineage.output[name].rewritten):
        raise invalid_config(f'partitions: "{source_column}" must reach the target, at most under another name.')
    return name


def _within(load: Load, plan: Plan, request: Request, selection: Selection, chain: Chain, version: str | None) -> Load:
    """Says which of the table's rows the load stands for."""
    cdc, shared, names = plan.pipeline.cdc, plan.target.connector.shared, load.schema.names
    found = {one.field: chain.lineage.follow(one.field) for one in conditions(selection.range)}
    intact = {name: item[0] for name, item in found.items() if item and not item[1].rewritten}
    scope = rename_fields(selection.range, intact) if selection.range and len(intact) == len(found) else None
    window = scope if request.window else None
    if request.full_refresh and not shared:
        return replace(load, clears=True)
    if request.full_refresh and load.mode == "append":
        raise invalid_config("A shared table is never emptied, so --full-refresh would append every row again.")
    if cdc is None:
        replaces = window is not None and not shared
        if load.mode == "upsert":
            # Where nothing is lost by it, a read of all rows ends those that it lacks.
            is_whole = not selection.is_partial and not (selection.delta and selection.delta.failure)
            return replace(load, scope=window, prunes=replaces or bool(load.end_column and is_whole and not shared))
        return replace(load, scope=window, clears=replaces or load.mode == "replace")
    delta = selection.delta
    if load.mode == "upsert" and delta:
        prunes = delta.prunes and not shared
        if prunes and selection.range and scope is None:
            raise invalid_config(f'"{next(iter(found))}" must reach the target, at most under another name.')
        return replace(load, scope=scope if prunes else window, prunes=prunes)
    if load.mode == "upsert":
        return replace(load, scope=window, prunes=cdc.include_deletes)
    if plan.reads_log and delta and delta.prunes and not shared:
        # With no key, only a whole copy can follow updates and deletes.
        return replace(load, clears=True)
    if delta and not delta.repeats:
        return load
    if selection.tracking_column and not version and ORIGIN not in names:
        raise invalid_config(f'To append each row once, the target needs the column "{selection.tracking_column}".')
    if shared:
        raise invalid_config(
            "In a shared table, one pipeline's rows would be taken for another's. Use upsert with keys."
        )
    assert selection.progress is not None
    # A column that was added later is NULL in the rows that arrived before it, so it cannot tell them apart.
    known = tuple(name for name in selection.progress.identity or names if name in names) or tuple(names)
    return replace(
        load,
        scope=scope,
        identity=(*load.keys, version) if load.keys and version and version not in load.keys else known,
    )


def _check_key_spelling(load: Load, status: TableStatus, place: str) -> None:
    """Text may spell a value in any way, so equal keys would not be found."""
    kinds = {key: family(load.schema.field(key).type) for key in load.keys}
    spelled = [key for key, kind in kinds.items() if kind in (*INSTANTS, "time", "decimal", "float", "boolean")]
    texts = status.text_columns() if spelled else []
    for key in (key for key in spelled if find_column(texts, key)):
        raise invalid_config(
            f'The key "{key}" arrives as {kinds[key]}, but {place} holds it as text, which may be spelled in another '
            "way, so rows could double. Give the key as text in the target's spelling, or choose another key."
        )
