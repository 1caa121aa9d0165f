"""All templates, by name."""

import functools
from collections.abc import Iterator
from typing import Any

from tvmtc.compat.custom import Custom
from tvmtc.kernels.attention.plan import AttentionPlan
from tvmtc.kernels.candidate import TVMTC, USER, Candidate
from tvmtc.kernels.common.gemm import weight_rows
from tvmtc.kernels.common.view import view_of
from tvmtc.kernels.direct.plan import DirectPlan
from tvmtc.kernels.direct_wgrad.plan import GradientPlan
from tvmtc.kernels.excite.plan import ExcitePlan
from tvmtc.kernels.expansion.plan import ExpansionPlan
from tvmtc.kernels.few.plan import FewPlan
from tvmtc.kernels.few_wgrad.plan import FewWgradPlan
from tvmtc.kernels.formula.plan import FormulaPlan
from tvmtc.kernels.mma.plan import MmaPlan
from tvmtc.kernels.mma_wgrad.plan import MmaWgradPlan
from tvmtc.kernels.pair.plan import PairPlan
from tvmtc.kernels.routine.plan import RoutinePlan
from tvmtc.kernels.template import ConvPlan, Knobs, Plan
from tvmtc.kernels.wgmma.plan import WgmmaPlan
from tvmtc.kernels.wgmma.proposals import fills_lines
from tvmtc.kernels.wgmma_wgrad.plan import WgmmaWgradPlan
from tvmtc.rewrite.layout import relayout
from tvmtc.workload.conv import CHANNELS_LAST, Conv
from tvmtc.workload.extent import Varies, typical
from tvmtc.workload.gpu import Gpu
from tvmtc.workload.op import Op
from tvmtc.workload.product import Product

TEMPLATES: dict[str, type[Plan[Any]]] = {
    plan.template: plan
    for plan in (
        MmaPlan,
        WgmmaPlan,
        FewPlan,
        MmaWgradPlan,
        WgmmaWgradPlan,
        DirectPlan,
        GradientPlan,
        FormulaPlan,
        AttentionPlan,
        ExpansionPlan,
        ExcitePlan,
        PairPlan,
        FewWgradPlan,
        RoutinePlan,
    )
}
BUILT_IN = frozenset(TEMPLATES)  # outside.py adds the user's


def is_outside(candidate: Candidate) -> bool:
    return candidate.strategy == TVMTC and candidate.template not in BUILT_IN


def is_users(candidate: Candidate) -> bool:
    """Whether it came from code that tvmtc cannot tell from the user's next version of it."""
    return candidate.strategy == USER or is_outside(candidate)


def _declines(template: type[Plan[Any]], op: Op, gpu: Gpu) -> str | None:
    try:
        return template.declines(op, gpu)
    except Varies as error:
        return str(error)


def _planned(template: type[Plan[Any]], op: Op, gpu: Gpu, knobs: Knobs) -> Plan[Any] | str:
    """Or the objection."""
    try:
        if objection := (plan := template(op, gpu, knobs)).objection():
            return objection
    except Varies as error:
        return str(error)
    if isinstance(op, Product) and plan.packing() not in (None, weight_rows(view_of(op))):
        return "it rearranges its weights ahead of time, and those of a product come at run time"
    return plan


def _plans(op: Op, gpu: Gpu) -> Iterator[Plan[Any]]:
    for template in TEMPLATES.values():
        if isinstance(op, template.takes) and not _declines(template, op, gpu):
            every = (_planned(template, op, gpu, knobs) for knobs in _settings(template, op, gpu))
            yield from (plan for plan in every if not isinstance(plan, str))


def _settings(template: type[Plan[Any]], op: Op, gpu: Gpu) -> Iterator[Knobs]:
    if not op.symbols:
        return template.settings(op, gpu)
    return (template.suited(op, knobs) for knobs in template.settings(typical(op), gpu))


@functools.lru_cache(maxsize=128)
def plans(op: Op, gpu: Gpu) -> tuple[Plan[Any], ...]:
    """The search space: every setting of every template to which there is no objection."""
    return tuple(_plans(op, gpu))


def summing_plans(conv: Any, gpu: Gpu, asked: Knobs) -> tuple[Plan[Any], ...]:
    """The settings that give a batch norm's sums, with the knobs that ask for them. They store by rows."""
    every = (x for x in plans(conv, gpu) if isinstance(x, WgmmaPlan) and fills_lines(x.conv, x.bn))
    settings = {frozenset(knobs.items()): knobs for knobs in ({**x.knobs, "buffers": 0, **asked} for x in every)}
    return tuple(plan for knobs in settings.values() if not (plan := WgmmaPlan(conv, gpu, knobs)).objection())


def takes(op: Op, gpu: Gpu, *, built_in: bool = False) -> bool:
    """Whether that space holds anything. This is far quicker than listing it."""
    return any(plan.template in BUILT_IN or not built_in for plan in _plans(op, gpu))


def plan_of(candidate: Candidate, gpu: Gpu) -> Plan[Any]:
    """Raises a ValueError with the objection, if there is one."""
    op, template = candidate.variant.inner, TEMPLATES[candidate.template]
    if isinstance(plan := _declines(template, op, gpu) or _planned(template, op, gpu, candidate.schedule), str):
        raise ValueError(plan)
    return plan


def has_plan(candidate: Candidate, gpu: Gpu) -> bool:
    """Not if it is of the default rules, or has knobs that its template refuses for this operator."""
    try:
        return bool(plan_of(candidate, gpu))
    except (ValueError, LookupError, ArithmeticError):
        return False


def neighbour_refusal(op: Op, gpu: Gpu) -> str:
    """Why no template takes a layer with its neighbour; empty if one does."""
    template = next(each for each in TEMPLATES.values() if op.neighbour in each.fuses)
    return _declines(template, op, gpu) or "no tile fits this shape" * (not takes(op, gpu))


def tensor_core_refusal(op: Op, gpu: Gpu) -> str:
    """Why no tensor-core template takes it in either layout, as the most general one says; empty if one does."""
    if not isinstance(op, Conv):
        unlike = f", and {op.unlike}" if isinstance(op, Custom) and op.unlike else ""
        return f"the tensor-core templates are for convolutions and dense layers{unlike}"
    conv = relayout(op, CHANNELS_LAST)
    if not all(plan.cuda_cores for plan in _plans(conv, gpu) if plan.template in BUILT_IN):
        return ""
    general: type[ConvPlan] = MmaWgradPlan if conv.direction == "wgrad" else MmaPlan
    every = (_planned(general, conv, gpu, knobs) for knobs in _settings(general, conv, gpu))
    return _declines(general, conv, gpu) or next((x for x in every if isinstance(x, str)), "no tile fits this shape")
