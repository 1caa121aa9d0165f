"""Convolutions and fully connected layers: the nodes that have a `Conv`, and that templates take."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tvmtc.graph.ir import CHEAP, Graph, Node, Unreadable, ancestors, operator
from tvmtc.graph.ops import views
from tvmtc.graph.ops.reductions import matmul, over
from tvmtc.graph.ops.views import replaced
from tvmtc.graph.value import Value
from tvmtc.workload.arrays import whole_steps
from tvmtc.workload.conv import CHANNELS_FIRST, CHANNELS_LAST, RESIDUAL, SUM, Conv, Shape, by
from tvmtc.workload.expression import Scalar, where
from tvmtc.workload.extent import Varies, varies
from tvmtc.workload.index import Index, confine, fixed, inside, substitute
from tvmtc.workload.reference import convolve

CONV, DENSE = "conv", "dense"
LAID_OUT = ("x", "shortcut", "residual")  # the operands that have a channel axis


def operand_names(conv: Conv) -> list[str]:
    more = [name for name in ("shortcut", "residual") if getattr(conv, name)]
    return ["x", "w", *["bias"] * conv.bias, *(conv.prologue.tensors if conv.prologue else ()), *more]


def channels_last(conv: Conv, axis: int, arrays: Sequence[np.ndarray]) -> tuple[Conv, dict[str, np.ndarray]]:
    """A layer's operands, and perhaps its result after them, as `Conv.tensors` has them when it is channels-last."""
    conv, named = replace(conv, layout=CHANNELS_LAST), dict(zip([*operand_names(conv), "y"], arrays, strict=False))
    moved = named.keys() & {*LAID_OUT, "y"}
    return conv, named | {name: np.moveaxis(named[name], axis, -1).reshape(conv.tensors[name]) for name in moved}


def _in_numpy(*arrays: np.ndarray, conv: Conv, kind: str, axis: int, **more: Any) -> np.ndarray:
    last, named = channels_last(conv, axis, arrays)
    y = convolve(last, {**more.get("numbers", {}), **named}, "float64" if conv.quantized else arrays[0].dtype.name)
    y = y if kind == CONV else y.reshape(*np.delete(arrays[0].shape, axis), -1)
    return np.moveaxis(whole_steps(y, conv.types["y"]) if conv.quantized else y, -1, axis)


