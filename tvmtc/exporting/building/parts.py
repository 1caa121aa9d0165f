"""A library's variants before they are linked, and the one manifest that describes them all."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tvmtc.exporting.manifest import PREDICTED, Batches, Manifest, Ranges, TensorSpec
from tvmtc.exporting.shapes import Shapes
from tvmtc.graph.batches import Span
from tvmtc.graph.plan import Plan, Port
from tvmtc.graph.steps import Step
from tvmtc.kernels.candidate import Candidate
from tvmtc.text import counted
from tvmtc.tuning.builder.types import Artifact
from tvmtc.workload import extent
from tvmtc.workload.extent import Size
from tvmtc.workload.gpu import Gpu
from tvmtc.workload.hosts import NATIVE
from tvmtc.workload.op import by


@dataclass(frozen=True)
class Part:
    gpu: Gpu
    plan: Plan
    kernels: Mapping[Step, Artifact]  # with the most that each size can be
    overwriting: Collection[Step]  # these leave their result in their last source
    alone: Manifest  # as if the library had no other
    candidates: Mapping[Step, Candidate] = field(default_factory=dict)  # what each kernel was built from
    layers: Mapping[str, Candidate | None] = field(default_factory=dict)  # by node: what the plan was made for


def spec_of(port: Port) -> TensorSpec:
    return TensorSpec(name=port.name, shape=list(map(extent.most, port.shape)), dtype=port.buffer.dtype)


def ranges_of(plan: Plan, copies: Size) -> Ranges | None:
    inputs, outputs = ([list(map(extent.encode, x.shape)) for x in ports] for ports in (plan.inputs, plan.outputs))
    varies = any(extent.varies(*x.shape) for x in plan.inputs)
    return Ranges(inputs=inputs, outputs=outputs, copies=extent.encode(copies)) if varies else None


def leading(parts: Sequence[Part]) -> list[Part]:
    """Each card's largest."""
    return [next(own) for _, own in itertools.groupby(parts, lambda part: part.gpu.name)]


def combined(parts: Sequence[Part], span: Span | None) -> Manifest:
    """The notes are those of each card's largest part. A run's kernels count as unapplied only for its own card."""
    first, *others = every = [part.alone for part in parts]
    notes = [note for part in leading(parts) for note in part.alone.notes]
    if span:
        buckets = ", ".join(map(str, reversed(span.buckets)))
        notes.append(f"It takes batches of {span.least} to {span.most}. Each runs as the next of {buckets}.")
    if first.ranges:
        bands = (x.band for x in reversed(every) if x.band and x.target == first.target)
        usual = (" and ".join(by(y.shape) for y in Shapes(first).at(x.typical).inputs) for x in bands)
        notes.append(f"Its kernels take any shape of the range, and were chosen for {', '.join(usual)}.")
    if guessed := sum(launch.source == PREDICTED for x in every for launch in x.launches):
        notes.append(f"No GPU has checked or timed the {counted(guessed, 'predicted kernel')}.")
    cards = {x.target: _unapplied([y for y in every if y.target == x.target]) for x in every}
    unapplied = min(cards.values(), key=lambda groups: sum(map(len, groups.values())))
    return replace(
        first,
        notes=list(dict.fromkeys(notes)),
        unapplied=[f"{kernel}: {why}" for why, each in unapplied.items() for kernel in each],
        unapplied_by_reason=unapplied,
        host=parts[0].gpu.host or NATIVE,
        batches=span and _batches(first, span),
        more_variants=[replace(x.variants[0], function=f"launch_{at}") for at, x in enumerate(others, 1)],
    )


def _unapplied(variants: Sequence[Manifest]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for why, kernels in (group for x in variants for group in x.unapplied_by_reason.items()):
        groups[why] = list(dict.fromkeys([*groups.get(why, ()), *kernels]))
    return groups


def _batches(largest: Manifest, span: Span) -> Batches:
    inputs = [x.shape[0] // span.most if len(x.shape) > 1 else 0 for x in largest.inputs]
    outputs = [x.shape[0] // span.most for x in largest.outputs]
    return Batches(least=span.least, most=span.most, input_rows=inputs, output_rows=outputs)
