"""Gathers and scatters. A negative position counts from the end, and none reaches outside its tensor."""

import math
from collections.abc import Sequence

from tvmtc.graph.ir import CHEAP, Node, Unreadable, constant, operator
from tvmtc.graph.ops import routines, views
from tvmtc.graph.ops.composites import select
from tvmtc.graph.ops.elementwise import binary, cast, compute, same_shape
from tvmtc.graph.ops.views import axis_of, replaced, wrapped
from tvmtc.graph.value import Value
from tvmtc.workload.conv import Shape, by
from tvmtc.workload.expression import Scalar, apply, where
from tvmtc.workload.index import Index, fixed


def _require_fit(fits: bool, x: Node | Value, positions: Node | Value) -> None:
    if not fits:
        raise Unreadable(f"its {by(positions.shape)} positions do not fit its {by(x.shape)} operand")


@operator(CHEAP)
def gather_elements(x: Value, positions: Value, *, axis: int) -> Value:
    """NumPy's take_along_axis."""
    axis = axis_of(x, axis)
    others = zip(replaced(x.shape, axis), replaced(positions.shape, axis), strict=True)
    _require_fit(all(size >= count for size, count in others), x, positions)
    return Value(positions.shape, x.dtype, lambda at: x[replaced(at, axis, wrapped(positions[at], x.shape[axis]))])


@operator(CHEAP)
def gather_nd(x: Value, positions: Value, *, batch: int = 0) -> Value:
    """The last axis of `positions` has one for each of x's first axes, after the `batch` axes that both share."""
    *outer, depth = positions.shape
    _require_fit(batch + depth <= x.rank and same_shape(x.shape[:batch], outer[:batch]), x, positions)

    def element(index: Sequence[Index]) -> Scalar:
        places = (wrapped(positions[[*index[: len(outer)], fixed(at)]], x.shape[batch + at]) for at in range(depth))
        return x[[*index[:batch], *places, *index[len(outer) :]]]

    return Value((*outer, *x.shape[batch + depth :]), x.dtype, element)


def _offsets(places: Sequence[Node], sizes: Shape) -> Node:
    """Into a flat tensor, or -1 for a place outside it."""

    def offset(*index: Scalar) -> Scalar:
        index = tuple(where(apply("less", at, 0), at + size, at) for at, size in zip(index, sizes, strict=True))
        total = sum(at * math.prod(sizes[axis + 1 :]) for axis, at in enumerate(index))
        for at, size in zip(index, sizes, strict=True):
            total = where(apply("less", at, 0), -1, where(apply("less", at, size), total, -1))
        return total  # type: ignore[return-value]

    return compute(offset, *places, dtype="int32")


def scatter_rows(x: Node, rows: Node, updates: Node, function: str = "") -> Node:
    """x and `updates` are matrices. With no `function` to combine them, the last update of a row replaces it.

    If the rows are constants, as in an assignment to a slice, that needs no kernel of its own.
    """
    if function:
        return cast(routines.scatter(x, rows, updates, function=function), x.dtype)
    nothing = views.broadcast(constant(-1, "int32"), shape=(x.shape[0], 1))
    last = routines.scatter(nothing, rows, views.counting(rows.size, 0, 2), function="maximum")
    return select(binary("less", last, 0), x, views.gather(updates, views.squeeze(last, [1]), axis=0))


def scatter_elements(x: Node, positions: Node, updates: Node, axis: int, function: str = "") -> Node:
    _require_fit(same_shape(positions.shape, updates.shape) and positions.rank == x.rank, x, positions)
    places = [views.counting(size, at, x.rank) for at, size in enumerate(positions.shape)]
    rows = views.shaped(_offsets(replaced(places, axis_of(x, axis), positions), x.shape), -1)
    y = scatter_rows(views.shaped(x, -1, 1), rows, views.shaped(updates, -1, 1), function)
    return views.shaped(y, -1, *x.shape[1:])


def scatter_nd(x: Node, positions: Node, updates: Node, function: str = "") -> Node:
    depth = positions.shape[-1]
    _require_fit(same_shape(updates.shape, (*positions.shape[:-1], *x.shape[depth:])), x, positions)
    rows, width = views.shaped(_offsets(views.unstack(positions, -1), x.shape[:depth]), -1), math.prod(x.shape[depth:])
    y = scatter_rows(views.shaped(x, -1, width), rows, views.shaped(updates, -1, width), function)
    return views.shaped(y, -1, *x.shape[1:])


def one_hot(labels: Node, classes: int, axis: int, on: Node, off: Node) -> Node:
    labels = views.unsqueeze(labels, [axis])
    return select(binary("equal", labels, views.counting(classes, axis, labels.rank)), on, off)


def reversed_within(x: Node, lengths: Node, axis: int, batch_axis: int) -> Node:
    """Each sample's first so many elements along `axis` change their order."""
    steps, ends = views.counting(x.shape[axis], axis, x.rank), views.along(lengths, batch_axis, x.rank)
    positions = compute(lambda at, end, _: where(apply("less", at, end), end - 1 - at, at), steps, ends, x)
    return gather_elements(x, positions, axis=axis)
