"""ONNX's gathers, scatters and selections."""

from collections.abc import Callable

import numpy as np

from tvmtc.graph.ir import Node, constant
from tvmtc.graph.ops import indexing, selection, views
from tvmtc.graph.ops.composites import select
from tvmtc.graph.ops.elementwise import binary, cast, compute
from tvmtc.graph.readers.onnx.call import Call
from tvmtc.graph.readers.spelling import listed
from tvmtc.graph.reference import value_of
from tvmtc.workload.expression import apply, where

_REDUCTIONS = {"none": "", "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


def _gather(op: Call) -> Node:
    """PyTorch's exporter spells a change of strides as a gather of all elements, in their order."""
    x, positions, axis = op[0], op[1], op.get("axis", 0)
    whole = positions.foldable and x.shape == (positions.size,) and not op.lengths.of(x)
    if whole and np.array_equal(value_of(positions).ravel(), np.arange(x.size)):
        return views.shaped(x, *positions.shape)
    return views.gather(x, positions, axis=axis)


def _scatter(op: Call) -> Node:
    function = _REDUCTIONS[op.get("reduction", "none")]
    if not op[2].size:
        op.ignore("axis")
        return op[0]
    if op.code == "ScatterND":
        return indexing.scatter_nd(op[0], op[1], op[2], function)
    return indexing.scatter_elements(op[0], op[1], op[2], op.get("axis", 0), function)


def _one_hot(op: Call) -> Node:
    classes, (off, on) = int(listed(op[1])[0]), views.unstack(op[2], 0)
    labels = compute(lambda at: where(apply("less", at, 0), at + classes, at), cast(op[0], "int64"))
    return indexing.one_hot(labels, classes, op.get("axis", -1), on, off)


def _triangle(op: Call) -> Node:
    x, upper = op[0], op.get("upper", 1)
    above = binary("subtract", views.counting(x.shape[-1], 1, 2), views.counting(x.shape[-2], 0, 2))
    sides = views.shaped(op.optional(1) or constant(0)), above
    return select(binary("less_equal", *(sides if upper else sides[::-1])), x, constant(0, x.dtype))


def _reverse(op: Call) -> Node:
    return indexing.reversed_within(op[0], op[1], op.get("time_axis", 0), op.get("batch_axis", 1))


def _top_k(op: Call) -> list[Node]:
    op.ignore("sorted")  # they always are
    values, positions = selection.top_k(
        op[0], op.optional(1) or constant(op.get("k")), op.get("axis", -1), op.get("largest", 1)
    )
    return [values, cast(positions, "int64")]


def _non_zero(op: Call) -> Node:
    return cast(views.stack(selection.coordinates(selection.true_positions(op[0]), op[0].shape or [1]), 0), "int64")


def _compress(op: Call) -> Node:
    x, axis = (views.shaped(op[0], -1), 0) if op.get("axis") is None else (op[0], op.get("axis"))
    return views.gather(x, selection.true_positions(op[1]), axis=axis)


def _suppression(op: Call) -> Node:
    """A row for each box that is kept: its image, its class and its number."""
    boxes, (most,) = op[0], op.numbers(2, "max_output_boxes_per_class") or [0]
    if op.get("center_point_box"):
        centres, sides = views.split(boxes, 2, [2, 2])
        boxes = views.concatenate([compute(lambda c, s, k=k: c + s * k, centres, sides) for k in (-0.5, 0.5)], 2)
    overlap, least = (x if (x := op.optional(at)) and x.size else None for at in (3, 4))
    kept = selection.suppressed(boxes, op[1], max(most, 1), overlap or constant(0, "float32"), least)
    real = binary("less_equal", constant(0 if most > 0 else np.inf, "float32"), kept)
    rows = selection.true_positions(real, first=kept.shape[:2] == (1, 1))
    image, label, _ = selection.coordinates(rows, kept.shape)
    return cast(views.stack([image, label, views.gather(views.shaped(kept, -1), rows, axis=0)], 1), "int64")


SPELLINGS: dict[str, Callable[[Call], Node | list[Node]]] = {
    "Gather": _gather,
    "GatherElements": lambda op: indexing.gather_elements(op[0], op[1], axis=op.get("axis", 0)),
    "GatherND": lambda op: indexing.gather_nd(op[0], op[1], batch=op.get("batch_dims", 0)),
    "Scatter ScatterElements ScatterND": _scatter,
    "OneHot": _one_hot,
    "Trilu": _triangle,
    "ReverseSequence": _reverse,
    "TopK": _top_k,
    "NonZero": _non_zero,
    "Compress": _compress,
    "NonMaxSuppression": _suppression,
}
