"""A connector that prints what script.json says, and notes each call in calls.jsonl."""
# ruff: noqa: PTH123, RUF007 - it starts hundreds of times, and pathlib is slow to import

import json
import os
import sys
import time

arguments = sys.argv[1:]
command = "discover" if "--discover" in arguments else "read" if arguments[0].startswith("--") else arguments[0]
paths = {option[2:]: path for option, path in zip(arguments, arguments[1:], strict=False) if path.endswith(".json")}
call = {"command": command, "pid": os.getpid(), "paths": paths}
for name, path in paths.items():
    with open(path) as file:
        call[name], call[f"{name}_mode"] = json.load(file), os.fstat(file.fileno()).st_mode & 0o777
with open("calls.jsonl", "a") as file:
    print(json.dumps(call), file=file)
with open("script.json") as file:
    steps = json.load(file)[command]
for step in steps:
    match step:
        case {"exit": status}:
            sys.exit(status)
        case {"sleep": seconds}:
            time.sleep(seconds)
        case {"stderr": text}:
            print(text, file=sys.stderr)
        case {"raw": text}:
            sys.stdout.buffer.write(text.encode())
            sys.stdout.flush()
        case {"rewrite": items}:
            with open(paths["config"], "w") as file:
                json.dump(call["config"] | items, file)
        case {"vary": stream}:
            record = {"stream": stream, "emitted_at": 1, "data": {"id": 1, "seen": os.getpid()}}
            print(json.dumps({"type": "RECORD", "record": record}))
        case {"kill": "parent"}:
            os.kill(os.getppid(), 9)
        case {"orphan": seconds}:
            if not os.fork():
                time.sleep(seconds)
                os._exit(0)
        case _:
            print(json.dumps(step), flush=True)
