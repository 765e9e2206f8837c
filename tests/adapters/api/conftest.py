"""A small shop's API, in all the styles that the `http` adapter reads."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.support.api import QUICK, FakeApi, Response, route

KEY = "the-shop-key-123"
START = datetime(2026, 3, 1, tzinfo=UTC)


class Shop(FakeApi):
    def __init__(self):
        super().__init__()
        self.rows = [self.row(number) for number in range(1, 24)]
        self.max_size, self.cap, self.reply = 5, None, None
        self.received, self._remembered = [], {}

    @staticmethod
    def row(number, hours=None, **more):
        moment = START + timedelta(hours=number * 3 if hours is None else hours)
        return {"id": number, "name": f"n{number}", "updated": moment.isoformat().replace("+00:00", "Z"), **more}

    def authenticate(self, request):
        keys = (request.token, request.headers.get("X-Key"), request.query.get("key"))
        if KEY not in keys and request.token not in self.tokens.live and request.basic not in ((KEY, ""), ("å", KEY)):
            raise Response(401, {"error": {"message": f"Bad key {request.token}"}})

    def _matching(self, query):
        since, until = query.get("since", ""), query.get("until", "9")
        return [row for row in self.rows if since < row.get("updated", "5") < until][: self.cap]

    def _page(self, query, start):
        rows, size = self._matching(query), min(int(query.get("size", 100)), self.max_size)
        return rows[start : start + size], start + size if start + size < len(rows) else None

    @route("GET", "/page")
    def page(self, request):
        rows, _ = self._page(request.query, (int(request.query.get("page", 1)) - 1) * self.max_size)
        return {"data": rows, "total": len(self.rows)}

    @route("GET", "/offset")
    def offset(self, request):
        return self._page(request.query, int(request.query["offset"]))[0]

    @route("GET", "/cursor")
    def cursor(self, request):
        rows, following = self._page(request.query, int(request.query.get("after", "c+/0").removeprefix("c+/")))
        return {"users": rows, "meta": {"next": following and f"c+/{following}"}}

    @route("POST", "/search")
    def search(self, request):
        rows, following = self._page({}, request.json.get("page", {}).get("after", 0))
        return {"result": {"hits": rows}, "next": following}

    @route("GET", "/link")
    def link(self, request):
        rows, following = self._page(request.query, int(request.query.get("from", 0)))
        kept = "".join(f"&{name}={request.query[name]}" for name in ("since", "until") if name in request.query)
        return Response(200, rows, {"Link": f'</link?from={following}{kept}>; rel="next"'} if following else {})

    @route("GET", "/users/{name}/orders")
    def orders(self, request, name):
        return [{"order": f"{name}-{number}"} for number in range(7)][int(request.query["offset"]) :][:5]

    @route("GET", "/fixed")
    def fixed(self, request):
        return self.reply(request) if callable(self.reply) else self.reply

    @route("POST", "/contacts")
    def create(self, request):
        if (key := request.headers.get("Idempotency-Key")) in self._remembered:
            return self._remembered[key]
        rows = request.json.get("rows", [request.json])
        bad = [row for row in rows if "@" not in row["email"]]
        if bad and "partial" not in request.query:
            return Response(422, {"message": f"{bad[0]['email']} is no address"})
        self.received += [row for row in rows if row not in bad]
        results = [{"error": "no address"} if row in bad else {"id": 1} for row in rows]
        response = Response(207 if bad else 201, {"results": results})
        self._remembered |= {key: response} if key else {}
        return response

    @route("PUT", "/contacts/{name}")
    def replace(self, request, name):
        self.received.append({name: request.json})


@pytest.fixture
def shop(workspace):
    with Shop() as fake:
        workspace.vault(shop={"type": "api_key", "credentials": {"api_key": KEY}})
        yield fake


@pytest.fixture
def connector(shop):
    return lambda path, **config: {
        "adapter_id": "http",
        "credential_id": "shop",
        "config": {"url": shop.url + path, **config},
    }


@pytest.fixture
def read(workspace, connector):
    """Writes a pipeline that reads the path into the table t."""

    def write(path, keys=None, source=None, **config):
        workspace.pipeline(connector(path, table="t", **config) | (source or {}), **QUICK | (keys or {}))

    return write


@pytest.fixture
def loaded(workspace):
    return lambda columns="id, name": workspace.duck(f"SELECT {columns} FROM t ORDER BY 1")
