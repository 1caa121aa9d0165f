"""A convolution of repeated pixels is a transposed one of the pixels themselves, with fewer taps for each result."""

import functools
from collections.abc import Mapping
from dataclasses import replace

from tvmtc.graph.ir import Graph, Node, constant
from tvmtc.graph.ops import layers, views
from tvmtc.graph.ops.elementwise import binary
from tvmtc.graph.ops.resize import repeats, resample


def absorb_upsampling(graph: Graph) -> Graph:
    def visit(node: Node, new: Mapping[Node, Node]) -> Node | None:
        if node.op is not layers.layer or node["kind"] != layers.CONV or not graph.only_user(x := node.inputs[0]):
            return None
        conv, w = node["conv"], new[node.inputs[1]]
        plain = set(conv.stride + conv.dilation) == {1} and conv.groups == 1 and not (conv.transposed or conv.quantized)
        if not (plain and w.constant and (times := _repeats(x, node["axis"]))) or conv.taps == 1:
            return None
        padding = tuple((taps - 1 - a, taps - 1 - b) for taps, (a, b) in zip(conv.window, conv.padding, strict=True))
        if min(map(min, padding)) < 0:
            return None
        for axis, count in enumerate(times, 1):
            w = _summed(w, axis, count)
        image = tuple(size // count for size, count in zip(conv.image, times, strict=True))
        conv = replace(conv, transposed=True, image=image, window=w.shape[1:-1], stride=times, padding=padding)
        return layers.changed(node.reading(new[y] for y in node.inputs), conv, {"x": new[x.inputs[0]], "w": w})

    return graph.rewritten(visit)


def _repeats(node: Node, channels: int) -> tuple[int, ...]:
    """How often it gives each pixel, along each axis of the image. Empty if it does anything else."""
    if node.op is not resample or len(node.inputs) != 1 + len(node["axes"]):
        return ()
    x, image = node.inputs[0], views.replaced(range(node.rank), channels % node.rank)[1:]
    for axis, table in zip(node["axes"], node.inputs[1:], strict=True):
        if axis not in image or not repeats(table, x.shape[axis]):
            return ()
    return tuple(node.shape[axis] // x.shape[axis] for axis in image)


def _summed(w: Node, axis: int, count: int) -> Node:
    """A new tap is the sum of those that meet copies of one pixel."""
    mirrored, zero = views.sliced(w, slices={axis: slice(None, None, -1)}), constant(0, w.dtype)
    paddings = (views.replaced([(0, 0)] * w.rank, axis, (at, count - 1 - at)) for at in range(count))
    shifted = (views.pad(mirrored, zero, padding=tuple(padding)) for padding in paddings)
    return functools.reduce(functools.partial(binary, "add"), shifted)
