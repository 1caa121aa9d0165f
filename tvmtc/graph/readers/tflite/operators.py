"""TFLite's operators, spelt in ours. A result in floats is quantized afterwards, if its tensor is."""

import math
from collections.abc import Callable

import numpy as np
import tflite

from tvmtc.graph.ir import Node, Padding, Unreadable, constant
from tvmtc.graph.ops import composites, reductions, resize, spacing, views
from tvmtc.graph.ops.composites import FUNCTIONS, activated, function_of, reduced
from tvmtc.graph.ops.elementwise import binary, broadcast_shape, cast, compute
from tvmtc.graph.ops.sizes import AT_RUN_TIME, Size, leading, sizes_in, with_sizes
from tvmtc.graph.readers.geometry import same_padding
from tvmtc.graph.readers.spelling import by_code
from tvmtc.graph.readers.tflite import detection, indexing, layers, recurrent, unpooling
from tvmtc.graph.readers.tflite.call import Call
from tvmtc.workload import expression
from tvmtc.workload.expression import Scalar, apply, clip, ratio, where

Spelling = Callable[[Call], Node | list[Node]]
_REDUCTIONS = {"MEAN": "mean", "SUM": "add", "REDUCE_PROD": "multiply"}
_REDUCTIONS |= {"REDUCE_MAX": "maximum", "REDUCE_ANY": "maximum", "REDUCE_MIN": "minimum", "REDUCE_ALL": "minimum"}


def _pairs(op: Call, index: int) -> Padding:
    numbers = op.numbers(index)
    return tuple(zip(numbers[::2], numbers[1::2], strict=True))


def _result_type(op: Call) -> str:
    return op.file.outputs[0].dtype


def _pool(op: Call) -> Node:
    x, taps = op[0], (op.get("FilterHeight"), op.get("FilterWidth"))
    stride, image = (op.get("StrideH"), op.get("StrideW")), x.shape[1:3]
    padding = same_padding(image, taps, stride, (1, 1)) if op.get("Padding") == tflite.Padding.SAME else ((0, 0),) * 2
    where = {"first": 1, "windows": reductions.windows(image, taps, stride, (1, 1), padding)}
    if op.code == "L2_POOL_2D":
        return compute(lambda v: apply("sqrt", v), reductions.pool(binary("multiply", x, x), function="mean", **where))
    return reductions.pool(x, function="maximum" if op.code == "MAX_POOL_2D" else "mean", **where)


def _extreme_at(op: Call) -> Node:
    (axis,), function = op.numbers(1), "maximum" if op.code == "ARG_MAX" else "minimum"
    return views.squeeze(cast(reductions.extreme_at(op.raw(0), function=function, axis=axis), _result_type(op)), [axis])


def _softmax(op: Call) -> Node:
    beta = op.get("Beta", 1.0)
    x = op[0] if beta == 1 else binary("multiply", op[0], beta)
    return reductions.softmax(x, axes=[-1], logarithm=op.code == "LOG_SOFTMAX")


def _normalize(op: Call) -> Node:
    squares = reduced("add", compute(lambda v: v * v, x := op[0]), [-1], True)
    return compute(lambda v, total: v / apply("maximum", apply("sqrt", total), 1e-6), x, squares)


def _local_response(op: Call) -> Node:
    size = 2 * op.get("Radius") + 1  # its alpha is for the sum, and not for the mean
    return composites.local_response_norm(op[0], -1, size, op.get("Bias"), op.get("Alpha") * size, op.get("Beta"))


def _fake_quantize(op: Call) -> Node:
    """The range is moved until zero is one of its levels."""
    least, levels = np.float32(op.get("Min")), 2 ** min(op.get("NumBits"), 16) - 1
    step = float((np.float32(op.get("Max")) - least) / np.float32(levels))
    zero = min(max(math.floor(-least / step + 0.5), 0), levels)
    return compute(lambda x: (apply("floor", clip(x / step + zero, 0, levels) + 0.5) - zero) * step, op[0])


def _angle(y: Scalar, x: Scalar) -> Scalar:
    turn = where(apply("less", x, 0), where(apply("less", y, 0), -math.pi, math.pi), 0.0)
    return where(apply("equal", y, 0), turn, apply("atan", y / x) + turn)


def _select(op: Call) -> Node:
    """In the first version, a vector picks whole rows."""
    condition, a, b = op.all
    return composites.select(
        views.along(condition, 0, a.rank) if op.code == "SELECT" and condition.rank == 1 else condition, a, b
    )


def _shape(op: Call) -> Node:
    return cast(op.lengths.shape_of(op.raw(0)), _result_type(op))


def _range(op: Call) -> Node:
    start, limit, step = (cast(views.shaped(x), "float64") for x in op.all)
    (size,) = sizes_in(compute(lambda a, b, k: apply("ceil", (b - a) / k), start, limit, step, dtype="int64"))
    return with_sizes(compute(lambda a, k, at: a + k * at, op[0], op[2], views.counting(size.most)), [size])


