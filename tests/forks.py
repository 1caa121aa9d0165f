"""Commands and workers start as forks of a process that has done their imports, which would take a second each time.

That process, the origin, has no thread and never touches the GPU. There is one for each setting of the variables that
count while Python starts. A fork gets its own environment, folder, files, cores and session, but is no child of its
caller. So tests of what imports what, and of who dies with whom, start ordinary processes.
"""

import atexit
import contextlib
import ctypes
import gc
import hashlib
import importlib
import itertools
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import types
from multiprocessing.connection import Connection
from multiprocessing.reduction import recvfds, sendfds
from pathlib import Path

import psutil
from filelock import FileLock

from tvmtc import worker
from tvmtc.record.log import shipped
from tvmtc.workload.conv import Conv

ROOT = Path(__file__).parents[1]
_HOME, _TWIN = "TVMTC_TEST_ORIGINS", "TVMTC_TEST_TWIN"
_AT_START = ("LD_", "LANG", "LC_", "PYTHON", "TVM_", _TWIN)
_HARMLESS = ("PYTHONSAFEPATH", "TVM_FFI_DISABLE_TORCH_C_DLPACK")
_OUR_PATHS = {ROOT, ROOT / "tests/emulator/site"}
_LIBRARIES = ("onnx.reference", "rich.progress", "rich.table", "xgboost", "tests.harness")
_LEFT_OUT = ("tvmtc.pytorch", "tvmtc.explain.live.site")
_turns = itertools.cycle(({}, {_TWIN: "1"}))


@contextlib.contextmanager
def origins():
    """They serve this process and all that it starts."""
    with tempfile.TemporaryDirectory(prefix="tvmtc-origins-", suffix=f"-{os.getpid()}") as home:
        os.environ[_HOME] = home
        yield


def python(*arguments, env, cwd=None):
    """Runs a script, -c or -m to its end. Two origins take turns, so a result that depends on hashes still varies."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with start([sys.executable, *map(str, arguments)], env={**env, **next(_turns)}, cwd=cwd, **pipes) as process:
        out, errors = process.communicate()
    return subprocess.CompletedProcess(process.args, process.returncode, out, errors)


def start(command, *, env, children=False, **options):
    """Like Popen. With `children`, its workers are ordinary processes."""
    if {ROOT, *_paths(env)} <= _OUR_PATHS and _HOME in env and "tests.pytorch" not in " ".join(command):
        return _Fork(command, children, env=env, **options)
    return subprocess.Popen(command, env=env, **options)


def _paths(env):
    return {Path(path).resolve() for path in env.get("PYTHONPATH", "").split(os.pathsep) if path}


class _Fork(subprocess.Popen):
    def __init__(self, command, children, **options):
        self._children, self._waiting = children, threading.Lock()
        super().__init__(command, **options)

    def _execute_child(self, command, _program, _before, _close, _kept, cwd, env, _info, _flags, _shell, *rest):
        """Popen has made the pipes."""
        pipes, address = rest[:6], _origin(env)
        with socket.socket(socket.AF_UNIX) as line:
            line.connect(str(address))
            sendfds(line, [own if own >= 0 else usual for usual, own in enumerate([pipes[0], pipes[3], pipes[5]])])
            self._keeper = Connection(line.detach())
        self._keeper.send((command[1:], dict(env), Path(cwd or ".").resolve(), os.sched_getaffinity(0), self._children))
        self._close_pipe_fds(*pipes)
        try:
            self.pid = self._keeper.recv()
        except (EOFError, OSError):
            raise RuntimeError(address.with_suffix(".log").read_text()) from None

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        with self._waiting:
            if self.returncode is None:
                if not self._keeper.poll(timeout):
                    raise subprocess.TimeoutExpired(self.args, timeout)
                self.returncode = self._keeper.recv()
                self._keeper.close()
        return self.returncode


def _origin(env):
    """Its socket, which takes calls while it is still importing."""
    setting = {key: value for key, value in env.items() if key.startswith(_AT_START) and key not in _HARMLESS and value}
    setting["PYTHONPATH"] = os.pathsep.join(sorted(map(str, {ROOT, *_paths(env)})))
    address = Path(env[_HOME], hashlib.sha256(repr(sorted(setting.items())).encode()).hexdigest()[:8])
    with FileLock(address.with_suffix(".lock")):
        if not address.exists():
            with socket.socket(socket.AF_UNIX) as door, address.with_suffix(".log").open("w") as log:
                door.bind(str(address))
                door.listen(128)
                command = [sys.executable, "-c", "from tests.forks import serve; serve()"]
                env = {**env, **setting, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONSAFEPATH": "1"}
                origin = subprocess.Popen(command, stdin=door, stdout=log, stderr=log, env=env, start_new_session=True)
                origin.returncode = 0  # it ends by itself
    return address


def serve():
    """The origin's main loop, until the run of tests has ended."""
    gc.disable()
    importlib.import_module("tvmtc.compat.core")
    sys.modules["torch"] = None
    files = (file.relative_to(ROOT).with_suffix("") for file in sorted(ROOT.glob("tvmtc/**/[a-z]*.py")))
    for name in (*(".".join(file.parts) for file in files), *_LIBRARIES):
        if not name.startswith(_LEFT_OUT):
            with contextlib.suppress(ImportError):  # it needs PyTorch
                importlib.import_module(name)
    del sys.modules["torch"]
    shipped().similar("h100", "tvmtc", Conv(in_channels=1, out_channels=1, image=(1,), window=1))  # reads them
    gc.freeze()
    gc.enable()
    assert len(list(Path("/proc/self/task").iterdir())) == 1, "an import has started a thread"
    door, owner = socket.socket(fileno=os.dup(0)), int(os.environ[_HOME].rpartition("-")[2])
    door.settimeout(1)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while _lives(owner):
        with contextlib.suppress(TimeoutError), door.accept()[0] as line:
            if not os.fork():
                try:
                    door.close()
                    _keep(line)
                finally:
                    os._exit(1)


