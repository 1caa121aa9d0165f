"""A layer with its max pooling, 1x1 shortcut, prologue or pixel shuffle, as one layer. Only some templates take it."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import NamedTuple

from tvmtc.graph.ir import Graph, Node
from tvmtc.graph.ops import layers, views
from tvmtc.graph.ops.elementwise import binary
from tvmtc.graph.ops.reductions import pool
from tvmtc.graph.passes.padding import around_image
from tvmtc.graph.passes.prologues import prologue_of
from tvmtc.graph.passes.quantization import pads_with
from tvmtc.graph.passes.shuffles import shuffle_of
from tvmtc.workload.conv import Conv
from tvmtc.workload.extent import most, symbols
from tvmtc.workload.neighbours import PoolAxis, Shortcut


class Wider(NamedTuple):
    conv: Conv
    parts: tuple[Node, ...]  # the layer, and any that is its shortcut
    last: Node  # whose result it gives
    operands: Mapping[str, Node] = {}  # in place of the layer's own


def find_neighbours(graph: Graph) -> dict[str, Wider]:
    """By the layer's name."""
    plain = (x for x in graph.nodes if x.op is layers.layer and x["kind"] == layers.CONV and not x.constant)
    found = (
        (x, _with_shortcut(graph, x) or _with_prologue(graph, x) or _with_pooling(graph, x) or _with_shuffle(graph, x))
        for x in plain
        if not (x["conv"].rounded or x["conv"].sums)
    )
    return {node["name"]: wider for node, wider in found if wider}


def fuse_neighbours(graph: Graph, names: Container[str]) -> Graph:
    chosen = {wider.last: wider for name, wider in find_neighbours(graph).items() if name in names}

    def visit(node: Node, new: Mapping[Node, Node]) -> Node | None:
        if node not in chosen:
            return None
        main, *shortcut = (part.reading(new[x] for x in part.inputs) for part in chosen[node].parts)
        operands: dict[str, Node | None] = {name: _renewed(x, new) for name, x in chosen[node].operands.items()}
        for other in shortcut:
            a, b = (layers.operands_of(part).get("bias") for part in (main, other))
            operands = {"w": views.concatenate([main.inputs[1], other.inputs[1]], -1), "shortcut": other.inputs[0]}
            operands["bias"] = binary("add", a, b) if a and b else a or b
        return layers.changed(main, chosen[node].conv, operands, joins=[other["name"] for other in shortcut])

    return graph.rewritten(visit)


def _renewed(node: Node, new: Mapping[Node, Node]) -> Node:
    return new.get(node) or node.reading(_renewed(x, new) for x in node.inputs)


def _with_shuffle(graph: Graph, node: Node) -> Wider | None:
    found = shuffle_of(graph, node)
    return found and Wider(node["conv"].shuffled(found[0]), (node,), *found[1:])


def _with_prologue(graph: Graph, node: Node) -> Wider | None:
    found = prologue_of(graph, node)
    return found and Wider(replace(node["conv"], prologue=found[0]), (node,), node, found[1])


def _with_pooling(graph: Graph, node: Node) -> Wider | None:
    """Keras pads with zeros first, and after a ReLU those never win."""
    conv, user = node["conv"], graph.only_user(node)
    zeros = ((0, 0),) * conv.rank
    if user and pads_with(user, node["numbers"]["y_zero"] if conv.quantized else 0) and conv.clip and conv.clip[0] >= 0:
        zeros, user = around_image(user, node["axis"]), graph.only_user(user)
    if not (user and zeros and user.op is pool and user["function"] == "maximum"):
        return None
    if user["first"] != 1 + (node["axis"] == 1) or any(window.dilation > 1 for window in user["windows"]):
        return None
    if symbols([window.padding[0] for window in user["windows"]]):
        return None
    axes = []
    for size, window, (more, _) in zip(conv.out_image, user["windows"], zeros, strict=False):
        before, reach = window.padding[0] + more, (window.outputs - 1) * window.stride + window.taps
        axes.append(PoolAxis(window.taps, window.stride, before, max(0, most(reach - before - size))))
    if not conv.takes(axes) or (longer := replace(conv, pool=tuple(axes))).y_shape != user.shape:
        return None
    return Wider(longer, (node,), user)


def _with_shortcut(graph: Graph, node: Node) -> Wider | None:
    """Where a 1x1 layer's residual is the bare result of another, which nothing else reads or rounds."""
    conv, other = node["conv"], layers.operands_of(node).get("residual")
    if not other or other.op is not layers.layer or other["kind"] != layers.CONV or not graph.only_user(other):
        return None
    side = other["conv"]
    plain = side.taps == side.groups == 1 and not (side.transposed or any(map(any, side.padding)))
    if conv.tail or conv.quantized or not plain or replace(side, bias=False) != side.bare:
        return None
    conv = replace(conv, residual=False, bias=conv.bias or side.bias)
    if (side.dtype, side.layout) != (conv.dtype, conv.layout) or not conv.takes_shortcut:
        return None
    shortcut = Shortcut(side.in_channels, side.image, side.stride)
    return Wider(replace(conv, in_channels=conv.in_channels + side.in_channels, shortcut=shortcut), (node, other), node)
