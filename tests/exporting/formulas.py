"""Formulas that between them take every path of the kernel generator. `run` needs the emulator or a GPU."""

import functools
import itertools
from dataclasses import replace
from unittest import mock

import numpy as np

from tests.cases import candidate_of
from tvmtc.graph import plan
from tvmtc.graph.ir import INPUT, Node, Source, constant
from tvmtc.graph.ops import composites, elementwise, layers, reductions, resize, views
from tvmtc.graph.readers.spelling import Builder
from tvmtc.kernels.catalogue import plans
from tvmtc.rewrite.variant import Variant
from tvmtc.workload import extent
from tvmtc.workload.conv import Conv
from tvmtc.workload.evaluate import evaluate
from tvmtc.workload.expression import BITWISE, FAST, FUNCTIONS, apply, cast, clip, ratio, symbol, where
from tvmtc.workload.extent import ranged
from tvmtc.workload.routines import Recurrence, Scatter, Sort, Suppression

_NAMES = itertools.count()


def source(dtype, *shape):
    return Node(INPUT, (), {"name": str(next(_NAMES))}, shape, dtype)


def every_function(x):
    size = apply("abs", x) + 0.5
    unary = [apply(name, size) for name in ("exp", "log", "sqrt", "tanh", "sin", "cos", "erf", "log1p", "binade")]
    unary += [
        apply(name, x * 0.9) for name in ("expm1", "tan", "sinh", "cosh", "asin", "acos", "atan", "asinh", "atanh")
    ]
    unary += [apply("acosh", size + 1), *(apply(name, cast(x * 9, "int32"), 5) for name in BITWISE)]
    whole = [apply(name, x * 4) for name in ("floor", "ceil", "trunc", "rint")]
    others = [
        apply("power", size, x),
        apply("fmod", x * 9, size) * apply("less_equal", x, 0.5),
        where(apply("less", x, 0), x / size, clip(x, 0.25, 0.5)),
        apply("equal", *whole[:2]),
    ]
    total = functools.reduce(lambda a, b: a * 0.9 - b, [*unary, *whole, *others])
    assert {node.op for node in total.walk()} >= FUNCTIONS.keys() - FAST.keys()
    return total


def pool(function, *shape, window=3):
    windows = reductions.windows(shape[1:3], (window,) * 2, (2, 2), (1, 1), ((1, 1), (1, 1)))
    return reductions.pool(source("float16", *shape), function=function, first=1, windows=windows)


def group_norm(*shape):
    """As PyTorch spells it, of a channels-last tensor."""
    x = views.move_axis(source("float16", *shape), -1, 1)
    return views.move_axis(
        views.shaped(composites.standardized(views.shaped(x, shape[0], 3, -1), [2], 1e-5), *x.shape), 1, -1
    )


def mixed(*dtypes):
    sources = (source(dtype, 2, 70000) for dtype in dtypes)
    return elementwise.compute(lambda *x: apply("floor", sum(x[1:], x[0]) * 0.2), *sources, dtype="float32")


def every_cast(x):
    """Each type's rounding, saturation or wrapping."""
    wide = cast(x * 70000, "int32")
    floats = [cast(x * 500, dtype) for dtype in ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "bool")]
    whole = [cast(wide, dtype) for dtype in ("int8", "uint8", "int16", "uint16")]
    return sum([*floats, *whole, cast(cast(wide, "uint32"), "float64") * 1e-7], x)


def exact(a, b):
    """Past what fp32 and int32 hold."""
    large = a * 1_000_000_007 * 1001 + b
    return large / 7 + apply("fmod", large, 1000) + apply("abs", b)


