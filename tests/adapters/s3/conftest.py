import pytest
from botocore.client import BaseClient


class Requests(list):
    """Each request of the product's own clients, as its operation and parameters."""

    def before(self, operation, parameters):
        pass

    def after(self, operation, parameters):
        pass

    def of(self, wanted):
        return [parameters for operation, parameters in self if operation == wanted]


@pytest.fixture
def requests(bucket, monkeypatch):
    seen, send = Requests(), BaseClient._make_api_call

    def watched(client, operation, parameters):
        if client is bucket.client:
            return send(client, operation, parameters)
        seen.append((operation, parameters))
        seen.before(operation, parameters)
        reply = send(client, operation, parameters)
        seen.after(operation, parameters)
        return reply

    monkeypatch.setattr(BaseClient, "_make_api_call", watched)
    return seen
