"""A child process whose output is read in blocks of whole lines, and which never outlives this process."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from queue import Empty, Queue
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from typing import cast

from openetl_dagster.types.errors import AdapterError, ErrorCode, invalid_config

MAX_LINE_BYTES = 256 << 20
_TICK_SECONDS = 0.1
_GRACE_SECONDS = 5
_LARGE_BLOCK_BYTES = 1 << 20
# Waits until its input is closed, as it is when this process dies, and then stops the process group $1.
_GUARD = f'read _; kill -s TERM -- "-$1" && sleep {_GRACE_SECONDS} && kill -s KILL -- "-$1"'


class Process:
    def __init__(
        self, command: Sequence[str], directory: Path, variables: Mapping[str, str], on_output: Callable[[bytes], None]
    ) -> None:
        """A background thread calls `on_output` for each block, even an unread one."""
        try:
            self._child = Popen(
                command, cwd=directory, env=variables, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, start_new_session=True
            )
        except OSError as error:
            raise invalid_config(f"Cannot start {command[0]}: {error.strerror}. Check config.command.") from None
        self._guard = _start_guard(self._child.pid)
        # The latest lines of stderr. `last_logs` explains a failure, so the caller adds errors from stdout to it.
        self.logs: deque[str] = deque(maxlen=2000)
        self.last_logs: deque[str] = deque(maxlen=50)
        self._on_output = on_output
        self._blocks: Queue[bytes | Exception | None] = Queue(16)
        self._is_closing = self.ended_by_itself = False
        self._threads = [threading.Thread(target=pump, daemon=True) for pump in (self._pump_output, self._pump_logs)]
        for thread in self._threads:
            thread.start()

    @property
    def status(self) -> int:
        return self._child.returncode

    def blocks(self) -> Iterator[bytes]:
        """Yields output until the process has ended. While it is silent, empty blocks come several times a second."""
        while (block := self._next()) is not None:
            if isinstance(block, Exception):
                raise block
            yield block
        while not self._ends_within(_TICK_SECONDS):
            yield b""
        self.ended_by_itself = True

    def close(self) -> None:
        self._is_closing = True
        with suppress(Empty):
            while True:
                self._blocks.get_nowait()
        try:
            if self._child.poll() is None:
                # SIGTERM comes first, since `docker run` cannot pass SIGKILL on to its container.
                self._stop(gracefully=True)
                self._ends_within(_GRACE_SECONDS)
        finally:
            self._stop(gracefully=False)
            self._child.wait()
            if self._guard:
                self._guard.kill()
                self._guard.communicate()
        for thread in self._threads:
            thread.join(_GRACE_SECONDS)

    def _next(self) -> bytes | Exception | None:
        try:
            return self._blocks.get(timeout=_TICK_SECONDS)
        except Empty:
            if self._child.poll() is not None:
                # Workers that the child left behind would hold the pipe open.
                self._stop(gracefully=False)
            return b""

    def _ends_within(self, seconds: float) -> bool:
        with suppress(TimeoutExpired):
            self._child.wait(seconds)
        return self._child.returncode is not None

    def _stop(self, *, gracefully: bool) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if os.name == "posix":
                os.killpg(self._child.pid, signal.SIGTERM if gracefully else signal.SIGKILL)
            else:
                self._child.kill()

    def _pump_output(self) -> None:
        end: Exception | None = None
        with cast(BufferedReader, self._child.stdout) as pipe:
            try:
                for block in _whole_lines(pipe):
                    self._on_output(block)
                    if not self._is_closing:
                        self._blocks.put(block)
                    # The queue counts blocks and not bytes, so it holds one very long line at a time.
                    while len(block) > _LARGE_BLOCK_BYTES and not (self._blocks.empty() or self._is_closing):
                        time.sleep(0.002)
            except Exception as error:
                end = error
            self._blocks.put(end)

    def _pump_logs(self) -> None:
        with cast(BufferedReader, self._child.stderr) as pipe:
            while line := pipe.readline(2**18):
                if text := line.decode(errors="replace").rstrip():
                    self.last_logs.append(text)
                    self.logs.append(text)


def _start_guard(group: int) -> Popen[bytes] | None:
    """Starts a process that stops the child if this process is killed. Gives None where there is no shell."""
    command = ["/bin/sh", "-c", _GUARD, "openetl-guard", str(group)]
    try:
        return Popen(command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)
    except OSError:
        return None


def _whole_lines(pipe: BufferedReader) -> Iterator[bytes]:
    partial_line = bytearray()
    while chunk := pipe.read1(2**18):
        if end := chunk.rfind(b"\n") + 1:
            yield bytes(partial_line) + chunk[:end]
            partial_line.clear()
        partial_line += chunk[end:]
        if len(partial_line) > MAX_LINE_BYTES:
            limit = f"The connector printed a line of over {MAX_LINE_BYTES >> 20} MB, which is the limit."
            raise AdapterError(limit, ErrorCode.DOWNLOAD_FAILED)
    if partial_line:
        yield bytes(partial_line)
