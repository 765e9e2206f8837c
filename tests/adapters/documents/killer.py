"""For each project folder in its input, runs the rig's last pipeline and dies half way through the first write.

The runs are forks, so that the engine is imported only once.
"""

import os
import signal
import sys
from pathlib import Path
from pkgutil import resolve_name

from openetl_dagster.adapters.documents.stage import DocumentStage
from openetl_dagster.adapters.registry import find_adapter
from tests.support.workspace import Workspace

for adapter in map(find_adapter, ("file", "mongodb", "elasticsearch")):
    resolve_name(adapter.source), resolve_name(adapter.target)
resolve_name("pandas")
apply = DocumentStage._apply


def half(self, table, actions):
    apply(self, table, actions[: len(actions) // 2])
    self._store.refresh(table)
    os.kill(os.getpid(), signal.SIGKILL)


DocumentStage._apply = half
for line in sys.stdin:
    if not (child := os.fork()):
        workspace = Workspace(Path(line.rstrip("\n")))
        workspace.config = workspace / "contract.json"
        workspace.sync()
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
