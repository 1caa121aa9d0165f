"""Quantized layers that give their 32-bit sums. Other nodes do whatever the file does with those."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tvmtc.graph.ir import CONSTANT, Node, constant, operator
from tvmtc.graph.ops import layers, views
from tvmtc.graph.ops.elementwise import binary, cast, compute
from tvmtc.graph.reference import small_value, value_of
from tvmtc.graph.value import Value
from tvmtc.rewrite.quantize import weight_sums
from tvmtc.workload.border import Border, Cuts
from tvmtc.workload.conv import Conv
from tvmtc.workload.dtypes import ENDS, FP8
from tvmtc.workload.expression import Scalar
from tvmtc.workload.index import Index, clamp

_LEAST_SCALE = 2.0**-60  # a batch norm may have made one 0


def shift_between(source: str, target: str) -> int:
    """What turns int8 into uint8 or back, if it is added to a tensor and to its zero point."""
    return ENDS[target][0] - ENDS[source][0]


def shifted(x: Node, dtype: str) -> Node:
    return x if x.dtype == dtype else compute(lambda value: value + shift_between(x.dtype, dtype), x, dtype=dtype)


def integer_sums(like: Node, x: Node, x_zero: Node, w: Node, w_zero: np.ndarray) -> Node:
    """Of (x - x_zero) * (w - w_zero), in the geometry of the float layer `like`. Each may be int8 or uint8.

    `w_zero` is for each output channel. `x_zero` may be computed at run time, and for a dense layer vary by row.
    """
    known = small_value(x_zero) if x_zero.size == 1 else None
    symmetric = not (w_zero.astype(np.int32) + shift_between(w.dtype, "int8")).any()
    dtype = "int8" if symmetric and (x.dtype == "int8" or known is None) else "uint8"
    conv, shift = replace(like["conv"].bare, dtype=dtype, sums=True), shift_between(x.dtype, dtype)
    numbers = {
        "x_zero": 0 if known is None else int(known.item()) + shift,
        "w_zero": w_zero.astype(np.int32) + shift_between(w.dtype, dtype),
        # These only keep the values near 1, should the layer be run in floats.
        "x_scale": 2.0**-7,
        "w_scale": np.full(conv.out_channels, 2.0 ** -(7 + conv.depth.bit_length() // 2), np.float32),
    }
    y = layers.changed(like, conv, {"x": shifted(x, dtype), "w": shifted(w, dtype)}, dtype="int32", numbers=numbers)
    if known is not None:
        return y
    zero = binary("add", cast(x_zero, "int32"), shift)
    return compute(lambda total, x_zero, weights: total - x_zero * weights, y, zero, _weights_inside(y))


def fp8_sums(like: Node, x: Node, x_scale: float, w: Node, w_scale: np.ndarray) -> Node:
    """Of x * w, in fp32. The scales serve only if the layer is run in floats: its values are then the model's own."""
    conv = replace(like["conv"].bare, dtype=FP8, sums=True)
    numbers = {"x_zero": 0, "w_zero": np.zeros(conv.out_channels, np.int32), "x_scale": x_scale}
    numbers["w_scale"] = np.maximum(np.abs(w_scale.astype(np.float32)), _LEAST_SCALE)
    return layers.changed(like, conv, {"x": x, "w": w}, dtype="float32", numbers=numbers)


@operator()
def _by_position(table: Value, *, axis: int, size: int, cuts: Cuts) -> Value:
    """With each position's case along an axis, in place of the cases."""

    def element(index: Sequence[Index]) -> Scalar:
        at = index[axis] * cuts.scale
        ends = (at * -1 + cuts.start, cuts.head), (at - cuts.end, cuts.tail)
        head, tail = (clamp(beyond + (cuts.gap - 1), most * cuts.gap + 1) // cuts.gap for beyond, most in ends)
        return table[[*index[:axis], cuts.case(index[axis] % cuts.period, head, tail), *index[axis + 1 :]]]

    return Value((*table.shape[:axis], size, *table.shape[axis + 1 :]), table.dtype, element)


def _weights_inside(y: Node) -> Node:
    """For each of a layer's results, the sum of its weights that meet the image. It is ready to broadcast."""
    conv: Conv = y["conv"]
    shape = (*(border.cases for border in conv.borders), conv.out_channels)

    @functools.cache
    def read() -> np.ndarray:
        return weight_sums(conv, value_of(y.inputs[1]), y["numbers"]["w_zero"]).astype(np.int32).reshape(shape)

    table = Node(CONSTANT, (), {"read": read}, shape, "int32")
    if math.prod(shape) == conv.out_channels:
        return views.along(table, y["axis"], y.rank)
    for axis, border in enumerate(conv.borders):
        if border.cases > 1 and isinstance(border, Cuts):
            table = _by_position(table, axis=axis, size=conv.out_image[axis], cuts=border)
        elif border.cases > 1 and isinstance(border, Border):
            table = views.gather(table, constant(border.case_of_each, "int32"), axis=axis)
    return views.move_axis(views.unsqueeze(table, [0]), -1, y["axis"])
