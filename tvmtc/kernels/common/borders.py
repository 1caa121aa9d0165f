"""An output pixel's row in a quantized layer's offset table, as TIR, for every strategy."""

from collections.abc import Sequence
from typing import Any

from tvmtc.compat.core import tvm
from tvmtc.kernels.common import kit
from tvmtc.workload.border import Border, Cuts
from tvmtc.workload.conv import Conv


def case_of(conv: Conv, position: Sequence[Any]) -> Any:
    tir, case = tvm.tirx, 0
    for at, border in zip(position, conv.borders, strict=True):
        if border.cases > 1 and isinstance(border, Cuts):
            case = case * border.cases + _cut_case(border, at)
        elif border.cases > 1 and isinstance(border, Border):
            index = tir.min(at, border.head) + tir.max(at - border.head, 0) % border.period
            end = border.size - border.tail
            case = case * border.cases + tir.Select(at < end, index, at - border.size + border.cases)
    return case


def _cut_case(cuts: Cuts, at: Any) -> Any:
    def taps(beyond: Any, limit: int) -> Any:
        return kit.div(tvm.tirx.max(beyond, 0) + cuts.gap - 1, cuts.gap) if limit else 0

    head, tail = taps(cuts.start - at * cuts.scale, cuts.head), taps(at * cuts.scale - cuts.end, cuts.tail)
    return cuts.case(at % cuts.period, head, tail)
