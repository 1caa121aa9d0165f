"""TFLite's convolutions and fully connected operators."""

import struct

import tflite

from tvmtc.graph.ir import Node, Unreadable
from tvmtc.graph.ops import layers, views
from tvmtc.graph.ops.elementwise import binary
from tvmtc.graph.readers.geometry import padded_by_size, same_padding, with_output
from tvmtc.graph.readers.spelling import is_convolution
from tvmtc.graph.readers.tflite.call import Call
from tvmtc.workload.conv import CHANNELS_LAST, Shape

_MEDIAPIPE_TRANSPOSED = "Convolution2DTransposeBias"
_SHAPE_FIRST = ("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")  # their operands are: output shape, weights, data, bias
CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D", _MEDIAPIPE_TRANSPOSED, *_SHAPE_FIRST)
#: The axes of the file's weights, in the order of `Conv.w_shape`. Other operators have that order.
_WEIGHT_ORDERS = {"DEPTHWISE_CONV_2D": (3, 1, 2, 0), "CONV_3D": (4, 0, 1, 2, 3), "CONV_3D_TRANSPOSE": (3, 0, 1, 2, 4)}


def kind_of(code: str) -> str:
    """What an operator is listed as, if it is a layer."""
    return layers.CONV if is_convolution(code) else layers.DENSE * (code == "FULLY_CONNECTED")


def stored_as(w: Node) -> str:
    """The type of weights in the file, behind any DEQUANTIZE."""
    return w.inputs[0].dtype if w.inputs and (w.source is None or w.source.code == "DEQUANTIZE") else w.dtype


def _dtype(x: Node, w: Node) -> str:
    return "float16" if x.dtype == "float32" and stored_as(w) == "float16" else x.dtype


def _biased(y: Node, bias: Node | None) -> Node:
    return binary("add", y, bias) if bias else y


def fully_connected(op: Call) -> Node:
    x, w = op[0], op[1]
    layers.require_fit(w.rank == 2 and x.size % w.shape[1] == 0, x.shape, w.shape)
    rows = x if op.get("KeepNumDims") else views.shaped(x, -1, w.shape[1])
    return _biased(layers.dense(rows, w, dtype=_dtype(x, w)), op.optional(2))


def convolution(op: Call) -> Node:
    first = 2 * (op.code in _SHAPE_FIRST)
    x, stored, axes = op[first], op[1], "DHW" if "3D" in op.code else "HW"
    layers.require_fit(x.rank == stored.rank == len(axes) + 2, x.shape, stored.shape)
    w = views.transpose(stored, order=_WEIGHT_ORDERS[op.code]) if op.code in _WEIGHT_ORDERS else stored
    same, stride, dilation = _steps(op, axes)
    image, transposed = x.shape[1:-1], op.code in (_MEDIAPIPE_TRANSPOSED, *_SHAPE_FIRST)
    padding = same_padding(image, w.shape[1:-1], stride, dilation) if same and not transposed else ()
    x, padding = padded_by_size(x, 1, padding)
    geometry = {"stride": stride, "dilation": dilation, "padding": padding, "transposed": transposed}
    conv = layers.describe(x, w, CHANNELS_LAST, dtype=_dtype(x, stored), **geometry)
    if first:
        out_image, reach = tuple(op.numbers(0)[1:-1]), (1,) * conv.rank if same else conv.span
        if tuple((size - span) // step + 1 for size, span, step in zip(out_image, reach, stride, strict=True)) != image:
            raise Unreadable("the output shape that the file fixes does not fit its input")
        conv = with_output(conv, out_image)
    elif transposed and same:
        conv = with_output(conv, tuple(size * step for size, step in zip(image, stride, strict=True)))
    return _biased(layers.convolution(x, w, conv), op.optional(3 if first else 2))


def _steps(op: Call, axes: str) -> tuple[bool, Shape, Shape]:
    """Whether the padding is SAME, the stride and the dilation."""
    if op.code == _MEDIAPIPE_TRANSPOSED:
        padding, across, down = struct.unpack_from("<3i", op.file.custom_options)
        return padding == 1, (down, across), (1, 1)  # the C API's enum, in which SAME is 1
    stride = tuple(op.get(f"Stride{axis}") for axis in axes)
    dilation = tuple(op.get(f"Dilation{axis}Factor", 1) for axis in axes)
    return op.get("Padding") == tflite.Padding.SAME, stride, dilation
