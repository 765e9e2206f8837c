"""Reads from a tap, following the Singer specification."""

import json
import re
from contextlib import closing, suppress
from typing import Any

from openetl_dagster.adapters.connectors.buffer import StreamBuffer
from openetl_dagster.adapters.connectors.columns import declared_schema
from openetl_dagster.adapters.connectors.singer import SingerConfig
from openetl_dagster.adapters.connectors.source import CatalogStream, ConfiguredStream, ConnectorSource
from openetl_dagster.config.problems import suggest
from openetl_dagster.types.errors import invalid_config
from openetl_dagster.types.records import exact_number

_FULL_TABLE = "FULL_TABLE"
# What Meltano's SDK logs when it drops data.
_DROPPED = re.compile(r"Properties \((.+)\) were present in the .* not found in catalog schema")


class SingerSource(ConnectorSource[SingerConfig]):
    def log(self, text: str) -> None:
        if found := _DROPPED.search(text):
            self.warn_once(f"{self.config.label} drops fields that its schema lacks: {self.runner.quoted(found[1])}.")
        super().log(text)

    def discover(self) -> list[CatalogStream]:
        text = b"".join(self.runner.blocks(["--discover"])).decode("utf-8-sig", errors="replace")
        # Some taps log to stdout too.
        for start in re.finditer(r"^\{", text, re.MULTILINE):
            with suppress(ValueError, KeyError, TypeError, AttributeError):
                catalog, _ = json.JSONDecoder(parse_float=exact_number).raw_decode(text, start.start())
                return list(map(_stream, catalog["streams"]))
        raise self.config.failure("printed no catalog for --discover. Is it a Singer tap?")

    def configure(self, stream: CatalogStream, tracking_column: str | None, *, incremental: bool) -> ConfiguredStream:
        metadata = _own_metadata(stream.entry) | self.config.metadata
        valid = metadata.get("valid-replication-keys") or []
        own = metadata.get("replication-key") or stream.entry.get("replication_key")
        forced = metadata.get("forced-replication-method")
        forced = forced.get("replication-method") if isinstance(forced, dict) else forced
        cursor = tracking_column or own or (valid[0] if valid else None)
        allowed = valid or list((stream.json_schema or {}).get("properties") or ())
        follows_cursor = incremental and forced != _FULL_TABLE
        if follows_cursor and tracking_column and allowed and tracking_column not in (*allowed, own):
            hint = suggest(tracking_column, allowed)
            raise invalid_config(f'cdc.tracking_column: "{stream.name}" cannot follow "{tracking_column}". {hint}')
        method = self.config.metadata.get("replication-method") or forced
        if not method and not tracking_column:
            method = metadata.get("replication-method") or stream.entry.get("replication_method")
        method = method or ("INCREMENTAL" if cursor else _FULL_TABLE)
        # A full read must not be INCREMENTAL, since the tap would leave out rows whose cursor is NULL.
        method = method if incremental or forced else _FULL_TABLE
        chosen = {"replication-method": method} | ({"replication-key": cursor} if method == "INCREMENTAL" else {})
        settings = self.config.metadata | chosen
        catalog = {"streams": [_selected(one.entry, settings if one is stream else None) for one in self.streams]}
        is_incremental = incremental and method != _FULL_TABLE
        return ConfiguredStream(is_incremental, cursor if method != "LOG_BASED" else None, catalog)

    def fetch(self, stream: CatalogStream, configured: ConfiguredStream, state: Any, buffer: StreamBuffer) -> bool:
        files = {self.config.catalog_option: configured.catalog, **({} if state is None else {"--state": state})}
        others = {name for one in self.streams if one is not stream for name in _names(one)}
        ours, other_streams, has_begun, replaces_all = _names(stream), set(), False, False
        with closing(self.runner.messages([], files, buffer)) as messages:
            for message in messages:
                kind, name = str(message.get("type")).upper(), message.get("stream")
                if kind == "STATE":
                    buffer.checkpoint(message.get("value") or None)
                elif not isinstance(name, str):
                    continue
                elif name not in ours:
                    if kind in ("RECORD", "BATCH"):
                        other_streams.add(name)
                elif kind == "RECORD":
                    buffer.add(message.get("record"))
                elif kind == "SCHEMA":
                    has_begun = True
                    buffer.declare(declared_schema(message.get("schema")))
                    buffer.store.key = _columns(message.get("key_properties")) or buffer.store.key
                elif kind == "ACTIVATE_VERSION":
                    replaces_all = True
                elif kind == "BATCH":
                    hint = "Remove its batch_config setting."
                    raise invalid_config(f"{self.config.label} sends its rows in files. {hint}")
        self.check_stream_names(stream, other_streams - others, buffer)
        if state is None and not (has_begun or buffer.received):
            raise self.config.failure(
                f'ended without sending "{stream.name}" or its schema. If it is an older tap, set '
                "config.catalog_option to --properties. If the stream has no parent rows yet, leave it out."
            )
        return replaces_all


def _stream(entry: dict[str, Any]) -> CatalogStream:
    metadata = _own_metadata(entry)
    key = metadata.get("table-key-properties") or metadata.get("view-key-properties") or entry.get("key_properties")
    name = entry.get("tap_stream_id") or entry["stream"]
    return CatalogStream(name, None, entry.get("schema"), _columns(key), entry)


def _columns(names: Any) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def _names(stream: CatalogStream) -> set[str]:
    """Taps differ in which of these their messages use."""
    return {stream.entry.get(key) or stream.name for key in ("tap_stream_id", "stream", "stream_alias", "table_name")}


def _own_metadata(entry: dict[str, Any]) -> dict[str, Any]:
    return next((one.get("metadata") or {} for one in entry.get("metadata") or () if not one.get("breadcrumb")), {})


def _selected(entry: dict[str, Any], chosen: dict[str, Any] | None) -> dict[str, Any]:
    """With None, the stream is deselected. It stays in the catalog, since some taps run the streams that it lacks."""
    is_on = chosen is not None
    own = {"breadcrumb": [], "metadata": _own_metadata(entry) | (chosen or {}) | {"selected": is_on}}
    fields = [one for one in entry.get("metadata") or () if one.get("breadcrumb")]
    if chosen is not None:
        fields = [one | {"metadata": (one.get("metadata") or {}) | {"selected": True}} for one in fields]
        # Older taps, and Meltano's SDK, look for these beside the metadata.
        keys = ("replication-method", "replication-key")
        entry = entry | {key.replace("-", "_"): chosen[key] for key in keys if chosen.get(key)}
    schema = (entry.get("schema") or {}) | {"selected": is_on}
    return entry | {"schema": schema, "metadata": [own, *fields]}
