"""ONNX's operators on channels-first images."""

import functools
import math

from tvmtc.graph.ir import Node, constant
from tvmtc.graph.ops import composites, reductions, sampling, views
from tvmtc.graph.ops.elementwise import cast, compute
from tvmtc.graph.ops.indexing import gather_elements, scatter_elements
from tvmtc.graph.readers.geometry import same_padding
from tvmtc.graph.readers.onnx.call import Call, pairs
from tvmtc.graph.readers.onnx.layers import auto_pad
from tvmtc.graph.readers.spelling import listed
from tvmtc.workload.extent import larger, most


def _windows(op: Call, x: Node) -> tuple[Node, int, list[reductions.Window]]:
    """x without any pixels that they skip, its first axis of pixels, and the windows."""
    taps, mode, first = op.get("kernel_shape"), auto_pad(op), 1 if op.get("channels_last") else 2
    image, ceil = x.shape[first:][: x.rank - 2], bool(op.get("ceil_mode"))
    stride, dilation = (op.get(name, [1] * len(taps)) for name in ("strides", "dilations"))
    padding = pairs(op.get("pads", [])) * (mode == "NOTSET") or ((0, 0),) * len(taps)
    if mode.startswith("SAME"):
        for axis, (size, count, step, gap) in enumerate(zip(image, taps, stride, dilation, strict=True), first):
            x = _centred(x, axis, (size - 1) % step - (count - 1) * gap, op.code == "MaxPool", mode)
        image = x.shape[first:][: x.rank - 2]
        padding, ceil = same_padding(image, taps, stride, dilation, extra_first=mode == "SAME_LOWER"), False
    return x, first, reductions.windows(image, taps, stride, dilation, padding, ceil)


def pool(op: Call, x: Node) -> Node:
    x, first, windows = _windows(op, x)
    pooled = functools.partial(reductions.pool, first=first, windows=windows)
    if op.code == "LpPool":
        return composites.norm(x, op.get("p", 2), functools.partial(pooled, function="add"))
    return pooled(x, function="maximum" if op.code == "MaxPool" else "mean", counted=bool(op.get("count_include_pad")))


def max_pool(op: Call) -> list[Node]:
    """The second output has the offset in x of each maximum."""
    x, by_columns = op[0], op.get("storage_order")
    if not op.wants(1):
        return [pool(op, x)]
    (cropped, _, windows), image = _windows(op, x), x.shape[2:]
    taps = reductions.patches(cropped, windows, constant(reductions.identity("maximum", x.dtype), x.dtype))
    best = reductions.extreme_at(taps, function="maximum", axis=-1)
    pixels = views.shaped(views.counting(math.prod(image)), 1, 1, *image[:: -1 if by_columns else 1])
    pixels = views.transpose(pixels, order=[0, 1, *range(x.rank - 1, 1, -1)]) if by_columns else pixels
    places = reductions.patches(_windows(op, pixels)[0], windows, constant(0, "int32"))
    places = gather_elements(views.broadcast(places, shape=taps.shape), best, axis=-1)
    planes = views.shaped(views.counting(math.prod(x.shape[:2])), *x.shape[:2], *[1] * len(image))
    offsets = compute(
        lambda at, plane: at + plane * math.prod(image), views.squeeze(places, [-1]), planes, dtype="int64"
    )
    return [pool(op, x), offsets]


def max_unpool(op: Call) -> Node:
    x, taps = op[0], op.get("kernel_shape")
    axes = zip(
        x.shape[2:], taps, op.get("strides", [1] * len(taps)), pairs(op.get("pads", [0, 0] * len(taps))), strict=True
    )
    image = [(size - 1) * step + count - sum(padding) for size, count, step, padding in axes]
    shape = op.numbers(2, "output_shape", [*x.shape[:2], *image])
    zeros = views.broadcast(constant(0, x.dtype), shape=[math.prod(shape)])
    return views.shaped(scatter_elements(zeros, views.shaped(op[1], -1), views.shaped(x, -1), 0), *shape)


def columns_to_image(op: Call) -> Node:
    image, taps = tuple(listed(op[1])), tuple(listed(op[2]))
    stride, dilation = (op.get(name, [1] * len(taps)) for name in ("strides", "dilations"))
    windows = reductions.windows(image, taps, stride, dilation, pairs(op.get("pads", [0, 0] * len(taps))))
    x = views.shaped(op[0], op[0].shape[0], -1, *taps, *(w.outputs for w in windows))
    return reductions.overlap_add(x, windows=windows, image=image)


def grid_sample(op: Call) -> Node:
    mode, padding = op.get("mode", "linear").removeprefix("bi"), op.get("padding_mode", "zeros")
    return sampling.grid_sample(op[0], op[1], mode=mode, padding=padding, align_corners=bool(op.get("align_corners")))


def roi_align(op: Call) -> Node:
    convention = op.get("coordinate_transformation_mode", "half_pixel" if op.version >= 16 else "output_half_pixel")
    return sampling.roi_align(
        op[0],
        op[1],
        op[2],
        bins=(op.get("output_height", 1), op.get("output_width", 1)),
        scale=op.get("spatial_scale", 1.0),
        samples=max(op.get("sampling_ratio", 0), 0),
        aligned={"half_pixel": True, "output_half_pixel": False}[convention],
        function={"avg": "mean", "max": "maximum"}[op.get("mode", "avg")],
    )


def roi_pool(op: Call) -> Node:
    images, boxes = views.split(op[1], 1, [1, 4])
    images = cast(views.squeeze(images, [1]), "int32")
    return sampling.roi_pool(op[0], boxes, images, bins=op.get("pooled_shape"), scale=op.get("spatial_scale", 1.0))


def _centred(x: Node, axis: int, spare: int, maximum: bool, mode: str) -> Node:
    """Windows below their stride may leave pixels to spare, and SAME then skips half of those at the front.

    Only ONNX's reference evaluator runs such a MaxPool, and only ONNX Runtime such an AveragePool. Each rounds its way.
    """
    skipped = (spare + (1 if maximum else 0 if mode == "SAME_UPPER" else -1)) // 2
    return views.sliced(x, slices={axis: slice(larger(skipped, 0), None)}) if most(skipped) > 0 else x


def global_pool(op: Call, x: Node) -> Node:
    first = 1 if op.get("channels_last") else 2
    pooled = functools.partial(reductions.reduce, axes=range(first, first + x.rank - 2))
    if op.code == "GlobalLpPool":
        return composites.norm(x, op.get("p", 2), functools.partial(pooled, function="add"))
    return pooled(x, function="maximum" if "Max" in op.code else "mean")


def depth_and_space(op: Call) -> Node:
    x, block, mode = op[0], op.get("blocksize"), op.get("mode", "DCR")
    batch, channels, height, width = x.shape
    if op.code == "SpaceToDepth":
        order = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode]
        height, width = height // block, width // block
        return views.shuffle(x, (batch, channels, height, block, width, block), order, (batch, -1, height, width))
    split, order = {"DCR": ((block, block, -1), (0, 3, 4, 1, 5, 2)), "CRD": ((-1, block, block), (0, 1, 4, 2, 5, 3))}[
        mode
    ]
    return views.shuffle(x, (batch, *split, height, width), order, (batch, -1, height * block, width * block))
