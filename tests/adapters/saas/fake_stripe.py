"""Stripe: lists that run newest first, 30 days of events, and idempotent creation."""

import copy
import itertools
import time
from email.utils import formatdate

from tests.support.api import FakeApi, Response, route
from tests.support.specs import openapi, unbracketed

KEY = "sk_test_of_the_fake"
SPEC = "stripe/spec3-2023-08-16-subset.json.gz"
MARCH = 1772323200
DAY = 86400


def _zeros(names, value=0):
    return dict.fromkeys(names.split(), value)


_USUAL = {
    "charge": {"amount": 1, "billing_details": {}, "currency": "eur", "status": "succeeded"}
    | _zeros("amount_captured amount_refunded")
    | _zeros("captured disputed paid refunded", False),
    "customer": {"email": None, "balance": 0},
    "invoice": {"status": "open", "automatic_tax": {"enabled": False}, "collection_method": "send_invoice"}
    | {"currency": "eur", "default_tax_rates": [], "total_tax_amounts": [], "payment_settings": {}}
    | {"status_transitions": {}, "lines": []}
    | _zeros("attempted paid paid_out_of_band", False)
    | _zeros("amount_due amount_paid amount_remaining amount_shipping attempt_count period_end period_start total")
    | _zeros("post_payment_credit_notes_amount pre_payment_credit_notes_amount starting_balance subtotal"),
    "product": {"active": True, "features": [], "images": [], "name": "Tea", "updated": MARCH},
    "subscription": {"status": "active", "automatic_tax": {"enabled": False}, "cancel_at_period_end": False}
    | {"collection_method": "send_invoice", "currency": "eur", "customer": "customer_1", "items": []}
    | _zeros("billing_cycle_anchor current_period_end current_period_start start_date", MARCH),
    "refund": {"amount": 1, "currency": "eur"},
    "payment_intent": {"amount": 1, "capture_method": "automatic", "confirmation_method": "automatic"}
    | {"currency": "eur", "payment_method_types": ["card"], "status": "succeeded", "client_secret": "pi_secret_1"},
    "price": {"active": True, "billing_scheme": "per_unit", "currency": "eur", "product": "p", "type": "one_time"},
}
_INPUTS = {
    "customer": {"email", "name", "address", "metadata", "balance", "preferred_locales"},
    "invoice": {"customer", "due_date", "auto_advance", "collection_method"},
    "product": {"id", "name", "images", "active"},
}


def failure(status, message, kind="invalid_request_error", **headers):
    return Response(status, {"error": {"type": kind, "message": message}}, headers)