def _spread(x: Node, sizes: list[Size]) -> Node:
    return with_sizes(views.broadcast(x, shape=[size.most for size in sizes]), sizes)


def _pad(op: Call) -> Node:
    filler = op.optional(2) or constant(0, op[0].dtype)
    return views.pad(op[0], views.shaped(filler), padding=_pairs(op, 1))


def _mirror_pad(op: Call) -> Node:
    mode = {tflite.MirrorPadMode.REFLECT: "reflect", tflite.MirrorPadMode.SYMMETRIC: "symmetric"}[op.get("Mode", 0)]
    return views.extend(op.raw(0), padding=_pairs(op, 1), mode=mode)


def _resize(op: Call) -> Node:
    """Coordinates are worked out in fp32, in LiteRT's order."""
    nearest, corners, centres = op.code != "RESIZE_BILINEAR", op.get("AlignCorners"), op.get("HalfPixelCenters")
    x, coordinates = op.raw(0) if nearest else op[0], {}
    if not nearest and ((corners and centres) or "float" not in x.dtype):
        raise Unreadable("it interpolates integers, or both aligns corners and shifts to centres")
    for axis, count in zip((1, 2), op.numbers(1), strict=True):
        less = bool(corners and count > 1)
        at = (resize.PIXEL + 0.5 * bool(centres)) * ratio(x.shape[axis] - less, count - less)
        whole = apply("floor", expression.cast(at, "float64") + 0.5 if corners else at)
        coordinates[axis] = resize.Axis(count, whole if nearest else at - 0.5 * bool(centres))
    return resize.resize(x, coordinates)


def _slice(op: Call) -> Node:
    x, sizes = op.raw(0), op.sizes(2)
    spans = enumerate(zip(op.numbers(1), sizes, strict=True))
    y = views.sliced(x, slices={at: slice(start, None if n.most == -1 else start + n.most) for at, (start, n) in spans})
    return with_sizes(y, sizes)


def _strided_slice(op: Call) -> Node:
    """An end that depends on the data counts from the front."""
    x, bounds = op.raw(0), list(zip(op.numbers(1), op.sizes(2), op.numbers(3), strict=True))
    masks = {name: op.get(f"{name}Mask", 0) for name in ("Begin", "End", "Ellipsis", "NewAxis", "ShrinkAxis")}
    offset, axis, slices, gone = op.get("Offset"), 0, {}, list[int]()
    for at, (begin, (end, length), step) in enumerate(bounds):
        marked = {name for name, mask in masks.items() if mask >> at & 1}
        if "Ellipsis" in marked:
            axis = x.rank - sum(not masks["NewAxis"] >> later & 1 for later in range(at + 1, len(bounds)))
            continue
        if "NewAxis" in marked:
            x = views.unsqueeze(x, [axis])
        elif "ShrinkAxis" in marked:
            begin *= "Begin" not in marked
            slices[axis], gone = slice(begin, begin + 1 or None), [*gone, axis]
        elif length and "End" not in marked:
            if step < 0 or offset:
                raise Unreadable(AT_RUN_TIME)
            x, slices[axis] = leading(x, length, axis), slice(None if "Begin" in marked else begin, None, step)
        else:
            slices[axis] = slice(
                None if "Begin" in marked else begin, None if "End" in marked else end + begin * bool(offset), step
            )
        axis += 1
    return views.squeeze(views.sliced(x, slices=slices), gone)


