"""ATen's operators on channels-first images. An image may lack its batch axis, except in `convolution`."""

from collections.abc import Sequence

import numpy as np

from tvmtc.graph.ir import Node, Unreadable, constant
from tvmtc.graph.ops import layers, reductions, resize, views
from tvmtc.graph.ops.elementwise import binary
from tvmtc.graph.readers.fx.tensors import Result
from tvmtc.workload.conv import CHANNELS_FIRST
from tvmtc.workload.expression import apply, number, ratio, where
from tvmtc.workload.extent import larger

Sizes = int | Sequence[int]
_BORDERS = {"replicate": "edge", "circular": "wrap"}


def _each(sizes: Sizes, rank: int) -> tuple[int, ...]:
    """One size may stand for all axes."""
    return tuple(np.broadcast_to(sizes, rank).tolist())


def convolution(
    y: Result,
    x: Node,
    w: Node,
    bias: Node | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Node:
    window = w.shape[2:]
    geometry = {"stride": stride, "dilation": dilation, "output_padding": output_padding if transposed else 0}
    geometry = {name: _each(sizes, len(window)) for name, sizes in geometry.items()}
    if transposed:  # stored by input channel
        inputs, outputs = w.shape[0] // groups, w.shape[1]
        w = views.shuffle(w, (groups, inputs, outputs, -1), (0, 2, 1, 3), (groups * outputs, inputs, *window))
    w, pairs = views.move_axis(w, 1, -1), tuple((size, size) for size in _each(padding, len(window)))
    conv = layers.describe(x, w, CHANNELS_FIRST, padding=pairs, groups=groups, transposed=transposed, **geometry)
    sums = layers.convolution(x, w, conv)
    return binary("add", sums, views.along(bias, 1, x.rank)) if bias else sums


def max_pool(rank: int, y: Result, x: Node, taps: Sizes, stride: Sizes, pads: Sizes, gaps: Sizes, ceil: bool) -> Node:
    windows = _windows(rank, x, taps, stride, pads, gaps, ceil)
    return reductions.pool(x, function="maximum", first=x.rank - rank, windows=windows, counted=False)


def avg_pool(
    rank: int, y: Result, x: Node, taps: Sizes, stride: Sizes, pads: Sizes, ceil: bool, counted: bool, divisor: int = 0
) -> Node:
    if divisor:
        raise Unreadable("it has a divisor_override")
    windows = _windows(rank, x, taps, stride, pads, 1, ceil)
    return reductions.pool(x, function="mean", first=x.rank - rank, windows=windows, counted=counted)


def _windows(
    rank: int, x: Node, taps: Sizes, stride: Sizes, pads: Sizes, gaps: Sizes, ceil: bool
) -> list[reductions.Window]:
    taps, stride, pads, gaps = (_each(sizes, rank) for sizes in (taps, stride or taps, pads, gaps))
    return reductions.windows(x.shape[-rank:], taps, stride, gaps, tuple(zip(pads, pads, strict=True)), ceil)


def adaptive_pool(function: str, rank: int, y: Result | list[Result], x: Node, outputs: Sizes) -> Node:
    first, counts = x.rank - rank, _each(outputs, rank)
    if set(counts) == {1}:
        return reductions.reduce(x, function=function, axes=range(first, x.rank))
    windows = []
    for size, count in zip(x.shape[first:], counts, strict=True):
        if size % count:
            raise Unreadable(f"its {count} windows do not divide {size} pixels")
        windows.append(reductions.Window(size // count, size // count, 1, (0, 0), count))
    return reductions.pool(x, function=function, first=first, windows=windows)


def resized(mode: str, y: Result, x: Node, corners: bool, factors: Sequence[float | None] | None) -> Node:
    """Coordinates are worked out in fp32, as PyTorch does."""
    if mode == "linear" and "float" not in x.dtype:
        raise Unreadable(f"it interpolates {x.dtype}")
    coordinates = {}
    for axis, factor in enumerate(factors or [None] * (x.rank - 2), 2):
        size, count, pixel = x.shape[axis], y.shape[axis], resize.PIXEL
        step = number(1 / factor) if factor else ratio(size, count)
        if mode != "linear":
            at = apply("floor", (pixel + 0.5 * (mode == "exact")) * step)
        else:
            at = pixel * ratio(size - 1, larger(count - 1, 1)) if corners else (pixel + 0.5) * step - 0.5
        coordinates[axis] = resize.Axis(count, where(resize.alike(size, count), pixel, at))
    return resize.resize(x, coordinates)


def pad(y: Result, x: Node, widths: Sequence[int], mode: str = "constant", value: float | None = None) -> Node:
    """The widths start at the last axis."""
    pairs = list(zip(widths[::2], widths[1::2], strict=True))
    padding = (*[(0, 0)] * (x.rank - len(pairs)), *pairs[::-1])
    if mode == "constant":
        return views.pad(x, constant(value or 0, x.dtype), padding=padding)
    return views.extend(x, padding=padding, mode=_BORDERS.get(mode, mode))
