"""Operators that read a channels-first image at coordinates which are computed at run time."""

import functools
import itertools
import math
from collections.abc import Sequence

from tvmtc.graph.ir import CHEAP, Node, Unreadable, operator
from tvmtc.graph.ops import layers, views
from tvmtc.graph.ops.elementwise import same_shape
from tvmtc.graph.ops.reductions import over, over_first
from tvmtc.graph.value import Value
from tvmtc.workload.conv import CHANNELS_FIRST, Conv, Shape, by
from tvmtc.workload.expression import Scalar, apply, cast, clip, number, where
from tvmtc.workload.extent import larger
from tvmtc.workload.index import Index, as_value, fixed, position, unravel

Tap = tuple[Scalar, Scalar]  # a pixel along one axis, and its weight
_FAR = 2.0**24  # no image is larger, and sums of such coordinates fit an int32
_CUBIC = -0.75


def _taps(coordinate: Scalar, mode: str) -> list[Tap]:
    coordinate = clip(coordinate, -_FAR, _FAR)
    if mode == "nearest":
        return [(cast(apply("rint", coordinate), "int32"), number(1))]
    first, ahead = cast(whole := apply("floor", coordinate), "int32"), coordinate - whole
    behind = -ahead + 1
    if mode == "linear":
        return [(first, behind), (first + 1, ahead)]
    near = [(d * (_CUBIC + 2) - (_CUBIC + 3)) * d * d + 1 for d in (ahead, behind)]
    far = [(((d - 5) * d + 8) * d - 4) * _CUBIC for d in (ahead + 1, behind + 1)]
    return [(first - 1, far[0]), (first, near[0]), (first + 1, near[1]), (first + 2, far[1])]


def _within(at: Scalar, size: int) -> Scalar:
    return apply("equal", at, clip(at, 0, size - 1))


def _terms(x: Value, outer: Sequence[Index], taps: Sequence[Sequence[Tap]], zeros: bool) -> list[Scalar]:
    """The weighted pixels. Outside the image they are `zeros`, or else those of its edge."""
    terms = []
    for corner in itertools.product(*taps):
        places = [(at, size) for (at, _), size in zip(corner, x.shape[2:], strict=True)]
        value = x[[*outer, *(position(*place) for place in places)]]
        for place in places if zeros else ():
            value = where(_within(*place), value, 0)
        terms.append(value * _combined("multiply", [weight for _, weight in corner]))
    return terms


def _combined(function: str, terms: Sequence[Scalar]) -> Scalar:
    return functools.reduce(functools.partial(apply, function), terms)


def _reflected(at: Scalar, size: int, about_centres: bool) -> Scalar:
    period = larger(1, 2 * (size - about_centres))
    ahead = apply("fmod", apply("fmod", at, period) + period, period)
    return apply("minimum", ahead, -ahead + (period - (not about_centres)))


@operator(CHEAP)
def grid_sample(x: Value, grid: Value, *, mode: str, padding: str, align_corners: bool) -> Value:
    """As PyTorch's: the grid's last axis has coordinates from -1 to 1, that of x's last axis first."""
    if mode not in ("nearest", "linear", "cubic") or padding not in ("zeros", "border", "reflection"):
        raise Unreadable(f"its mode is {mode!r:.20}, and its padding {padding!r:.20}")
    if (grid.rank, grid.shape[0], grid.shape[-1]) != (x.rank, x.shape[0], x.rank - 2) or "float" not in x.dtype:
        raise Unreadable(f"its {by(grid.shape)} grid does not fit its {by(x.shape)} {x.dtype} input")

    def element(index: Sequence[Index]) -> Scalar:
        taps = []
        for axis, size in enumerate(x.shape[2:]):
            share = grid[[index[0], *index[2:], fixed(x.rank - 3 - axis)]] + 1
            own = _taps(share * 0.5 * (size - 1) if align_corners else (share * size - 1) * 0.5, mode)
            taps.append([(_reflected(at, size, align_corners), w) for at, w in own] if padding == "reflection" else own)
        return _combined("add", _terms(x, index[:2], taps, padding == "zeros"))

    return Value((*x.shape[:2], *grid.shape[1:-1]), x.dtype, element)


def _require_regions(x: Value, boxes: Value, images: Value) -> None:
    if x.rank != 4 or boxes.shape != (images.size, 4) or images.rank != 1:
        raise Unreadable(f"its {by(boxes.shape)} regions do not fit its {by(x.shape)} input")


