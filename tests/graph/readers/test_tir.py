"""Convolutions and matrix products in TE, read as TVM's own build computes them."""

import numpy as np
import pytest

from tvmtc.compat.core import te, topi, tvm
from tvmtc.graph import reference
from tvmtc.graph.ir import INPUT, Node, Source
from tvmtc.graph.load import load
from tvmtc.graph.model import prepare
from tvmtc.graph.passes.tails import fuse_tails
from tvmtc.graph.readers.custom import to_function, to_workload
from tvmtc.graph.readers.spelling import Builder
from tvmtc.graph.readers.tir.reader import spell

tir = tvm.tirx
nn = topi.nn
X, W, Y, LAST = (2, 4, 9, 8), (6, 4, 3, 3), (2, 6, 9, 8), (2, 9, 8, 4)
FIRST = " channels-first"


def tensors(compute, *shapes, dtype="float32"):
    inputs = [te.placeholder(shape, dtype, f"t{at}") for at, shape in enumerate(shapes)]
    with tvm.target.Target("llvm"):
        return [*inputs, compute(*inputs)]


def conv(x, w):
    return nn.conv2d_nchw(x, w, 1, 1, 1)


def by_hand(term, shape=Y):
    def compute(x, w):
        c, r, s = (te.reduce_axis((0, size)) for size in w.shape[1:])
        return te.compute(shape, lambda n, k, i, j: te.sum(term(x, n, c, i, r, j, s) * w[k, c, r, s], [s, c, r]))

    return compute


def padded(x, n, c, i, j, filler=0.0):
    return tir.if_then_else(tir.any(i < 0, i >= x.shape[2], j < 0, j >= x.shape[3]), filler, x[n, c, i, j])


def product(shape, depth, term):
    k = te.reduce_axis((0, depth))
    return te.compute(shape, lambda *index: te.sum(term(*index, k), k))


def mapped(y, function):
    return te.compute(y.shape, lambda *index: function(y[index], *index))


