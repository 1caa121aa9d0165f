"""Relax's operators on images, in any order of axes."""

from collections.abc import Callable
from typing import Any

from tvmtc.graph.ir import Node, Padding, Unreadable
from tvmtc.graph.ops import layers, reductions, resize, views
from tvmtc.graph.readers.relax.types import dtype_of, shape_of
from tvmtc.workload.conv import CHANNELS_FIRST, CHANNELS_LAST
from tvmtc.workload.expression import Scalar, apply, ratio

#: As TOPI has them.
_ROUNDINGS: dict[str, Callable[[Scalar], Scalar]] = {
    "round": lambda x: apply("rint", x),
    "round_prefer_floor": lambda x: apply("ceil", x - 0.5),
    "round_prefer_ceil": lambda x: apply("floor", x + 0.5),
    "floor": lambda x: apply("floor", x + 1e-5),
    "ceil": lambda x: apply("ceil", x - 1e-5),
}


def _letters(x: Node) -> str:
    return "DHW"[2 - x.rank :]


def _permuted(x: Node, layout: str, wanted: str) -> Node:
    if sorted(layout) != sorted(wanted):
        raise Unreadable("its layout is blocked")
    return x if layout == wanted else views.transpose(x, order=[layout.index(letter) for letter in wanted])


def _numbers(values: Any) -> tuple[int, ...]:
    return tuple(map(int, values))


def _padding(call: Any) -> Padding:
    pads = _numbers(call.attrs.padding)
    return tuple(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def convolution(call: Any, x: Node, w: Node) -> Node:
    settings, letters, transposed = call.attrs, _letters(x), call.op.name.endswith("transpose")
    first = settings.data_layout == f"NC{letters}"
    layout, groups = f"NC{letters}" if first else f"N{letters}C", int(settings.groups)
    x, w = _permuted(x, settings.data_layout, layout), _permuted(w, settings.kernel_layout, f"O{letters}I")
    geometry: dict[str, Any] = {"stride": _numbers(settings.strides), "dilation": _numbers(settings.dilation)}
    if transposed:  # its groups lie along the input channels
        outputs, *window, inputs = w.shape
        w = views.shuffle(w, (-1, groups, inputs // groups), (1, 0, 2), (groups * outputs, *window, -1))
        geometry |= {"transposed": True, "output_padding": _numbers(settings.output_padding)}
    geometry |= {"padding": _padding(call), "groups": groups}
    conv = layers.describe(x, w, CHANNELS_FIRST if first else CHANNELS_LAST, **geometry)
    return _permuted(layers.convolution(x, w, conv, dtype_of(call)), layout, settings.out_layout)


def _image(call: Any, x: Node) -> slice:
    """Where the image's axes are."""
    layout = call.attrs.layout
    if _letters(x) not in layout or getattr(call.attrs, "out_layout", layout) != layout or not layout.isalpha():
        raise Unreadable("its layout is blocked, or changes")
    return slice(first := layout.index(_letters(x)), first + x.rank - 2)


def pool(call: Any, x: Node) -> Node:
    settings, image = call.attrs, _image(call, x)
    sizes = map(_numbers, (settings.pool_size, settings.strides, settings.dilation))
    windows = reductions.windows(x.shape[image], *sizes, _padding(call), bool(settings.ceil_mode))  # type: ignore[call-arg, arg-type]
    function, counted = "maximum" if "max" in call.op.name else "mean", bool(settings.count_include_pad)
    return reductions.pool(x, function=function, first=image.start, windows=windows, counted=counted)


def adaptive_pool(call: Any, x: Node) -> Node:
    image, windows = _image(call, x), []
    for size, outputs in zip(x.shape[image], (shape_of(call) or ())[image], strict=True):
        if size % outputs:
            raise Unreadable(f"its {outputs} windows do not divide {size} pixels")
        windows.append(reductions.Window(size // outputs, size // outputs, 1, (0, 0), outputs))
    return reductions.pool(x, function="mean", first=image.start, windows=windows)


def resized(call: Any, x: Node, sizes: list[int]) -> Node:
    settings, convention = call.attrs, call.attrs.coordinate_transformation_mode
    if settings.method not in ("nearest_neighbor", "linear") or "float" not in x.dtype or x.dtype != dtype_of(call):
        raise Unreadable("only nearest and linear resizing of floats is supported")
    rounding, coordinates = settings.rounding_method or ("round" if convention == "align_corners" else "floor"), {}
    for axis, count in enumerate(sizes, _image(call, x).start):
        pixels, size = resize.PIXEL, x.shape[axis]
        centres = (pixels + 0.5) * ratio(size, count)
        ways = {
            "asymmetric": pixels * ratio(size, count),
            "align_corners": pixels * ratio(size - 1, max(count - 1, 1)),
            "half_pixel": centres - 0.5,
            "pytorch_half_pixel": (centres - 0.5) * (count > 1),
            "tf_half_pixel_for_nn": centres,
        }
        if convention not in ways:
            raise Unreadable(f"its coordinates are {convention!r:.40}")
        at = ways[convention] if settings.method == "linear" else _ROUNDINGS[rounding](ways[convention])
        coordinates[axis] = resize.Axis(count, at)
    return resize.resize(x, coordinates)
