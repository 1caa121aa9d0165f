"""Many workers of one module, for the price of one import: each is a fork of a process that does nothing else.

The module must start no thread and leave the GPU alone while it is imported, since a fork gets neither.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import traceback
from dataclasses import dataclass
from multiprocessing.reduction import recvfds, sendfds
from pathlib import Path
from typing import Any

from tvmtc import worker
from tvmtc.errors import UserError
from tvmtc.worker import START_SECONDS, Closed, Worker, WorkerError


@dataclass
class _Child:
    pid: int
    parent: Any  # the origin's process at the time
    returncode: int | None = None


class Origin(Worker):
    """Any thread may use it. Its forks die with it, and it starts again when the next one is needed."""

    def __init__(self, module: str) -> None:
        super().__init__(__name__)
        self.module, self._turn = module, threading.Lock()

    def load(self) -> None:
        with self._turn:
            self.call("_load", self.module, timeout=START_SECONDS)

    def fork(self, nice: int, environment: dict[str, str], files: list[int]) -> _Child:
        with self._turn:
            self.start()
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(self._connection.fileno())) as line:
                self._connection.send(("_fork", (self.module, nice, environment, _folder())))
                sendfds(line, files)
            return _Child(self._receive(START_SECONDS), self._process)

    def end(self, child: _Child) -> None:
        child.returncode = -signal.SIGKILL
        with self._turn, contextlib.suppress(WorkerError, Closed, UserError):
            if child.parent is self._process:
                child.returncode = self.call_once("_end", child.pid, timeout=START_SECONDS)


class Fork(Worker):
    def __init__(self, origin: Origin, *, nice: int = 0) -> None:
        super().__init__(origin.module, nice=nice)
        self._origin, self._nice = origin, nice

    def start(self) -> None:
        if not (self._process or self._closed):
            self._origin.load()  # outside the lock, so that closing need not wait for the imports
        super().start()

    def _launch(self, connection: int, environment: dict[str, str]) -> Any:
        return self._origin.fork(self._nice, environment, [connection, self._output.fileno()])

    def _kill(self, process: Any) -> None:
        self._origin.end(process)


def _folder() -> Path | None:
    with contextlib.suppress(FileNotFoundError):
        return Path.cwd()
    return None


# The origin runs the rest.


def _load(module: str) -> None:
    worker.imported(module)


def _fork(module: str, nice: int, environment: dict[str, str], folder: Path | None) -> int:
    with socket.socket(fileno=os.dup(worker.parent().fileno())) as line:
        connection, output = recvfds(line, 2)
    if not (child := os.fork()):
        try:
            os.setsid()
            worker.parent().close()
            worker.parent.cache_clear()
            for own, usual in ((connection, 0), (output, 1), (output, 2)):
                os.dup2(own, usual)
            os.close(connection)
            os.environ.clear()
            os.environ.update(environment)
            os.chdir(folder or ".")
            worker.serve(module, nice)
        except SystemExit as end:
            print(end, file=sys.stderr)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(connection)
    os.close(output)
    return child


def _end(child: int) -> int:
    """Until now nobody has waited for it, so its number is still its own."""
    for kill in (os.kill, os.killpg):  # it may not have its group yet
        with contextlib.suppress(ProcessLookupError):
            kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
