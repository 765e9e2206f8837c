"""Rate limits. Only lower bounds on time are asserted, which a slow machine cannot break."""

import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import pytest

from openetl_dagster.types.errors import AdapterError
from tests.support.api import Response
from tests.support.workspace import Workspace, duck


def test_the_rate_holds_across_assets_that_run_side_by_side(workspace, shop, connector):
    shop.latency = 0.01
    limits = {"requests_per_second": 40, "concurrent_requests": 2}
    spaces = [Workspace(workspace.folder) for _ in range(3)]
    for number, space in enumerate(spaces):
        space.config = workspace / f"{number}.yaml"
        source = connector("/page", paging={"type": "page", "total": "total"})
        space.pipeline(source, duck(path=f"{number}.duckdb"), id=f"p{number}", rate_limiting=limits)
    started = time.monotonic()
    with ThreadPoolExecutor(3) as pool:
        assert [result.metrics.loaded_count for result in pool.map(Workspace.sync, spaces)] == [23] * 3
    assert all(request.at - started >= place / 40 for place, request in enumerate(shop.requests))
    assert shop.most_at_once <= 2


@pytest.mark.parametrize(
    "response",
    [
        Response(429, headers={"Retry-After": "0.3"}),
        Response(403, headers={"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "0.3"}),
        # By the server's own clock, which is years behind.
        Response(
            429, headers={"Date": formatdate(1.6e9, usegmt=True), "Retry-After": formatdate(1.6e9 + 1, usegmt=True)}
        ),
        Response(200, [], {"RateLimit-Remaining": "0", "RateLimit-Reset": "0.3", "Link": '</link>; rel="next"'}),
    ],
)
def test_the_wait_that_a_server_asks_for_is_kept(workspace, shop, read, response):
    read("/link")
    shop.fault(response)
    assert workspace.sync().metrics.loaded_count == 23
    assert shop.requests[1].at - shop.requests[0].at >= 0.29


def test_retries_on_a_rate_limit_have_their_own_count(workspace, shop, read):
    shop.limit(0, 60)
    read("/link", {"rate_limiting": {"max_retries_on_rate_limit": 5}})
    with pytest.raises(AdapterError, match="HTTP 429") as raised:
        workspace.sync()
    assert (raised.value.code, len(shop.requests)) == ("RATE_LIMITED", 6)


def test_a_slow_reply_fails_and_is_never_cut(workspace, shop, read):
    shop.latency = 0.2
    read("/link", {"error_handling": {"max_retries": 0}}, {"timeout": 50})
    with pytest.raises(AdapterError, match=r"timeout of 0\.05 s"):
        workspace.sync()
