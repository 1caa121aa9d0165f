"""Layers in a row that one kernel computes. They stay layers through the other passes, and are joined last."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn

from tvmtc.graph.ir import Graph, Node, Unreadable, constant, operator
from tvmtc.graph.ops import layers, views
from tvmtc.graph.ops.elementwise import cast, compute
from tvmtc.graph.ops.reductions import reduce
from tvmtc.graph.value import Value
from tvmtc.rewrite.variant import Variant
from tvmtc.workload.block import CONSTANTS, Block
from tvmtc.workload.expression import ratio
from tvmtc.workload.extent import most, typical, varies

_LENGTHS = (2,)  # of the blocks that are offered
#: With so few samples of so many elements, a block or a cluster for each is slower than a kernel for partial means.
_FEW_SAMPLES, _LARGE_SAMPLE, _MOST_PARTS = 8, 200_000, 128


@operator()
def block(*operands: Value, shape: tuple[int, ...], **_: Any) -> Value:
    """The operands are those of `Op.tensors`. It has a `name` and a `variant`, as a layer does."""

    def element(index: object) -> NoReturn:
        raise Unreadable("only a template computes it")

    return Value(shape, operands[0].dtype, element)


def blocks_ending_in(graph: Graph, node: Node) -> Iterator[list[Node]]:
    """The layers of each, in the order in which they run."""
    for length in _LENGTHS if node.op is layers.layer else ():
        if len(parts := _row(graph, node, length)) == length:
            yield parts


def averaged_by(graph: Graph, first: Node) -> tuple[Node, int] | None:
    """The layer of whose pixels a block's first layer reads the mean, as in squeeze-excite, and `Block.mean`."""
    if not (x := _pixels(graph, first)):
        return None
    source, (batch, pixels, channels) = x.inputs[0], x.shape
    while source.op in (views.transpose, views.reshape):
        source = source.inputs[0]
    if typical(batch * graph.copies) < _FEW_SAMPLES and typical(pixels) * channels > _LARGE_SAMPLE:
        pixels = max(parts for parts in range(1, _MOST_PARTS + 1) if varies(pixels) or pixels % parts == 0)
    return (source, pixels) if source.op is layers.layer and not source.constant else None


def as_layers(graph: Graph, variants: Mapping[str, Variant | None]) -> dict[str, Variant | None]:
    """A block has the name of its last layer. Give each of its layers a variant of its own."""
    apart = dict(variants)
    for op, parts in _chosen(graph, variants).values():
        apart |= {part["name"]: Variant(conv) for part, conv in zip(parts, op.layers, strict=True)}
    return apart


def fuse_blocks(graph: Graph, variants: Mapping[str, Variant | None]) -> Graph:
    """The layers have been laid out."""
    chosen = _chosen(graph, variants)

    def visit(node: Node, new: Mapping[Node, Node]) -> Node | None:
        if node not in chosen:
            return None
        op, parts = chosen[node]
        each = [layers.operands_of(part.reading(new[x] for x in part.inputs)) for part in parts]
        constants = [views.shaped(cast(own[name], "float32"), -1) for own in each for name in CONSTANTS if name in own]
        operands = {**each[-1], "x": each[0]["x"], "w": views.concatenate(constants, 0)}
        if op.mean:
            x = _pixels(graph, parts[0], new)
            assert x, "a pass has moved the mean"
            operands["x"] = x if op.mean == x.shape[1] else _partial_means(x, op.mean)
        inputs = (operands[name] for name in list(op.tensors)[:-1])
        return replace(block(*inputs, shape=node.shape, name=node["name"], variant=Variant(op)), dtype=node.dtype)

    return graph.rewritten(visit) if chosen else graph


def _partial_means(x: Node, parts: int) -> Node:
    """Their mean is that of all pixels. Any zeros that fill up the last parts are made up for by a factor."""
    batch, pixels, channels = x.shape
    if (spare := -pixels % parts) != 0:
        x = views.pad(x, constant(0, x.dtype), padding=((0, 0), (0, spare), (0, 0)))
    means = reduce(views.reshape(x, shape=(batch, parts, -1, channels)), function="mean", axes=[2])
    return means if spare == 0 else compute(lambda mean: mean * ratio(pixels + spare, pixels), means)


def _chosen(graph: Graph, variants: Mapping[str, Variant | None]) -> dict[Node, tuple[Block, list[Node]]]:
    ops = {node: x.outer for node in graph.nodes if node.op is layers.layer and (x := variants.get(node["name"]))}
    return {node: (op, _row(graph, node, len(op.layers))) for node, op in ops.items() if isinstance(op, Block)}


def _row(graph: Graph, last: Node, length: int) -> list[Node]:
    """Up to so many layers."""
    parts = [last]
    while len(parts) < length and (before := _layer_before(graph, parts[0])):
        parts.insert(0, before)
    return parts


def _layer_before(graph: Graph, node: Node) -> Node | None:
    """The one whose result is this layer's x and nothing else. Transposes between them may move only the channels."""
    x, order = node.inputs[0], _channels_last(node)
    while graph.only_user(x) and x.op in (views.transpose, views.shared):
        order = [x["order"][axis] % x.rank for axis in order] if x.op is views.transpose else order
        x = x.inputs[0]
    if not (graph.only_user(x) and x.op is layers.layer and _channels_last(x) == order) or x.constant:
        return None
    weights = (y for part in (x, node) for name, y in layers.operands_of(part).items() if name in CONSTANTS)
    return x if all(y.constant for y in weights) and Block.follows(x["conv"], node["conv"]) else None


def _pixels(graph: Graph, layer: Node, new: Mapping[Node, Node] = {}) -> Node | None:
    """As (samples, pixels, channels), if a fully connected layer is the only reader of their mean."""
    x, conv = layer.inputs[0], layer["conv"]
    while graph.only_user(x) and x.op in (views.transpose, views.shared, views.reshape):
        order = x["order"] if x.op is views.transpose else []
        long = [axis % x.rank for axis in order if most(x.inputs[0].shape[axis]) > 1]
        if long != sorted(long):
            return None
        x = x.inputs[0]
    if not (graph.only_user(x) and x.op is reduce and x["function"] == "mean" and conv.kind == "dense"):
        return None
    source, kept = x.inputs[0], [axis for axis, size in enumerate(x.shape) if most(size) > 1]
    if not kept or x.shape[kept[-1]] != conv.in_channels:
        return None
    order = [*kept[:-1], *(axis for axis in range(x.rank) if axis not in kept), kept[-1]]
    return views.reshape(
        views.transpose(new.get(source, source), order=order), shape=(conv.batch, -1, conv.in_channels)
    )


def _channels_last(layer: Node) -> list[int]:
    axis = layer["axis"] % layer.rank
    return [*views.replaced(range(layer.rank), axis), axis]
