"""HubSpot's CRM objects API, with its caps and its habit of ignoring what it does not know."""

import operator
from datetime import UTC, datetime, timedelta
from functools import cache

from tests.support.api import FakeApi, Response, route

KEY = "pat-na1-the-private-token"
START = datetime(2026, 3, 1, tzinfo=UTC)
_OBJECTS = "/crm/objects/2026-09/{kind}"
_OWN = {
    "contacts": {"email": "string", "firstname": "string", "lastname": "string", "score": "number", "vip": "bool"},
    "companies": {"name": "string", "domain": "string", "tags": "enumeration"},
    "deals": {"dealname": "string", "amount": "number", "dealstage": "enumeration", "closedate": "datetime"},
    "tickets": dict.fromkeys(
        ["subject", "content", "hs_pipeline", "hs_pipeline_stage", "hs_ticket_priority"], "string"
    ),
    "products": {"name": "string", "description": "string", "price": "number"},
}
_OPERATORS = {"GT": operator.gt, "GTE": operator.ge, "LT": operator.lt}


def cursor(kind):
    return "lastmodifieddate" if kind == "contacts" else "hs_lastmodifieddate"


def error(status, category, message, headers=None, **more):
    body = {"status": "error", "category": category, "message": message, "correlationId": "c-1", **more}
    return Response(status, body, headers)


@cache
def _number(text):
    return int(text) if text.isdecimal() else int(datetime.fromisoformat(text).timestamp() * 1000)


class HubSpot(FakeApi):
    def __init__(self):
        super().__init__()
        times = {"hs_object_id": "number", "createdate": "datetime"}
        self.properties = {kind: own | times | {cursor(kind): "datetime"} for kind, own in _OWN.items()}
        self.records, self.unindexed = {kind: {} for kind in _OWN}, set()
        # Ids soon get another digit, and are too large for 32 bits.
        self._last_id = 9_999_999_995

    @property
    def config(self):
        return {"base_url": self.url, **self.tokens.config}

    def add(self, kind, at=START, **values):
        self._last_id += 1
        id_ = str(self._last_id)
        self.records[kind][id_] = {"hs_object_id": id_, "createdate": _spelled(at)}
        return self.edit(kind, id_, at, **values)

    def edit(self, kind, id_, at=None, **values):
        self.records[kind][id_] |= values | {cursor(kind): _spelled(at or datetime.now(UTC) - timedelta(seconds=1))}
        return id_

    def authenticate(self, request):
        if request.token != KEY and request.token not in self.tokens.live:
            raise error(401, "EXPIRED_AUTHENTICATION", "The OAuth token used to make this call expired.")

    def throttled(self, request):
        return error(429, "RATE_LIMITS", "You have reached your ten_secondly_rolling limit.", policyName="TEN_SECONDLY")

    def _shown(self, kind, id_, names):
        names = [name for name in (*names, "hs_object_id", "createdate", cursor(kind)) if name in self.properties[kind]]
        return {"id": id_, "properties": {name: self.records[kind][id_].get(name) for name in names}, "archived": False}

    @route("GET", "/crm/properties/2026-09/{kind}")
    def definitions(self, request, kind):
        return {"results": [{"name": name, "type": type_} for name, type_ in self.properties[kind].items()]}

    @route("GET", _OBJECTS)
    def listing(self, request, kind):
        size, after = int(request.query.get("limit", 10)), int(request.query.get("after", 0))
        if len(request.target) > 8000:
            return Response(414, b"<html>Too long</html>")
        if size > 100:
            return error(400, "VALIDATION_ERROR", "You can only request at most 100 objects in one request.")
        ids, names = [id_ for id_ in self.records[kind] if int(id_) >= after], request.query["properties"].split(",")
        more = {"paging": {"next": {"after": ids[size]}}} if len(ids) > size else {}
        return {"results": [self._shown(kind, id_, names) for id_ in ids[:size]], **more}

    @route("POST", _OBJECTS + "/search")
    def search(self, request, kind):
        body, records = request.json, self.records[kind]
        size, after, groups = body.get("limit", 10), int(body.get("after", 0)), body.get("filterGroups", [])
        too_many = len(groups) > 5 or any(len(group["filters"]) > 6 for group in groups) or len(body["sorts"]) > 1
        if size > 200 or after + size > 10_000 or len(request.content) > 3000 or too_many:
            return error(400, "VALIDATION_ERROR", "There was a problem with the request.")

        def holds(values, test):
            value = values.get(test["propertyName"])
            if test["operator"] == "NOT_HAS_PROPERTY":
                return value is None
            return value is not None and _OPERATORS[test["operator"]](_number(value), int(test["value"]))

        ids = [
            id_
            for id_, values in records.items()
            if id_ not in self.unindexed
            and (not groups or any(all(holds(values, test) for test in group["filters"][::-1]) for group in groups))
        ]
        (sort,) = body["sorts"]
        ids.sort(key=lambda id_: _number(records[id_][sort["propertyName"]]), reverse=sort["direction"] != "ASCENDING")
        more = {"paging": {"next": {"after": str(after + size)}}} if len(ids) > after + size else {}
        results = [self._shown(kind, id_, body["properties"]) for id_ in ids[after : after + size]]
        return {"total": len(ids), "results": results, **more}

    @route("POST", _OBJECTS + "/batch/{action}")
    def batch(self, request, kind, action):
        inputs, results, errors = request.json["inputs"], [], []
        if len(inputs) > 100:
            return error(400, "VALIDATION_ERROR", "Object must have at most 100 inputs.")
        for one in inputs:
            try:
                results.append(getattr(self, f"_{action}")(kind, one, request.json))
            except Response as refusal:
                errors.append(refusal.body | {"context": {"objectWriteTraceId": [one.get("objectWriteTraceId")]}})
        body = {"status": "COMPLETE", "results": results[::-1]}
        if errors:
            return Response(207, body | {"numErrors": len(errors), "errors": errors})
        return Response(201 if action == "create" else 200, body)

    def _read(self, kind, one, body):
        if one["id"] not in self.records[kind]:
            raise error(404, "OBJECT_NOT_FOUND", "Could not get some objects, they may be deleted or not exist.")
        return self._shown(kind, one["id"], body["properties"])

    def _create(self, kind, one, body):
        values = self._vetted(kind, one)
        if kind == "contacts" and self._find(kind, "email", values.get("email")):
            raise error(409, "CONFLICT", f"Contact {values['email']} already exists.")
        return self._shown(kind, self.add(kind, **values), values)

    def _upsert(self, kind, one, body):
        values, id_ = self._vetted(kind, one), self._find(kind, one["idProperty"], one["id"])
        return self._shown(kind, self.edit(kind, id_, **values) if id_ else self.add(kind, **values), values)

    def _find(self, kind, name, value):
        return next((id_ for id_, values in self.records[kind].items() if value and values.get(name) == value), None)

    def _vetted(self, kind, one):
        for name, value in one["properties"].items():
            assert isinstance(value, str)
            type_ = self.properties[kind].get(name)
            if (
                not type_
                or (value and type_ == "datetime" and value[10:11] != "T")
                or (name == "email" and "@" not in value)
            ):
                raise error(400, "VALIDATION_ERROR", f"Property values were not valid: {name}")
        return one["properties"]


def _spelled(moment):
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
