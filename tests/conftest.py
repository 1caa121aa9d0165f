import contextlib
import gc
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests import emulator, forks
from tvmtc import worker
from tvmtc.toolchain import driver

ROOT = Path(__file__).parents[1]
SHARING_RUNS = ("tests/tuning/", "tests/pytorch/", "tests/test_wheel.py", "tests/exporting/test_files.py")
SHARING_RUNS += ("tests/exporting/test_frames.py", "tests/exporting/test_variants.py")
SHARING_RUNS += ("tests/exporting/test_library.py", "tests/exporting/test_streams.py", "tests/exporting/serving/")


def has_gpu():
    try:
        driver.local_gpu()
    except driver.DriverError:
        return False
    return True


def pytest_configure(config):
    """Each of xdist's processes keeps to its share of the cores, and so starts no more builders or threads."""
    if share := getattr(config, "workerinput", None):
        cores, at = sorted(os.sched_getaffinity(0)), int(share["workerid"].removeprefix("gw"))
        os.sched_setaffinity(0, cores[at % len(cores) :: share["workercount"]])
    else:
        config.add_cleanup((stack := contextlib.ExitStack()).close)
        stack.enter_context(forks.origins())
    worker.Popen = forks.start
    gc.set_threshold(20_000)


def pytest_collection_finish():
    gc.freeze()  # all those modules stay


def pytest_collection_modifyitems(items):
    if not has_gpu():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """A module whose tests share a costly run stays in one process. All other tests are dealt out singly."""
    from xdist.scheduler import LoadScopeScheduling

    class Scheduling(LoadScopeScheduling):
        def _split_scope(self, nodeid):
            return nodeid.partition("::")[0] if nodeid.startswith(SHARING_RUNS) else nodeid

    return Scheduling(config, log) if config.getvalue("dist") == "load" else None


@pytest.fixture(scope="session")
def share_kernels(request, tmp_path_factory):
    """Makes a cache use the kernels of xdist's other processes. The rest, such as the turns on a card, is its own."""
    own = tmp_path_factory.getbasetemp()

    def share(cache, kind):
        (common := (own.parent if hasattr(request.config, "workerinput") else own) / kind).mkdir(exist_ok=True)
        Path(cache).mkdir(exist_ok=True)
        Path(cache, "kernels").symlink_to(common)

    return share


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory, share_kernels):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TVMTC_CACHE", str(cache := tmp_path_factory.mktemp("cache")))
        share_kernels(cache, "real-kernels")
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.setenv("TVMTC_RPC_CERTIFICATE", str(tmp_path_factory.mktemp("home") / "rpc.pem"))
        yield


@pytest.fixture(scope="session")
def shared():
    """Real models and logs that others made, which are kept beside the checkout."""
    folder = ROOT.parent / "shared"
    if not (folder / "models").is_dir():
        pytest.skip("../shared is absent")
    return folder


@pytest.fixture(scope="session")
def emulated(tmp_path_factory, private_cache, share_kernels):
    """An environment in which processes see an emulated H100."""
    environment = emulator.environment(tmp_path_factory.mktemp("emulator"))
    share_kernels(environment["TVMTC_CACHE"], "emulated-kernels")
    return environment


@pytest.fixture(scope="session")
def no_gpu(private_cache):
    return {**os.environ, "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def ordinary_workers(monkeypatch):
    """They are children of this process, and no forks."""
    monkeypatch.setattr(worker, "Popen", subprocess.Popen)


@pytest.fixture
def stored_run(tmp_path):
    """A copy of a finished run of format 1."""
    return Path(shutil.copytree(ROOT / "tests/data/run", tmp_path / "run"))


@pytest.fixture(scope="session")
def tvmtc(no_gpu):
    """Runs the command as a user would. It must end with `status`, and never with a traceback."""

    def run(*arguments, cwd, env=no_gpu, status=0):
        path = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(ROOT)]))
        done = forks.python("-m", "tvmtc", *arguments, cwd=cwd, env={**env, "PYTHONPATH": path})
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == status, done.stderr
        return done

    return run
