"""How reductions are run: short rows within whatever reads them, and many terms into few results in two kernels."""

import itertools
import math
from collections.abc import Callable, Sequence

from tvmtc.graph.ops import reductions, views
from tvmtc.graph.ops.elementwise import spread
from tvmtc.graph.ops.views import replaced
from tvmtc.graph.steps import Buffer, loaded_by
from tvmtc.graph.storing import natural_order
from tvmtc.graph.value import Value, held_in
from tvmtc.workload.expression import COMPUTED_IN, Expr, Scalar, cast, neutral, ratio, where
from tvmtc.workload.extent import divides, least, most, typical, varies
from tvmtc.workload.formula import about, points
from tvmtc.workload.index import Index, Shape, as_value, clamp, confine, fixed, flatten, inside, unravel

MOMENTS = "moments"  # the mean and the variance, along a further last axis
_LONGEST_ROW, _SHORT = 16384, 64  # terms that a block holds in registers; and that a thread reads with any stride
_PARTS, _LEAST_TERMS, _FEW = 2**16, 128, 2048  # parts over all results; terms in one; results, and parts of one
_LEAST_RUN = 32  # of a row's terms in memory. With less, a block for each row is slower than two stages,
_TINY_RUN, _TINY_ROW, _TINY = 16, 1024, 2**19  # but for short rows of a tensor so small that launches count for more
Keep = Callable[[Value], Value]  # it stores a value, with its axes in their order


def is_rowwise(value: Value) -> bool:
    """Whether it has reductions, and whoever reads it may as well work them out."""
    found = [node.operands for node in value.formula.walk() if node.op == "reduce"]
    for counter, term in found:
        offsets = (node.operands[0] for node in term.walk() if node.op == "load")
        enough = _TINY_RUN if about([counter]) <= _TINY_ROW and about(term.variables) <= _TINY else _LEAST_RUN
        along = any(_run_of(counter, offset) >= enough for offset in offsets if isinstance(offset, Index))
        if most(points([counter])) > (_LONGEST_ROW if along else _SHORT):
            return False
    return bool(found)


def mixes_rows(value: Value) -> bool:
    """Whether a reshape has left no axis that counts its rows. Each element would then reduce its row again."""
    inner = (x for node in value.formula.walk() if node.op == "reduce" for x in node.walk())
    divisions = (x for x in inner if x.op == "quotient" and x.variables <= value.formula.variables)
    return any(x.operands[0].data != (0, 1) or not divides(x.data[-1], points(x.variables)) for x in divisions)


def _run_of(counter: Expr, offset: Index) -> int:
    """How many terms in turn are neighbours in memory."""
    breaks = (atom.data[-1] for atom in offset.terms if atom.op == "quotient" and counter in atom.variables)
    return min(map(typical, breaks), default=about([counter])) if offset.terms.get(counter) == 1 else 1


def in_memory_order(x: Value, axes: Sequence[int], function: str) -> Value:
    """As `reductions.reduce`, with the terms taken as they lie."""
    fine, origins = _refined(x, axes)
    reduced = [axis for axis in range(fine.rank) if origins[axis] in axes]
    ordered = (axis for axis in natural_order(fine) if axis in reduced)
    turned = views.transpose.rule(fine, order=[next(ordered) if axis in reduced else axis for axis in range(fine.rank)])
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return views.reshape.rule(reductions.reduce.rule(turned, function=function, axes=reduced), shape=shape)


