"""A Python server in small. These run where a GPU or the emulator is, and hold the assertions."""

import ctypes
import gc
import importlib
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tvmtc
from tests.exporting.busy_user import EMULATED, stalled_stream
from tests.exporting.user import Foreign
from tvmtc.compat.core import tvm
from tvmtc.errors import UserError
from tvmtc.exporting import feeds
from tvmtc.toolchain import driver

assert_equal = np.testing.assert_equal


def on_gpu(x):
    return tvm.runtime.tensor(x, tvm.cuda(0))


def on_host(outputs):
    return {name: y.numpy() for name, y in outputs.items()}


def free_memory():
    """Once the calls that have ended have let go of their tensors."""
    driver.enter_context()
    driver.call("cuCtxSynchronize")
    time.sleep(0.05)
    gc.collect()
    return driver.free_memory()


def invoke(name, arguments, keywords=None):
    return getattr(tvmtc, name)(*arguments, **keywords or {})


def call(library, requests):
    model = tvmtc.load(library)
    return model.variants[0].card, [model(*inputs) for inputs in requests]


def serve_any_size(behaviour, library):
    getattr(importlib.import_module("tests.exporting.serving.sized"), behaviour)(library)


def call_a_context(library, inputs):
    return tvmtc.load(library).context()(*inputs)


def serve_a_plain_library(library):
    model = tvmtc.load(library)
    requests = [feeds.noise(model.manifest.inputs, seed) for seed in range(2)]
    want, context = [model(x) for x in requests], model.context()
    assert_equal([context(x) for x in requests], want)
    assert_equal(model(requests[0]), want[0])
    weights = [x.block for _, places in model._programs[0].calls for x in places if not isinstance(x.block, int)]
    own = {x.data_ptr() for kernel in model.bind(requests[0]).kernels for x in kernel.args}
    assert weights and {x.data_ptr() for x in weights} <= own


def serve_threads(library, x):
    """Two contexts serve one thread each, and a third serves two."""

    def serve(context, first):
        stream = driver.open_stream()
        for at in range(first, first + 8):
            assert_equal(on_host(context(tensors[at % 4], stream=stream)), want[at % 4])

    model, before = tvmtc.load(library), free_memory()
    tensors, want = [on_gpu(x[at:]) for at in range(4)], [model(x[at:]) for at in range(4)]
    with ThreadPoolExecutor(4) as threads:
        contexts = list(threads.map(tvmtc.Model.context, [model] * 3))
        list(threads.map(serve, [*contexts, contexts[0]], range(4)))
    contexts.clear(), tensors.clear()
    del model._own_context
    assert not EMULATED or free_memory() == before


def call_warm(library, x):
    model, stream = tvmtc.load(library), driver.open_stream()
    context, want, tensor = model.context(), model(x[:5]), Foreign(on_gpu(x[:5]))
    out = {name: on_gpu(np.zeros_like(y)) for name, y in want.items()}
    context(tensor, stream=stream)
    before = EMULATED and ctypes.CDLL(None).emuAllocations()
    assert_equal(on_host(context(tensor, stream=stream)), want)
    y, *_ = context(tensor, out=out, stream=stalled_stream()).values()
    assert y.written.is_pending()
    assert not EMULATED or ctypes.CDLL(None).emuAllocations() == before
    context(x[1:])  # on another stream, so it must wait for its turn
    assert_equal(on_host(out), want)


def keep_outputs(library, x):
    model = tvmtc.load(library)
    kept = [model(on_gpu(x[at : at + 1])) for at in range(4)]
    assert_equal(list(map(on_host, kept)), [model(x[at : at + 1]) for at in range(4)])


def bind(library, x):
    model = tvmtc.load(library)
    for samples in (2, 5):
        bound = model.bind(tensor := on_gpu(x[:samples]))
        assert_equal(on_host(bound.outputs), model(x[:samples]))
        tensor.copyfrom(x[-samples:])
        assert_equal(on_host(bound()), model(x[-samples:]))


def misuse(library, x):
    model = tvmtc.load(library)
    context, want = model.context(), model(x)
    out = [on_gpu(y) for y in want.values()]
    for inputs, more, message in [
        (np.concatenate([x, x]), {}, r"'x' is 12x16\nfix: give \(1..6\)x16 float16"),
        (x[:0], {}, "is 0x16"),
        (Foreign(on_gpu(x[:, :8].copy())), {}, "is 6x8"),
        (x.astype("f8"), {}, "is 6x16 float64"),
        (x[:2], {"out": out}, "'y' is 6x16 float16\nfix: give 2x16 float16"),
        (x, {"out": want}, "'y' is on the host"),
        (x, {"out": out[0]}, "has 2 output"),
    ]:
        with pytest.raises(UserError, match=message):
            context(inputs, **more)
    if EMULATED:
        free_memory()
        ctypes.CDLL(None).emuFillMemory(True)
        for needy in (model.context, lambda: context(x), lambda: tvmtc.load(library)):
            with pytest.raises(UserError, match="does not fit the GPU's free memory"):
                needy()
        ctypes.CDLL(None).emuFillMemory(False)
    assert_equal(context(np.asfortranarray(x)), want)
