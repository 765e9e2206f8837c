"""Keeps all threads and processes that share a credential to its rate and its number of requests at once."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from openetl_dagster.adapters.api.network.messages import Call, Reply, http_time
from openetl_dagster.config.pipeline import RateLimiting
from openetl_dagster.runtime.store.base import ProjectStore
from openetl_dagster.types.errors import AdapterError, ErrorCode

# Above GitHub's hourly limit, and below the daily ones.
LONGEST_WAIT_SECONDS = 65 * 60
_QUOTA_HEADERS = ("X-RateLimit", "X-Rate-Limit", "RateLimit")


class RateLimiter:
    def __init__(
        self, store: ProjectStore, name: str, limits: RateLimiting, rates: Mapping[str, float], concurrency: int
    ) -> None:
        self._store, self._name, self._asked, self._rates = store, name, limits.requests_per_second, rates
        self.concurrency = limits.concurrent_requests or concurrency
        self._slots = [f"{name}/slot/{number}" for number in range(self.concurrency)]
        self.stopping = threading.Event()
        self.warn: Callable[[str], None] = lambda message: None

    @contextmanager
    def turn(self, call: Call) -> Iterator[None]:
        with self._store.lock(*self._slots):
            self.sleep(self._store.reserve(f"{self._name}/pause/{call.lane}", 0))
            if self._asked:
                self.sleep(self._store.reserve(f"{self._name}/rate/", 1 / self._asked))
            elif rate := self._rates.get(call.lane):
                self.sleep(self._store.reserve(f"{self._name}/rate/{call.lane}", call.cost / rate))
            yield

    def pause(self, call: Call, seconds: float) -> None:
        """Holds back every request of the call's lane."""
        self._store.reserve(f"{self._name}/pause/{call.lane}", 0, delay=seconds)

    def sleep(self, seconds: float) -> None:
        if seconds > 10:
            self.warn(f"Waiting {seconds:.0f} s, to keep to the rate limit or before the next try.")
        if self.stopping.wait(max(seconds, 0)):
            raise AdapterError("The run is stopping.", ErrorCode.DOWNLOAD_FAILED)


def retry_after(reply: Reply) -> float | None:
    text = reply.headers.get("Retry-After", "")
    moment = http_time(text)
    return _number(text) if moment is None else max(moment - reply.time, 0)


def quota_wait(reply: Reply) -> float | None:
    """The time until a quota that is used up starts again."""
    for prefix in _QUOTA_HEADERS:
        reset = _number(reply.headers.get(f"{prefix}-Reset", ""))
        if reply.headers.get(f"{prefix}-Remaining") == "0" and reset is not None:
            # A moment, in seconds or milliseconds, or else a span.
            return max(reset / (1000 if reset > 1e11 else 1) - reply.time, 0) if reset > 1e9 else reset
    return None


def _number(text: str) -> float | None:
    try:
        return max(number, 0) if math.isfinite(number := float(text)) else None
    except ValueError:
        return None