def _split(op: Call) -> list[Node]:
    x, (axis,), count = op.raw(1), op.numbers(0), len(op.file.outputs)
    return views.split(x, axis, [x.shape[axis] // count] * count)


def _split_unevenly(op: Call) -> list[Node]:
    x, sizes, (axis,) = op.raw(0), op.numbers(1), op.numbers(2)
    return views.split(x, axis, [x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes])


def _unpack(op: Call) -> list[Node]:
    axis = op.get("Axis", 0)
    return [views.squeeze(part, [axis]) for part in views.split(op.raw(0), axis, [1] * len(op.file.outputs))]


def _pack(op: Call) -> Node:
    axis = op.get("Axis", 0)
    return views.concatenate([views.unsqueeze(x, [axis]) for x in op.all], axis)


def _reshape(op: Call) -> Node:
    given = op.get("NewShape", [])
    if not (op.optional(1) and op[1].rank == 1):
        return views.shaped(op.raw(0), *given * (given != [0]))
    return views.shaped(op.raw(0), *(-1 if size.length else size.most for size in op.sizes(1)))


def _squeeze(op: Call) -> Node:
    x = op.raw(0)
    return views.squeeze(x, op.get("SqueezeDims") or [at for at, size in enumerate(x.shape) if size == 1])


def _depth_and_space(op: Call) -> Node:
    x, block = op.raw(0), op.get("BlockSize")
    batch, height, width, _ = x.shape
    if op.code == "DEPTH_TO_SPACE":
        split, image = (height, width, block, block), (height * block, width * block)
    else:
        split, image = (height // block, block, width // block, block), (height // block, width // block)
    return views.shuffle(x, (batch, *split, -1), (0, 1, 3, 2, 4, 5), (batch, *image, -1))


def _space_to_batch(op: Call) -> Node:
    return spacing.space_to_batch(op[0], constant(0, op[0].dtype), blocks=tuple(op.numbers(1)), padding=_pairs(op, 2))


def _matmul(op: Call) -> Node:
    sides = zip(op.all, (op.get("AdjX"), op.get("AdjY")), strict=True)
    return reductions.matmul(*(views.move_axis(x, -1, -2) if adjoint else x for x, adjoint in sides))


_SPELLINGS: dict[str, Spelling] = {
    " ".join(filter(str.isupper, FUNCTIONS)): lambda op: function_of(op.code, op.all),
    " ".join(layers.CONVOLUTIONS): layers.convolution,
    "FULLY_CONNECTED": layers.fully_connected,
    "BATCH_MATMUL": _matmul,
    "DEQUANTIZE QUANTIZE": lambda op: (
        compute(lambda x: x, op[0], dtype="float32") if op[0].dtype != "float32" else op[0]
    ),
    "DENSIFY": lambda op: op.raw(0),
    "CAST": lambda op: cast(op.raw(0), _result_type(op)),
    "SHAPE": _shape,
    "RANK": lambda op: constant(op.raw(0).rank, "int32"),
    "RANGE": _range,
    "BROADCAST_ARGS": lambda op: constant(broadcast_shape(op.numbers(0), op.numbers(1)), _result_type(op)),
    "FILL": lambda op: _spread(op.raw(1), op.sizes(0)),
    "ZEROS_LIKE": lambda op: views.broadcast(constant(0, _result_type(op)), shape=op.raw(0).shape),
    "SELECT SELECT_V2": _select,
    "ATAN2": lambda op: compute(_angle, op[0], op[1]),
    "BITWISE_XOR": lambda op: binary("bitwise_xor", op[0], op[1]),
    "RIGHT_SHIFT": lambda op: function_of("FLOOR_DIV", [op[0], function_of("POW", [constant(2, op[0].dtype), op[1]])]),
    "FAKE_QUANT": _fake_quantize,
    "LOCAL_RESPONSE_NORMALIZATION": _local_response,
    "NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5": detection.suppression,
    "MaxPoolingWithArgmax2D": unpooling.pool,
    "MaxUnpooling2D": unpooling.unpool,
    "TFLite_Detection_PostProcess": detection.post_process,
    "UNIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_LSTM": recurrent.lstm,
    "UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_RNN": recurrent.plain,
    "ELU": lambda op: compute(composites.elu, op[0]),
    "GELU": lambda op: activated("gelu_tanh" if op.get("Approximate") else "gelu", op[0]),
    "LEAKY_RELU": lambda op: activated("leaky_relu", op[0], op.get("Alpha", 0.0)),
    "RELU_0_TO_1": lambda op: compute(lambda x: clip(x, 0, 1), op[0]),
    "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D": _pool,
    " ".join(_REDUCTIONS): lambda op: reduced(_REDUCTIONS[op.code], op[0], op.numbers(1), op.get("KeepDims")),
    "ARG_MAX ARG_MIN": _extreme_at,
    "SOFTMAX LOG_SOFTMAX": _softmax,
    "L2_NORMALIZATION": _normalize,
    "PAD PADV2": _pad,
    "MIRROR_PAD": _mirror_pad,
    "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": _resize,
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "SPLIT": _split,
    "SPLIT_V": _split_unevenly,
    "UNPACK": _unpack,
    "PACK": _pack,
    "CONCATENATION": lambda op: views.concatenate(op.all, op.get("Axis", 0)),
    "RESHAPE": _reshape,
    "SQUEEZE": _squeeze,
    "EXPAND_DIMS": lambda op: views.unsqueeze(op.raw(0), op.numbers(1)),
    "TRANSPOSE": lambda op: views.transpose(op.raw(0), order=op.numbers(1)),
    "BROADCAST_TO": lambda op: _spread(op.raw(0), op.sizes(1)),
    "TILE": lambda op: views.tile(op.raw(0), times=op.numbers(1)),
    "DEPTH_TO_SPACE SPACE_TO_DEPTH": _depth_and_space,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "BATCH_TO_SPACE_ND": lambda op: spacing.batch_to_space(op.raw(0), blocks=tuple(op.numbers(1)), crops=_pairs(op, 2)),
}
SPELLINGS = by_code(_SPELLINGS | indexing.SPELLINGS)