LAYERS = {
    "nchw": (lambda x, w: nn.conv2d_nchw(x, w, 2, 1, 1), [X, W], "2x9x8x4->6 3x3/2 fp32" + FIRST),
    "nhwc": (
        lambda x, w: nn.conv2d_nhwc(x, w, (1, 2), (0, 1, 2, 0), (2, 1)),
        [LAST, (3, 2, 4, 6)],
        "2x9x8x4->6 3x2/1x2 d2x1 fp32",
    ),
    "hwcn": (lambda x, w: nn.conv2d_hwcn(x, w, 1, 1, 1), [(9, 8, 4, 2), (3, 3, 4, 6)], "2x9x8x4->6 3x3 fp32"),
    "blocked": (
        lambda x, w: nn.conv2d_NCHWc(x, w, 1, 1, 1, "NCHW2c", "NCHW3c"),
        [(2, 2, 9, 8, 2), (2, 2, 3, 3, 2, 3)],
        "2x9x8x4->6 3x3 fp32",
    ),
    "ones": (lambda x, w: nn.conv2d_nchw(x, w, 1, 0, 1), [(1, 1, 5, 1), (1, 1, 1, 1)], "1x5x1x1->1 1x1 fp32" + FIRST),
    "1d": (lambda x, w: nn.conv1d_ncw(x, w, 2, "SAME", 1), [(2, 4, 8), (6, 4, 3)], "2x8x4->6 3/2 fp32" + FIRST),
    "3d": (
        lambda x, w: nn.conv3d_ndhwc(x, w, 1, 1, 1, 1),
        [(1, 4, 5, 6, 2), (3, 3, 3, 2, 4)],
        "1x4x5x6x2->4 3x3x3 fp32",
    ),
    "groups": (
        lambda x, w: nn.group_conv2d_nchw(x, w, 1, 1, 1, 2),
        [X, (6, 2, 3, 3)],
        "2x9x8x4->6 3x3 g2 fp32" + FIRST,
    ),
    "depthwise": (lambda x, w: nn.depthwise_conv2d_nhwc(x, w, 1, 1, 1), [LAST, (3, 3, 4, 2)], "2x9x8x4->8 3x3 g4 fp32"),
    "depthwise first": (
        lambda x, w: nn.depthwise_conv2d_nchw(x, w, 1, 1, 1),
        [X, (4, 1, 3, 3)],
        "2x9x8x4->4 3x3 g4 fp32" + FIRST,
    ),
    "transposed": (
        lambda x, w: nn.conv2d_transpose_nchw(x, w, (2, 1), (1, 0), "float32", (1, 0)),
        [X, (4, 6, 3, 2)],
        "2x9x8x4->6 3x2/2x1 transposed fp32" + FIRST,
    ),
    "by hand": (
        by_hand(lambda x, n, c, i, r, j, s: padded(x, n, c, i + r - 1, j + s - 1)),
        [X, W],
        "2x9x8x4->6 3x3 fp32" + FIRST,
    ),
    "flipped": (
        by_hand(lambda x, n, c, i, r, j, s: padded(x, n, c, i - r + 1, j - s + 2)),
        [X, W],
        "2x9x8x4->6 3x3 fp32" + FIRST,
    ),
    "pointwise": (
        lambda w, x: product(Y, 4, lambda n, k, i, j, c: w[k, c] * x[n, c, i, j]),
        [(6, 4), X],
        "2x9x8x4->6 1x1 fp32" + FIRST,
    ),
    "dense": (lambda x, w, b: nn.dense(x, w, b), [(5, 7), (3, 7), (3,)], "5x1x1x7->3 1x1 fp32 bias"),
    "matmul": (
        lambda a, b: product((5, 3), 7, lambda i, j, k: b[k, j] * a[k, i]),
        [(7, 5), (7, 3)],
        "5x1x1x7->3 1x1 fp32",
    ),
    "square": (lambda a: topi.matmul(a, a), [(5, 5)], "5x1x1x5->5 1x1 fp32"),
    "vector": (lambda a, v: product((5,), 7, lambda i, k: a[i, k] * v[k]), [(5, 7), (7,)], "5x1x1x7->1 1x1 fp32"),
    "stack": (nn.batch_matmul, [(2, 5, 7), (2, 3, 7)], "1x5x14->6 1 g2 fp32"),
    "block": (
        lambda x, r, w, b: nn.relu(r + (conv(x, w) + b)),
        [X, Y, W, (6, 1, 1)],
        "2x9x8x4->6 3x3 fp32 bias+residual+relu" + FIRST,
    ),
    "scaled": (
        lambda x, w, a, b: topi.sigmoid(nn.scale_shift_nchw(conv(x, w), a, b)),
        [X, W, (6,), (6,)],
        "2x9x8x4->6 3x3 fp32 bias+sigmoid" + FIRST,
    ),
    "leaky": (
        lambda x, w: nn.leaky_relu(topi.transpose(conv(x, w), (0, 2, 3, 1)), 0.1),
        [X, W],
        "2x9x8x4->6 3x3 fp32 leaky_relu" + FIRST,
    ),
    "any function": (lambda x, w: topi.clip(conv(x, w), -2, 3) * 0.5, [X, W], "2x9x8x4->6 3x3 fp32 formula" + FIRST),
    "mixed types": (
        lambda x, w: nn.relu(nn.conv2d_nchw(x.astype("float16"), w.astype("float16"), 1, 1, 1, "float32")),
        [X, W],
        "2x9x8x4->6 3x3 fp16 relu" + FIRST,
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_recognized_and_computes_what_tvm_does(name):
    compute, shapes, text = LAYERS[name]
    function = to_function(tensors(compute, *shapes))
    assert str(to_workload(function)) == text
    assert_read_right(function, shapes)


@pytest.mark.parametrize("seed", range(12))
def test_any_geometry_is_recognized(seed):
    rng, transposed = np.random.default_rng(seed), seed % 2
    (n, groups, c, k), window, stride, gaps = (rng.integers(1, 4, count).tolist() for count in (4, 2, 2, 2))
    image, pads = rng.integers(7, 10, 2).tolist(), rng.integers(0, window * 2).tolist()
    shapes = [(n, groups * c, *image), (groups * c, k, *window) if transposed else (groups * k, c, *window)]

    def compute(x, w):
        if transposed:
            return nn.group_conv2d_transpose_nchw(
                x, w, stride, pads, "float32", rng.integers(0, stride).tolist(), groups
            )
        return nn.group_conv2d_nchw(x, w, stride, pads, gaps, groups)

    conv = to_workload(function := to_function(tensors(compute, *shapes)))
    assert (conv.kind, conv.groups, conv.window, conv.stride) == ("conv", groups, tuple(window), tuple(stride))
    assert_read_right(function, shapes)


def assert_read_right(function, shapes):
    rng, builder = np.random.default_rng(0), Builder()
    arrays = {str(at): rng.standard_normal(shape, "f4") for at, shape in enumerate(shapes)}
    inputs = [Node(INPUT, (), {"name": name}, x.shape, "float32") for name, x in arrays.items()]
    builder.add(Source("", ""), [y := spell(function, inputs)])
    want = tvm.runtime.tensor(np.zeros(y.shape, "f4"))
    tvm.compile(function, {"kind": "llvm", "opt-level": 0})(*map(tvm.runtime.tensor, arrays.values()), want)
    (got,) = reference.run(fuse_tails(prepare(builder.graph(inputs, [("y", y)]))), arrays)
    np.testing.assert_allclose(got, want.numpy(), atol=2e-5)


def window(x, n, c, i, r, j, s):
    return padded(x, n, c, i + r - 1, j + s - 1)


LOOK_ALIKES = {
    "padded with ones": (
        by_hand(lambda x, n, c, i, r, j, s: padded(x, n, c, i + r - 1, j + s - 1, 1.0)),
        "is computed",
    ),
    "wraps around": (by_hand(lambda x, n, c, i, r, j, s: x[n, c, (i + r) % 9, (j + s) % 8]), "indices"),
    "skips a row": (by_hand(lambda *a: tir.if_then_else(a[3] == 5, 0.0, window(*a))), "other numbers"),
    "skips a tap": (by_hand(lambda *a: tir.if_then_else(a[4] + a[6] == 4, 0.0, window(*a))), "other numbers"),
    "skips a corner": (by_hand(lambda *a: tir.if_then_else(a[3] + a[5] == 15, 0.0, window(*a))), "indices"),
    "skips one pixel": (
        by_hand(lambda *a: tir.if_then_else(tir.all(a[1] == 1, a[3] == 5, a[5] == 2), 0.0, window(*a))),
        "is computed",
    ),
    "skips large values": (by_hand(lambda *a: tir.if_then_else(a[0][0, 0, 0, 0] > 1e9, 0.0, window(*a))), "indices"),
    "channels reversed": (by_hand(lambda x, n, c, *rest: window(x, n, 3 - c, *rest)), "other numbers"),
    "sheared": (by_hand(lambda x, n, c, i, r, j, s: padded(x, n, c, i + r - 1, j + s - r)), "indices|other numbers"),
    "cropped": (by_hand(window, (2, 6, 5, 8)), "indices"),
    "rectified first": (lambda x, w: conv(nn.relu(x), w), "is computed"),
    "masked": (lambda x, w: mapped(conv(x, w), lambda y, n, k, i, j: tir.Select(i < j, y, 0.0)), "not element-wise"),
    "mirrored": (lambda x, w: topi.flip(conv(x, w), 3), "not element-wise"),
    "gated": (lambda x, w: mapped(conv(x, w), lambda y, n, k, i, j: y * x[n, 0, i, j]), "its tail"),
    "pooled": (lambda x, w: topi.max(conv(x, w), 3), "no sum from zero"),
    "twice": (lambda x, w: conv(x, w) + conv(x, w), "2 sums"),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_stays_custom_and_says_why(name):
    compute, reasons = LOOK_ALIKES[name]
    workload = to_workload(to_function(tensors(compute, X, W)))
    assert workload.kind == "custom"
    assert any(reason in workload.unlike for reason in reasons.split("|")), workload.unlike


def test_integer_sums_stay_custom():
    function = to_function(tensors(lambda x, w: nn.conv2d_nchw(x, w, 1, 1, 1, "int32"), X, W, dtype="int8"))
    assert "floats" in to_workload(function).unlike


def test_topi_gives_the_very_layers_that_the_logs_know():
    assert load("te_conv").layers[0].workload == load("stem").layers[0].workload
    strided = tensors(lambda x, w: nn.conv2d_nchw(x, w, 2, 3, 1), (1, 3, 224, 224), (64, 3, 7, 7))
    assert to_workload(to_function(strided)).padding == ((3, 3), (3, 3))