def _lives(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(process).status() != psutil.STATUS_ZOMBIE
    return False


def _keep(line):
    """A process between the origin and a fork. It tells the caller its status, or kills it if the caller dies."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _die_with_the_parent()
    files, caller = recvfds(line, 3), Connection(line.detach())
    request = caller.recv()
    if not (process := os.fork()):
        _die_with_the_parent()
        os.setsid()
        caller.send(os.getpid())
        caller.close()
        for usual, own in enumerate(files):
            os.dup2(own, usual)
            os.close(own)
        os._exit(_run(*request))
    for own in files:
        os.close(own)
    threading.Thread(target=lambda: caller.poll(None) and os.killpg(process, signal.SIGKILL)).start()
    caller.send(os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]))


def _die_with_the_parent():
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)


def _run(arguments, env, folder, cores, children):
    """What the interpreter would do, up to its exit status."""
    os.environ.clear()
    os.environ.update(env)
    os.chdir(folder)
    os.sched_setaffinity(0, cores)
    tempfile.tempdir, worker.Popen = None, subprocess.Popen if children else start
    for name in ("stdout", "stderr"):  # those of the origin take their files to be seekable
        old = getattr(sys, name)
        new = os.fdopen(old.fileno(), "w", 1, old.encoding, old.errors, closefd=False)
        setattr(sys, name, new), setattr(sys, f"__{name}__", new)
    try:
        status = _main(*arguments)
    except SystemExit as end:
        status = end.code
    except BaseException:
        status = 1
        sys.excepthook(*sys.exc_info())
    if not isinstance(status, int | None):
        status = print(status, file=sys.stderr) or 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush(), sys.stderr.flush()
    return status or 0


def _main(first, *rest):
    if "PYTHONSAFEPATH" not in os.environ:
        sys.path.insert(0, str(Path.cwd() if first in ("-c", "-m") else Path(first).resolve().parent))
    sys.argv[:] = [first, *rest[first in ("-c", "-m") :]]
    if first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(rest[0], vars(main))
    else:
        runpy.run_path(first, run_name="__main__")
