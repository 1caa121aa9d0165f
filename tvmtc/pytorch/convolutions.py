"""The post-grad pass that gives convolutions and their gradients to our kernels, where those are quicker."""

import operator
import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._inductor.async_compile import get_compile_threads
from torch._inductor.graph import GraphLowering
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, has_free_symbols

from tvmtc.pytorch import chains, cuda, describing, sites
from tvmtc.pytorch.calls import FLOATS, Call, lies_last
from tvmtc.pytorch.chains import aten, value
from tvmtc.pytorch.compilation import Compilation
from tvmtc.pytorch.describing import Geometry
from tvmtc.pytorch.journal import Decision
from tvmtc.pytorch.lowering import Inserter, stands_for
from tvmtc.rewrite.adjoint import adjoint, training_pass
from tvmtc.workload.conv import CHANNELS_LAST, Conv, by

FORWARD, BACKWARD = aten.convolution.default, aten.convolution_backward.default
_GRADIENTS = ("dgrad", "wgrad")  # in the order of BACKWARD's results


@dataclass(frozen=True)
class Offer:
    """A call of ours that could stand in for some nodes."""

    original: Node  # the convolution, or its backward
    nodes: list[Node]  # the last has the result
    call: Call
    operands: list[Node]


def take(graph: Graph, compilation: Compilation) -> None:
    offers = offers_in(graph, compilation)
    verdicts = compilation.judge.decide([offer.call for offer in offers], get_compile_threads())
    inserter, inserted = Inserter(), []
    for offer, verdict in zip(offers, verdicts, strict=True):
        layer, batch = layer_name(offer.original), value(offer.operands[0]).shape[0]
        compilation.note(layer, replace(verdict.decisions[True], captured=False), lasting=verdict.lasting)
        if verdict.runner(captured=True):
            family = f"{compilation.token} {batch}" if has_free_symbols(batch) else ""
            source = sites.source(layer, offer.call, compilation.judge.settings, family)
            node = inserter.insert(offer.nodes[-1], offer.original, offer.call, offer.operands, source)
            inserted.append((offer, node))
    for offer, node in inserted:  # only now, since one's result may be another's operand
        offer.nodes[-1].replace_all_uses_with(node, lambda user, node=node: user is not node)
        for replaced in reversed(offer.nodes):
            if replaced is not offer.original:
                graph.erase_node(replaced)
    for offer, _ in inserted:
        trim(offer.original)


def trim(original: Node) -> None:
    """Have a convolution's backward compute only the results that are left to it."""
    if original.target is BACKWARD and (left := _results(original)):
        original.update_arg(10, [index in left for index in range(3)])


def offers_in(graph: Graph, compilation: Compilation) -> list[Offer]:
    channels_last = GraphLowering.decide_layout_opt(graph.owning_module, is_inference=not compilation.training)
    offers: list[Offer] = []
    for node in graph.nodes:
        if node.target not in (FORWARD, BACKWARD) or all(stands_for(user, node) for user in node.users):
            continue
        x, w = node.args[:2] if node.target is FORWARD else node.args[1:3]
        if isinstance(conv := _describe(node, x, w, channels_last), str):
            shape = f"x {by(value(x).shape)}, w {by(value(w).shape)}" + " backward" * (node.target is BACKWARD)
            compilation.note(layer_name(node), Decision(shape=shape, reason=conv))
        elif node.target is BACKWARD:
            offers += _gradients(node, conv)
        else:
            taken = {each for offer in offers for each in offer.nodes}
            offers.append(_forward(node, training_pass(conv, "fwd") if compilation.training else conv, taken))
    return offers


def _describe(node: Node, x: Node, w: Node, channels_last: bool) -> Conv | str:
    """The bare convolution, at the sizes of the call that is being compiled."""
    if reason := cuda.obstacle(value(x).device):
        return reason
    if free_unbacked_symbols([value(x), value(w)]):
        return "its sizes depend on data"
    steps = node.args[3:9] if node.target is FORWARD else node.args[4:10]
    stride, padding, dilation, transposed, extra, groups = torch.fx.map_arg(steps, lambda each: int(value(each)))
    for size in (value(x).shape[1], *value(w).shape):
        int(size)  # this guards it, as Inductor does too
    operands, rank = {"x": _example(x), "w": _example(w)}, value(w).dim() - 2
    conv = describing.describe(rank, operands, Geometry(stride, padding, dilation, groups, extra, transposed))
    return replace(conv, layout=CHANNELS_LAST) if isinstance(conv, Conv) and channels_last and rank == 2 else conv


def _example(node: Node) -> torch.Tensor:
    """With any symbolic size as it is now."""

    def now(sizes: Any) -> list[int]:
        return [size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes]

    fake = value(node)
    return torch.empty_strided(now(fake.shape), now(fake.stride()), dtype=fake.dtype, device="meta")


def _forward(node: Node, conv: Conv, taken: set[Node]) -> Offer:
    x, w, bias = node.args[:3]
    operands = {"x": x, "w": w} | ({"bias": bias} if bias else {})
    if conv.training or has_free_symbols(value(x)):
        return _offer(node, [node], replace(conv, bias=bool(bias)), operands, tail_is_free=True)
    chain = chains.follow(node, taken)
    operands = {name: each if name == "x" else chains.uncast(each) for name, each in operands.items()} | chain.operands
    conv = replace(conv, bias=bool(bias) or "mean" in operands, residual="residual" in operands)
    conv = replace(conv, activation=chain.activation, slope=chain.slope)
    stored = any(user.target is FORWARD or user.op == "output" for user in chain.nodes[-1].users)
    w_last = lies_last(_example(operands["w"]))
    return _offer(node, chain.nodes, conv, operands, eps=chain.eps, tail_is_free=not stored, w_last=w_last)


def _gradients(node: Node, conv: Conv) -> list[Offer]:
    (dy, x, w), results = node.args[:3], _results(node)
    wanted = {direction: results[index] for index, direction in enumerate(_GRADIENTS) if index in results}
    passes = {direction: (training_pass(conv, direction), {"x": x, "w": w, "dy": dy}) for direction in _GRADIENTS}
    if conv.transposed:  # PyTorch keeps its weights as its adjoint's lie, whose passes so need no copy of them
        plain = adjoint(conv)
        passes = {"dgrad": (plain, {"x": dy, "w": w})}
        passes["wgrad"] = training_pass(plain, "wgrad"), {"x": dy, "w": w, "dy": x}
    return [_offer(node, [result], *passes[direction]) for direction, result in wanted.items()]


def _results(backward: Node) -> dict[int, Node]:
    return {user.args[1]: user for user in backward.users if user.target is operator.getitem}


def _offer(original: Node, nodes: list[Node], conv: Conv, operands: dict[str, Node], **fields: Any) -> Offer:
    types = tuple((name, FLOATS[value(node).dtype]) for name, node in operands.items())
    place = str(value(operands["x"]).device)
    call = Call(conv=conv, place=place, types=types, **{"w_last": not conv.channels_first} | fields)
    return Offer(original, nodes, call, list(operands.values()))


def layer_name(node: Node) -> str:
    """Such as layer1.0.conv2. Dynamo spells a module's path as Python source, which begins with a variable."""
    if not (stack := node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")):
        return str(node.name)
    path = re.sub(r"^[LG]\['\w+'\]|\._modules", "", list(stack.values())[-1][0])
    return re.sub(r"\['?([^]']+)'?\]", r".\1", path).lstrip(".") or str(node.name)