TRANSPOSED = Conv(in_channels=4, out_channels=3, image=(5, 4), window=(3, 2), stride=2, padding=1, transposed=True)
STRETCH = {1: resize.Axis(9, (resize.PIXEL + 0.5) * 5 / 9 - 0.5), 2: resize.Axis(7, resize.PIXEL / 2)}
#: Each gives a value and the type to store it in.
FORMULAS = {
    "functions": lambda: (elementwise.compute(every_function, source("float32", 3, 37)), "float32"),
    "casts": lambda: (elementwise.compute(every_cast, source("float32", 3, 370)), "float32"),
    "colours last": lambda: (views.move_axis(source("float32", 2, 3, 160, 144), 1, -1), "float16"),
    "small integers": lambda: (mixed("int8", "uint8", "bool", "bfloat16"), "int8"),
    "wide integers": lambda: (mixed("int16", "int32", "int64"), "int64"),
    "exact integers": lambda: (elementwise.compute(exact, source("int64", 5, 40), source("int16", 40)), "int64"),
    "sum of integers": lambda: (
        reductions.reduce(elementwise.binary("multiply", source("int64", 9, 700), 2**40 + 1), function="add", axes=[1]),
        "int64",
    ),
    "doubles": lambda: (reductions.softmax(source("float64", 3, 100), axes=[1]), "float64"),
    "padded and joined": lambda: (
        views.concatenate(
            [
                views.pad(source("float16", 5, 6), constant(0, "float16"), padding=((2, 1), (0, 2))),
                views.extend(source("float16", 6, 4), padding=((1, 1), (3, 3)), mode="reflect"),
            ],
            1,
        ),
        "bfloat16",
    ),
    "max pool": lambda: (pool("maximum", 2, 50, 48, 128), "float16"),
    "wide mean pool": lambda: (pool("mean", 1, 7, 9, 6, window=4), "float16"),
    "mean over many warps": lambda: (
        reductions.reduce(source("float16", 3, 701, 4), function="mean", axes=[1]),
        "float32",
    ),
    "softmax": lambda: (reductions.softmax(source("float16", 3, 1000), axes=[1]), "float32"),
    "softmax across rows": lambda: (reductions.softmax(source("float32", 21, 33), axes=[0]), "float16"),
    "layer norm": lambda: (composites.standardized(source("float16", 37, 200), [1], 1e-5), "float16"),
    "rows in one axis": lambda: (
        views.shaped(reductions.softmax(source("float16", 9, 4, 24), axes=[2]), 9, -1),
        "float32",
    ),
    "long rows": lambda: (reductions.softmax(source("float16", 2, 20008), axes=[1]), "float32"),
    "moments of columns": lambda: (composites.standardized(source("float16", 2, 1009, 72), [1], 1e-5), "float16"),
    "group norm": lambda: (group_norm(2, 6, 7, 96), "float16"),
    "a transpose": lambda: (views.move_axis(source("float16", 3, 44, 96), 1, -1), "float32"),
    "cheap functions": lambda: (elementwise.compute(every_function, source("float32", 3, 37)), "float16"),
    "argmax": lambda: (reductions.extreme_at(source("float32", 45, 21), function="maximum", axis=1), "int32"),
    "gather": lambda: (views.gather(source("float32", 100, 6), source("int64", 4, 5), axis=0), "float32"),
    "resize": lambda: (resize.resize(source("float16", 1, 5, 4, 8), STRETCH), "float16"),
    "transposed": lambda: (
        layers.convolution(
            source("float32", *TRANSPOSED.x_shape), constant(TRANSPOSED.inputs()["w"], "float32"), TRANSPOSED
        ),
        "float32",
    ),
}


N, H, W = ranged("n", 1, 3), ranged("h", 3, 21), ranged("w", 2, 40)
SHAPES = [{"n": 1, "h": 3, "w": 2}, {"n": 3, "h": 21, "w": 40}, {"n": 2, "h": 11, "w": 23}]


def flat_images(*images):
    return views.concatenate([views.shaped(views.move_axis(x, -1, 1), N, 8, -1) for x in images], 2)


SHRUNK = {1: resize.Axis(W, (resize.PIXEL + 0.5) * ratio(H, W) - 0.5), 2: resize.Axis(2 * W, resize.PIXEL * 0.5)}
#: The same, for sizes that vary.
RANGED = {
    "colours last": lambda: (views.move_axis(source("float32", N, 3, H, W), 1, -1), "float16"),
    "a transpose": lambda: (views.move_axis(source("float16", N, H, 4 * W, 24), -1, 1), "float32"),
    "joined levels": lambda: (flat_images(*(source("float16", N, H * k, W * k, 8) for k in (2, 1))), "float32"),
    "wrapped": lambda: (views.extend(source("float16", H, W), padding=((2, W), (3, 1)), mode="wrap"), "float16"),
    "max pool": lambda: (pool("maximum", N, 8 * H + 1, 8 * W, 128), "float16"),
    "mean pool": lambda: (pool("mean", N, H, W, 16), "float16"),
    "mean": lambda: (reductions.reduce(source("float16", N, H, W, 24), function="mean", axes=[1, 2]), "float32"),
    "softmax": lambda: (reductions.softmax(source("float16", N, H * W), axes=[1]), "float32"),
    "group norm": lambda: (group_norm(N, H, W, 24), "float16"),
    "argmax": lambda: (reductions.extreme_at(source("float32", H, W), function="maximum", axis=1), "int32"),
    "resize": lambda: (resize.resize(source("float16", N, H, W, 8), SHRUNK), "float16"),
}
CELL = (apply("tanh", symbol("x0") + symbol("product0") * 0.2),)
ROUTINES = {
    "sort": Sort(N, H * W, "float32", True),
    "scatter": Scatter(N, H, W, 3, "add", "float32"),
    "recurrence": Recurrence(H, N, 1, 8, 1, (0,), CELL, "float32"),
    "suppression": Suppression(N, 2, H * W, 5),
}


