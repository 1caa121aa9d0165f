"""--accumulate fp16: which layers may sum in fp16, and what that gains."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tvmtc.errors import UserError
from tvmtc.kernels.candidate import Candidate
from tvmtc.kernels.catalogue import has_plan, plan_of
from tvmtc.kernels.common.instructions import multiplies_of
from tvmtc.kernels.few.plan import FewPlan
from tvmtc.kernels.mma.plan import MmaPlan
from tvmtc.precision.accumulation import examine
from tvmtc.precision.data import Data, listed
from tvmtc.rewrite.layout import relayout
from tvmtc.text import counted
from tvmtc.tuning.assignment import Assignment
from tvmtc.tuning.choice import Choice
from tvmtc.tuning.search import estimate
from tvmtc.workload.conv import CHANNELS_LAST, HALF_RUN, Conv
from tvmtc.workload.gpu import Gpu
from tvmtc.workload.layer import Layer, Network
from tvmtc.workload.op import Op

FP32, FP16 = "fp32", "fp16"
_LEAST_GAIN = 0.02  # that is worth a note
#: From the errors of each layer's nodes: the nodes that the whole model bears, and a sentence on that.
Judge = Callable[[Sequence[Mapping[str, float]]], tuple[Collection[str], str]]


def wants_fp16(accumulate: str) -> bool:
    if accumulate not in (FP32, FP16):
        raise UserError(f"cannot accumulate in {accumulate!r:.40}", f"use {FP32} or {FP16}")
    return accumulate == FP16


@dataclass(frozen=True)
class HalfSums:
    """By default, no layer has them."""

    errors: Mapping[str, float] = field(default_factory=dict)  # by node, of all that were examined
    allowed: frozenset[str] = frozenset()  # nodes
    notes: Sequence[str] = ()
    verdict: str = ""  # the one of those whose figures are of these weights

    @classmethod
    def of(
        cls, network: Network, ops: Mapping[Layer, Op | None], gpu: Gpu, data: Data | None, judge: Judge | None = None
    ) -> "HalfSums":
        """`ops` has each layer in the type that it runs in. A layer keeps fp32 if any of its nodes must."""
        able = {layer: op for layer, op in ops.items() if isinstance(op, Conv) and _can_halve(op, gpu)}
        if not able:
            return cls(notes=["No layer can sum in fp16: that takes an fp16 inference layer on the tensor cores."])
        convs, multiply = {node: op for x, op in able.items() for node in x.node_names}, multiplies_of(gpu)["float16"]
        findings = examine(network, convs, data, multiply.depth // multiply.halves)
        nodes: dict[str, list[str]] = defaultdict(list)  # by the objection to them
        for layer in able:
            nodes[functools.reduce(operator.or_, (findings[x] for x in layer.node_names)).objection] += layer.node_names
        allowed, notes, verdict, whole = nodes.pop("", []), [], "", ""
        if allowed and judge:
            groups = [x.node_names for x in able if x.node_names[0] in allowed]
            kept, whole = judge([{node: findings[node].error for node in group} for group in groups])
            if refused := [node for node in allowed if node not in kept]:
                nodes["the model's error would pass its tolerance"] = refused
            allowed = [node for node in allowed if node in kept]
        if allowed:
            worst, inputs = max(findings[node].error for node in allowed), data.name if data else "seeded noise"
            verdict = (
                f"{counted(len(allowed), 'layer')} may sum in fp16. Simulated on {inputs}, that adds an error of up "
                f"to {worst:.2g} to a layer.{whole}" + " --calibrate measures it on your data." * (not data)
            )
            notes += [verdict]
            notes += [f"The {gpu.title} is no quicker with fp16 sums than with fp32 ones."] * (_speedup(gpu) == 1)
        notes += [f"The sums of {listed(names)} stay in fp32, as in fp16 {why}." for why, names in nodes.items()]
        return cls({node: x.error for node, x in findings.items()}, frozenset(allowed), notes, verdict)

    def allows(self, layer: Layer) -> bool:
        return self.allowed.issuperset(layer.node_names)

    def applied(self, assignment: Assignment) -> Assignment:
        conv = assignment.workload
        if not (isinstance(conv, Conv) and conv.takes_half_sums and self.allows(assignment.layer)):
            return assignment
        outer = replace(conv, half_sums=True)
        return replace(assignment, variants=tuple(replace(x, outer=outer) for x in assignment.variants))

    def error_of(self, layer: Layer) -> float | None:
        """None if it was not examined, or overflows."""
        worst = max((self.errors[node] for node in layer.node_names if node in self.errors), default=math.inf)
        return worst if math.isfinite(worst) else None


def described(kernel: Candidate) -> list[str]:
    """How a kernel sums, where it was free to use fp16."""
    if not kernel.variant.outer.half_sums:
        return []
    if not kernel.template:
        return ["sums in fp16 throughout"]
    if kernel.template in (MmaPlan.template, FewPlan.template):
        return [f"sums in fp16, added to fp32 ones after at most {HALF_RUN} products"]
    return [f"no sums in fp16, as {kernel.template} has none"]


def gain_notes(choices: Sequence[Choice], gpu: Gpu) -> Iterator[str]:
    """For a run with fp32 sums. The performance model scales each time, as if only the products were quicker."""
    total = saved = 0.0
    for choice in choices if _speedup(gpu) > 1 else ():
        kernel, time_us = choice.candidate, choice.assignment.layer.count * (choice.time_us or 0)
        total += time_us
        plan = plan_of(kernel, gpu) if kernel and has_plan(kernel, gpu) else None
        if isinstance(plan, MmaPlan | FewPlan) and plan.given.takes_half_sums:
            works = (replace(plan.work(), half_sums=each) for each in (False, True))
            before, after = (estimate.total_us(estimate.limits(work, plan.given, gpu)) for work in works)
            saved += time_us * (1 - after / before)
    if saved > _LEAST_GAIN * total:
        yield (
            f"The {gpu.title} sums {_speedup(gpu):.0f} times as fast in fp16. --accumulate fp16 could save up to "
            f"{saved / total:.0%} of these layers' time, which is an estimate."
        )


def _speedup(gpu: Gpu) -> float:
    return round(gpu.peak_tflops("float16", half_sums=True) / gpu.peak_tflops("float16"), 1)


def _can_halve(conv: Conv, gpu: Gpu) -> bool:
    return conv.takes_half_sums and not MmaPlan.declines(relayout(conv, CHANNELS_LAST), gpu)
