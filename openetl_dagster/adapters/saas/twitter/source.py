"""Reads no more posts than the limit, and remembers which ids that leaves for later syncs."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from openetl_dagster.adapters.api import Download
from openetl_dagster.adapters.api.network.messages import Call, Reply
from openetl_dagster.adapters.api.reading.paging import page_size
from openetl_dagster.adapters.api.reading.spans import Records, Span, spell
from openetl_dagster.adapters.api.source import Fetch
from openetl_dagster.adapters.saas.declaring import tested_columns
from openetl_dagster.adapters.saas.source import SaasSource
from openetl_dagster.adapters.saas.twitter import SEARCH, TwitterConfig, ids
from openetl_dagster.adapters.saas.twitter.ids import Stretch, first_id, time_of
from openetl_dagster.adapters.saas.twitter.rows import field_params, to_row, with_columns
from openetl_dagster.types.errors import AdapterError, ErrorCode

# A newer post may still be missing from X's index while later ones are there.
_SETTLING = timedelta(seconds=30)
# What the recent search reaches, less the time that a read may have to wait.
_RECENT = timedelta(days=7, minutes=-20)
# How long a start that an error suggests stays within that.
_TIME_TO_ACT = timedelta(hours=6)
_SMALLEST_PAGE, _ITEMS_AT_ONCE = 10, 100
# How many of its newest posts a timeline gives at most. Deleted ones count too, so it may end a little sooner.
_OWN_POSTS_CAP, _OTHER_CAP, _NEAR = 3200, 800, 0.9
_NO_BOUND = 2**63
_GONE = ("resource-not-found", "not-authorized-for-resource", "resource-unavailable")


class TwitterSource(SaasSource[TwitterConfig]):
    def download(self, table: str) -> Download:
        connector, params = self.connector, self.config.query_params
        download = self.config.download(table)
        tested = tested_columns(connector)
        given = str(params.get(next(iter(field_params(download, self.config.fields_parameter))), "")).split(",")
        names = [*connector.fields, *tested, *filter(None, given), *["includes"] * ("expansions" in params)]
        return with_columns(super().download(table), names)

    def pages(self, fetch: Fetch) -> Records:
        return self._posts(fetch) if fetch.download.paging else self._looked_up(fetch)

    def records(self, download: Download, reply: Reply) -> list[Any]:
        errors = reply.get("errors") or []
        is_lookup = download.paging is None and all(str(one.get("type")).endswith(_GONE) for one in errors)
        if errors and not is_lookup and (download.paging is None or reply.get("meta") is None):
            raise self.client.failure(Call(download.path), reply)
        if errors:
            titles = ", ".join(sorted({str(one.get("title")) for one in errors}))
            self.warn(f"X left out {len(errors)} of the items that were asked for ({titles}).")
        return [to_row(download, record, reply.get("includes")) for record in super().records(download, reply)]

    def check(self) -> None:
        reply = self.client.send(call := Call("/users/me", accept=(403,)))
        # That is what a good token of an app gets, since it stands for no user.
        if reply.status == 403 and not str(reply.get("type")).endswith("unsupported-authentication"):
            raise self.client.failure(call, reply)

    def probe(self, table: str) -> str:
        """A sync stops at the same id, so it takes every post that a probe has seen."""
        download, top = self.config.download(table), self._top()
        if table == SEARCH and top <= first_id(ids.now() - _RECENT):
            return ""
        call = self._call(download, until_id=top, max_results=_SMALLEST_PAGE)
        newest = next((row["id"] for row in self.records(download, self.client.send(call))), "")
        # A quiet search is synced daily too, so that its position stays within reach.
        return f"{newest} {ids.now().date()}" if table == SEARCH else newest

    def _call(self, download: Download, **params: Any) -> Call:
        query = self.config.query if download.id == SEARCH else None
        fields = field_params(download, self.config.fields_parameter)
        return self.call(download, Span(), {}).with_params({"query": query, **fields, **params})

    def _looked_up(self, fetch: Fetch) -> Records:
        download, size = fetch.download, min(fetch.limit or _ITEMS_AT_ONCE, _ITEMS_AT_ONCE)
        paths = {"ids": download.path} | ({"usernames": "/users/by"} if download.path == "/users" else {})
        for name, path in paths.items():
            items = self.config.items(name)
            for start in range(0, len(items), size):
                call = self._call(download, **{name: ",".join(items[start : start + size])})
                yield self.records(download, self.client.send(replace(call, path=path)))

    def _top(self) -> int:
        return min(first_id(ids.now() - _SETTLING - timedelta(seconds=self.client.lag)), self._ceiling())

    def _ceiling(self) -> int:
        end = self.config.moment("end_time")
        return min(first_id(end) if end else _NO_BOUND, int(self.config.until_id or _NO_BOUND))

    def _bottom(self, fetch: Fetch) -> int:
        marks = [self.config.moment("start_time"), fetch.span.since, int(self.config.since_id or 0)]
        return max(first_id(mark) - 1 if isinstance(mark, datetime) else mark or 0 for mark in marks)

    def _stretches(self, fetch: Fetch) -> Iterator[Stretch]:
        """What an earlier sync has left, and then what is new."""
        earlier, is_open = None, False
        if fetch.state:
            last = Stretch.model_validate(fetch.state)
            earlier = None if last.is_read else last
            yield last
            above = max(last.top - 1, last.above)
        else:
            above = self._bottom(fetch)
            if fetch.download.id == SEARCH and not above and self._top() > _reach():
                above, is_open = _reach(), True
        yield Stretch(above=above, below=(top := self._top()), top=top, earlier=earlier, is_open=is_open)

    def _posts(self, fetch: Fetch) -> Records:
        """Newest first, so the position moves on only when a stretch has been read to its bottom."""
        left = fetch.limit
        for stretch in self._stretches(fetch):
            while not stretch.is_read and left != 0:
                for rows in self._read(fetch.download, stretch, left):
                    left = left and left - len(rows)
                    yield rows
            # By now it is known whether X's clock is behind ours.
            stretch.top = min(stretch.top, max(self._top(), stretch.above + 1))
            fetch.state = stretch.model_dump()
            if not stretch.is_read:
                fetch.has_more, fetch.is_whole = self.cdc is not None, False
                return

    def _read(self, download: Download, stretch: Stretch, left: int | None) -> Records:
        """Stops before a page that would bring more than is `left`, since X bills for all of it."""
        assert download.paging is not None
        size = max(min(page_size(self.client, download.paging), left or _ITEMS_AT_ONCE), _SMALLEST_PAGE)
        call = self._bounded(download, stretch).with_params({"max_results": size})
        with closing(self.replies(download, call)) as pages:
            for page in pages:
                if page.reply.status == 403:
                    self._give_up_old_posts(call, page.reply, stretch)
                    return
                new = [row for row in page.records if stretch.above < int(row["id"]) < stretch.below]
                if rows := new[:left]:
                    stretch.below, stretch.count = int(rows[-1]["id"]), stretch.count + len(rows)
                    left = left and left - len(rows)
                    yield rows
                if rows and left is not None and left < size and (rows != new or page.reply.get("meta.next_token")):
                    return
        if download.id != SEARCH:
            self._check_reach(download, stretch)
        stretch.has_ended, stretch.earlier = True, None

    def _bounded(self, download: Download, stretch: Stretch) -> Call:
        if download.id != SEARCH or stretch.above >= first_id(ids.now() - _RECENT):
            return self._call(download, since_id=stretch.above or None, until_id=stretch.below)
        # Without a start time, the archive goes back only 30 days.
        start, end = time_of(stretch.above), time_of(stretch.below) + timedelta(seconds=1)
        call = self._call(download, start_time=spell(start), end_time=spell(end))
        return replace(call, path="/tweets/search/all", lane="archive", accept=(403,))

    def _give_up_old_posts(self, call: Call, reply: Reply, stretch: Stretch) -> None:
        """Only where they would be the oldest in the target, and nobody has asked for them."""
        reach = _reach()
        said = "posts that are over 7 days old are only in X's archive, which takes an app's bearer token"
        if not stretch.is_open:
            start = spell(time_of(reach) + _TIME_TO_ACT)
            advice = f"Use one as the credential. Or, to go on without older posts, set start_time to {start}"
            raise self.client.failure(call, reply, said=f"{said}. {advice}")
        start = spell(time_of(min(reach, stretch.below)))
        self.warn(f"The first syncs reach back only to {start}: {said}. A higher limit gets further.")
        stretch.above = min(reach, stretch.below - 1)

    def _check_reach(self, download: Download, stretch: Stretch, newer: int = 0) -> None:
        """A timeline ends at its cap just as it does at its first post. Only an older post proves that it did not."""
        if stretch.earlier:
            self._check_reach(download, stretch.earlier, stretch.count)
        is_own = download.id == "user_tweets" and "replies" not in str(self.config.query_params.get("exclude"))
        cap = _OWN_POSTS_CAP if is_own else _OTHER_CAP
        # Posts above the user's bound count too, and their number is unknown.
        if stretch.count + newer < _NEAR * cap and stretch.top < self._ceiling():
            return
        older = self._call(download, until_id=stretch.above + 1, max_results=_SMALLEST_PAGE)
        if not stretch.above or not self.records(download, self.client.send(older)):
            start = spell(time_of(stretch.below) + timedelta(seconds=1))
            message = f"X gives only about the newest {cap:,} posts of {download.id}, and there may be older ones."
            advice = f"Set config.start_time to {start} or later. {SEARCH} can reach the others."
            raise AdapterError(f"{message} {advice}", ErrorCode.DOWNLOAD_FAILED)


def _reach() -> int:
    """The oldest id that the recent search is sure to take a minute from now."""
    return first_id(ids.now() - _RECENT + timedelta(minutes=1))
