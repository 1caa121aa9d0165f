"""Resize and Upsample. Sizes and coordinates are worked out in fp32, as ONNX Runtime does."""

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tvmtc.graph.ir import Node, Unreadable, constant
from tvmtc.graph.ops import resize, views
from tvmtc.graph.ops.composites import FUNCTIONS, select
from tvmtc.graph.ops.elementwise import cast, compute
from tvmtc.graph.readers.onnx.call import Call
from tvmtc.graph.reference import value_of
from tvmtc.workload.expression import Scalar, apply, clip, number, ratio, where
from tvmtc.workload.extent import larger, least, most
from tvmtc.workload.rounding import as_size

_NO = number(False, "bool")
_ROUNDINGS: dict[str, Callable[[Scalar], Scalar]] = {
    "floor": lambda x: apply("floor", x),
    "ceil": lambda x: apply("ceil", x),
    "round_prefer_floor": lambda x: apply("ceil", x - 0.5),
    "round_prefer_ceil": lambda x: apply("floor", x + 0.5),
}


def resized(op: Call) -> Node:
    x, old, mode = op[0], op.code == "Upsample" or op.version < 11, op.get("mode", "nearest").removeprefix("bi")
    if mode not in ("nearest", "linear", "cubic"):
        raise Unreadable(f"its mode is {mode!r:.40}")
    x = x if mode == "nearest" or "float" in x.dtype else cast(x, "float32")
    axes = [views.axis_of(x, axis) for axis in op.get("axes", range(x.rank))]
    before = [x.shape[axis] for axis in axes]
    after, factors = _sizes(op, before, old)
    convention = "asymmetric" if old else op.get("coordinate_transformation_mode", "half_pixel")
    cropping, rounding = convention == "tf_crop_and_resize", op.get("nearest_mode", "round_prefer_floor")
    regions = np.array(op.numbers(1, "roi") if cropping else [[0] * len(axes), [1] * len(axes)], "f4").reshape(2, -1).T
    antialias, coordinates, kept = op.get("antialias"), {}, dict[int, resize.Axis]()
    op.ignore("cubic_coeff_a", "exclude_outside", "extrapolation_value")  # each is for some modes
    changed = _either(apply("equal", resize.alike(*pair), 0) for pair in zip(before, after, strict=True))
    for axis, count, factor, (start, end) in zip(axes, after, factors, regions.tolist(), strict=True):
        size, moves = x.shape[axis], where(apply("equal", factor, 1), _NO, changed)
        if (start, end) == (0, 1) and moves == _NO:
            continue
        at = _cropped(size, count, start, end) if cropping else _sources(convention, size, count, factor)
        at = where(moves, at, resize.PIXEL) if (start, end) == (0, 1) else at
        kept |= {axis: resize.Axis(count, apply("equal", at, clip(at, 0, size - 1)))} if cropping else {}
        finest = min(1, factor.data[0] if factor.op == "number" else least(count) / most(size)) if antialias else 1
        if mode == "cubic" or (mode == "linear" and finest < 1):
            x = _filtered(op, x, axis, resize.Axis(count, at), mode, factor if finest < 1 else number(1), finest)
        elif mode == "nearest":
            whole = where(apply("less", factor, 1), apply("ceil", at), apply("floor", at))
            coordinates[axis] = resize.Axis(count, whole if old else _ROUNDINGS[rounding](at))
        else:
            coordinates[axis] = resize.Axis(count, at)
    x, filler = resize.resize(x, coordinates), op.get("extrapolation_value", 0)
    for axis, mask in ((axis, each.table("bool")) for axis, each in kept.items()):
        if not mask.foldable or not value_of(mask).all():
            hidden = compute(FUNCTIONS["Not"], views.along(mask, axis, x.rank))
            x = select(hidden, constant(filler, x.dtype), x)
    if x.dtype == op[0].dtype:
        return x
    ends = np.iinfo(op[0].dtype)  # ONNX rounds to the nearest. ONNX Runtime mostly rounds toward zero.
    return compute(lambda v: clip(apply("rint", v), float(ends.min), float(ends.max)), x, dtype=op[0].dtype)


def _either(conditions: Iterable[Scalar]) -> Scalar:
    found = _NO
    for each in conditions:
        found = where(found, found, each) if each.op != "number" else where(each, each, found)
    return found


def _sizes(op: Call, before: Sequence[int], old: bool) -> tuple[list[int], list[Scalar]]:
    """The new sizes, and the factors."""
    policy = op.get("keep_aspect_ratio_policy", "stretch")
    if factors := list(map(number, op.numbers(1 if old else 2, "scales"))):
        return [as_size(apply("trunc", factor * size)) for size, factor in zip(before, factors, strict=True)], factors
    after = op.numbers(3, "sizes")
    factors = [ratio(*pair) for pair in zip(after, before, strict=True)]
    if policy == "stretch":
        return after, factors
    pick = functools.partial(apply, {"not_larger": "minimum", "not_smaller": "maximum"}[policy])
    factor = functools.reduce(pick, factors)
    return [as_size(apply("trunc", factor * size + 0.5)) for size in before], [factor] * len(before)


def _filtered(op: Call, x: Node, axis: int, new: resize.Axis, mode: str, factor: Scalar, finest: float) -> Node:
    """A `factor` below 1 widens the filter. It is never below `finest`."""
    cubic, scale = functools.partial(resize.cubic, a=op.get("cubic_coeff_a", -0.75)), apply("minimum", factor, 1)
    weight, radius = (cubic, 2) if mode == "cubic" else (resize.triangle, 1)
    return resize.filtered(x, axis, new, lambda d: weight(d * scale), radius / finest, not op.get("exclude_outside"))


def _cropped(before: int, after: int, start: float, end: float) -> Scalar:
    last, pixel = number(before - 1), resize.PIXEL + where(resize.alike(after, 1), 0.5, 0.0)
    return last * start + pixel * (number(end) - start) * last / larger(after - 1, 1)


def _sources(convention: str, before: int, after: int, factor: Scalar) -> Scalar:
    """The coordinate that a new pixel has in the old axis."""
    pixel, centre = resize.PIXEL, (resize.PIXEL + 0.5) / factor
    match convention:
        case "asymmetric":
            return pixel / factor
        case "align_corners":
            return pixel * (before - 1) / larger(after - 1, 1)
        case "half_pixel":
            return centre - 0.5
        case "pytorch_half_pixel":
            return where(resize.alike(after, 1), 0, centre - 0.5)
        case "half_pixel_symmetric":
            return number(before) * 0.5 * (-(number(after) / (factor * before)) + 1) + centre - 0.5
        case "tf_half_pixel_for_nn":
            return centre
    raise Unreadable(f"its coordinates are {convention!r:.40}")
