"""Keep a model's tensors in L2 from one launch to the next: their order, their direction and their memory."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tvmtc.graph.plan import Plan
from tvmtc.graph.steps import Buffer, Step
from tvmtc.workload.extent import at
from tvmtc.workload.gpu import Gpu

_CROWDED = 0.4  # of L2: a launch that touches less finds its input there either way


def _residual_of(step: Step) -> Buffer | None:
    return dict(zip(step.variant.inner.tensors, step.sources, strict=False)).get("residual")


def _readers(plan: Plan) -> dict[Buffer, list[Step]]:
    readers = defaultdict(list)
    for step in plan.steps:
        for source in step.needs:
            readers[source].append(step)
    return readers


def with_late_shortcuts(plan: Plan) -> Plan:
    """Compute a tensor that serves only as one layer's residual just before that layer."""
    readers, order = _readers(plan), dict[Buffer, None]()
    for buffer in plan.buffers:
        shortcut = buffer.step and _residual_of(buffer.step)
        if shortcut and shortcut.step and not shortcut.step.slices and len(readers[shortcut]) == 1:
            order[shortcut] = order.pop(shortcut)
        order[buffer] = None
    return replace(plan, buffers=list(order))


def overwriting(plan: Plan, able: Collection[Step]) -> set[Step]:
    """Those of the `able` layers that may write their result over their residual, being the last to read it."""
    readers, outputs = _readers(plan), {port.buffer for port in plan.outputs}
    return {
        step
        for buffer in plan.buffers
        if (step := buffer.step)
        and step in able
        and not step.starts
        and (residual := _residual_of(step))
        and residual.step
        and not residual.weight
        if readers[residual][-1] is step
        and step.sources.count(residual) == 1
        and outputs.isdisjoint((buffer, residual))
        and not any("y_pitch" in x.slices or "residual_pitch" in x.slices for x in (step, residual.step))
    }


def running_backward(
    steps: Sequence[Step], able: Collection[Step], gpu: Gpu, values: Mapping[str, int] = {}
) -> set[Step]:
    """L2 holds what a launch touched last. So a large layer starts where the launch before it ended."""
    backward: set[Step] = set()
    for before, step in itertools.pairwise(steps):
        if step in able and before not in backward and at(step.variant.inner.bytes, values) > _CROWDED * gpu.l2_bytes:
            backward.add(step)
    return backward