class Stripe(FakeApi):
    def __init__(self):
        super().__init__()
        self.objects, self.events, self.forms = {kind: {} for kind in _USUAL}, [], []
        self._numbers, self._replies = itertools.count(1), {}
        # How far its clock is in the past, in seconds.
        self.behind = 0
        self.spec = openapi(SPEC)

    @property
    def config(self):
        return {"base_url": f"{self.url}/v1"}

    def add(self, kind, id_=None, event="created", **fields):
        id_ = id_ or f"{kind}_{len(self.objects[kind]) + 1}"
        usual = {"id": id_, "object": kind, "created": MARCH, "livemode": False, "metadata": {}}
        self.objects[kind][id_] = usual | copy.deepcopy(_USUAL[kind]) | fields
        self.change(kind, id_, event)

    def change(self, kind, id_, event="updated", **fields):
        self.objects[kind][id_] |= fields
        # Events are in the account's API version, so their copies are of no use.
        subject = {name: value for name, value in self.objects[kind][id_].items() if name in ("id", "object", "charge")}
        if event:
            self.announce(f"{kind}.{event}", subject)

    def announce(self, type_, subject):
        event = {"id": f"evt_{next(self._numbers)}", "object": "event", "livemode": False, "pending_webhooks": 0}
        self.events.append(
            event | {"created": int(time.time() - self.behind), "type": type_, "data": {"object": subject}}
        )

    def delete(self, kind, id_):
        self.change(kind, id_, "deleted", deleted=True)

    def answer(self, request):
        response, cut = super().answer(request)
        if response:
            response.headers = response.headers | {"Date": formatdate(time.time() - self.behind, usegmt=True)}
        return response, cut

    def authenticate(self, request):
        if request.token not in (KEY, KEY.replace("test", "live")):
            raise failure(401, f"Invalid API Key provided: {request.token}")
        assert request.headers["Stripe-Version"] == "2025-02-24.acacia"

    def throttled(self, request):
        return failure(429, "Too many requests", **{"Stripe-Rate-Limited-Reason": "global-rate"})

    def inspect(self, request, response):
        # The spec is cut down, and lacks some paths.
        if self.spec and self.spec.has(request):
            self.spec.check(request, response)

    def _page(self, request, rows, shown=lambda row: row):
        query = request.query
        limit, after = int(query.get("limit", 10)), query.get("starting_after")
        if not 1 <= limit <= 100:
            raise failure(400, "Invalid limit")
        first, last = int(query.get("created[gte]", 0)), int(query.get("created[lte]", 2**40))
        rows = rows[[row["id"] for row in rows].index(after) + 1 :] if after else rows
        rows = [row for row in rows if first <= row.get("created", 0) <= last and not row.get("deleted")]
        data = [shown(row) for row in rows[:limit]]
        return {"object": "list", "url": request.path, "has_more": len(rows) > limit, "data": data}

    def _shown(self, row, expand=()):
        urls = {"lines": f"/v1/invoices/{row['id']}/lines", "items": f"/v1/subscription_items?subscription={row['id']}"}
        inner = {
            name: {"object": "list", "url": url, "has_more": len(row[name]) > 10, "data": row[name][:10]}
            for name, url in urls.items()
            if name in row
        }
        return row | inner | {name: self.objects[name][row[name]] for name in expand}

    @route("GET", "/v1/events")
    def list_events(self, request):
        oldest = time.time() - self.behind - 30 * DAY
        return self._page(request, [event for event in reversed(self.events) if event["created"] > oldest])

    @route("GET", "/v1/subscription_items")
    def list_items(self, request):
        return self._page(request, self.objects["subscription"][request.query["subscription"]]["items"])

    @route("GET", "/v1/invoices/{id_}/lines")
    def list_lines(self, request, id_):
        return self._page(request, self.objects["invoice"][id_]["lines"])

    @route("GET", "/v1/{kind}s")
    def list_objects(self, request, kind):
        rows = sorted(self.objects[kind].values(), key=lambda row: row["created"])[::-1]
        rows = [row for row in rows if not row.get("test_clock")]
        if kind == "subscription" and request.query.get("status") != "all":
            rows = [row for row in rows if row["status"] != "canceled"]
        if kind == "price":
            rows = [row for row in rows if row["active"] == (request.query.get("active") != "false")]
        expand = request.lists.get("expand[]", ())
        assert all(path.startswith("data.") for path in expand)
        return self._page(request, rows, lambda row: self._shown(row, [path[5:] for path in expand]))

    @route("GET", "/v1/{kind}s/{id_}")
    def retrieve(self, request, kind, id_):
        row = self.objects[kind].get(id_, {"deleted": True})
        if row.get("deleted"):
            gone = {"id": id_, "object": kind, "deleted": True}
            return gone if kind == "customer" else failure(404, f"No such {kind}: '{id_}'")
        return self._shown(row, request.lists.get("expand[]", ()))

    @route("POST", "/v1/{kind}s")
    def create(self, request, kind):
        key, form = request.headers["Idempotency-Key"], unbracketed(request.form)
        if key in self._replies:
            content, reply = self._replies[key]
            return reply if content == request.content else failure(400, "Other parameters", "idempotency_error")
        if unknown := set(form) - _INPUTS[kind]:
            return failure(400, f"Received unknown parameter: {unknown.pop()}")
        if "@" not in form.get("email", "@"):
            return failure(400, f"Invalid email address: {form['email']}")
        self.forms.append(form)
        id_ = form.get("id") or f"new_{next(self._numbers)}"
        self.add(kind, id_, **{name: form[name] for name in ("email", "name", "customer") if name in form})
        self._replies[key] = request.content, self._shown(self.objects[kind][id_])
        return self._replies[key][1]
