"""Sizes that depend on the data, such as the number of boxes that pass a threshold.

A tensor with such an axis has the largest shape that it can take, and only the first positions of that axis count.
`readers.lengths` follows their number through the graph. Sizes that follow from an input's range are simpler: they are
Extents, and stand in the shapes themselves.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tvmtc.graph.ir import FAILURES, Node, Operator, Unreadable, ancestors, constant, operator, spelt_sizes
from tvmtc.graph.ops import views
from tvmtc.graph.ops.elementwise import binary, cast, compute
from tvmtc.graph.reference import value_of
from tvmtc.graph.value import Value
from tvmtc.workload import extent
from tvmtc.workload.evaluate import evaluate_at
from tvmtc.workload.expression import COMPUTED_IN, Scalar, apply, clip, number, symbol, where
from tvmtc.workload.index import Index, fixed, unravel
from tvmtc.workload.rounding import as_size

AT_RUN_TIME = "its sizes are computed at run time"
_LONGEST, _MOST_POINTS = 64, 2**22  # numbers in a tensor of sizes; values of the counts that are tried together
_UNKNOWN = symbol("unknown")


class Size(NamedTuple):
    most: int
    length: Node | None = None  # an int64 scalar, unless it is always `most`


@operator()
def counted(x: Value, *, most: int, promised: bool = False) -> Value:
    """A number from the data, from 0 to `most`. All other lengths are arithmetic on such counts.

    If only the user has `promised` that it stays so low, the outputs tell when it did not.
    """
    return Value((), x.dtype, lambda index: clip(x[index], 0, most))


@operator()
def marked(x: Value, length: Value, *, axis: int) -> Value:
    """x, with the length of one axis."""
    return Value(x.shape, x.dtype, x.__getitem__)


def leading(x: Node, length: Node, axis: int) -> Node:
    """The first so many positions of an axis."""
    length, axis = cast(views.shaped(length), "int64"), views.axis_of(x, axis)
    if extent.varies(own := x.shape[axis]) and not is_known(length):  # an axis has a range or a length, and not both
        padding = views.replaced([(0, 0)] * x.rank, axis, (0, extent.most(own) - own))
        x = views.pad(x, constant(0, x.dtype), padding=tuple(padding))
    try:
        (size,) = sizes_in(length)
    except Unreadable:
        size = Size(x.shape[axis], counted(length, most=x.shape[axis]))
    most = extent.smaller(extent.larger(size.most, 0), x.shape[axis])
    x = x if most == x.shape[axis] else views.sliced(x, slices={axis: slice(most)})
    return x if is_known(length) else marked(x, size.length or constant(most, "int64"), axis=axis)


def between(x: Node, start: Node, end: Node, axis: int, size: Node) -> Node:
    """A slice of an axis of that `size`. A negative bound counts from the end."""
    start, end = (
        compute(lambda n, at: clip(where(apply("less", at, 0), at + n, at), 0, n), size, at) for at in (start, end)
    )
    moved = views.gather(x, binary("add", start, views.counting(x.shape[axis])), axis=axis)
    return leading(moved, compute(lambda a, b: apply("maximum", b - a, 0), start, end), axis)


def with_sizes(x: Node, sizes: Sequence[Size]) -> Node:
    """They are those of its last axes."""
    for axis, size in enumerate(sizes, x.rank - len(sizes)):
        x = marked(x, size.length, axis=axis) if size.length else x
    return x


class _Given:
    """The nodes that arithmetic on sizes starts from."""

    def __contains__(self, node: object) -> bool:
        assert isinstance(node, Node)
        return node.foldable or node.op is counted or not isinstance(node.op, Operator) or not _is_short(node)


def _is_short(node: Node) -> bool:
    return not extent.varies(node.size) and node.size <= _LONGEST


def is_known(node: Node) -> bool:
    """Whether its values are, once the inputs' shapes are."""
    return node.foldable or node.of_sizes


def settled(node: Node) -> Node:
    """A few numbers that follow from the inputs' shapes, worked out as far as they can be."""
    if node.of_sizes and node.op is not spelt_sizes and _is_short(node):
        with contextlib.suppress(*FAILURES):
            numbers = [x.data[0] if x.op == "number" else as_size(x) for x in _formulas(node, {})]
            return constant(np.array(numbers, object).reshape(node.shape).tolist(), node.dtype)
    return node


def sizes_in(node: Node) -> list[Size]:
    """Each of a few numbers, as a function of the counts, is worked out for all values of those."""
    counts, sizes = dict[str, int](), []
    for at, formula in enumerate(_formulas(node, counts)):
        if formula.extents and all(x.op != "symbol" for x in formula.walk()):
            sizes.append(Size(as_size(formula)))
            continue
        found = _values_of(formula, counts)
        part = views.shaped(views.sliced(views.shaped(node, -1), slices={0: slice(at, at + 1)})) if node.rank else node
        sizes.append(Size(int(found.max()), cast(part, "int64") if found.min() < found.max() else None))
    return sizes


def _formulas(node: Node, counts: dict[str, int]) -> list[Scalar]:
    """For each of its numbers. `counts` gets the most of each count that they name."""
    values = dict[Node, Value]()

    def value(x: Node) -> Value:
        if x in values:
            return values[x]
        if x.op is counted:
            counts[name := str(id(x))] = x["most"]
            return Value((), x.dtype, lambda index: symbol(name, x.dtype))
        if not x.foldable or x.size > _LONGEST:
            raise Unreadable(AT_RUN_TIME)
        return Value(x.shape, x.dtype, lambda index: _element(x, index))

    for each in ancestors([node], _Given()):
        assert isinstance(each.op, Operator)
        values[each] = each.op.rule(*map(value, each.inputs), **each.attributes)
    whole = value(node)
    return [whole[unravel(fixed(at), node.shape)] for at in range(node.size)]


def _element(x: Node, index: Sequence[Index]) -> Scalar:
    if any(at.terms or at.extents for at in index):
        return _UNKNOWN
    return number(value_of(x)[tuple(at.constant for at in index)], COMPUTED_IN[x.dtype])


def _values_of(formula: Scalar, counts: dict[str, int]) -> np.ndarray:
    """Where several counts meet, each takes evenly spaced values."""
    nodes = list(formula.walk())
    if any(x == _UNKNOWN or not isinstance(x, Scalar) for x in nodes):
        raise Unreadable(AT_RUN_TIME)
    used = {x.data[0]: (0, counts[x.data[0]]) for x in nodes if x.op == "symbol"}
    used |= {x.name: (x.least, x.most) for x in extent.symbols(formula)}
    points = max(2, math.floor(_MOST_POINTS ** (1 / max(1, len(used)))))
    grids = np.ix_(*(np.linspace(a, b, min(b - a + 1, points)).round() for a, b in used.values()))
    return evaluate_at(formula, dict(zip(used, grids, strict=True)))
