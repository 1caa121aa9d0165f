"""What follows for a whole model from a kernel for each layer. An export and a search both need to know."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from tvmtc.graph.model import Model
from tvmtc.graph.plan import Plan, plan
from tvmtc.graph.steps import Abilities
from tvmtc.kernels.candidate import TVMTC, Candidate
from tvmtc.kernels.catalogue import plan_of
from tvmtc.kernels.template import STATISTICS
from tvmtc.record.report import SIMILAR
from tvmtc.rewrite.variant import Variant
from tvmtc.tuning.assignment import Assignment
from tvmtc.tuning.choice import Choice
from tvmtc.tuning.search import estimate
from tvmtc.workload.arrays import Arrays
from tvmtc.workload.block import Block
from tvmtc.workload.dtypes import item_bytes
from tvmtc.workload.extent import typical
from tvmtc.workload.gpu import Gpu
from tvmtc.workload.layer import Layer
from tvmtc.workload.op import Op

_CLEAR_GAIN = 0.9  # two kernels, too, are quicker in a model than alone: one leaves its result in L2 for the other
_GAP_US = 0.8  # what each launch in a chain costs beyond its time alone, on an H100


@dataclass(frozen=True)
class Offer:
    """A layer with its neighbour, or a block, and the kernels that it would replace, its own node's first."""

    wider: Layer
    apart: tuple[Choice, ...]
    averaged: tuple[Choice, ...] = ()  # any layer whose result it reads in place of a mean, and so in its own type

    @property
    def dtype(self) -> str:
        """Their one type. Empty if they have none, or if any is not a template's or has padded channels."""
        kernels = [choice.candidate for choice in (*self.apart, *self.averaged)]
        first, *others = {x.variant.outer.dtype if x and x.template and not x.variant.pad else "" for x in kernels}
        return "" if others else first

    def time_us(self, gpu: Gpu) -> float:
        """Of those kernels, with an estimate for the one that pools, shuffles, averages or scales a tensor."""
        time_us, own, wider = (
            sum(x.time_us or 0 for x in self.apart),
            self.apart[0].assignment.workload,
            self.wider.workload,
        )
        assert own and wider
        own, wider = (_typical(op, self.apart[0]) for op in (own, wider))
        if isinstance(wider, Block):
            mean_us = estimate.copy_us(2 * math.prod(wider.tensors["x"]), gpu) + _GAP_US if wider.mean else 0
            return time_us + mean_us + _GAP_US * (len(self.apart) - 1)
        if wider.neighbour == "shortcut":
            return time_us
        moved = "x" if wider.neighbour == "prologue" else "y"
        elements = sum(math.prod(op.tensors[moved]) for op in (own, wider))
        return time_us + estimate.copy_us(item_bytes(own.dtype) * elements, gpu)

    def may_take(self, fused: Choice | None) -> bool:
        """No guess replaces a checked kernel, except that all may share an epilogue that the logs lack."""
        if fused and (fused.checked or (fused.basis == SIMILAR and not self.apart[0].checked)):
            return True
        return not any(choice.checked for choice in self.apart)

    def pays(self, fused: Choice, gpu: Gpu) -> bool:
        return self.may_take(fused) and (fused.time_us or math.inf) < _CLEAR_GAIN * self.time_us(gpu)


def _typical(op: Op, choice: Choice) -> Op:
    """At the shape that the times of a kernel beside it are for."""
    return typical(op.at(choice.typical)) if op.symbols else op


def offers_of(model: Model, layers: Mapping[str, Choice]) -> dict[tuple[str, ...], Offer]:
    """By the nodes that each would replace."""
    return {
        nodes: Offer(wider, tuple(layers[x] for x in nodes), tuple(layers[x] for x in model.averaged(nodes)))
        for nodes, wider in model.fusions.items()
    }


def fusions(offers: Mapping[tuple[str, ...], Offer], fused: Mapping[Offer, Choice], gpu: Gpu) -> dict[str, Choice]:
    """By node. `fused` has a kernel for each offer that pays."""
    gains = {nodes: x.time_us(gpu) - (fused[x].time_us or 0) for nodes, x in offers.items() if x in fused}
    return {nodes[0]: fused[offers[nodes]] for nodes in disjoint(gains)}


def disjoint(gains: Mapping[tuple[str, ...], float]) -> list[tuple[str, ...]]:
    """Of some groups of nodes. Where they overlap, the one that saves the most time wins."""
    taken: list[tuple[str, ...]] = []
    for nodes in sorted(gains, key=gains.__getitem__, reverse=True):
        taken += [nodes] * all(set(nodes).isdisjoint(other) for other in taken)
    return [nodes for nodes in gains if nodes in taken]


def summing(choice: Choice, gpu: Gpu, trusted: Callable[[Candidate], bool]) -> Choice:
    """For a layer before a norm: a kernel that also gives statistics, if that is quicker than a pass for them."""
    if not (choice.candidate and choice.candidate.template and choice.time_us):
        return choice
    allowed = choice.time_us + saved_us(_typical(choice.candidate.variant.outer, choice), STATISTICS, gpu)
    for candidate, time_us in ((choice.candidate, choice.time_us), *choice.rivals):
        if time_us < allowed and trusted(candidate) and plan_of(candidate, gpu).statistics:
            return replace(choice, candidate=candidate, time_us=time_us)
    return choice


def plan_with(
    model: Model, layers: Mapping[str, Choice], gpu: Gpu, calibrated: Mapping[str, Arrays] = {}, slices: bool = True
) -> Plan:
    """By node. A kernel with a neighbour makes its node a wider layer, and no kernel makes it a plain formula."""
    kernels = {node: x.candidate for node, x in layers.items() if x.candidate}
    variants = {node: replace(kernels[node].variant, dependent=False) if node in kernels else None for node in layers}
    abilities = {node: _abilities(x, gpu, slices) for node, x in kernels.items() if x.template}
    calibrated = {node: x for node, x in calibrated.items() if node in kernels}
    return plan(model, variants, calibrated, abilities, gpu.sm >= 80)


def _abilities(kernel: Candidate, gpu: Gpu, slices: bool = True) -> Abilities:
    own = plan_of(kernel, gpu)
    pack = packing.apply if (packing := own.packing()) else None
    return Abilities(pack, own.views, own.statistics) if slices and not kernel.variant.pad else Abilities(pack)


def savings_of(kernel: Candidate, gpu: Gpu) -> frozenset[str]:
    """What it can do in place of a further kernel: take each of some tensors as a slice, and give STATISTICS."""
    able = _abilities(kernel, gpu)
    return frozenset([*able.slices, *[STATISTICS] * bool(able.statistics)])


def saved_us(op: Op, saving: str, gpu: Gpu) -> float:
    """That further kernel reads a tensor of 16-bit elements, and writes it again unless it only sums it up."""
    name, passes = (op.output, 1) if saving == STATISTICS else (saving, 2)
    return estimate.copy_us(2 * passes * math.prod(op.tensors[name]), gpu)


def between_layers(op: Op, name: str = "") -> Assignment:
    layer = Layer(name=name, kind="other" if op.kind == "formula" else op.kind, workload=op)
    return Assignment(layer=layer, strategy=TVMTC, variants=(Variant(op),))
