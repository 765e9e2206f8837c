"""ChartMogul: cursors that never run out, and invoices that fail inside a 201."""

from base64 import b64decode, b64encode

from tests.support.api import FakeApi, Response, route

KEY = "the-chartmogul-key"
_PREFIXES = {"data_sources": "ds", "customers": "cus", "plans": "pl", "invoices": "inv", "subscriptions": "s"}
_NOT_FOUND = {"code": 404, "message": "Customer not found", "param": None}


class ChartMogul(FakeApi):
    def __init__(self):
        super().__init__()
        self.rows = {kind: [] for kind in _PREFIXES}

    @property
    def config(self):
        return {"base_url": f"{self.url}/v1"}

    def add(self, kind, **fields):
        self.rows[kind].append(row := {"uuid": f"{_PREFIXES[kind]}_{len(self.rows[kind]) + 1:02}"} | fields)
        return row

    def authenticate(self, request):
        if request.basic != (KEY, ""):
            raise Response(401, {"code": 401, "message": "No valid API key provided", "param": None})
        if self.most_at_once > 20:
            raise Response(503, b"Service Unavailable")

    def throttled(self, request):
        return Response(429, {"error": "Too many requests"})

    def _page(self, request, name, rows):
        size = int(request.query.get("per_page", 200))
        assert size <= 200 and "page" not in request.query
        start = int(b64decode(request.query.get("cursor", "Pj4+MA==")).lstrip(b">"))
        cursor = b64encode(b">>>%d" % (start + size)).decode()
        return {name: rows[start : start + size], "has_more": start + size < len(rows), "cursor": cursor}

    def _customer(self, uuid):
        if not any(row["uuid"] == uuid for row in self.rows["customers"]):
            raise Response(404, _NOT_FOUND)

    @route("GET", "/v1/ping")
    def ping(self, request):
        return {"data": "pong!"}

    @route("GET", "/v1/data_sources")
    def sources(self, request):
        return {"data_sources": self.rows["data_sources"]}

    @route("GET", "/v1/{kind}")
    def list_rows(self, request, kind):
        query, rows = request.query, self.rows[kind]
        rows = [row for row in rows if query.get("data_source_uuid") in (None, row.get("data_source_uuid"))]
        rows = [row for row in rows if query.get("with_disabled") == "true" or not row.get("disabled")]
        rows = [row for row in rows if query.get("validation_type") == "all" or not row.get("errors")]
        return self._page(request, "entries" if kind == "customers" else kind, rows)

    @route("GET", "/v1/customers/{uuid}/subscriptions")
    def subscriptions(self, request, uuid):
        self._customer(uuid)
        rows = [row for row in self.rows["subscriptions"] if row["owner"] == uuid]
        return self._page(request, "entries", [{k: v for k, v in row.items() if k != "owner"} for row in rows])

    @route("POST", "/v1/{kind}")
    def create(self, request, kind):
        name = "name" if kind == "data_sources" else "external_id"
        if name in request.json and any(row.get(name) == request.json[name] for row in self.rows[kind]):
            return Response(422, {"errors": {name: "Has already been taken."}})
        if not isinstance(request.json.get("attributes", {}).get("custom", []), list):
            return Response(400, {"error": "custom must be a list"})
        return Response(201, self.add(kind, **request.json))

    @route("POST", "/v1/import/customers/{uuid}/invoices")
    def import_invoices(self, request, uuid):
        self._customer(uuid)
        results = []
        for invoice in request.json["invoices"]:
            assert "customer_uuid" not in invoice
            if all("amount_in_cents" in line for line in invoice["line_items"]):
                results.append(self.add("invoices", customer_uuid=uuid, errors={}, **invoice))
            else:
                results.append(invoice | {"errors": {"line_items.amount_in_cents": ["can't be blank"]}})
        return Response(201, {"invoices": results})