def step_of(name):
    node, dtype = RANGED[name.removeprefix("ranged ")]() if name.startswith("ranged ") else FORMULAS[name]()
    y = (
        elementwise.compute(lambda x: x, node, dtype=dtype)
        if node.op is elementwise.pointwise
        else replace(node, dtype=dtype)
    )
    builder = Builder()
    builder.add(Source("test", name), [y])
    step, *_ = plan._Planner(builder.graph([x for x in builder.nodes if x.op == INPUT], [("y", y)])).run().steps
    return step


def predicted(formula, gpu):
    """The kernel that an export with no search takes."""
    return candidate_of(Variant(formula, dependent=gpu.sm >= 90), plans(formula, gpu)[0])


def run_in_64_bits(name, cache):
    """Every position past 5 counts as too large for 32 bits."""
    with mock.patch("tvmtc.kernels.formula.kernel.MAX_ELEMENTS", 5), mock.patch.dict("os.environ", TVMTC_CACHE=cache):
        return run(name)


def run(name, setting=0):
    """The kernel's result, NumPy's, and whether the kernel kept within its tensor. A range runs at each of SHAPES."""
    from tvmtc.compat.core import tvm
    from tvmtc.toolchain import driver
    from tvmtc.tuning.builder.compile import program

    step, gpu = step_of(name), driver.local_gpu()
    candidate = candidate_of(predicted(step.kernel, gpu).variant, plans(step.kernel, gpu)[setting])
    kernel = program(candidate, gpu).kernel
    function = tvm.runtime.load_module(str(kernel.library))[kernel.function]
    got, want, intact = zip(*(_call(function, step, x) for x in (SHAPES if step.kernel.symbols else [{}])), strict=True)
    return np.concatenate(got), np.concatenate(want), all(intact)


def run_routine(name):
    """The kernel's result and NumPy's, at each of SHAPES."""
    from tvmtc.compat.core import tvm
    from tvmtc.toolchain import driver
    from tvmtc.tuning.builder.compile import program

    op, gpu, rng, pairs = ROUTINES[name], driver.local_gpu(), np.random.default_rng(0), []
    (chosen,) = plans(op, gpu)
    kernel = program(candidate_of(Variant(op), chosen), gpu).kernel
    function = tvm.runtime.load_module(str(kernel.library))[kernel.function]
    for values in SHAPES:
        shapes = extent.at(chosen.arguments, values)
        arrays = {key: rng.uniform(0, 1, shape) for key, shape in shapes.items()}
        arrays = {
            key: (x * 6 if "int" in chosen.types[key] else x).astype(chosen.types[key]) for key, x in arrays.items()
        }
        given = (x.ravel() if extent.symbols(chosen.arguments[key]) else x for key, x in arrays.items())
        tensors = dict(zip(arrays, (tvm.runtime.tensor(x, tvm.cuda(0)) for x in given), strict=True))
        function(*tensors.values(), *(values[x.name] for x in op.symbols))
        driver.call("cuCtxSynchronize")
        pairs.append((tensors["y"].numpy().ravel(), op.at(values).reference(arrays).ravel()))
    return pairs


def _call(function, step, values):
    from tvmtc.compat.core import tvm
    from tvmtc.toolchain import driver
    from tvmtc.tuning.measure import device

    formula, arrays, rng = step.kernel.at(values), [], np.random.default_rng(0)
    for x, (size, dtype) in zip(step.sources, formula.sources, strict=True):
        low, high = 0 if dtype in ("uint8", "bool") else -100, 2 if dtype == "bool" else 100
        drawn = rng.uniform(-1, 1, size) if "float" in dtype else rng.integers(low, high, size)
        arrays.append(x.read().ravel() if x.read else drawn.astype(dtype))
    result, sizes = device.Buffer((formula.size,), formula.dtype), [values[x.name] for x in step.kernel.symbols]
    device.synchronize()
    function(*(tvm.runtime.tensor(array, tvm.cuda(0)) for array in arrays), result.tensor(), *sizes)
    driver.call("cuCtxSynchronize")
    want = evaluate(formula.body, formula.shape, arrays.__getitem__).astype(formula.dtype).ravel()
    wide = np.float64 if "float" in formula.dtype else np.int64
    return result.read().astype(wide), want.astype(wide), result.guard_intact()