def wants_two_stages(x: Value, result: Value, copies: int, moments: bool) -> bool:
    """Moments take one pass that way, in place of three."""
    terms = most(x.size // (result.size or 1))
    long = terms > _SHORT if moments else terms >= _FEW >= least(result.size * copies)
    return "float" in x.dtype and long and not is_rowwise(result)


def in_two_stages(
    x: Value, axes: Sequence[int], function: str, copies: int, keep: Keep, offered: dict[Buffer, Shape] | None = None
) -> Value:
    """As `reductions.reduce`, or with MOMENTS. The first stage takes the longest run of axes in memory.

    It needs no kernel where x is the result of a layer that has `offered` its statistics.
    """
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    fine, origins = _refined(x, axes)
    order = [axis for axis in natural_order(fine) if most(fine.shape[axis]) > 1]
    runs = (list(run) for reduced, run in itertools.groupby(order, lambda axis: origins[axis] in axes) if reduced)
    run = max(runs, key=lambda run: most(math.prod(fine.shape[axis] for axis in run)))
    groups = [order[: order.index(run[0])], run, order[order.index(run[-1]) + 1 :]]
    sizes = [tuple(fine.shape[axis] for axis in group) for group in groups]

    def grouped(index: Sequence[Index]) -> Scalar:
        digits = dict(zip(order, itertools.chain(*map(unravel, index, sizes)), strict=True))
        return fine[[digits.get(axis, fixed(0)) for axis in range(fine.rank)]]

    blocks = Value(list(map(math.prod, sizes)), x.dtype, grouped)
    terms = blocks.shape[1]
    if parts := _from_its_layer(
        blocks, copies, offered or {}
    ):  # they count alike, even if they do not divide the terms
        length, terms = (terms // parts.shape[1], terms) if divides(parts.shape[1], terms) else (1, parts.shape[1])
    else:
        length = _part_length(terms, typical(blocks.shape[0] * blocks.shape[2] * copies))
        parts = keep(_parts(blocks, length, function.replace("mean", "add")))

    def part(index: Sequence[Index]) -> Scalar:
        """With the other axes as x has them."""
        before, _, after = (
            flatten([index[axis] for axis in group], each) for group, each in zip(groups, sizes, strict=True)
        )
        return parts[[before, index[run[0]], after, index[-1]]]

    left = [(parts.shape[1] if axis == run[0] else 1) if axis in run else size for axis, size in enumerate(fine.shape)]
    rest = [axis for axis in range(fine.rank) if origins[axis] in axes]
    each = Value((*left, parts.shape[-1]), x.dtype, part)
    if function != MOMENTS:
        total = reductions.reduce.rule(each, function=function.replace("mean", "add"), axes=rest)
        share = ratio(math.prod(shape), x.size, COMPUTED_IN[x.dtype]) if function == "mean" else 1
        return views.reshape.rule(Value(total.shape, x.dtype, lambda index: total[index] * share), shape=shape)
    if each.size != 2 * math.prod(shape):
        weight = ratio(1, x.size // math.prod(shape) // blocks.shape[1] * terms)
        each = _merged(each, rest, lambda index: _count(index[run[0]], length, terms) * weight)
        return keep(views.reshape.rule(each, shape=(*shape, 2)))
    return views.reshape.rule(each, shape=(*shape, 2))


def _refined(x: Value, axes: Sequence[int]) -> tuple[Value, list[int]]:
    """Split each axis that a reshape made of several, as in a group norm. Also return where each new one comes from."""
    origins = list(range(x.rank))
    for node in (node for node in x.formula.walk() if node.op == "quotient" and node.operands[0].data == (0, 1)):
        name, by = node.operands[0].operands[0].data[-1], node.data[-1]
        if (axis := next((at for at in axes if name == f"i{at}"), None)) is not None and divides(by, x.shape[axis]):
            finer = views.reshape.rule(x, shape=replaced(x.shape, axis, -1, by))
            finest, inner = _refined(finer, [axis, *(at + (at >= axis) for at in axes)])
            return finest, [replaced(origins, axis, axis, axis)[at] for at in inner]
    return x, origins


def _from_its_layer(blocks: Value, copies: int, offered: dict[Buffer, Shape]) -> Value | None:
    """The same as `_parts` gives, if the axes are that layer's samples, pixels and channels."""
    if blocks.formula.op != "load" or (y := loaded_by(blocks.formula)[0]) not in offered:
        return None
    (batch, count, channels, _), (before, pixels, after) = offered[y], blocks.shape
    whole = held_in(y, y.dtype, blocks.shape, blocks.dtype, copies=copies)
    if (copies * before, after, copies * blocks.size, blocks.formula) != (batch, channels, y.size, whole.formula):
        return None
    shape, share = (before, count, after, 2), ratio(count, pixels)
    sums = held_in(
        Buffer(math.prod(offered.pop(y)), "float32", beside=y), "float32", shape, blocks.dtype, copies=copies
    )
    return Value(shape, blocks.dtype, lambda index: sums[index] * where(inside(index[3], 1), 1.0, share))


def _part_length(terms: int, results: int) -> int:
    """One that divides the terms needs no masks."""
    usual = typical(terms)
    wanted = min(usual, max(_LEAST_TERMS, usual * results // _PARTS, usual // _FEW))
    if varies(terms):
        return 1 << (wanted - 1).bit_length()
    lengths = range(wanted * 3 // 4 + 1, min(terms, wanted * 3 // 2) + 1)
    return min(lengths, key=lambda length: (terms % length > 0, length % 8 > 0, abs(length - wanted)))


def _count(part: Index, length: int, terms: int) -> Scalar:
    return cast(as_value(clamp(fixed(terms) - part * length, length + 1)), "float32")


def _parts(blocks: Value, length: int, function: str) -> Value:
    """Reduce each so many positions of the middle one of three axes. A fourth holds the one or two results."""
    before, terms, after = blocks.shape

    def element(index: Sequence[Index]) -> Scalar:
        def total(function: str, of: Callable[[Scalar], Scalar]) -> Scalar:
            def term(point: Sequence[Index]) -> Scalar:
                value = of(blocks[[index[0], confine(at := index[1] * length + point[0], terms), index[2]]])
                return where(inside(at, terms), value, neutral(function, value.dtype))

            return reductions.over(function, (length,), term)

        if function != MOMENTS:
            return total(function, lambda value: value)
        # Measured from the part's first value, the sums lose nothing to a large mean.
        first, share = blocks[[index[0], index[1] * length, index[2]]], 1 / _count(index[1], length, terms)
        drift = total("add", lambda value: value - first) * share
        squares = total("add", lambda value: (value - first) * (value - first)) * share
        return where(inside(index[3], 1), first + drift, squares - drift * drift)

    return Value((before, -(-terms // length), after, 1 + (function == MOMENTS)), blocks.dtype, element)


def _merged(parts: Value, axes: Sequence[int], weight: Callable[[Sequence[Index]], Scalar]) -> Value:
    """The moments of the whole. The weights, which add up to 1, meet only differences from the first mean."""

    def mean_of(term: Callable[[Sequence[Index]], Scalar]) -> Value:
        terms = Value(parts.shape[:-1], parts.dtype, lambda index: term(index) * weight(index))
        return reductions.reduce.rule(terms, function="add", axes=axes)

    def offset(index: Sequence[Index]) -> Scalar:
        return parts[[*index, fixed(0)]] - first(index)

    def first(index: Sequence[Index]) -> Scalar:
        return parts[[*(at * (axis not in axes) for axis, at in enumerate(index)), fixed(0)]]

    drift = mean_of(offset)
    variance = mean_of(lambda at: parts[[*at, fixed(1)]] + (away := offset(at) - spread(drift, at)) * away)
    return Value(
        (*drift.shape, 2),
        parts.dtype,
        lambda at: where(inside(at[-1], 1), first(at[:-1]) + drift[at[:-1]], variance[at[:-1]]),
    )
