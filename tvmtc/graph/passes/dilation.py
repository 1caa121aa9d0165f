"""A convolution between TensorFlow's space-to-batch and batch-to-space is one dilated layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from tvmtc.graph.ir import Graph, Node
from tvmtc.graph.ops import layers, views
from tvmtc.graph.ops.elementwise import dequantize, pointwise, quantize
from tvmtc.graph.ops.spacing import batch_to_space, space_to_batch


class _Axis(NamedTuple):
    """How batch-to-space would treat one axis of a tensor's image."""

    block: int = 1
    crop: tuple[int, int] = (0, 0)


def find_dilations(graph: Graph) -> Graph:
    """Each node between the two is done on the whole image instead, and the crops come off the padding."""

    def visit(node: Node, new: Mapping[Node, Node]) -> Node | None:
        if node.op is not batch_to_space:
            return None
        x, axes, between = node.inputs[0], list(map(_Axis, node["blocks"], node["crops"])), []
        while graph.only_user(x) and (before := _axes_before(x, axes)):
            between.append((x, axes))
            x, axes = x.inputs[0], before
        if x.op is not space_to_batch or x["blocks"] != tuple(axis.block for axis in axes):
            return None
        padding = [(a - axis.crop[0], b - axis.crop[1]) for (a, b), axis in zip(x["padding"], axes, strict=True)]
        y = views.pad(*map(new.__getitem__, x.inputs), padding=((0, 0), *padding, (0, 0)))
        for each, axes in reversed(between):
            y = _on_the_image(each, y, [new[x] for x in each.inputs[1:]], axes)
            y.source = each.source
        return y

    return graph.rewritten(visit)


def _axes_before(node: Node, axes: list[_Axis]) -> list[_Axis]:
    """Those of its first operand. Empty unless it treats all pixels of a block alike."""
    if node.op in (pointwise, quantize, dequantize):
        return axes * all(x.constant and layers.is_per_channel(x, node, -1) for x in node.inputs[1:])
    if node.op is layers.layer and node["kind"] == layers.CONV and not (conv := node["conv"]).transposed:
        return axes * (set(conv.stride) == {1} and set(conv.padding) == {(0, 0)})
    if node.op is not views.reshape:
        return []
    # A 1-D layer is spelt as a 2-D one, with an axis of size 1 put in and taken out.
    old, sizes = node.inputs[0].shape, node.shape
    long = [pair for pair in zip(sizes[1:-1], axes, strict=True) if pair != (1, _Axis())]
    if (old[0], [size for size in old[1:-1] if size != 1], old[-1]) != (sizes[0], [x for x, _ in long], sizes[-1]):
        return []
    return [long.pop(0)[1] if size != 1 else _Axis() for size in old[1:-1]]


def _on_the_image(node: Node, x: Node, others: list[Node], axes: list[_Axis]) -> Node:
    if node.op is views.reshape:
        image = (size * axis.block - sum(axis.crop) for size, axis in zip(node.shape[1:-1], axes, strict=True))
        return views.reshape(x, shape=(x.shape[0], *image, x.shape[-1]))
    attributes = dict(node.attributes)
    if node.op is layers.layer:
        dilation = tuple(gap * axis.block for gap, axis in zip(node["conv"].dilation, axes, strict=True))
        attributes["conv"] = replace(node["conv"], batch=x.shape[0], image=x.shape[1:-1], dilation=dilation)
    return node.op(x, *others, **attributes)  # type: ignore[operator]
