"""ONNX's convolutions and matrix products, and its quantized operators."""

from collections.abc import Callable

from tvmtc.graph.ir import Node, Unreadable, constant
from tvmtc.graph.ops import composites, layers, sampling, views
from tvmtc.graph.ops.elementwise import binary, cast, compute, dequantize, quantize
from tvmtc.graph.readers.geometry import padded_by_size, same_padding, with_output
from tvmtc.graph.readers.onnx.call import Call, pairs
from tvmtc.graph.readers.onnx.file import DTYPES
from tvmtc.graph.readers.spelling import is_convolution
from tvmtc.workload.activation import activate
from tvmtc.workload.conv import CHANNELS_FIRST, CHANNELS_LAST
from tvmtc.workload.dtypes import FP8
from tvmtc.workload.expression import Scalar, clip

#: Each product, and where it has its second factor.
PRODUCTS = {"Gemm": 1, "MatMul": 1, "MatMulInteger": 1, "QLinearMatMul": 3, "FusedGemm": 1, "QGemm": 3}
PRODUCTS |= {"DynamicQuantizeMatMul": 1, "MatMulIntegerToFloat": 1}
#: What ONNX Runtime's optimizer fuses into a layer, with its parameters.
_FUSED: dict[str, Callable[..., Scalar]] = {
    **{code: composites.FUNCTIONS[code] for code in ("Relu", "Sigmoid", "Tanh")},
    "LeakyRelu": lambda x, alpha=0.01: activate("leaky_relu", x, alpha),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: clip(x * alpha + beta, 0, 1),
    "Clip": clip,
}


def kind_of(code: str, inputs: list[Node | None]) -> str:
    """Of a node that cannot be read: whether it is listed as a layer."""
    code = code.removeprefix("com.microsoft.")
    factors = inputs[:: PRODUCTS[code]][:2] if code in PRODUCTS else []
    return layers.CONV if is_convolution(code) else layers.DENSE * any(x and x.constant for x in factors)


def auto_pad(op: Call) -> str:
    if (mode := op.get("auto_pad") or "NOTSET") not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise Unreadable("its auto_pad is unknown")
    return str(mode)


def convolution(op: Call, x: Node, w: Node, bias: Node | None) -> Node:
    layers.require_fit(x.rank == w.rank > 2, x.shape, w.shape)
    groups, transposed, window = op.get("group", 1), op.code == "ConvTranspose", w.shape[2:]
    if tuple(op.get("kernel_shape", window)) != window:
        raise Unreadable("its kernel_shape is not that of its weights")
    if transposed:  # stored by input channel
        inputs, outputs = w.shape[0] // groups, w.shape[1]
        w = views.shuffle(w, (groups, inputs, outputs, -1), (0, 2, 1, 3), (groups * outputs, inputs, *window))
    layout, mode, ones = CHANNELS_LAST if op.get("channels_last") else CHANNELS_FIRST, auto_pad(op), [1] * len(window)
    image = x.shape[1:-1] if layout == CHANNELS_LAST else x.shape[2:]
    stride, dilation, wanted = op.get("strides", ones), op.get("dilations", ones), op.get("output_shape")
    padding = pairs(op.get("pads", [])) * (mode == "NOTSET" and not wanted)
    if mode.startswith("SAME") and not transposed:
        padding = same_padding(image, window, stride, dilation, extra_first=mode == "SAME_LOWER")
        x, padding = padded_by_size(x, 1 if layout == CHANNELS_LAST else 2, padding)
    geometry = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups, "transposed": transposed}
    w = views.move_axis(w, 1, -1)
    conv = layers.describe(x, w, layout, **geometry, output_padding=op.get("output_padding", ()))
    if transposed and (mode.startswith("SAME") or wanted):
        wanted = wanted or [size * step for size, step in zip(image, stride, strict=True)]
        conv = with_output(conv, tuple(wanted[-conv.rank :]), extra_first=mode != "SAME_UPPER")
    if op.code == "DeformConv":
        y = sampling.deformable(x, w, op[2], op.optional(4), conv, op.get("offset_group", 1))
    else:
        y = layers.convolution(x, w, conv)
    return binary("add", y, views.along(bias, y["axis"], y.rank)) if bias else y


def gemm(op: Call, a: Node, b: Node, c: Node | None) -> Node:
    y = layers.product(
        *(views.move_axis(x, -2, -1) if op.get(f"trans{name}") else x for name, x in (("A", a), ("B", b)))
    )
    alpha, beta = op.get("alpha", 1.0), op.get("beta", 1.0)
    y = y if alpha == 1 else binary("multiply", y, alpha)
    return binary("add", y, c if beta == 1 else binary("multiply", c, beta)) if c and beta else y


def fused(op: Call) -> Node:
    """FusedConv and FusedGemm."""
    y = (convolution if op.code.endswith("Conv") else gemm)(op, op[0], op[1], op.optional(2))
    y = binary("add", y, op[3]) if op.optional(3) else y
    if not (name := op.get("activation")):
        return y
    if name not in _FUSED:
        raise Unreadable(f"its activation is {name!r:.40}")
    given = [x for key in ("alpha", "beta") if (x := op.get(f"activation_{key}")) is not None]
    return compute(lambda x: _FUSED[name](x, *op.get("activation_params", given)), y)


def _numbers(op: Call, at: int, x: Node, axis: int, dtype: str) -> list[Node]:
    """A scale, and the zero point that follows it, ready to broadcast over x."""
    pair = op[at], op.optional(at + 1) or constant(0, dtype)
    if any(each.rank > 1 for each in pair):
        raise Unreadable("its scales vary along several axes")
    return [views.along(each, axis, x.rank or 1) for each in pair]


def real(op: Call, at: int, axis: int = 1) -> Node:
    """An operand that is followed by its scale and its zero point."""
    return dequantize(op[at], *_numbers(op, at + 1, op[at], axis, op[at].dtype))


def rounded(op: Call, y: Node, at: int, axis: int = 1, dtype: str = "") -> Node:
    """A result whose scale is that operand."""
    scale, zero = _numbers(op, at, y, axis, dtype or op[0].dtype)
    if "int" in zero.dtype or zero.dtype == FP8:
        return quantize(y, scale, zero)
    return cast(binary("divide", y, scale), zero.dtype)


def quantize_linear(op: Call) -> Node:
    dtype = DTYPES[op.get("output_dtype")] if op.get("output_dtype") else "uint8"
    if "int" in (op[2].dtype if op.optional(2) else dtype):
        op.ignore("saturate")  # it is for fp8
    return rounded(op, op[0], 1, op.get("axis", 1), dtype)


def _sums(op: Call, bias: Node | None) -> Node | None:
    """A quantized layer's bias, which is in the units of its sums."""
    return bias and dequantize(bias, views.shaped(binary("multiply", op[1], op[4]), -1), constant(0, "int32"))


def quantized_convolution(op: Call) -> Node:
    return rounded(op, convolution(op, real(op, 0), real(op, 3, 0), _sums(op, op.optional(8))), 6)


def quantized_gemm(op: Call) -> Node:
    bias = _sums(op, op.optional(6))
    bias = bias and binary("multiply", bias, op.get("alpha", 1.0))
    y = gemm(op, real(op, 0), real(op, 3, 1 - op.get("transB", 0)), bias)
    return rounded(op, y, 7) if op.optional(7) else y
