"""Which fields X is asked for, and its records as rows."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any
from xml.sax.saxutils import unescape

from openetl_dagster.adapters.api.source import Download, Record
from openetl_dagster.adapters.saas.declarations import typed
from openetl_dagster.types.records import dumps

# Maps the names in `tweet.fields` to those in `post.fields`.
_NEWER = {
    "note_tweet": "note_post",
    "referenced_tweets": "referenced_posts",
    "edit_history_tweet_ids": "edit_history_post_ids",
}
_OLDER = {newer: older for older, newer in _NEWER.items()}
_TEXTS = (
    "source reply_settings community_id card_uri profile_image_url profile_banner_url verified_type subscription_type "
    "pinned_tweet_id most_recent_tweet_id"
)
_PLAIN = typed({"text": _TEXTS, "boolean": "possibly_sensitive is_identity_verified"})
_OURS = ("original_id", "includes")


def with_columns(download: Download, names: Iterable[str]) -> Download:
    """X leaves out a field that has no value, so each needs a declared column."""
    more = {name: _PLAIN.get(name, "json") for name in map(str.lower, names) if name not in download.columns}
    return replace(download, columns={**download.columns, **more})


def field_params(download: Download, parameter: str) -> dict[str, str]:
    names = [name for name in download.columns if name not in _OURS]
    if "text" not in names:
        return {"user.fields": ",".join(names)}
    spelling = _NEWER if parameter == "post.fields" else {}
    return {parameter: ",".join(spelling.get(name, name) for name in dict.fromkeys([*names, "note_tweet"]))}


def to_row(download: Download, record: Record, includes: Mapping[str, Any] | None) -> Record:
    row = {_OLDER.get(name, name): value for name, value in record.items()}
    if "text" in row:
        # The text of a long post is cut, and `&`, `<` and `>` are written as in HTML.
        row["text"] = (row.get("note_tweet") or {}).get("text") or unescape(row["text"])
        row["original_id"] = (row.get("edit_history_tweet_ids") or [row["id"]])[0]
    if "repost_count" in (counts := row.get("public_metrics") or {}):
        counts["retweet_count"] = counts.pop("repost_count")
    if includes:
        whole = dumps(record)
        row["includes"] = {
            kind: [one for one in objects if dumps(one.get("id") or one.get("media_key")) in whole]
            for kind, objects in includes.items()
        }
    return {name: value for name, value in row.items() if name != "note_tweet" or name in download.columns}
