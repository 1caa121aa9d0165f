"""ONNX's operators that give a tensor's shape, or change it."""

import math
from collections.abc import Callable

from tvmtc.graph.ir import Node, Unreadable, constant
from tvmtc.graph.ops import views
from tvmtc.graph.ops.composites import reduced
from tvmtc.graph.ops.elementwise import binary, broadcast_shape
from tvmtc.graph.ops.sizes import AT_RUN_TIME, Size, between, is_known, leading, with_sizes
from tvmtc.graph.readers.onnx.call import Call
from tvmtc.graph.readers.spelling import listed
from tvmtc.workload.extent import larger, smaller


def _shape(op: Call) -> Node:
    part = slice(op.get("start"), op.get("end"))
    if not op.lengths.of(op[0]):
        return constant(op[0].shape[part], "int64")
    return views.sliced(op.lengths.shape_of(op[0]), slices={0: part})


def _expand(op: Call) -> Node:
    sizes = op.sizes(1)
    return with_sizes(views.broadcast(op[0], shape=broadcast_shape(op[0].shape, [x.most for x in sizes])), sizes)


def _pad(op: Call) -> Node:
    x, mode, value = op[0], op.get("mode", "constant"), op.get("value", 0)
    axes = [views.axis_of(x, axis) for axis in op.numbers(3, "axes", range(x.rank))]
    amounts, padding, totals = op.sizes(1, "pads"), [(0, 0)] * x.rank, {}
    for axis, before, after in zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True):
        padding[axis] = before.most, after.most
        if before.length or (after.length and mode != "constant"):
            raise Unreadable(AT_RUN_TIME)
        if after.length:  # as when detections are filled up to a fixed number
            totals[axis] = binary("add", binary("add", op.lengths.along(x, axis), after.length), before.most)
    if mode != "constant":
        return views.extend(x, padding=tuple(padding), mode=mode)
    filler = views.shaped(op[2]) if op.optional(2) and op[2].size else constant(value, x.dtype)
    y = views.pad(x, filler, padding=tuple(padding))
    for axis, total in totals.items():
        y = leading(y, total, axis)
    return y


def _slice(op: Call) -> Node:
    x, count = op[0], op[1].size if op.optional(1) else len(op.get("starts"))
    axes, steps = op.numbers(3, "axes", range(count)), op.numbers(4, "steps", [1] * count)
    if op.optional(1) and set(steps) == {1} and not _is_plain_slice(op):
        for axis, start, end in zip(axes, views.unstack(op[1], 0), views.unstack(op[2], 0), strict=True):
            x = between(x, start, end, axis, op.lengths.along(op[0], axis))
        return x
    bounds = zip(axes, op.numbers(1, "starts"), op.numbers(2, "ends"), steps, strict=True)
    # Unlike Python's, a start before the front is the front.
    slices = {at: slice(larger(start, -x.shape[at]), end, step) for at, start, end, step in bounds}
    return views.sliced(x, slices=slices)


def _is_plain_slice(op: Call) -> bool:
    """Its bounds are known, and none counts from an end that depends on the data."""
    if not (is_known(op[1]) and is_known(op[2])):
        return False
    bounds = zip(op.numbers(3, "axes", range(op[1].size)), listed(op[1]), listed(op[2]), strict=True)
    return all(views.axis_of(op[0], axis) not in op.lengths.of(op[0]) or min(ends) >= 0 for axis, *ends in bounds)


def _split(op: Call) -> list[Node]:
    axis, count = op.get("axis", 0), op.get("num_outputs", len(op.proto.output))
    size = op.lengths.fixed(op[0], axis)
    each = -(-size // count)
    sizes = op.numbers(1, "split") or [smaller(each, size - each * at) for at in range(len(op.proto.output))]
    return views.split(op[0], axis, sizes)


def _reshape(op: Call) -> Node:
    x, literal, sizes = op[0], op.get("allowzero"), op.sizes(1, "shape")
    sizes = [n if n.most or literal else Size(x.shape[at], op.lengths.of(x).get(at)) for at, n in enumerate(sizes)]
    y = views.shaped(x, *(size.most for size in sizes))
    varying = [at for at, size in enumerate(sizes) if size.length and y.size]
    if len(varying) == 1:  # the size of -1 is the one that takes a length
        y = views.shaped(x, *views.replaced(y.shape, varying[0], -1))
    if varying and not op.lengths.of(*op.lengths.follow([y])).keys() >= set(varying):
        raise Unreadable(AT_RUN_TIME)
    return y


def _flatten(op: Call) -> Node:
    axis, shape = op.get("axis", 1), op[0].shape
    return views.shaped(op[0], math.prod(shape[:axis]), math.prod(shape[axis:]))


def _squeeze(op: Call) -> Node:
    return views.squeeze(op[0], op.numbers(1, "axes") or [at for at, size in enumerate(op[0].shape) if size == 1])


SPELLINGS: dict[str, Callable[[Call], Node | list[Node]]] = {
    "Shape": _shape,
    "Size": lambda op: reduced("multiply", op.lengths.shape_of(op[0]), [0], False),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": lambda op: views.unsqueeze(op[0], op.numbers(1, "axes")),
    "Transpose": lambda op: views.transpose(op[0], order=op.get("perm") or range(op[0].rank)[::-1]),
    "Expand": _expand,
    "Tile": lambda op: views.tile(op[0], times=listed(op[1])),
    "Pad": _pad,
    "Slice": _slice,
    "Split": _split,
    "Concat": lambda op: views.concatenate([op[at] for at in range(len(op.inputs))], op.get("axis", 1)),
}