@operator(CHEAP, numpy=_in_numpy)
def layer(*operands: Value, conv: Conv, kind: str, axis: int, dtype: str, **_: Any) -> Value:
    """The operands are those of `operand_names`. All but the weights and the bias have their channels on `axis`.

    The other axes of a dense layer's x are its rows. Further attributes: the `name` that users know it by; the scales
    and zero points of a quantized one, in `numbers`; and, once it is chosen, its kernel's `variant`.
    The formula serves a float layer that no kernel takes.
    """
    named = dict(zip(operand_names(conv), operands, strict=True))
    x, w = named["x"], named["w"]
    axis %= x.rank
    shape = replaced(x.shape, axis) if kind == DENSE else [conv.batch, *conv.y_image]
    shape.insert(axis, conv.y_channels)

    def element(index: Sequence[Index]) -> Scalar:
        channel, outer = index[axis], replaced(index, axis)

        def term(point: Sequence[Index]) -> Scalar:
            *tap, depth = point
            places, present = _sources(conv, outer, tap) if kind == CONV else (list(outer), [])
            places.insert(axis, channel // conv.group_out * conv.group_in + depth)
            product = x[places] * w[[channel, *tap, depth]]
            for condition in present:
                product = where(condition, product, 0)
            return product

        total = over("add", (*conv.window, conv.group_in), term)
        total = total + named["bias"][[channel]] if conv.bias else total
        return substitute(conv.epilogue, {SUM: total, RESIDUAL: conv.residual and named["residual"][index]})  # type: ignore[no-any-return]

    return Value(shape, dtype, element)


def _sources(conv: Conv, outer: Sequence[Index], tap: Sequence[Index]) -> tuple[list[Index], list[Scalar]]:
    """The sample and the pixel of x that a tap joins with those of y, and the conditions for that pixel to exist."""
    places, present = [outer[0]], []
    for axis, (at, step, size) in enumerate(zip(outer[1:], conv.stride, conv.image, strict=True)):
        shift = tap[axis] * conv.dilation[axis] - conv.padding[axis][0]
        source = (at - shift) // step if conv.transposed else at * step + shift
        present += [inside(source, size), inside((at - shift) % step if conv.transposed else fixed(0), 1)]
        places.append(confine(source, size))
    return places, present


def operands_of(node: Node) -> dict[str, Node]:
    return dict(zip(operand_names(node["conv"]), node.inputs, strict=True))


def before_layers(graph: Graph) -> set[Node]:
    """The nodes whose values reach some layer."""
    return set(ancestors(x for node in graph.nodes if node.op is layer for x in node.inputs))


def changed(node: Node, conv: Conv, operands: Mapping[str, Node | None], **attributes: Any) -> Node:
    """A layer with another Conv, and with some other operands and attributes."""
    given: dict[str, Any] = {**operands_of(node), **operands}
    made = layer(*map(given.get, operand_names(conv)), **{**node.attributes, **attributes, "conv": conv})  # type: ignore[arg-type]
    made.source = node.source
    return made


def is_per_channel(x: Node, node: Node, axis: int) -> bool:
    """Whether x, beside a node with its channels on `axis`, has one number or one for each channel."""
    return x.size == (1, 1, *x.shape)[max(axis % node.rank - node.rank, -1 - x.rank)]


def require_fit(fits: bool, x: Shape, w: Shape) -> None:
    if not fits:
        raise Unreadable(f"its {by(w)} weights do not fit its {by(x)} input")


def _require_fixed(*sizes: int) -> None:
    if varies(*sizes):
        raise Varies("how many weights it needs")


def describe(x: Node, w: Node, layout: str, **geometry: Any) -> Conv:
    """The bare convolution of x with weights whose axes are in the order of `Conv.w_shape`."""
    require_fit(x.rank == w.rank > 2, x.shape, w.shape)
    batch, *image = replaced(x.shape, axis := 1 if layout == CHANNELS_FIRST else x.rank - 1)
    _require_fixed(x.shape[axis], *w.shape)
    groups, rest = divmod(x.shape[axis], w.shape[-1])
    require_fit(rest == 0 and geometry.setdefault("groups", groups) == groups, x.shape, w.shape)
    sizes = {"in_channels": x.shape[axis], "out_channels": w.shape[0], "image": image, "window": w.shape[1:-1]}
    return Conv(batch=batch, layout=layout, **{"dtype": x.dtype, **sizes, **geometry})


def convolution(x: Node, w: Node, conv: Conv, dtype: str | None = None) -> Node:
    """`conv` is what `describe` gave, perhaps padded since."""
    if "float" not in x.dtype or "float" not in w.dtype:
        raise Unreadable(f"it multiplies {x.dtype} by {w.dtype}, with no scales")
    return layer(x, w, conv=conv, kind=CONV, axis=1 if conv.layout == CHANNELS_FIRST else -1, dtype=dtype or x.dtype)


def dense(x: Node, w: Node, axis: int = -1, dtype: str | None = None) -> Node:
    """w is (outputs, inputs), and x has its inputs on `axis`. `dtype` is that of the layer, if not x's."""
    outputs, inputs = w.shape
    _require_fixed(x.shape[axis], *w.shape)
    require_fit(x.shape[axis] == inputs, x.shape, w.shape)
    rows, sizes = math.prod(replaced(x.shape, axis % x.rank)), {"in_channels": inputs, "out_channels": outputs}
    conv = Conv(batch=rows, image=(1, 1), window=(1, 1), dtype=dtype or x.dtype, **sizes)  # type: ignore[arg-type]
    return layer(x, views.shaped(w, *conv.w_shape), conv=conv, kind=DENSE, axis=axis, dtype=x.dtype)


def product(a: Node, b: Node) -> Node:
    """NumPy's matmul. With one constant matrix of floats it is a dense layer; a product of two activations is none."""
    floats = "float" in a.dtype and "float" in b.dtype
    if b.rank == 1:
        return views.squeeze(product(a, views.unsqueeze(b, [1])), [-1])
    if floats and b.constant and math.prod(b.shape[:-2]) == 1:
        y = dense(a, views.move_axis(views.shaped(b, *b.shape[-2:]), 0, 1))
        return views.unsqueeze(y, range(b.rank - max(a.rank, 2))) if b.rank > max(a.rank, 2) else y
    if a.rank == 1:
        return views.squeeze(product(views.unsqueeze(a, [0]), b), [-2])
    if floats and a.constant and math.prod(a.shape[:-2]) == 1:
        y = dense(b, views.shaped(a, *a.shape[-2:]), -2)
        return views.unsqueeze(y, range(a.rank - b.rank)) if a.rank > b.rank else y
    return matmul(a, b)
