"""A network that takes images of any size, and a server for it. That runs where a GPU or the emulator is."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tvmtc
from tests.exporting.busy_user import EMULATED
from tests.exporting.models import weights, write_onnx
from tests.exporting.serving.server import free_memory, on_gpu, on_host
from tests.graph.builders import node
from tvmtc.errors import UserError
from tvmtc.exporting.running import context as contexts
from tvmtc.toolchain import driver

RANGE = "x=1..3,16,5..15,6..12:2"
#: The least, the most, and one inside each band.
SHAPES = [(1, 16, 5, 6), (3, 16, 15, 12), (1, 16, 9, 8), (2, 16, 13, 10)]
assert_equal = np.testing.assert_equal


def network(path, seed=0):
    """Its stride rounds odd sizes, and its mean divides by them."""
    nodes = [node("Conv", "x,w", "a", pads=[1] * 4, strides=[2, 2]), node("Relu", "a", "y")]
    nodes += [node("GlobalAveragePool", "y", "mean")]
    types, w = dict.fromkeys(("x", "y", "mean"), "f2"), weights(16, 16, 3, 3, seed=seed).astype("f2")
    return write_onnx(path, nodes, {"x": ("n", 16, "h", "w")}, ["y", "mean"], types=types, w=w)


def image(shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("f2")


def serve_threads(library):
    """Each context has room for fewer graphs than there are shapes."""

    def serve(first):
        context, stream = model.context(), driver.open_stream()
        for at in (first, first + 1, first, first + 2, first + 1):
            assert_equal(on_host(context(tensors[at % 4], stream=stream)), want[at % 4])
        assert len(context._graphs) == 2

    model = tvmtc.load(library)
    tensors, want = [on_gpu(image(x)) for x in SHAPES], [model(image(x)) for x in SHAPES]
    before = free_memory()
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(3) as threads:
        patch.setattr(contexts, "_MOST_GRAPHS", 2)
        list(threads.map(serve, range(3)))
    assert not EMULATED or free_memory() == before


def fill_the_callers_tensors(library):
    model = tvmtc.load(library)
    context, x = model.context(), on_gpu(image(SHAPES[3]))
    shapes = model.output_shapes(SHAPES[3])
    assert shapes == {"y": (2, 16, 7, 5), "mean": (2, 16, 1, 1)}
    out = {name: on_gpu(np.zeros(shape, "f2")) for name, shape in shapes.items()}
    before = EMULATED and ctypes.CDLL(None).emuAllocations()
    context(x, out=out)
    assert not EMULATED or ctypes.CDLL(None).emuAllocations() == before
    assert_equal(on_host(out), model(image(SHAPES[3])))


def bind(library):
    model = tvmtc.load(library)
    bound = model.bind(tensor := on_gpu(x := image(SHAPES[2])))
    assert_equal(on_host(bound.outputs), model(x))
    tensor.copyfrom(-x)
    assert_equal(on_host(bound()), want := model(-x))
    assert any(np.array_equal(y, want["y"].ravel()) for y in bound.results())


def misuse(library):
    model = tvmtc.load(library)
    for shape in [(4, 16, 5, 6), (1, 16, 4, 6), (1, 16, 16, 6), (1, 16, 5, 7), (1, 8, 5, 6), (1, 16, 5)]:
        with pytest.raises(UserError, match=r"give \(1..3\)x16x\(5..15\)x\(6..12 by 2\) float16"):
            model(image(shape))
    assert model(image(SHAPES[0]))["y"].shape == (1, 16, 3, 3)
