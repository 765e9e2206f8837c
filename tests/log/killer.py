"""For each line of its input, syncs over and over in a new process, and kills that.

A line has the number of syncs to let finish, and how far into the next the kill comes. The processes are forks, so that
their time goes into syncs and not into imports.
"""

import os
import signal
import sys
import time
from pathlib import Path
from pkgutil import resolve_name

from openetl_dagster.project.project import Project
from tests.support.workspace import Workspace

workspace = Workspace(Path(sys.argv[1]))
((plan,),) = Project.load(workspace.config).plans.values()
for module in (plan.source.adapter.source, plan.target.adapter.target, "adbc_driver_postgresql", "pandas", "duckdb"):
    resolve_name(module)

seconds = 0.6
for finished, share in map(str.split, sys.stdin):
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
