import contextlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.processes import running, until
from tvmtc.errors import UserError
from tvmtc.forking import Fork, Origin
from tvmtc.worker import Closed, Crashed, Failed, Killed, TimedOut, Worker

PATIENT = 120


@pytest.fixture
def origin(ordinary_workers):
    with contextlib.closing(Origin("builtins")) as origin:
        yield origin


@pytest.fixture(params=["started", "forked"])
def worker(request, origin):
    with contextlib.closing(Fork(origin) if request.param == "forked" else Worker("builtins")) as worker:
        yield worker


def pid(worker):
    return worker.call("eval", "__import__('os').getpid()", timeout=PATIENT)


def test_an_exception_leaves_the_worker_alive(worker):
    before = pid(worker)
    with pytest.raises(Failed, match="ZeroDivisionError"):
        worker.call("divmod", 1, 0, timeout=PATIENT)
    with pytest.raises(UserError, match="a\nfix: b"):
        worker.call("exec", "from tvmtc.errors import UserError; raise UserError('a', 'b')", timeout=PATIENT)
    assert pid(worker) == before != os.getpid()


def test_a_crash_gives_its_last_words_and_a_new_worker(worker):
    before = pid(worker)
    with pytest.raises(Crashed, match="farewell"):
        worker.call("exec", "import os; print('farewell', flush=True); os._exit(3)", timeout=PATIENT)
    assert pid(worker) != before


def test_a_hung_worker_is_killed_and_replaced(worker):
    before = psutil.Process(pid(worker))
    with pytest.raises(TimedOut):
        worker.call("exec", "import signal; signal.pause()", timeout=0.05)
    assert not before.is_running()
    assert pid(worker) != before.pid


def test_a_closed_worker_stays_closed(worker):
    worker.close()
    with pytest.raises(Closed):
        pid(worker)


def test_closing_is_not_blamed_on_the_call(worker, tmp_path):
    with ThreadPoolExecutor() as threads:
        hang = f"open({str(tmp_path / 'begun')!r}, 'w'); import signal; signal.pause()"
        call = threads.submit(worker.call, "exec", hang, timeout=PATIENT)
        until((tmp_path / "begun").exists)
        worker.close()
        assert isinstance(call.exception(), Closed)


def test_a_call_whose_worker_is_killed_is_made_once_more(worker):
    os.kill(before := pid(worker), signal.SIGKILL)
    assert pid(worker) != before
    with pytest.raises(Killed):
        worker.call("exec", "import os; os.kill(os.getpid(), 9)", timeout=PATIENT)


def test_a_worker_outlives_the_thread_that_started_it(worker):
    with ThreadPoolExecutor() as threads:
        first = threads.submit(pid, worker).result()
    assert pid(worker) == first


def test_stopping_takes_the_workers_children_too(worker):
    child = psutil.Process(worker.call("eval", "__import__('subprocess').Popen(['sleep', '999']).pid", timeout=PATIENT))
    worker.stop()
    until(lambda: not running(child))


@pytest.mark.parametrize("code", ["raise OSError(28, 'No space left on device')", "exit('ld: Disk quota exceeded')"])
def test_a_full_disk_is_the_users_to_mend(worker, code):
    with pytest.raises(UserError, match="is full"):
        worker.call("exec", code, timeout=PATIENT)


def test_a_new_process_gets_the_present_environment_and_folder(worker, monkeypatch, tmp_path):
    pid(worker)
    monkeypatch.setenv("COLOUR", "teal")
    monkeypatch.chdir(tmp_path)
    worker.stop()
    asked = "__import__('os').environ['COLOUR'], __import__('os').getcwd()"
    assert worker.call("eval", asked, timeout=PATIENT) == ("teal", str(tmp_path))


def test_forks_share_nothing_and_outlive_each_other_and_a_killed_origin(origin):
    forks = [Fork(origin, nice=3) for _ in range(4)]
    with ThreadPoolExecutor() as threads:
        processes = list(map(psutil.Process, threads.map(pid, forks)))
    (parent,) = {process.parent() for process in processes}
    assert len(set(processes)) == 4 and {process.nice() for process in processes} == {min(19, parent.nice() + 3)}
    forks[0].close()
    assert [pid(fork) for fork in forks[1:]] == [process.pid for process in processes[1:]]
    parent.kill()
    until(lambda: not any(map(running, processes)))
    assert len({psutil.Process(pid(fork)).parent() for fork in forks[1:]} - {parent}) == 1
    for fork in forks:
        fork.close()


def test_a_module_that_an_origin_cannot_import_is_named(ordinary_workers):
    with contextlib.closing(Origin("absent")) as origin, pytest.raises(Failed, match="No module named 'absent'"):
        pid(Fork(origin))


def test_the_builders_module_can_be_forked(emulated, ordinary_workers):
    """The emulator's driver answers 3 until it is initialized."""
    script = "import ctypes, os, tvmtc.tuning.builder.compile; count = ctypes.c_int(); "
    script += "print(len(os.listdir('/proc/self/task')), ctypes.CDLL(None).cuDeviceGetCount(ctypes.byref(count)))"
    env = {**emulated, "OPENBLAS_NUM_THREADS": "1"}
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True) == "1 3\n"


@pytest.mark.parametrize("worker", ["Worker('builtins')", "Fork(Origin('builtins'))"])
def test_a_hung_worker_dies_with_its_parent(worker, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    hang = f"import signal; pipe = open({str(pipe)!r}, 'w'); signal.alarm({PATIENT}); "
    hang += "signal.signal(signal.SIGALRM, lambda *_: print('alive', file=pipe, flush=True)); signal.pause()"
    script = f"from tvmtc.forking import Fork, Origin, Worker; {worker}.call('exec', {hang!r}, {{}}, timeout={PATIENT})"
    with subprocess.Popen([sys.executable, "-c", script]) as parent, pipe.open() as reader:
        parent.send_signal(signal.SIGKILL)
        assert reader.readline() == ""  # the pipe closes when the worker dies
