"""Judge kernels for an operator whose sizes vary, by some probes: shapes of its range, of which the first is typical.

Logs and the cost model know only fixed shapes. A setting for the typical one is widened to the range, and its time is
the geometric mean over the probes. So a tile that happens to fit one shape does not win by that.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from tvmtc.kernels.candidate import Candidate
from tvmtc.kernels.catalogue import BUILT_IN, TEMPLATES, has_plan, plan_of
from tvmtc.kernels.common.gemm import fold_patches
from tvmtc.kernels.common.view import view_of
from tvmtc.kernels.forms import form_of
from tvmtc.rewrite.variant import Variant
from tvmtc.tuning.choice import Timed
from tvmtc.tuning.search.features import describe
from tvmtc.tuning.search.prior import Prior
from tvmtc.tuning.search.ranking import Ranking
from tvmtc.workload.block import Block
from tvmtc.workload.conv import Conv
from tvmtc.workload.extent import Values, at, symbols
from tvmtc.workload.gpu import Gpu
from tvmtc.workload.op import Op

_PREDICTED, _OF_EACH_TEMPLATE, _LOGGED = 250, 24, 24  # so many of the best at the typical shape are weighed
_ENOUGH = 40  # and more, until so many take the range
_CLOSE = 1.15  # logged kernels serve if one that takes the range was so near to the quickest


def typical_values(op: Op, probes: Sequence[Values]) -> Values:
    return probes[0] if probes else {symbol.name: symbol.typical for symbol in op.symbols}


def as_logged(op: Op, values: Values) -> Op:
    """As a model of that one shape has it, where a pool has only the padding that its last window needs."""
    if not isinstance(op := op.at(values), Conv) or not op.pool:
        return op
    axes = zip(op.pool, op.out_image, strict=True)
    return replace(op, pool=tuple(x._replace(after=max(0, x.reach(x.outputs(n)) - x.before - n)) for x, n in axes))


def favourites(
    variant: Variant, prior: Prior, count: int, gpu: Gpu, probes: Sequence[Values], form: bytes = b""
) -> list[Timed]:
    """As `Ranking.favourites`. With a `form`, only those that take their weights in it."""
    probes = _alike(variant.inner, probes)
    ranking, found, tried = Ranking(at(variant, probes[0]), gpu, prior), dict[Candidate, float](), Counter[str]()
    for kernel, time_us in ranking.favourites(len(ranking.plans)) if ranking.plans else ():
        if tried.total() >= _PREDICTED and tried[kernel.template] >= _OF_EACH_TEMPLATE and len(found) >= _ENOUGH:
            continue
        tried[kernel.template] += 1
        if (wide := _widened(kernel, variant.outer, gpu)) and (not form or form_of(plan_of(wide, gpu)) == form):
            found.setdefault(wide, time_us)
    if found and _is_modelled(variant.inner):
        found = dict(zip(found, np.exp(_predicted(list(found), prior, gpu, probes).mean(0)).tolist(), strict=True))
    order = sorted(found, key=found.__getitem__)
    leaders = {kernel.template: kernel for kernel in reversed(order)}
    summing = itertools.islice((kernel for kernel in order if plan_of(kernel, gpu).statistics), 1)
    return [(kernel, found[kernel]) for kernel in dict.fromkeys([*order[:count], *leaders.values(), *summing])]


def from_logs(timed: Iterable[Timed], op: Op, prior: Prior, gpu: Gpu, probes: Sequence[Values]) -> list[Timed]:
    """Kernels that were timed at the typical shape, for the range, best first. None if the good ones are refused."""
    ranked, found = sorted(dict.fromkeys(timed), key=lambda pair: pair[1]), list[Timed]()
    close = False
    for kernel, time_us in ranked[:_LOGGED]:
        if wide := _widened(kernel, op, gpu):
            times = np.full(1, time_us)
            if _is_modelled(op):
                logarithms = _predicted([wide], prior, gpu, _alike(wide.variant.inner, probes))[:, 0]
                times = time_us * np.exp(logarithms - _predicted([kernel], prior, gpu, [{}])[0, 0])
            close |= bool(times[0] <= _CLOSE * ranked[0][1])
            found.append((wide, float(np.exp(np.log(times).mean()))))
    return sorted(found, key=lambda pair: pair[1]) if close else []


def _widened(kernel: Candidate, op: Op, gpu: Gpu) -> Candidate | None:
    if kernel.template not in BUILT_IN:
        return None
    variant = kernel.varied(outer=op).variant
    knobs = TEMPLATES[kernel.template].suited(variant.inner, kernel.schedule)
    return wide if has_plan(wide := Candidate.of(variant, kernel.strategy, kernel.template, knobs), gpu) else None


def _is_modelled(op: Op) -> bool:
    return isinstance(op, Conv | Block)


def _predicted(kernels: Sequence[Candidate], prior: Prior, gpu: Gpu, probes: Sequence[Values]) -> np.ndarray:
    """Logarithms of microseconds, by probe and kernel. They are all of one variant."""
    variants = [at(kernels[0].variant, probe) for probe in probes]
    settings = [(TEMPLATES[kernel.template], kernel.schedule) for kernel in kernels]
    rows = np.concatenate([describe([plan(x.inner, gpu, knobs) for plan, knobs in settings], x) for x in variants])
    return (prior.predict(rows) if isinstance(variants[0].inner, Conv) else rows[:, 0]).reshape(len(probes), -1)


def _alike(op: Op, probes: Sequence[Values]) -> list[Values]:
    """Each probe; or its neighbour, where a round size would let a kernel join pixels that the range's cannot."""

    def joins_more(probe: Values) -> bool:
        if not isinstance(op, Conv) or op.groups != 1 or op.quantized:
            return False
        return fold_patches(view_of(op.at(probe)).halves).window != fold_patches(view_of(op).halves).window

    def beside(probe: Values) -> Values:
        return {**probe, **{x.name: probe[x.name] + (x.step if probe[x.name] < x.most else -x.step) for x in widths}}

    widths = symbols(op.image[-1]) if isinstance(op, Conv) else []
    return [beside(probe) if joins_more(probe) else probe for probe in probes or [typical_values(op, ())]]
