"""A quantized layer's epilogue, and the constants that its bias, scales and zero points fold into.

The kernel multiplies raw bytes and reads padding as 0. With the sums over the taps that lie inside the image, its
total is `sum(x * w) - w_zero * sum(x) + offset[case]`. `offset` holds the bias and x's zero point times the weights of
those taps, so it has a row for each case of `Conv.borders`. Only uint8 weights have zero points. A shortcut shares
the scale and the zero point of x.

fp8 has no zero points, so its `offset` is one row, and like its sums it is fp32.
"""

import math

import numpy as np

from tvmtc.errors import UserError
from tvmtc.workload.activation import activate
from tvmtc.workload.arrays import Arrays
from tvmtc.workload.border import Cuts
from tvmtc.workload.conv import RESIDUAL, SUM, Conv
from tvmtc.workload.dtypes import ENDS, INTEGERS, sum_type
from tvmtc.workload.expression import Scalar, cast, clip, symbol
from tvmtc.workload.index import substitute
from tvmtc.workload.reference import sum_factors

#: The numbers in a kernel's `levels`, in order. Only a layer that is `rounded` has the second line's.
LEVELS = (
    *("base", "residual_gain", "low", "high", "y_zero", "y_scale", "y_steps"),
    *("sum_gain", "sum_low", "sum_high", "rounder"),
)
LARGEST_BIAS = 2**30  # the other half of int32 is for the sums
_ROUNDER = 1.5 * 2**23  # adding it drops a float's fraction; a conversion would run at an eighth of the rate


def in_steps(conv: Conv, saturating: bool = False) -> Scalar:
    """y before it is rounded, as a formula of "total", "scale", "residual" and LEVELS.

    A store that is `saturating` clips to the type's bounds by itself.
    """
    low, high = conv.clip or (-math.inf, math.inf)
    ends = (end if saturating and math.isinf(end) else symbol(name) for name, end in (("low", low), ("high", high)))
    return clip(unclipped(conv), *ends)


def unclipped(conv: Conv) -> Scalar:
    """The same, before it is kept between the levels "low" and "high"."""
    level = {name: symbol(name) for name in LEVELS}
    steps = cast(symbol("total", sum_type(conv.dtype)), "float32") * symbol("scale")
    if conv.rounded:
        steps = clip(steps, level["sum_low"], level["sum_high"]) + _ROUNDER
        steps = (steps - level["rounder"]) * level["sum_gain"]  # TVM would cancel a constant
    base = level["base"] + RESIDUAL * level["residual_gain"] if conv.residual else level["base"]
    if conv.tail:
        total, addend = steps * level["y_scale"], (base - level["y_zero"]) * level["y_scale"]
        steps = substitute(conv.tail, {SUM: total, RESIDUAL: addend}) * level["y_steps"] + level["y_zero"]
    elif conv.clip:
        steps += base
    else:
        real = (steps + base - level["y_zero"]) * level["y_scale"]
        steps = activate(conv.activation, real, conv.slope) * level["y_steps"] + level["y_zero"]
    return steps


def kernel_arrays(conv: Conv, arrays: Arrays) -> dict[str, np.ndarray]:
    """`Conv.tensors` but for the result, from arrays named as `random_inputs` names them. x may be left out."""
    known = {**arrays, **(_constants(conv, arrays) if conv.quantized else {})}
    return {name: known[name] for name in conv.tensors if name in known and name != conv.output}


def _constants(conv: Conv, arrays: Arrays) -> dict[str, np.ndarray]:
    w_zero = np.broadcast_to(arrays["w_zero"], conv.out_channels)
    if conv.dtype == "int8" and w_zero.any():
        raise UserError("int8 weights have a zero point", "quantize them symmetrically, or use uint8")
    offset = np.broadcast_to(arrays.get("bias", 0), conv.tensors["offset"])
    if conv.dtype in INTEGERS:
        offset = offset - int(arrays["x_zero"]) * weight_sums(conv, arrays["w"], w_zero)
    integers = {"offset": offset.astype(sum_type(conv.dtype), order="C"), "w_zero": w_zero.astype(np.int32)}
    return integers if conv.sums else integers | {"scale": sum_factors(conv, arrays), "levels": _levels(conv, arrays)}


