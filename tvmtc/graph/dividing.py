"""The launches of a layer whose kernel takes one part of it at a time."""

from collections.abc import Mapping
from dataclasses import replace

from tvmtc.graph.chaining import Chains
from tvmtc.graph.ir import Node
from tvmtc.graph.ops import layers, views
from tvmtc.graph.steps import Buffer, Step
from tvmtc.graph.value import Value, held_in
from tvmtc.rewrite.parts import Parts, parts_of
from tvmtc.rewrite.variant import Variant
from tvmtc.workload.conv import Conv
from tvmtc.workload.expression import number
from tvmtc.workload.extent import Varies, varies


def parts_for(node: Node, variant: Variant, copies: int) -> Parts | None:
    """None if the kernel takes all of it."""
    own, whole = variant.outer, node["conv"]
    if not isinstance(own, Conv) or (own.batch, own.image) == (whole.batch * copies, whole.image):
        return None
    if whole.symbols or varies(copies):
        raise Varies("into how many launches it must be divided")
    parts = parts_of(replace(whole, batch=whole.batch * copies, in_channels=own.in_channels, layout=own.layout))
    assert parts and (parts.conv.batch, parts.conv.image) == (own.batch, own.image)
    return parts


def launch(node: Node, variant: Variant, parts: Parts, constants: Mapping[str, Buffer], chains: Chains) -> Value:
    """Each launch makes a new Buffer of the same memory. `constants` are the operands that the node lacks."""
    inner, conv, copies, buffers = variant.inner, node["conv"], chains.graph.copies, dict(constants)
    for name, x in layers.operands_of(node).items():
        value, each = chains.values[x], copies if name in layers.LAID_OUT else 1
        if name == "x" and any(parts.padding):
            padding = tuple(views.replaced([(0, 0)] * x.rank, 1, parts.padding))
            value = views.pad.rule(value, Value((), x.dtype, lambda index: number(0)), padding=padding)
        if name in inner.tensors:
            buffers[name], _ = chains.store(value, chains.name(x), inner.types[name], range(x.rank), each)
    sources, y = tuple(buffers[name] for name in list(inner.tensors)[:-1]), None
    for of_x, of_y in parts.starts:
        starts = {"x": of_x * conv.in_channels, **dict.fromkeys(("residual", "y"), of_y * conv.out_channels)}
        step = Step(node["name"], replace(variant, dependent=False), sources, into=y, starts=starts)
        y = Buffer(copies * node.size, inner.types["y"], step=step)
    return held_in(y, inner.types["y"], node.shape, node.dtype, copies=copies)
