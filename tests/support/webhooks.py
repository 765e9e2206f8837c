"""A webhook that keeps what it is sent."""

import base64

import pytest
from standardwebhooks import Webhook

from tests.support.api import FakeApi, route

SECRET = "whsec_" + base64.b64encode(b"a key that signs the messages").decode()
EVENTS = ["complete", "error", "check_failed", "schema_change"]


class Receiver(FakeApi):
    def __init__(self):
        super().__init__()
        self.messages = []

    @route("POST", "/hook/private-path")
    def hook(self, request):
        self.messages.append(Webhook(SECRET).verify(request.content, dict(request.headers)))

    def take(self):
        messages, self.messages = self.messages, []
        return {message["type"]: message for message in messages}


@pytest.fixture
def receiver():
    with Receiver() as fake:
        fake.keys = {
            "webhooks": [{"url": f"{fake.url}/hook/private-path", "events": EVENTS, "secret": SECRET}],
            "error_handling": {"retry_interval": 1, "on_error": "quarantine"},
        }
        yield fake