def weight_sums(conv: Conv, w: np.ndarray, w_zero: np.ndarray) -> np.ndarray:
    """For each case of the borders and each output channel: of the weights that meet the image."""
    sums = w.sum(axis=-1, dtype=np.int64).T - w_zero.astype(np.int64) * conv.group_in  # taps, reversed
    for axis in range(conv.rank):  # each turn trades an axis's taps for its cases
        sums = np.moveaxis(np.tensordot(_inside(conv, axis), sums, (1, conv.rank - 1)), 0, axis)
    return np.asarray(sums.reshape(-1, conv.out_channels))


def with_shortcut(main: Arrays, side: Arrays) -> dict[str, np.ndarray]:
    """The constants of two calibrated 1x1 layers as one product, with the shortcut's own steps as "shortcut".

    One sum has one unit, so in each channel the weights whose products are the finer ones are rounded again.
    """
    units = [each["w_scale"].astype(np.float64) * each["x_scale"] for each in (main, side)]
    bias = sum(each.get("bias", 0) * unit for each, unit in zip((main, side), units, strict=True))
    unit = np.maximum(np.maximum(*units), np.abs(bias) / LARGEST_BIAS)
    ours, theirs = (np.rint((each["w"].T * (own / unit)).T) for each, own in zip((main, side), units, strict=True))
    bias = np.rint(bias / unit) + (main["x_zero"] - side["x_zero"]) * theirs.reshape(len(unit), -1).sum(axis=1)
    return {
        **{name: x for name, x in main.items() if not name.startswith("residual")},
        **{"w": np.concatenate([ours, theirs], -1).astype(np.int8), "w_scale": unit / main["x_scale"]},
        **{"bias": bias.astype(np.int32), "shortcut_scale": side["x_scale"], "shortcut_zero": side["x_zero"]},
    }


def _inside(conv: Conv, axis: int) -> np.ndarray:
    """For each case and tap along an axis: 1 if the tap meets the image."""
    border, taps, step = conv.borders[axis], np.arange(conv.window[axis]), conv.stride[axis]
    shift = taps * conv.dilation[axis] - conv.padding[axis][0]
    if isinstance(border, Cuts):  # in a transposed layer, the last tap reads the first pixel
        (phase, head, tail), order = border.each_case, taps[::-1] if conv.transposed else taps
        return np.asarray(((phase - shift) % border.period == 0) & (order >= head) & (order[::-1] >= tail), np.int64)
    at = np.array(border.examples)[:, None]
    source, rest = np.divmod(at - shift, step) if conv.transposed else (at * step + shift, 0)
    return np.asarray((rest == 0) & (source >= 0) & (source < conv.image[axis]), np.int64)


def _levels(conv: Conv, arrays: Arrays) -> np.ndarray:
    step, zero, limits = float(arrays["y_scale"]), int(arrays["y_zero"]), ENDS[conv.dtype]
    levels: dict[str, float] = {"base": zero, "y_zero": zero, "y_scale": step, "y_steps": 1 / step}
    if conv.residual:
        levels["residual_gain"] = float(arrays["residual_scale"]) / step
        levels["base"] -= levels["residual_gain"] * int(arrays["residual_zero"])
    if conv.rounded:
        levels |= {"sum_gain": float(arrays["sum_scale"]) / step, "rounder": _ROUNDER}
        levels["sum_low"], levels["sum_high"] = (end - int(arrays["sum_zero"]) for end in limits)
    bounds = np.array(conv.clip or (-math.inf, math.inf))
    levels["low"], levels["high"] = np.clip(bounds / step + zero, *limits)
    return np.resize(np.array([levels.get(name, 0) for name in LEVELS], np.float32), conv.tensors["levels"])
