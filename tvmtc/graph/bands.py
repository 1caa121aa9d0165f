"""Split a range of shapes by the inputs' size. Each band gets the kernels that suit a shape in its middle.

Any kernel is right for the whole range, so the bands only matter for speed.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvmtc.workload import extent
from tvmtc.workload.extent import Symbol
from tvmtc.workload.index import Shape

_WIDTH, _MOST_BANDS = 6, 4  # a band's largest inputs over its smallest, while so many bands allow that
#: Of the way through a band, for each symbol in turn. So the probes differ in their proportions too.
_PROBES = ((0.0, 0.2, 0.1), (0.5, 0.05, 0.2), (0.1, 0.7, 0.45), (0.9, 0.3, 0.55), (0.5, 0.95, 0.8), (1.0, 0.8, 0.9))


@dataclass(frozen=True)
class Band:
    elements: int  # the most that it serves, of all inputs together
    typical: dict[str, int]  # each symbol's value
    others: list[dict[str, int]]  # further values that it serves

    @property
    def name(self) -> str:
        return "x".join(map(str, self.typical.values()))


def bands_of(inputs: Sequence[Shape]) -> list[Band]:
    """From the largest down. There are none if no size varies."""
    if not (symbols := extent.symbols(inputs)):
        return []
    total = sum(map(math.prod, inputs))
    count = min(_MOST_BANDS, math.ceil(math.log(extent.most(total) / extent.least(total), _WIDTH)))
    found = {}  # by the elements of the typical shape
    for at in range(count):
        typical = {x.name: _round(x, at / count, (at + 1) / count) for x in symbols}
        ways = (zip(symbols, itertools.cycle(probe)) for probe in _PROBES)
        others = [{x.name: value_at(x, (at + way) / count) for x, way in each} for each in ways]
        found[extent.at(total, typical)] = typical, others
    ends = [*(math.isqrt(a * b) for a, b in itertools.pairwise(sorted(found))), extent.most(total)]
    return [Band(end, *found[middle]) for end, middle in zip(ends, sorted(found), strict=True)][::-1]


def value_at(symbol: Symbol, way: float) -> int:
    """The one that it takes nearest to `_steps`."""
    return symbol.step * round(_steps(symbol, way))


def _steps(symbol: Symbol, way: float) -> float:
    """Its value in steps, so far from its least to its most on a logarithmic scale."""
    return round(symbol.least * (symbol.most / symbol.least) ** way / symbol.step, 6)


def _round(symbol: Symbol, start: float, end: float) -> int:
    low, high = math.floor(_steps(symbol, start)), math.ceil(_steps(symbol, end))
    return extent.typical(extent.ranged(symbol.name, low * symbol.step, high * symbol.step, symbol.step))
