"""One pass over a slot's changes: which transactions a snapshot sees, and what they did to a table."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from openetl_dagster.adapters.databases.postgresql.log.pgoutput import BEGIN, Attribute, Messages, malformed
from openetl_dagster.types.batches import Batches

# A commit's LSN and time. A server that was restored may reuse the LSN, but not with the same time.
Commit = tuple[int, int]


def visibility(snapshot: str) -> Callable[[np.ndarray], np.ndarray]:
    """Gives a test for whether the snapshot sees each transaction. The log has only the lower 32 bits of an id."""
    _, following, running = snapshot.split(":")
    open_ids = [int(one) % 2**32 for one in running.split(",") if one]
    return lambda ids: ((ids - int(following)) % 2**32 >= 2**31) & ~np.isin(ids, open_ids)


@dataclass
class LogPass:
    since: int
    # Where the next pass must start: the end of this one, or the first commit that the snapshot does not see.
    resume: int
    sees: Callable[[np.ndarray], np.ndarray]
    # A commit that the log must have, unless the server was restored. It is set to None when the pass finds it.
    expected: Commit | None = None
    last_commit: Commit | None = None
    latest: dict[int, int] = field(default_factory=dict)
    # By table, the last commit before `since` that changed it.
    skipped: dict[int, Commit] = field(default_factory=dict)
    _columns: dict[int, list[Attribute]] = field(default_factory=dict)
    # The transaction that the last batch left open: its commit's LSN and time, and whether it is wanted.
    _open: tuple[int, int, bool] | None = None

    def drain(self, batches: Batches) -> Self:
        deque(self.changes(batches, []), maxlen=0)
        return self

    def changes(self, batches: Batches, tables: list[int]) -> Iterator[tuple[Messages, list[Attribute], np.ndarray]]:
        """Yields the indexes of the messages that are about these tables, are new, and are visible in the snapshot."""
        with closing(batches):
            for messages in (Messages(batch[0]) for batch in batches if batch.num_rows):
                wanted = self._wanted(messages)
                for columns, numbers in messages.runs(tables, self._columns):
                    if (numbers := numbers[wanted[numbers]]).size:
                        yield messages, columns, numbers

    def _wanted(self, messages: Messages) -> np.ndarray:
        begun, is_begin = messages.transactions(), messages.kinds == BEGIN
        if self._open is None and not is_begin[0]:
            raise malformed("a change comes before its transaction")
        seen, is_new = self.sees(begun.ids), begun.commits >= self.since
        self.resume = int(begun.commits[is_new & ~seen].min(initial=self.resume))
        if self.expected and ((begun.commits == self.expected[0]) & (begun.times == self.expected[1])).any():
            self.expected = None
        if seen.any():
            self.last_commit = int(begun.commits[seen][-1]), int(begun.times[seen][-1])
        # Each message gets the values of its transaction. Number 0 is the one that the last batch left open.
        transaction, per_transaction = np.cumsum(is_begin), (begun.commits, begun.times, seen & is_new)
        pairs = zip(self._open or (0, 0, False), per_transaction, strict=True)
        commits, times, wanted = (np.append(carried, values)[transaction] for carried, values in pairs)
        self._open = int(commits[-1]), int(times[-1]), bool(wanted[-1])
        for table, number in _last_of_each(messages.tables, ~is_begin):
            self.latest[table] = int(commits[number])
        for table, number in _last_of_each(messages.tables, ~is_begin & (commits < self.since)):
            self.skipped[table] = int(commits[number]), int(times[number])
        return np.asarray(wanted)


def _last_of_each(tables: np.ndarray, among: np.ndarray) -> Iterator[tuple[int, int]]:
    """Each table with the index of its last message."""
    numbers = np.flatnonzero(among)[::-1]
    found, first = np.unique(tables[numbers], return_index=True)
    return zip(found.tolist(), numbers[first].tolist(), strict=True)
