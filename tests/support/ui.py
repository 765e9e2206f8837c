"""`openetl ui` as a process, and a browser to look at it."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress

import requests
from playwright.sync_api import sync_playwright

from tests.support.servers import HOST, MissingServerError, free_port, wait_until
from tests.support.workspace import OPENETL

_NO_ANIMATIONS = """const sheet = new CSSStyleSheet();
sheet.replaceSync("*, ::before, ::after { animation-duration: 0s !important; transition-duration: 0s !important }");
document.adoptedStyleSheets = [sheet];"""


@contextmanager
def served(workspace, **variables):
    """Gives the UI's address. History is kept in the project, as it is by default."""
    port = free_port()
    url = f"http://{HOST}:{port}"
    environment = {name: value for name, value in os.environ.items() if name != "DAGSTER_HOME"} | variables
    command = [OPENETL, "ui", "--port", str(port)]
    process = subprocess.Popen(command, cwd=workspace.folder, env=environment, start_new_session=True)

    def answers():
        assert process.poll() is None, "the UI exited"
        with suppress(requests.ConnectionError):
            return requests.get(f"{url}/server_info", timeout=30).ok

    try:
        wait_until(answers, 120, "the UI")
        yield url
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        # Runs that it launched may outlive it.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def graphql(url, query, **variables):
    reply = requests.post(f"{url}/graphql", json={"query": query, "variables": variables}, timeout=60).json()
    assert "errors" not in reply, reply
    return reply["data"]


@contextmanager
def browser_page():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        raise MissingServerError("Chromium is not installed; run scripts/install-servers")
    with sync_playwright() as playwright:
        # No name resolves, so the browser reaches nothing but our own server.
        offline = [f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}", "--disable-background-networking"]
        browser = playwright.chromium.launch(executable_path=program, args=offline)
        page = browser.new_page(viewport={"width": 1400, "height": 760})
        # With no graphics card, a spinner keeps a core busy.
        page.add_init_script(_NO_ANIMATIONS)
        page.set_default_timeout(60_000)
        yield page
        browser.close()
