"""Leave out the taps along the first axis that lie wholly in the padding for a tile of consecutive pixels.

That axis is the slowest of the reduction, so the other taps are one range of its steps.
"""

import functools
import math
from typing import Any

import numpy as np

from tvmtc.kernels.common.sizes import cdiv
from tvmtc.workload.conv import Conv
from tvmtc.workload.extent import varies


def taps_in_reach(conv: Conv, first: Any, pixels: int, least: Any, most: Any, div_mod: Any = None) -> tuple[Any, Any]:
    """The first tap and the count, which is at least 1. `first` is an array or TIR, with its minimum and maximum.

    `div_mod` divides it by a size that varies.
    """

    def split(value: Any, by: int) -> Any:
        return div_mod(value, by) if varies(by) else (value // by, value % by)

    lines, line = conv.out_image[0], math.prod(conv.out_image[1:])
    ends = first, least(first + pixels - 1, conv.pixels - 1)
    (sample, top), (last_sample, bottom) = (split(split(end, line)[0], lines) for end in ends)
    excess = (last_sample - sample) * lines  # a tile in two samples counts as having every line
    top, bottom = most(top - excess, 0), least(bottom + excess, lines - 1)
    step, gap, before, last_tap = conv.stride[0], conv.dilation[0], conv.padding[0][0], conv.window[0] - 1
    low = least(most(before - bottom * step + gap - 1, 0) // gap, last_tap)
    high = least(most(conv.image[0] - 1 + before - top * step, 0) // gap, last_tap)
    return low, most(high - low, 0) + 1


@functools.lru_cache(maxsize=1024)
def _shares(conv: Conv, pixels: int) -> tuple[float, float]:
    """Of the taps: what the average tile keeps, and the longest."""
    _, counts = taps_in_reach(conv, np.arange(0, conv.pixels, pixels), pixels, np.minimum, np.maximum)
    return float(counts.mean() / conv.window[0]), float(counts.max() / conv.window[0])


def pays(conv: Conv, pixels: int) -> bool:
    return any(conv.padding[0]) and _shares(conv, pixels)[0] <= 0.92


def typical_steps(conv: Conv, pixels: int, steps: int, tiles: int, sms: int) -> int:
    """On the busiest SM, which is taken to have one of the longest tiles, and average ones besides."""
    (mean, longest), turns = _shares(conv, pixels), cdiv(tiles, sms)
    return math.ceil(steps * (longest + (turns - 1) * mean) / turns)
