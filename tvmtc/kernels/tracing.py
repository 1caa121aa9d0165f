"""A candidate as TIR. The body of one of our templates comes from the module `kernel`, beside its plan's own."""

import importlib
from typing import Any

from tvmtc.compat.core import tvm
from tvmtc.kernels.auxiliary import adapters, merging, partials, repacking
from tvmtc.kernels.candidate import MERGE_SUMS, REPACK, SUM_PARTIALS, TRANSPOSE, Candidate
from tvmtc.kernels.catalogue import plan_of
from tvmtc.kernels.common import kit
from tvmtc.kernels.outside import Template
from tvmtc.kernels.template import WORKSPACE, Plan
from tvmtc.workload.gpu import Gpu


def trace(candidate: Candidate, gpu: Gpu) -> tuple[Any, Plan[Any] | None]:
    """An IRModule, and the template's plan. Beside `candidate.function`, a training pass may have helpers."""
    op, name, dependent = candidate.variant.inner, candidate.function, candidate.variant.dependent
    if not candidate.template:
        from tvmtc.kernels.default_rules.rules import replay  # MetaSchedule takes a while to import

        return tvm.IRModule({name: replay(op, candidate.schedule)["main"].with_attr("global_symbol", name)}), None
    plan = plan_of(candidate, gpu)
    follows = bool(plan.transposer and not plan.packing())  # the kernel before it then writes nothing but x
    dependent |= follows

    def emit(tensors: dict[str, Any]) -> None:
        if isinstance(plan, Template):
            return plan.emit(tensors)
        slices = {key: kit.advanced(tensors[key], first) for key, (_, first) in plan.placements.items() if first}
        importlib.import_module("..kernel", type(plan).__module__).emit(plan, tensors | slices, dependent)

    shapes = {WORKSPACE: (plan.workspace,), **plan.arguments} if plan.workspace else plan.arguments
    functions = {name: kit.trace(name, shapes, emit, dependent, plan.types | {WORKSPACE: "uint32"}, op.symbols)}
    if plan.transposer:
        functions[TRANSPOSE] = adapters.trace(plan.transposer, TRANSPOSE, leads=follows)
    if op.training and (packing := plan.packing()) and repacking.is_needed(op, packing):
        functions[REPACK] = repacking.trace(op, packing, REPACK)
    if plan.parts:
        functions[SUM_PARTIALS] = partials.trace(plan.given, plan.parts, SUM_PARTIALS, gpu.sm >= 90)
    if plan.norm:
        functions[MERGE_SUMS] = merging.trace(plan.norm, MERGE_SUMS)
    return tvm.IRModule(functions), plan
