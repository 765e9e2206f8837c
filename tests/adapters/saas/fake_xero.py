"""Xero: two organisations, pages in the order of change, and batches that fail row by row."""

import re
import time
import uuid
from datetime import UTC, datetime

from tests.support.api import FakeApi, Response, route
from tests.support.specs import openapi

SPEC = "xero/xero_accounting.yaml.gz"
ROOT = "/api.xro/2.0"
MARCH = 1772323200
DAY = 86400
TENANT, OTHER = str(uuid.UUID(int=0xA)), str(uuid.UUID(int=0xB))
_UNIQUE = {"Contact": "Name", "Invoice": "InvoiceNumber", "Item": "Code", "Account": "Code"}


def stamp(seconds, zone="+0000"):
    return f"/Date({round(seconds * 1000)}{zone})/"


def _seconds(text):
    return int(re.search(r"-?\d+", text)[0]) / 1000


class Xero(FakeApi):
    def __init__(self):
        super().__init__()
        self.rows, self.names = {kind: [] for kind in _UNIQUE}, {TENANT: "Acme Ltd", OTHER: "Other Ltd"}
        self.tokens.rotates = self.tokens.basic = True
        self.batches, self._replies = [], {}
        # The docs do not say whether If-Modified-Since includes its own second.
        self.inclusive = False

    @property
    def config(self):
        return {"base_url": self.url + ROOT, **self.tokens.config}

    def add(self, kind, at=MARCH, **fields):
        row = {f"{kind}ID": str(uuid.UUID(int=len(self.rows[kind]) + 1)), "UpdatedDateUTC": stamp(at)} | fields
        self.rows[kind].append(row)
        return row

    def edit(self, row, **fields):
        row |= fields | {"UpdatedDateUTC": stamp(time.time())}

    def authenticate(self, request):
        if request.token not in self.tokens.live:
            raise Response(401, {"Title": "Unauthorized", "Status": 401, "Detail": "TokenExpired"})
        if request.path != "/connections" and request.headers["xero-tenant-id"] != TENANT:
            raise Response(403, {"Title": "Forbidden", "Status": 403, "Detail": "AuthenticationUnsuccessful"})
        assert request.headers["Accept"] == "application/json"

    def throttled(self, request, problem="minute", wait=0.06):
        return Response(429, None, {"Retry-After": wait, "X-Rate-Limit-Problem": problem})

    def inspect(self, request, response):
        if spec := openapi("xero/xero-identity.yaml" if request.path == "/connections" else SPEC):
            spec.check(request if request.path != "/connections" else _as_listed(request), response, ROOT)

    @route("GET", "/connections")
    def connections(self, request):
        found = [(id_, name, "ORGANISATION") for id_, name in self.names.items()]
        return [
            {"id": str(uuid.uuid4()), "tenantId": id_, "tenantName": name, "tenantType": kind}
            for id_, name, kind in [(str(uuid.uuid4()), "Acme Ltd", "PRACTICEMANAGER"), *found]
        ]

    @route("GET", ROOT + "/{kind}s")
    def list_rows(self, request, kind):
        query = request.query
        rows = sorted(self.rows[kind], key=lambda row: (_seconds(row["UpdatedDateUTC"]), row[f"{kind}ID"]))
        if since := request.headers["If-Modified-Since"]:
            floor = datetime.strptime(since, "%Y-%m-%dT%H:%M:%S").replace(tzinfo=UTC).timestamp() + (not self.inclusive)
            rows = [row for row in rows if _seconds(row["UpdatedDateUTC"]) >= floor]
        if query.get("includeArchived") != "true":
            rows = [row for row in rows if row.get("ContactStatus") != "ARCHIVED"]
        rows = [row for row in rows if query.get("searchTerm", "") in row.get("Name", "")]
        if "where" in query:
            days = re.fullmatch(r"Date>=DateTime\((.*)\) AND Date<=DateTime\((.*)\)", query["where"]).groups()
            first, last = (datetime(*map(int, day.split(",")), tzinfo=UTC).timestamp() for day in days)
            rows = [row for row in rows if first <= _seconds(row["Date"]) <= last]
        if "order" in query:
            assert query["order"] == "UpdatedDateUTC DESC"
            rows.reverse()
        assert kind in ("Contact", "Account") or query["unitdp"] == "4", "prices would be rounded"
        if kind in ("Item", "Account"):
            return {"Status": "OK", f"{kind}s": rows}
        number, size = int(query["page"]), min(int(query.get("pageSize", 100)), 1000)
        paging = {"page": number, "pageSize": size, "pageCount": -(-len(rows) // size), "itemCount": len(rows)}
        return {"Status": "OK", "pagination": paging, f"{kind}s": rows[(number - 1) * size : number * size]}

    @route("PUT", ROOT + "/{kind}s")
    def create(self, request, kind):
        if (key := request.headers["Idempotency-Key"]) in self._replies:
            return self._replies[key]
        sent = [request.json] if kind == "Account" else request.json[f"{kind}s"]
        self.batches.append(len(sent))
        name, results = _UNIQUE[kind], []
        for row in sent:
            if row.get(name) in [other.get(name) for other in self.rows[kind]]:
                errors = [{"Message": f"{name} {row[name]} must be unique."}, {"Message": "Choose another."}]
                results.append(row | {"StatusAttributeString": "ERROR", "ValidationErrors": errors})
            else:
                results.append(self.add(kind, time.time(), **row) | {"StatusAttributeString": "OK"})
        if kind == "Account" and "ValidationErrors" in results[0]:
            return Response(400, {"ErrorNumber": 10, "Type": "ValidationException", "Elements": results})
        assert kind == "Account" or request.query["summarizeErrors"] == "false"
        self._replies[key] = {"Status": "OK", f"{kind}s": results}
        return self._replies[key]


def _as_listed(request):
    """The spec writes the path with a capital, and the docs without."""
    return type(request)(request.method, "/Connections", request.headers, request.content)
