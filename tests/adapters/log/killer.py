"""For each line of its input, syncs over and over in a new process, and kills that.

A line has the number of syncs to let finish, how far into the next the kill comes, and the project's folder. The
processes are forks, so that their time goes into syncs and not into imports.
"""

import os
import signal
import sys
import time
from pathlib import Path
from pkgutil import resolve_name

from openetl_dagster.adapters.registry import find_adapter
from openetl_dagster.project.project import Project
from tests.support.workspace import Workspace

for adapter in map(find_adapter, ("postgresql", "mysql", "mongodb")):
    resolve_name(adapter.source), resolve_name(adapter.target)
for module in ("openetl_dagster.adapters.databases.mysql.log.reader", "pandas", "duckdb"):
    resolve_name(module)
print("ready", flush=True)

seconds = 0.4
for line in sys.stdin:
    finished, share, folder = line.rstrip("\n").split(" ", 2)
    workspace = Workspace(Path(folder))
    Project.load(workspace.config)
    hearing, telling = os.pipe()
    if not (child := os.fork()):
        while True:
            workspace.sync()
            os.write(telling, b".")
    os.close(telling)
    for _ in range(int(finished)):
        started = time.monotonic()
        os.read(hearing, 1)
        seconds = time.monotonic() - started
    time.sleep(float(share) * seconds)
    os.kill(child, signal.SIGKILL)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os.close(hearing)
