"""Operators that only move elements."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from tvmtc.graph import limits
from tvmtc.graph.ir import CHEAP, CONSTANT, Node, Padding, Unreadable, operator, require_size
from tvmtc.graph.ops.elementwise import same_shape, spread
from tvmtc.graph.value import Value
from tvmtc.workload.conv import Shape, by
from tvmtc.workload.expression import Scalar, apply, where
from tvmtc.workload.extent import Size, larger, most, require_same, smaller, varies
from tvmtc.workload.index import (
    Index,
    as_value,
    axes,
    clamp,
    confine,
    fixed,
    flatten,
    inside,
    position,
    substitute,
    unravel,
)

_MOST_PARTS = 16  # a joined element loads from every part


def replaced(items: Sequence, axis: int, *others: object) -> list:  # type: ignore[type-arg]
    """A shape or an index, with others in the place of one axis."""
    return [*items[:axis], *others, *items[axis + 1 :]]


def axis_of(x: Node | Value, axis: int, added: int = 0) -> int:
    """Counted from the front, in x with so many axes `added`."""
    if not -(rank := x.rank + added) <= axis < rank:
        raise Unreadable(f"its operand of {by(x.shape) or 'one element'} has no axis {axis}")
    return axis % rank


@operator()
def broadcast(x: Value, *, shape: Shape) -> Value:
    pairs = zip(x.shape[::-1], shape[::-1], strict=False)
    if len(shape) < x.rank or not all(old == 1 or require_same(old, new) for old, new in pairs):
        raise Unreadable(f"{by(x.shape)} does not spread over {by(shape)}")
    return Value(shape, x.dtype, lambda index: spread(x, index))


@operator()
def reshape(x: Value, *, shape: Shape) -> Value:
    """One size may be -1."""
    sizes = tuple(x.size // -math.prod(shape) if size == -1 else size for size in shape)
    if not require_same(math.prod(sizes), x.size):
        raise Unreadable(f"{by(x.shape)} does not fit {by(shape)}")
    new, old = len(sizes), x.rank  # the last axes stay out of it where they stay the same, which saves divisions
    while new and old and sizes[new - 1] == x.shape[old - 1]:
        new, old = new - 1, old - 1

    def element(index: Sequence[Index]) -> Scalar:
        return x[[*unravel(flatten(index[:new], sizes[:new]), x.shape[:old]), *index[new:]]]

    return Value(sizes, x.dtype, element)


def shaped(x: Node, *shape: int) -> Node:
    y = reshape(x, shape=shape)
    return x if y.shape == x.shape else y


def squeeze(x: Node, axes: Sequence[int]) -> Node:
    gone = {axis_of(x, axis) for axis in axes}
    return shaped(x, *(size for axis, size in enumerate(x.shape) if axis not in gone))


def unsqueeze(x: Node, axes: Sequence[int]) -> Node:
    added, sizes = {axis_of(x, axis, len(axes)) for axis in axes}, iter(x.shape)
    return shaped(x, *(1 if axis in added else next(sizes, 0) for axis in range(x.rank + len(axes))))


def along(x: Node, axis: int, rank: int) -> Node:
    """A number for each position of one axis, ready to broadcast. One number for all becomes a scalar."""
    return shaped(x, *(replaced([1] * rank, axis % rank, x.size) if x.size != 1 else ()))


@operator()
def transpose(x: Value, *, order: Sequence[int]) -> Value:
    order = [axis_of(x, axis) for axis in order]
    if len(order) != x.rank:
        raise Unreadable(f"its order has {len(order)} axes, and its operand {x.rank}")
    places = [order.index(axis) for axis in range(x.rank)]
    return Value([x.shape[axis] for axis in order], x.dtype, lambda index: x[[index[at] for at in places]])


def move_axis(x: Node, source: int, target: int) -> Node:
    order = replaced(range(x.rank), source := axis_of(x, source))
    order.insert(axis_of(x, target), source)
    return x if order == sorted(order) else transpose(x, order=order)


def shuffle(x: Node, split: Shape, order: Sequence[int], shape: Shape) -> Node:
    """Split the axes, reorder the pieces, and join them again."""
    return shaped(transpose(shaped(x, *split), order=order), *shape)


@operator()
def reindex(x: Value, *, shape: Shape, index: Sequence[Index]) -> Value:
    """`index` says where each element lies in x, and is written in `axes(shape)`."""

    def element(place: Sequence[Index]) -> Scalar:
        variables = {atom: at for own, at in zip(axes(shape), place, strict=True) for atom in own.operands}
        return x[[substitute(at, variables) for at in index]]

    return Value(shape, x.dtype, element)


def indexed(x: Node, shape: Shape, index: Sequence[Index]) -> Node:
    return x if (shape, list(index)) == (x.shape, axes(shape)) else reindex(x, shape=shape, index=index)


@operator()
def sliced(x: Value, *, slices: dict[int, slice]) -> Value:
    """By axis."""
    parts = {axis_of(x, axis): part for axis, part in slices.items()}
    spans = [span_of(parts.get(axis, slice(None)), size) for axis, size in enumerate(x.shape)]

    def element(index: Sequence[Index]) -> Scalar:
        return x[[at * step + start for at, (start, step, _) in zip(index, spans, strict=True)]]

    return Value([count for *_, count in spans], x.dtype, element)


def span_of(part: slice, size: Size) -> tuple[Size, int, Size]:
    """The start, the step and the count of Python's slice."""
    if not varies(size, part.start, part.stop):
        return (span := range(size)[part]).start, span.step, len(span)
    step = range(0)[:: part.step].step
    ends = (0, size) if step > 0 else (size - 1, -1)
    low, high = ends[:: 1 if step > 0 else -1]
    start, stop = (
        end if at is None else smaller(larger(at + size if at < 0 else at, low), high)
        for at, end in zip((part.start, part.stop), ends, strict=True)
    )
    return start, step, larger(-((start - stop) // step), 0)


def flipped(x: Node, axis: int) -> Node:
    return sliced(x, slices={axis: slice(None, None, -1)})


def counting(size: int, axis: int = 0, rank: int = 1) -> Node:
    """0, 1, 2 and so on along one axis."""
    shape = tuple(replaced([1] * rank, axis % rank, size))
    if varies(size):
        return shaped(stairs(size=size, width=1), *shape)
    require_size(max(size, 1), limits.CONSTANT_ELEMENTS)
    return Node(CONSTANT, (), {"read": lambda: np.arange(size)}, shape, "int32")


@operator()
def stairs(*, size: Size, width: int) -> Value:
    """0, 1, 2 and so on, each `width` times. It needs no table, and so its size may vary."""
    return Value((size,), "int32", lambda index: as_value(index[0] // width))


def stack(parts: Sequence[Node], axis: int) -> Node:
    return concatenate([unsqueeze(part, [axis]) for part in parts], axis)


def chunks(x: Node, axis: int, size: int) -> list[Node]:
    """The last may be shorter."""
    if len(starts := range(0, x.shape[axis], size)) > limits.UNROLLED_NODES:
        raise Unreadable(f"it has {len(starts):,} parts, and the limit is {limits.UNROLLED_NODES:,}")
    return [sliced(x, slices={axis: slice(start, start + size)}) for start in starts]


def unstack(x: Node, axis: int) -> list[Node]:
    return [squeeze(part, [axis]) for part in chunks(x, axis, 1)]


def split(x: Node, axis: int, sizes: Sequence[int]) -> list[Node]:
    if not require_same(sum(sizes), x.shape[axis]) or any(size < 0 for size in sizes):
        raise Unreadable(f"parts of {by(sizes)} do not make up {x.shape[axis]}")
    ends = itertools.accumulate(sizes, initial=0)
    return [sliced(x, slices={axis: slice(start, end)}) for start, end in itertools.pairwise(ends)]


@operator()
def tile(x: Value, *, times: Sequence[int]) -> Value:
    shape = [size * count for size, count in zip(x.shape, times, strict=True)]
    return Value(shape, x.dtype, lambda index: x[[at % size for at, size in zip(index, x.shape, strict=True)]])


@operator()
def pad(x: Value, filler: Value, *, padding: Padding) -> Value:
    """A negative amount crops."""

    def element(index: Sequence[Index]) -> Scalar:
        places = [(at - before, size) for at, size, (before, _) in zip(index, x.shape, padding, strict=True)]
        value, outside = x[[confine(*place) for place in places]] if x.size else filler[()], filler[()]
        for place in places:
            value = where(inside(*place), value, outside)
        return value

    if filler.rank:
        raise Unreadable("its filler is not one number")
    return Value([size + sum(pair) for size, pair in zip(x.shape, padding, strict=True)], x.dtype, element)


@operator()
def extend(x: Value, *, padding: Padding, mode: str) -> Value:
    """Pad with x's own elements, in one of NumPy's modes: edge, reflect, symmetric or wrap. Crops come first."""
    if mode not in ("edge", "reflect", "symmetric", "wrap"):
        raise Unreadable(f"its mode is {mode!r:.40}")
    kept = [size + sum(smaller(side, 0) for side in pair) for size, pair in zip(x.shape, padding, strict=True)]
    if x.size and any(size < 1 for size in kept):
        raise Unreadable("it crops all the pixels that it would repeat")

    def element(index: Sequence[Index]) -> Scalar:
        axes = zip(index, kept, padding, strict=True)
        return x[[_border(mode, at - larger(before, 0), size) - smaller(before, 0) for at, size, (before, _) in axes]]

    return Value([size + sum(pair) for size, pair in zip(x.shape, padding, strict=True)], x.dtype, element)


def _border(mode: str, at: Index, size: int) -> Index:
    if mode == "edge" or most(size) == 1 or at.within(size):
        return clamp(at, size)
    if mode == "wrap":
        return at % size
    period = 2 * size - {"reflect": 2, "symmetric": 0}[mode]
    ahead = at % period
    return position(apply("minimum", as_value(ahead), as_value(fixed(period - (mode == "symmetric")) - ahead)), size)


@operator()
def joined(*parts: Value, axis: int) -> Value:
    across = replaced(parts[0].shape, axis)
    if not all(x.dtype == parts[0].dtype and same_shape(replaced(x.shape, axis), across) for x in parts):
        raise Unreadable("its operands' shapes or types differ")
    starts = list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))

    def element(index: Sequence[Index]) -> Scalar:
        places = [(index[axis] - start, part.shape[axis]) for part, start in zip(parts, starts, strict=False)]
        value, *others = (x[replaced(index, axis, confine(*place))] for x, place in zip(parts, places, strict=True))
        for other, place in zip(others, places[1:], strict=True):
            value = where(inside(*place), other, value)
        return value

    return Value(replaced(parts[0].shape, axis, starts[-1]), parts[0].dtype, element)


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    parts = [part for part in parts if part.size] or parts
    while len(parts) > _MOST_PARTS:
        parts = [concatenate(parts[first : first + _MOST_PARTS], axis) for first in range(0, len(parts), _MOST_PARTS)]
    return joined(*parts, axis=axis_of(parts[0], axis))


def wrapped(at: Scalar, size: int) -> Index:
    """Data as a position. A negative one counts from the end."""
    return position(where(apply("less", at, 0), at + size, at), size)


@operator(CHEAP)
def gather(x: Value, positions: Value, *, axis: int) -> Value:
    axis = axis_of(x, axis)
    size, after = x.shape[axis], axis + positions.rank

    def element(index: Sequence[Index]) -> Scalar:
        return x[[*index[:axis], wrapped(positions[index[axis:after]], size), *index[after:]]]

    return Value(replaced(x.shape, axis, *positions.shape), x.dtype, element)


@operator()
def shared(x: Value, *, dtype: str, order: Sequence[int]) -> Value:
    """x itself. Should it be stored, then in the type and the order of axes in which a layer wants to read it."""
    return Value(x.shape, x.dtype, x.__getitem__)
