"""A fork stands in for a new interpreter."""

import subprocess
import sys

import psutil
import pytest

from tests import forks
from tests.processes import running, until


@pytest.mark.parametrize(
    "code",
    [
        "import os, sys; print(sys.argv, os.getcwd(), os.environ['COLOUR'], __name__); sys.exit(4)",
        "import atexit, sys; atexit.register(print, 'last', end=''); sys.exit('bad')",
        "import threading; threading.Timer(0.05, print, ['late']).start(); 1 / 0",
        "import os; os.kill(os.getpid(), 9)",
    ],
)
def test_it_ends_as_one_would(no_gpu, tmp_path, code):
    where = {"env": {**no_gpu, "COLOUR": "teal"}, "cwd": tmp_path}
    real = subprocess.run([sys.executable, "-c", code, "word"], capture_output=True, text=True, **where)
    fork = forks.python("-c", code, "word", **where)
    assert (fork.returncode, fork.stdout) == (real.returncode, real.stdout)
    assert fork.stderr.splitlines()[-1:] == real.stderr.splitlines()[-1:]


def test_a_hung_worker_dies_with_its_caller(no_gpu):
    code = "from tvmtc.worker import Worker; w = Worker('os'); print(w.call('getpid', timeout=99), flush=True); "
    code += "w.call('system', 'sleep 999', timeout=999)"
    env = {**no_gpu, "PYTHONPATH": ""}  # another one would give ordinary processes
    with forks.start([sys.executable, "-c", code], env=env, stdout=subprocess.PIPE) as caller:
        worker = psutil.Process(int(caller.stdout.readline()))
        left = [worker, *until(worker.children)]
        caller.kill()
    until(lambda: not any(map(running, left)))
