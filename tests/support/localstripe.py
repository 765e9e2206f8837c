"""localstripe, an independent imitation of Stripe."""

import os
from contextlib import contextmanager
from pathlib import Path

from tests.support.servers import HOST, MissingServerError, free_port, running

KEY = "sk_test_1"
# Its own command listens on all interfaces, and shares a pickle file in the temp folder.
_START = """from aiohttp import web; from localstripe import server, resources
resources.Store.dump_to_disk = lambda s: None; web.run_app(server.app, host='{host}', port={port})"""


@contextmanager
def localstripe_server():
    """Gives its base URL."""
    python = Path(os.environ.get("OPENETL_SERVERS", "/var/tmp/openetl-servers"), "localstripe/bin/python")
    if not python.exists():
        raise MissingServerError("localstripe is not installed; run scripts/install-servers")
    port = free_port()
    with running([str(python), "-c", _START.format(host=HOST, port=port)], port):
        yield f"http://{HOST}:{port}/v1"
