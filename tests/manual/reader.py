"""A reader who types in the manual's code, in one process that sees the emulator.

The files that the pages name are tiny, sizes are shrunk, and searches are cut short. Builders and measurements run in
threads of this process, since starting workers for each command would take far longer than its work.
"""

import contextlib
import functools
import importlib
import io
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from PIL import Image

from tests.exporting.models import weights, write_onnx
from tests.graph.builders import node
from tests.manual import pages
from tests.record.samples import ansor_record
from tvmtc.cli.main import main
from tvmtc.errors import UserError, brief
from tvmtc.tuning import run
from tvmtc.tuning.builder import pool
from tvmtc.tuning.measure import devices
from tvmtc.worker import Failed

SHRUNK = {
    r"(?<![\d.])224": "8",
    r"\(64, 3, 7, 7\)": "(16, 3, 7, 7)",
    "k=64": "k=16",
    r"1\.\.\d+": "1..2",
    "tune model.tflite": "tune model.onnx",
}
X = np.random.default_rng(0).uniform(-1, 1, (1, 3, 8, 8)).astype("f4")
_DONE = []  # a command that several pages show runs once


class Thread:
    """Stands in for a Worker."""

    def __init__(self, module, **_):
        self._module = importlib.import_module(module)

    def call(self, function, *arguments, timeout):
        try:
            return _thread(self._module).submit(getattr(self._module, function), *arguments).result()
        except UserError:
            raise
        except Exception as error:
            raise Failed(brief(error)) from error

    call_once = call
    start = stop = close = staticmethod(lambda: None)


@functools.cache
def _thread(module):
    return ThreadPoolExecutor(1)


def _briefly(network, options, progress, tune=run.tune):
    """With no trials, each predicted kernel is still built, checked and timed."""
    budget = {"trials": int(bool(options.user or options.template)), "seconds": None, "timeout": 300}
    baselines = tuple(name for name in options.baselines if name != "cudnn")  # which would import PyTorch
    return tune(network, replace(options, baselines=baselines, pad_channels=0, **budget), progress)


def sit_down(folder):
    """Write the files that the pages take for granted."""
    os.chdir(folder)
    pool.Worker = devices.Worker = Thread
    pool.Fork = lambda origin, **_: Thread(origin.module)
    run.tune = _briefly
    nodes = [node("Conv", "x,w", "conv1", pads=[1] * 4), node("Relu", "conv1", "features")]
    write_onnx(folder / "model.onnx", nodes, {"x": X.shape}, w=(16, 3, 3, 3))
    write_onnx(folder / "retrained.onnx", nodes, {"x": X.shape}, w=weights(16, 3, 3, 3, seed=1))
    np.save("x.npy", X)
    np.savez("data.npz", x=X)
    (folder / "photos").mkdir()
    Image.new("RGB", (12, 9), "teal").save("photos/one.png")
    (folder / "kernel.cu").write_text("__global__ void gemm() { nvcuda::wmma::mma_sync(c, a, b, c); }")
    (folder / "resnet-18.json").write_text(ansor_record())
    shutil.copytree(pages.ROOT / "tests/data/run", "from-the-cluster")
    recorded = pages.ROOT / "tests/explain/data/recorded"
    for name, source in {"trace.json": "torch_trace.json", "before.csv": "ncu_raw.csv"}.items():
        shutil.copy(recorded / source, name)
    shutil.copy(recorded / "ncu_details.csv", "after.csv")


def follow(page, skipped):
    """Run its blocks in order, but for commands and Python blocks that hold any of `skipped`. Return the output."""
    scope = {"x": X, "__name__": "__main__"}
    with contextlib.redirect_stdout(io.StringIO()) as out:
        for language, text in pages.blocks(page):
            for pattern, smaller in SHRUNK.items():
                text = re.sub(pattern, smaller, text)
            if language == "python" and not any(words in text for words in skipped):
                exec(compile(text, f"{page}.md", "exec"), scope)
            for words in pages.commands(text) if language == "sh" else ():
                if words not in _DONE and not any(each in " ".join(words) for each in skipped):
                    _DONE.append(words)
                    assert words[0] == "tvmtc" and not main(words[1:], "tvmtc", standalone_mode=False), words
    return out.getvalue()