@operator(CHEAP)
def roi_align(
    x: Value, boxes: Value, images: Value, *, bins: Shape, scale: float, samples: int, aligned: bool, function: str
) -> Value:
    """The "mean" or "maximum" of so many `samples` a side in each bin, or with 0 of about one for each pixel.

    A box is (left, top, right, bottom), and `images` says which sample it lies in.
    """
    _require_regions(x, boxes, images)
    sizes, combine = x.shape[2:], function.replace("mean", "add")

    def element(index: Sequence[Index]) -> Scalar:
        outer, starts, steps, counts = [position(images[index[:1]], x.shape[0]), index[1]], [], [], []
        for axis in (0, 1):
            low, high = (boxes[[index[0], fixed(side - axis)]] * scale - 0.5 * aligned for side in (1, 3))
            side = (high - low if aligned else apply("maximum", high - low, 1)) / bins[axis]
            counts.append(number(samples) if samples else clip(apply("ceil", side), 0, _FAR))
            starts.append(low + as_value(index[2 + axis]) * side)
            steps.append(side / apply("maximum", counts[-1], 1))

        def sample(point: Sequence[Scalar]) -> Scalar:
            places = [start + (at + 0.5) * step for start, at, step in zip(starts, point, steps, strict=True)]
            taps = [_taps(clip(at, 0, size - 1), "linear") for at, size in zip(places, sizes, strict=True)]
            value = _combined(combine, _terms(x, outer, taps, False))
            for at, size in zip(places, sizes, strict=True):
                value = where(apply("equal", at, clip(at, -1, size)), value, 0)
            return value

        if samples:
            total = over(combine, (samples, samples), lambda point: sample(list(map(as_value, point))))
        else:  # those far outside the image are zeros, so the image's size bounds their number
            before = ((-start - 1) / apply("maximum", step, 0.5) for start, step in zip(starts, steps, strict=True))
            firsts = [clip(apply("floor", at - 1), 0, n - 1) for at, n in zip(before, counts, strict=True)]
            most = [size + 6 for size in sizes]
            rows, columns = (cast(clip(n - at, 1, m), "int32") for n, at, m in zip(counts, firsts, most, strict=True))
            total = over_first(
                combine,
                math.prod(most),
                rows * columns,
                lambda at: sample([firsts[0] + at / columns, firsts[1] + apply("fmod", at, columns)]),
            )
        count = counts[0] * counts[1]
        return where(apply("less", 0, count), total / count if function == "mean" else total, 0)

    return Value((images.size, x.shape[1], *bins), x.dtype, element)


@operator(CHEAP)
def roi_pool(x: Value, boxes: Value, images: Value, *, bins: Shape, scale: float) -> Value:
    """The greatest pixel in each bin, or 0 if it has none. The operands are those of `roi_align`."""
    _require_regions(x, boxes, images)
    sizes = x.shape[2:]

    def element(index: Sequence[Index]) -> Scalar:
        outer, firsts, counts = [position(images[index[:1]], x.shape[0]), index[1]], [], []
        for axis, size in enumerate(sizes):
            ends = (boxes[[index[0], fixed(side - axis)]] * scale for side in (1, 3))
            low, high = (apply("trunc", end + where(apply("less", end, 0), -0.5, 0.5)) for end in ends)
            side, at = apply("maximum", high - low + 1, 1) / bins[axis], as_value(index[2 + axis])
            edges = apply("floor", side * at), apply("ceil", side * (at + 1))
            first, end = (cast(clip(edge + low, 0, size), "int32") for edge in edges)
            firsts.append(first)
            counts.append(apply("maximum", end - first, 0))

        def pixel(at: Scalar) -> Scalar:
            columns = apply("maximum", counts[1], 1)
            places = firsts[0] + at / columns, firsts[1] + apply("fmod", at, columns)
            return x[[*outer, *map(position, places, sizes)]]

        count = counts[0] * counts[1]
        return where(apply("less", 0, count), over_first("maximum", math.prod(sizes), count, pixel), 0)

    return Value((images.size, x.shape[1], *bins), x.dtype, element)


@operator(CHEAP)
def _deformed(x: Value, offsets: Value, *mask: Value, conv: Conv, offset_groups: int) -> Value:
    """What each tap of a deformable layer reads: (batch, groups, taps, a group's channels, *the output's image)."""
    taps = math.prod(conv.window)
    for given, each in zip((offsets, *mask), (conv.rank, 1), strict=False):
        wanted = (conv.batch, offset_groups * taps * each, *conv.y_image)
        if not same_shape(given.shape, wanted) or conv.in_channels % offset_groups:
            raise Unreadable(f"its {by(given.shape)} offsets or mask do not fit its {by(conv.y_shape)} output")

    def element(index: Sequence[Index]) -> Scalar:
        sample, group, tap, depth, *pixel = index
        channel = group * conv.group_in + depth
        slot, around = channel // (conv.in_channels // offset_groups) * taps + tap, []
        for axis, step in enumerate(unravel(tap, conv.window)):
            still = pixel[axis] * conv.stride[axis] + step * conv.dilation[axis] - conv.padding[axis][0]
            around.append(_taps(offsets[[sample, slot * conv.rank + axis, *pixel]] + as_value(still), "linear"))
        value = _combined("add", _terms(x, [sample, channel], around, True))
        return value * mask[0][[sample, slot, *pixel]] if mask else value

    return Value((conv.batch, conv.groups, taps, conv.group_in, *conv.y_image), x.dtype, element)


def deformable(x: Node, w: Node, offsets: Node, mask: Node | None, conv: Conv, offset_groups: int) -> Node:
    """A 1x1 layer of what the taps read. `conv` is what `layers.describe` gave, and is channels-first."""
    columns = _deformed(x, offsets, *filter(None, [mask]), conv=conv, offset_groups=offset_groups)
    columns = views.shaped(columns, conv.batch, -1, *conv.y_image)
    w = views.shaped(w, conv.out_channels, *[1] * conv.rank, -1)
    return layers.convolution(columns, w, layers.describe(columns, w, CHANNELS_FIRST))
