"""Resizing. Each format says where a new pixel comes from, in a formula for each axis.

Where sizes are fixed, that becomes a table. Otherwise the kernel works it out, with the same fp32 arithmetic.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tvmtc.graph import limits
from tvmtc.graph.ir import CHEAP, Node, Unreadable, constant, operator, require_size
from tvmtc.graph.ops import views
from tvmtc.graph.ops.elementwise import compute
from tvmtc.graph.ops.reductions import over, reduce
from tvmtc.graph.ops.views import replaced
from tvmtc.graph.reference import small_value
from tvmtc.graph.value import Value
from tvmtc.workload.evaluate import evaluate_at
from tvmtc.workload.expression import Expr, Scalar, apply, cast, clip, number, symbol, where
from tvmtc.workload.extent import Size, Varies, most, varies
from tvmtc.workload.index import Index, as_value, clamp, position, substitute

PIXEL = symbol("pixel")  # the coordinate in a new axis
_LONGEST = 2**24  # the runtimes work out coordinates in fp32


class Axis(NamedTuple):
    """A new axis, and a formula of PIXEL for each of its pixels."""

    size: Size
    formula: Scalar

    def values(self) -> np.ndarray:
        """For its longest. The formula must not vary."""
        if most(self.size) > _LONGEST:
            raise Unreadable(f"an axis has over {_LONGEST:,} pixels")
        pixels = np.arange(most(self.size), dtype=np.float32)
        return np.broadcast_to(evaluate_at(self.formula, {"pixel": pixels}), pixels.shape)

    def table(self, dtype: str) -> Node:
        if not varies(self.size, *self.formula.extents):
            return constant(self.values(), dtype)
        pixels = views.counting(self.size)
        return compute(lambda at: substitute(self.formula, {PIXEL: cast(at, "float32")}), pixels, dtype=dtype)


def alike(a: Size, b: Size) -> Scalar:
    """Whether they are equal: a number, unless that varies."""
    try:
        return number(not a - b, "bool")
    except Varies:
        return apply("equal", a, b)


def resize(x: Node, coordinates: Mapping[int, Axis]) -> Node:
    """By axis, the old coordinate of each new pixel. It interpolates where they are not whole."""
    positions, shares, linear = dict[int, Node](), [], False
    for axis, new in coordinates.items():
        size, times = x.shape[axis], _times(new, x.shape[axis])
        clipped = Axis(new.size, clip(new.formula, 0, size - 1))
        if times != 1:
            repeats = times and varies(size)
            positions[axis] = views.stairs(size=new.size, width=times) if repeats else clipped.table("int32")
            share = number(0) if times else clipped.formula - apply("floor", clipped.formula)
            shares.append(Axis(new.size, share))
            ranged = varies(size, new.size, *share.extents)
            linear |= not (times or _is_whole(new.formula)) if ranged else bool(shares[-1].values().any())
    tables = [*positions.values(), *(each.table("float32") for each in shares if linear)]
    return resample(x, *tables, axes=tuple(positions)) if positions else x


def _times(new: Axis, size: Size) -> int:
    """How often it gives each old pixel, or 0 if it does anything else."""
    if not size or varies(times := new.size // size, *new.formula.extents) or times * size != new.size:
        return 0
    values = new.values() if varies(size) else np.clip(new.values(), 0, size - 1)
    return times * np.array_equal(values, np.arange(most(size)).repeat(times))


def _is_whole(formula: Expr) -> bool:
    if formula.op == "where":
        return all(map(_is_whole, formula.operands[1:]))
    return formula == PIXEL or formula.op in ("floor", "ceil", "rint")


def repeats(positions: Node, size: Size) -> int:
    """How often a table of `resample` gives each of so many pixels, or 0 if it does anything else."""
    if positions.op is views.stairs:
        return int(positions["width"])
    if varies(size) or (table := small_value(positions)) is None:
        return 0
    return (times := positions.size // size) * np.array_equal(table, np.arange(size).repeat(times))


@operator(CHEAP)
def resample(x: Value, *tables: Value, axes: Sequence[int]) -> Value:
    """For each axis there is a table of positions, and after all those perhaps one of the next position's shares."""
    for at, axis in enumerate(axes):
        x = _along(x, axis, *tables[at :: len(axes)])
    return x


def _along(x: Value, axis: int, positions: Value, shares: Value | None = None) -> Value:
    def element(index: Sequence[Index]) -> Scalar:
        first = position(positions[[index[axis]]], x.shape[axis])
        near = x[replaced(index, axis, first)]
        if shares is None:
            return near
        return near + (x[replaced(index, axis, clamp(first + 1, x.shape[axis]))] - near) * shares[[index[axis]]]

    return Value(replaced(x.shape, axis, positions.size), x.dtype, element)


def triangle(distance: Scalar) -> Scalar:
    return apply("maximum", -distance + 1, 0)


def cubic(d: Scalar, a: float) -> Scalar:
    near, far = (d * (a + 2) - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return where(apply("less_equal", d, 1), near, where(apply("less", d, 2), far, 0))


def filtered(x: Node, axis: int, new: Axis, weight: Callable[[Scalar], Scalar], radius: float, edge: bool) -> Node:
    """Each new pixel is a mean of those within `radius`, weighted by distance. With `edge`, the outer ones repeat."""
    reach, centres = math.ceil(radius), new.table("float32")
    require_size(2 * reach * new.size, limits.CONSTANT_ELEMENTS)
    firsts = compute(lambda at: apply("floor", at) + (1 - reach), centres, dtype="int32")

    def share(centre: Scalar, first: Scalar, tap: Scalar) -> Scalar:
        counts = edge or apply("equal", first + tap, clip(first + tap, 0, x.shape[axis] - 1))
        return where(counts, weight(apply("abs", first + tap - centre)), 0)

    weights = compute(share, *(views.unsqueeze(y, [1]) for y in (centres, firsts)), views.counting(2 * reach))
    totals = reduce(weights, function="add", axes=[1])
    weights = compute(lambda each, total: each / where(apply("equal", total, 0), 1, total), weights, totals)
    return _weighted(x, firsts, weights, axis=axis)


@operator(CHEAP)
def _weighted(x: Value, firsts: Value, weights: Value, *, axis: int) -> Value:
    def element(index: Sequence[Index]) -> Scalar:
        def term(tap: Sequence[Index]) -> Scalar:
            at = position(firsts[[index[axis]]] + as_value(tap[0]), x.shape[axis])
            return x[replaced(index, axis, at)] * weights[[index[axis], *tap]]

        return over("add", weights.shape[1:], term)

    return Value(replaced(x.shape, axis, firsts.size), x.dtype, element)
