"""A transposed convolution as a plain one with stride 1.

An output's place within its stride, its phase, decides which taps reach it. So the plain layer has an output channel
for each phase of each channel, and its results are dealt out to their pixels. With stride 1 there is one phase.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tvmtc.workload.conv import Conv, Shape


@dataclass(frozen=True)
class Phases:
    layer: Conv

    @cached_property
    def _reach(self) -> list[list[tuple[int, int]]]:
        """For each axis and tap: how many input pixels back it reads, and the phase that it writes."""
        axes = zip(self.layer.window, self.layer.dilation, self.layer.stride, strict=True)
        return [[divmod(tap * gap, step) for tap in range(window)] for window, gap, step in axes]

    @cached_property
    def _skipped(self) -> Shape:
        """Strides at the start of each axis that padding crops whole."""
        axes = zip(self.layer.padding, self.layer.stride, self._reach, strict=True)
        return tuple(min(before // step, taps[-1][0]) for (before, _), step, taps in axes)

    @cached_property
    def shift(self) -> Shape:
        """Phase p of the plain layer's pixel q belongs at q * stride + p - shift, if that is inside y."""
        axes = zip(self.layer.padding, self.layer.stride, self._skipped, strict=True)
        return tuple(before - skipped * step for (before, _), step, skipped in axes)

    @cached_property
    def plain(self) -> Conv:
        """A group's output channels are in the order (phase, channel)."""
        layer, window, gaps, padding = self.layer, [], [], []
        for axis, taps in enumerate(self._reach):
            farthest, gap = taps[-1][0], math.gcd(*(back for back, _ in taps)) or 1
            last = (layer.out_image[axis] - 1 + layer.padding[axis][0]) // layer.stride[axis]
            window.append(farthest // gap + 1)
            gaps.append(gap)
            padding.append((farthest - self._skipped[axis], max(0, last + 1 - layer.image[axis])))
        return replace(
            layer,
            out_channels=layer.out_channels * math.prod(layer.stride),
            window=tuple(window),
            stride=(),
            dilation=tuple(gaps),
            padding=tuple(padding),
            transposed=False,
            output_padding=(),
        )

    @property
    def image(self) -> Shape:
        """The most pixels that one phase has in y. With a shift the plain layer has more, as phases start apart."""
        return tuple(-(-size // step) for size, step in zip(self.layer.out_image, self.layer.stride, strict=True))

    def origin(self, phase: Sequence[Any], div: Callable[[Any, int], Any]) -> list[Any]:
        """The plain layer's first pixel whose phase is inside y. What `div` divides is never negative."""
        axes = zip(self.shift, phase, self.layer.stride, strict=True)
        return [div(shift + step - 1 - p, step) for shift, p, step in axes]

    @property
    def in_place(self) -> bool:
        """Whether the plain layer's output is y as it stands."""
        return self.plain.y_shape == self.layer.y_shape and not any(self.shift)

    def weights(self, w: np.ndarray) -> np.ndarray:
        """The plain layer's. Taps that a phase lacks are zero."""
        layer, plain = self.layer, self.plain
        spread = np.zeros((layer.out_channels, *layer.stride, *plain.window, layer.group_in), w.dtype)
        for tap in itertools.product(*map(range, layer.window)):
            backs, phase = zip(*(taps[t] for taps, t in zip(self._reach, tap, strict=True)), strict=True)
            place = (
                size - 1 - back // gap for size, back, gap in zip(plain.window, backs, plain.dilation, strict=True)
            )
            np.moveaxis(spread, 0, -2)[(*phase, *place)] = np.moveaxis(w, 0, -2)[tap]
        by_group = spread.reshape(layer.groups, layer.group_out, math.prod(layer.stride), -1)
        return by_group.swapaxes(1, 2).reshape(plain.w_shape)
