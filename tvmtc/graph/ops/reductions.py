"""Operators that combine many elements into each result."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tvmtc.graph import limits
from tvmtc.graph.ir import CHEAP, STORED, Node, Padding, Unreadable, constant, operator, require_size
from tvmtc.graph.ops import views
from tvmtc.graph.ops.elementwise import binary, broadcast_shape, spread
from tvmtc.graph.ops.views import axis_of, replaced
from tvmtc.graph.value import Value
from tvmtc.workload.conv import Shape, by
from tvmtc.workload.expression import Scalar, apply, cast, neutral, number, ratio, where
from tvmtc.workload.extent import most, require_same, smaller
from tvmtc.workload.index import Index, as_value, clamp, fixed, inside, unravel, variable
from tvmtc.workload.index import axes as index_of

_UNROLLED = 9  # terms; more than that become a loop
_RUN = 32


def over(function: str, shape: Shape, term: Callable[[Sequence[Index]], Scalar]) -> Scalar:
    """Combine the terms at every point of a box."""
    require_size(math.prod(shape), limits.SIZE)
    if isinstance(count := math.prod(shape), int) and count <= _UNROLLED:
        points = itertools.product(*map(range, shape))
        return functools.reduce(functools.partial(apply, function), (term(list(map(fixed, p))) for p in points))
    inner = {node.operands[0] for node in term([fixed(0)] * len(shape)).walk() if node.op == "reduce"}
    counter = variable(f"r{len(inner)}", math.prod(shape))  # a reduction around others needs a name of its own
    body = term(unravel(counter, shape))
    body = cast(body, "int32") if body.dtype == "bool" else body
    return Scalar("reduce", (counter.operands[0], body), (function,), body.dtype)


def identity(function: str, dtype: str) -> float:
    """The element of that type which changes no reduction by that function."""
    if dtype == "bool":
        return function in ("minimum", "multiply")
    if "int" in dtype and function in ("maximum", "minimum"):
        return np.iinfo(dtype).min if function == "maximum" else np.iinfo(dtype).max
    return float(neutral(function, "float32").data[0])


def over_first(function: str, limit: int, count: Scalar, term: Callable[[Scalar], Scalar]) -> Scalar:
    """Combine the first `count` terms, of at most `limit`. A kernel spends no time on the others."""

    def masked(point: Sequence[Index]) -> Scalar:
        value = term(at := as_value(point[0]))
        return where(apply("less", at, count), value, neutral(function, value.dtype))

    return over(function, (limit,), masked)


def _along(function: str, x: Value, axes: Sequence[int], index: Sequence[Index]) -> Scalar:
    def term(point: Sequence[Index]) -> Scalar:
        return x[[point[axes.index(axis)] if axis in axes else at for axis, at in enumerate(index)]]

    return over(function, tuple(x.shape[axis] for axis in axes), term)


@operator(CHEAP)
def reduce(x: Value, *, function: str, axes: Iterable[int]) -> Value:
    """By add, multiply, maximum, minimum, mean or variance. The axes stay, with size 1."""
    chosen = sorted({axis_of(x, axis) for axis in axes})
    if function == "variance":  # the mean goes first, so that a large one costs no accuracy
        mean = reduce.rule(x, function="mean", axes=chosen)
        squares = Value(x.shape, x.dtype, lambda index: apply("power", x[index] - spread(mean, index), 2))
        return reduce.rule(squares, function="mean", axes=chosen)

    def element(index: Sequence[Index]) -> Scalar:
        total = _along(function.replace("mean", "add"), x, chosen, index)
        count = math.prod(x.shape[axis] for axis in chosen) if function == "mean" else 1
        return total * ratio(1, count, total.dtype) if "float" in x.dtype else cast(total / count, x.dtype)

    return Value([1 if axis in chosen else size for axis, size in enumerate(x.shape)], x.dtype, element)


@operator(CHEAP)
def _running(x: Value, *, function: str) -> Value:
    def element(index: Sequence[Index]) -> Scalar:
        def term(point: Sequence[Index]) -> Scalar:
            value = x[[*index[:-1], *point]]
            return where(inside(index[-1] - point[0], x.shape[-1]), value, neutral(function, value.dtype))

        total = over(function, x.shape[-1:], term)
        return total if "float" in x.dtype else cast(total, x.dtype)

    return Value(x.shape, x.dtype, element)


def cumulative(function: str, x: Node, exclusive: bool = False) -> Node:
    """Along the last axis, by add or multiply. Short runs are scanned, and then their totals.

    TOPI's scan takes two launches for each doubling of the length. This takes two for each factor of 32.
    """
    *rows, size = x.shape
    start = constant(identity(function, x.dtype), x.dtype)

    def padded(x: Node, before: int, after: int) -> Node:
        return views.pad(x, start, padding=(*[(0, 0)] * len(rows), (before, after)))

    x = padded(x, 1, -1) if exclusive else x
    if most(size) <= 2 * _RUN:
        return _running(x, function=function)
    runs = views.shaped(padded(x, 0, -size % _RUN), *rows, -1, _RUN)
    totals = views.squeeze(reduce(runs, function=function, axes=[-1]), [-1])
    earlier = views.unsqueeze(cumulative(function, totals, exclusive=True), [-1])
    whole = views.shaped(binary(function, _running(runs, function=function), earlier), *rows, -1)
    return views.sliced(whole, slices={-1: slice(size)})


@operator(CHEAP)
def softmax(x: Value, *, axes: Sequence[int], logarithm: bool = False) -> Value:
    axes = [axis_of(x, axis) for axis in axes]
    shifted = Value(x.shape, x.dtype, lambda index: x[index] - _along("maximum", x, axes, index))
    powers = Value(x.shape, x.dtype, lambda index: apply("exp", shifted[index]))
    greatest = Value(x.shape, x.dtype, lambda index: cast(apply("equal", shifted[index], 0), powers[index].dtype))
    others = Value(x.shape, x.dtype, lambda index: where(apply("equal", shifted[index], 0), 0, powers[index]))

    def element(index: Sequence[Index]) -> Scalar:
        if not logarithm:
            return powers[index] * (1 / _along("add", powers, axes, index))
        rest = _along("add", others, axes, index) + (_along("add", greatest, axes, index) - 1)
        return shifted[index] - apply("log1p", rest)  # the sum less 1, so that a result near 0 keeps its digits

    return Value(x.shape, x.dtype, element)


@operator(STORED)  # computed twice, an element might not equal itself
def extreme_at(x: Value, *, function: str, axis: int, last: bool = False) -> Value:
    """The first or the last position of the maximum or the minimum. The axis stays, with size 1."""
    axis = axis_of(x, axis)

    def candidate(index: Sequence[Index]) -> Scalar:
        best = apply("equal", x[index], _along(function, x, [axis], index))
        return where(best, as_value(index[axis]), 0 if last else x.shape[axis] - 1)

    candidates, pick = Value(x.shape, "int32", candidate), "maximum" if last else "minimum"
    return Value(replaced(x.shape, axis, 1), "int32", lambda index: _along(pick, candidates, [axis], index))


class Window(NamedTuple):
    """Of a pooling, along one axis."""

    taps: int
    stride: int
    dilation: int
    padding: tuple[int, int]
    outputs: int


def windows(
    image: Shape, taps: Shape, stride: Shape, dilation: Shape, padding: Padding, ceil: bool = False
) -> list[Window]:
    """With `ceil` the last window may hang over the padding, unless it would start there."""
    found = []
    for size, count, step, gap, (before, after) in zip(image, taps, stride, dilation, padding, strict=True):
        span = (count - 1) * gap + 1
        if min(count, step, gap) < 1 or not (0 <= before < span and 0 <= after < span):
            raise Unreadable("its windows are empty, or lie wholly in the padding")
        outputs = (size + before + after - span + (step - 1) * ceil) // step + 1
        found.append(Window(count, step, gap, (before, after), smaller(outputs, (size + before - 1) // step + 1)))
    return found


@operator(CHEAP)
def pool(x: Value, *, function: str, first: int, windows: Sequence[Window], counted: bool = False) -> Value:
    """The "maximum", "add" or "mean" of each window, on the axes from `first` on. A mean may count the padding."""
    image, combine = slice(first, first + len(windows)), function.replace("mean", "add")
    sizes = x.shape[image]

    def element(index: Sequence[Index]) -> Scalar:
        corner = [at * w.stride - w.padding[0] for at, w in zip(index[image], windows, strict=True)]

        def term(tap: Sequence[Index]) -> Scalar:
            places = [(c + t * w.dilation, size) for c, t, w, size in zip(corner, tap, windows, sizes, strict=True)]
            value = x[[*index[:first], *(clamp(*place) for place in places), *index[image.stop :]]]
            if combine == "add" or any(w.dilation > 1 for w in windows):  # else the nearest pixel is in the window
                for place in places:
                    value = where(inside(*place), value, neutral(combine, value.dtype))
            return value

        total, count = over(combine, tuple(w.taps for w in windows), term), number(1, "int32")
        for start, w, size in zip(corner, windows, sizes, strict=True) if function == "mean" else ():
            start, size = (start + w.padding[0], size + sum(w.padding)) if counted else (start, size)
            begin, end = (clamp((fixed(edge) - start + w.dilation - 1) // w.dilation, w.taps + 1) for edge in (0, size))
            count *= as_value(end - begin)
        return total * (1 / cast(count, total.dtype)) if "float" in total.dtype else total / count

    return Value((*x.shape[:first], *(w.outputs for w in windows), *x.shape[image.stop :]), x.dtype, element)


def patches(x: Node, windows: Sequence[Window], filler: Node) -> Node:
    """Each window of the last axes, with its taps along one further axis."""
    first = x.rank - len(windows)
    spans = [(w.outputs - 1) * w.stride + (w.taps - 1) * w.dilation + 1 for w in windows]
    padding = [
        (w.padding[0], n - w.padding[0] - size) for w, n, size in zip(windows, spans, x.shape[first:], strict=True)
    ]
    shape = (*x.shape[:first], *(w.outputs for w in windows), math.prod(taps := tuple(w.taps for w in windows)))
    *index, tap = index_of(shape)
    places = (
        at * w.stride + t * w.dilation for at, t, w in zip(index[first:], unravel(tap, taps), windows, strict=True)
    )
    return views.indexed(views.pad(x, filler, padding=(*[(0, 0)] * first, *padding)), shape, [*index[:first], *places])


@operator(CHEAP)
def overlap_add(x: Value, *, windows: Sequence[Window], image: Shape) -> Value:
    """Each pixel sums the taps that lie on it. The last axes of x are the taps, and then the windows."""
    first = x.rank - 2 * len(windows)

    def element(index: Sequence[Index]) -> Scalar:
        def term(tap: Sequence[Index]) -> Scalar:
            axes = [
                (at + w.padding[0] - t * w.dilation, w) for at, t, w in zip(index[first:], tap, windows, strict=True)
            ]
            value = x[[*index[:first], *tap, *(clamp(at // w.stride, w.outputs) for at, w in axes)]]
            for at, w in axes:
                value = where(inside(at % w.stride, 1), where(inside(at // w.stride, w.outputs), value, 0), 0)
            return value

        return over("add", tuple(w.taps for w in windows), term)

    return Value((*x.shape[:first], *image), x.dtype, element)


@operator(CHEAP, numpy=np.matmul)
def matmul(a: Value, b: Value) -> Value:
    """Of two stacks of matrices."""
    if not require_same(a.shape[-1], b.shape[-2]):
        raise Unreadable(f"matrices of {by(a.shape)} and {by(b.shape)} do not multiply")

    def element(index: Sequence[Index]) -> Scalar:
        *stack, row, column = index
        total = over("add", a.shape[-1:], lambda k: spread(a, [*stack, row, *k]) * spread(b, [*stack, *k, column]))
        return total if "float" in a.dtype else cast(total, a.dtype)

    return Value((*broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype, element)
