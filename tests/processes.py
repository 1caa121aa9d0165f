"""For tests that leave commands running, and watch or kill them."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests import forks

ROOT = Path(__file__).parents[1]
PATIENT = 120


def until(condition):
    """Its first true value. Asking takes a small share of the core, or it would starve the builders, which yield."""
    deadline, start = time.monotonic() + PATIENT, time.thread_time()
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(min(max(0.02, 20 * (time.thread_time() - start)), 0.5))
        start = time.thread_time()
    return value


def running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Command:
    """`tvmtc`, in the background."""

    def __init__(self, *arguments, env, cwd=None):
        path = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(ROOT)]))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, "-m", "tvmtc", *map(str, arguments)]
        self.process = forks.start(command, cwd=cwd, env={**env, "PYTHONPATH": path}, children=True, **pipes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)
        self.process.communicate()

    def workers(self, module=""):
        assert self.process.poll() is None, self.process.communicate()
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                line = " ".join(child.cmdline())
                found += [child] * ("tvmtc.worker" in line and module in line)
        return found

    def kill(self):
        """With SIGKILL. Every worker must follow."""
        workers = self.workers()
        self.process.kill()
        self.process.wait(PATIENT)  # its ports are free only now
        until(lambda: not any(map(running, workers)))
        return workers

    def finish(self, status=0):
        """Its output and its errors."""
        out, errors = self.process.communicate(timeout=PATIENT)
        assert (self.process.returncode, "Traceback" in errors) == (status, False), errors
        return out, errors


class Serving(Command):
    """`tvmtc serve` on free loopback ports, once it is ready."""

    def __init__(self, *arguments, env):
        super().__init__("serve", *arguments, "--port", 0, "--json", env=env)
        ready = json.loads(self.process.stdout.readline() or "null")
        assert ready, self.process.communicate()
        self.tracker, self.servers = ready["tracker"], [server["address"] for server in ready["servers"]]


def has_loaded(process, name):
    """Whether a library of that name is mapped, which for kernel.so means that a candidate is under way."""
    with contextlib.suppress(OSError):
        return name in Path(f"/proc/{process.pid}/maps").read_text()
    return False


def with_cards(emulated, folder, *cards):
    """An environment with several emulated cards. Each is a mapping of the emulator's variables."""
    hook = ROOT / "tests/emulator/site/sitecustomize.py"
    (site := folder / "site").mkdir()
    (site / "sitecustomize.py").write_text(
        f"import os\nos.environ.update({list(cards)!r}[int(os.environ['CUDA_VISIBLE_DEVICES'][0])] "
        f"if ',' not in os.environ['CUDA_VISIBLE_DEVICES'] else {{}})\nexec(open({str(hook)!r}).read())\n"
    )
    visible = ",".join(map(str, range(len(cards))))
    return {**emulated, "CUDA_VISIBLE_DEVICES": visible, "PYTHONPATH": f"{site}{os.pathsep}{emulated['PYTHONPATH']}"}
