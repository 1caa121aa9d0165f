"""A child process that serves calls, and may crash or hang without harming its parent."""

import contextlib
import ctypes
import errno
import functools
import gc
import importlib
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from subprocess import Popen
from types import ModuleType
from typing import IO, Any

from tvmtc.errors import UserError, brief

START_SECONDS = 300
_FULL = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT)))


class WorkerError(Exception):
    """A call gave no result."""


class Failed(WorkerError):
    """The call raised; the worker lives on."""


class Crashed(WorkerError):
    """The worker died during the call."""


class Killed(Crashed):
    """From outside, as when memory runs short, so the call may not be to blame."""


class TimedOut(WorkerError):
    """The call took too long, and the worker was killed."""


class Closed(Exception):
    """Its owner closed the worker. That says nothing about the call, so this is no WorkerError."""


class Worker:
    """Calls the functions of one module, for one thread at a time. Any thread may `close` it."""

    def __init__(self, module: str, *, nice: int = 0, environment: Mapping[str, str] | None = None) -> None:
        self._environment = dict(environment or {})
        self._command = [sys.executable, "-c", f"from tvmtc.worker import serve; serve({module!r}, {nice})"]
        self._process: Popen[bytes] | None = None
        self._lock, self._closed = threading.Lock(), False
        self._output: IO[bytes]

    def start(self) -> None:
        """Wait until the worker has done its imports. `call` does this where it is needed."""
        with self._lock:
            if self._closed:
                raise Closed("the worker was closed")
            if self._process:
                return
            self._spawn()
        self._receive(START_SECONDS)

    def _spawn(self) -> None:
        ours, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        # The package may be importable only through the parent's own sys.path. BLAS pools would fight for the cores.
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])]))
        quiet = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONSAFEPATH": "1"}
        with ours, theirs:
            environment = {**os.environ, **quiet, **self._environment, "PYTHONPATH": path}
            self._process = self._launch(theirs.fileno(), environment)
            self._connection = Connection(ours.detach())

    def _launch(self, connection: int, environment: dict[str, str]) -> Any:
        """A child dies with the thread that started it, so a lasting one does. Ctrl-C is the parent's to handle."""
        files: dict[str, Any] = {"stdin": connection, "stdout": self._output, "stderr": self._output}
        launch = functools.partial(Popen, self._command, env=environment, start_new_session=True, **files)
        return _spawner(os.getpid()).submit(launch).result()

    def _kill(self, process: Any) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with the linker, or whatever else it has started
        process.wait()

    def call(self, function: str, *arguments: Any, timeout: float | None) -> Any:
        """If the worker is killed from outside, a new one gets the call again."""
        try:
            return self.call_once(function, *arguments, timeout=timeout)
        except Killed:
            return self.call_once(function, *arguments, timeout=timeout)

    def call_once(self, function: str, *arguments: Any, timeout: float | None) -> Any:
        """For a call that relies on what earlier ones left in the process."""
        self.start()
        with contextlib.suppress(OSError):  # it has died; receiving says how
            self._connection.send((function, arguments))
        return self._receive(timeout)

    def _receive(self, timeout: float | None) -> Any:
        process = self._process
        try:
            if not self._connection.poll(timeout):
                self.stop()
                raise TimedOut(f"no answer in {timeout:g} s")
            error, value = self._connection.recv()
        except (EOFError, OSError):
            words = self.stop()
            if self._closed:
                raise Closed("the worker was closed") from None
            killed = process and process.returncode in (-signal.SIGKILL, -signal.SIGTERM)
            raise _full_disk(words) or (Killed if killed else Crashed)(words) from None
        if error:
            raise error
        return value

    def stop(self) -> str:
        """Kill the process; the next call starts another. Return its last words."""
        with self._lock:
            process, self._process = self._process, None
            if not process:
                return "the worker was stopped"
            self._kill(process)
            with self._output as output:
                output.seek(max(0, output.seek(0, os.SEEK_END) - 1000))
                lines = output.read().decode(errors="replace").strip().splitlines()
                try:
                    os.write(output.fileno(), bytes(1 << 16))
                    os.write(output.fileno(), b"\0")
                except OSError as error:  # then its last words were lost, and this is their likely cause
                    lines.append(f"{tempfile.gettempdir()}: {error.strerror}")
        return (
            " ".join(" ".join(lines[-2:]).split())[-300:]
            if lines
            else f"the worker ended with status {process.returncode}"
        )

    def close(self) -> None:
        self._closed = True
        self.stop()


@functools.cache
def _spawner(process: int) -> ThreadPoolExecutor:
    """A fork of this process needs its own."""
    return ThreadPoolExecutor(1, "spawner")


def _full_disk(complaint: str) -> UserError | None:
    """That is no fault of the call. LLVM and the linker tell of it only in words."""
    if not any(words in complaint for words in _FULL):
        return None
    return UserError(
        f"the disk of the kernel cache or of temporary files is full ({' '.join(complaint.split())[-200:]})",
        "free some space, or move TVMTC_CACHE and TMPDIR; the same command then resumes",
    )


@functools.cache
def parent() -> Connection:
    """The child's end of the connection, which it gets as its standard input."""
    connection = Connection(os.dup(0))
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)  # a child that held the connection open would hide our death
    return connection


def imported(name: str) -> ModuleType:
    gc.disable()  # imports make little garbage, and looking for it takes a sixth of their time
    module = importlib.import_module(name)
    gc.freeze()
    gc.set_threshold(20_000)  # nor do plans, of which there are thousands
    gc.enable()
    return module


def serve(module_name: str, nice: int) -> None:
    """The child's main loop."""
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG: die with the parent, even inside a hung kernel
    os.nice(nice)
    connection, module = parent(), imported(module_name)
    connection.send((None, None))
    with contextlib.suppress(EOFError):
        while True:
            function, arguments = connection.recv()
            try:
                connection.send((None, getattr(module, function)(*arguments)))
            except UserError as error:
                connection.send((error, None))
            except Exception as error:
                connection.send((_full_disk(str(error)) or Failed(brief(error)), None))
