"""Sorting, and the operators that keep some elements and drop the others."""

import math
from collections.abc import Sequence

from tvmtc.graph.ir import Node, Unreadable, constant
from tvmtc.graph.ops import routines, views
from tvmtc.graph.ops.composites import is_nan, reduced
from tvmtc.graph.ops.elementwise import binary, cast, compute, same_shape
from tvmtc.graph.ops.indexing import gather_elements
from tvmtc.graph.ops.sizes import leading
from tvmtc.workload import extent
from tvmtc.workload.conv import by
from tvmtc.workload.expression import apply, where


def argsort(x: Node, axis: int, descending: bool) -> Node:
    """Ties keep their order, and NaN counts as infinity."""
    keys = compute(lambda v: where(is_nan(v), math.inf, v), x) if "float" in x.dtype else x
    return views.move_axis(routines.argsort(views.move_axis(keys, axis, -1), descending=descending), -1, axis)


def top_k(x: Node, count: Node, axis: int, largest: bool = True) -> tuple[Node, Node]:
    """The values, in order, and their positions in int32."""
    positions = leading(argsort(x, axis, largest), count, axis)
    return gather_elements(x, positions, axis=axis), positions


def true_positions(mask: Node, first: bool = False) -> Node:
    """In the flattened tensor. How many there are depends on the data. They may be known to come `first`."""
    flags = views.shaped(cast(cast(mask, "bool"), "int32"), -1)
    if extent.least(flags.size) < 2:
        flags = views.pad(flags, constant(0, "int32"), padding=((0, extent.larger(2 - flags.size, 0)),))
    order = views.counting(flags.size) if first else routines.argsort(flags, descending=True)
    return leading(order, reduced("add", flags, [0], False), 0)


def coordinates(offsets: Node, shape: Sequence[int]) -> list[Node]:
    """Of some positions in a flattened tensor, along each of its axes."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return [
        compute(lambda at, stride=stride, size=size: apply("fmod", at / stride, size), offsets)
        for stride, size in zip(strides, shape, strict=True)
    ]


def suppressed(boxes: Node, scores: Node, most: int, overlap: Node, least_score: Node | None = None) -> Node:
    """Non-maximum suppression, class by class, of (images, boxes, 4) by (images, classes, boxes).

    A box is any two opposite corners. The result is (images, classes, most): the boxes' numbers, best first, then -1.
    """
    if scores.rank != 3 or not same_shape(boxes.shape, (scores.shape[0], scores.shape[2], 4)):
        raise Unreadable(f"its {by(boxes.shape)} boxes do not fit its {by(scores.shape)} scores")
    corners = views.split(boxes, 2, [2, 2])
    boxes = views.concatenate([binary(function, *corners) for function in ("minimum", "maximum")], 2)
    scores = compute(lambda v: where(is_nan(v), -math.inf, v), scores)
    passing = binary("less", views.shaped(least_score) if least_score else constant(-math.inf, "float32"), scores)
    counts = reduced("add", cast(passing, "int32"), [2], False)
    threshold = views.broadcast(views.shaped(overlap), shape=scores.shape[:1])
    order = routines.argsort(scores, descending=True)
    return routines.suppress(boxes, order, counts, threshold, most=min(most, extent.most(scores.shape[2])))
