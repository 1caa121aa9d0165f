"""ATen's operators, spelt in ours. Each takes its `Result`, and then every argument of its schema, in order.

A key is an operator's name, with an overload where those differ. The reader casts each result to its type.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tvmtc.graph.ir import Node, Unreadable, constant
from tvmtc.graph.ops import composites, layers, reductions, views
from tvmtc.graph.ops.composites import FUNCTIONS, activated, reduced, scaled, standardized
from tvmtc.graph.ops.elementwise import binary, cast, compute
from tvmtc.graph.readers.fx import images
from tvmtc.graph.readers.fx.tensors import Result
from tvmtc.graph.readers.spelling import by_code
from tvmtc.workload import expression
from tvmtc.workload.expression import COMPUTED_IN, Scalar, apply, clip, number, where
from tvmtc.workload.extent import varies

Operand = Node | float
#: The element-wise functions that other formats have too, by their keys in FUNCTIONS.
_SHARED = {
    **{name: name.title() for name in ("abs", "exp", "log", "sqrt", "sin", "cos", "erf", "floor", "ceil", "neg")},
    **{name: name.title() for name in ("pow", "sign", "reciprocal", "relu", "sigmoid", "tanh", "mish")},
    **{"maximum": "Max", "minimum": "Min", "rsqrt": "RSQRT", "round.default": "Round", "isnan": "IsNaN"},
    **{"eq": "Equal", "ne": "NOT_EQUAL", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"},
    **{"silu": "relax.nn.silu", "hardswish": "HardSwish", "relu6": "RELU6", "_prelu_kernel": "PRelu"},
    **{"logical_not": "Not", "remainder": "FLOOR_MOD", "floor_divide": "FLOOR_DIV"},
}


def _elementwise(function: Callable[..., Scalar], y: Result, *operands: Operand) -> Node:
    """Numbers become constants, and integers become floats where the result is one."""
    types = [COMPUTED_IN[each.dtype] for each in (y, *operands) if isinstance(each, Node | Result)]
    types += ["float32" if isinstance(x, float) else "int32" for x in operands if not isinstance(x, Node | bool)]
    common = COMPUTED_IN[y.dtype] if "float" in y.dtype else max(types, key=expression.ARITHMETIC.index)
    nodes = [x if isinstance(x, Node) else constant(x, common) for x in operands]
    return compute(lambda *values: function(*(expression.cast(x, common) for x in values)), *nodes, dtype=y.dtype)


def _sum(function: str, y: Result, a: Node, b: Operand, alpha: float) -> Node:
    b = b if alpha == 1 else _elementwise(FUNCTIONS["Mul"], y, b, alpha)
    return _elementwise(partial(apply, function), y, a, b)


def _multiply(y: Result, a: Node, b: Operand) -> Node:
    return a if b == 1 else _elementwise(FUNCTIONS["Mul"], y, a, b)


def _divide(y: Result, a: Node, b: Operand, rounding: str | None = None) -> Node:
    if b == 1 and not rounding:
        return a
    if rounding == "trunc" and "float" in y.dtype:
        raise Unreadable("it truncates a quotient of floats")
    return _elementwise(FUNCTIONS["FLOOR_DIV" if rounding == "floor" else "Div"], y, a, b)


def _logical(function: str, y: Result, a: Node, b: Node) -> Node:
    if y.dtype != "bool":
        raise Unreadable("it works on the bits of integers")
    return _elementwise(FUNCTIONS[function], y, cast(a, "bool"), cast(b, "bool"))


def _invert(y: Result, x: Node) -> Node:
    return _elementwise(FUNCTIONS["Not"] if y.dtype == "bool" else lambda value: -value - 1, y, x)


def _clamp(y: Result, x: Node, low: Operand | None, high: Operand | None) -> Node:
    for function, bound in (("maximum", low), ("minimum", high)):
        x = x if bound is None else _elementwise(partial(apply, function), y, x, bound)
    return x


def _softplus(y: Result, x: Node, beta: float, threshold: float) -> Node:
    return compute(lambda v: where(apply("less", threshold, v * beta), v, FUNCTIONS["Softplus"](v * beta) / beta), x)


def _elu(y: Result, x: Node, alpha: float, scale: float, inner: float) -> Node:
    return compute(lambda v: where(apply("less", v, 0), composites.elu(v * inner, alpha), v) * scale, x)


def _dropout(y: Result, x: Node, share: float, training: bool) -> Node:
    _require_eval(training and share > 0)
    return x


def _require_eval(training: bool) -> None:
    if training:
        raise Unreadable("it is in training mode")


def _filled(y: Result, value: Operand = 0) -> Node:
    return views.broadcast(value if isinstance(value, Node) else constant(value, y.dtype), shape=y.shape)


def _expanded(y: Result, x: Node, *_: Any) -> Node:
    return x if x.shape == y.shape else views.broadcast(x, shape=y.shape)


def _linear(y: Result, x: Node, w: Node, bias: Node | None) -> Node:
    sums = layers.dense(x, w) if w.rank == 2 and "float" in w.dtype else layers.product(x, views.move_axis(w, 0, -1))
    return scaled(sums, None, bias)


def _addmm(y: Result, c: Node, a: Node, b: Node, beta: float, alpha: float) -> Node:
    sums = layers.product(a, b) if alpha == 1 else binary("multiply", layers.product(a, b), alpha)
    return _sum("add", y, sums, c, beta) if beta else sums


def _attention(y: Result, q: Node, k: Node, v: Node, mask: Node | None, *settings: Any) -> Node:
    dropout, causal, scale, _ = settings
    _require_eval(dropout > 0)
    if q.rank > 2 and k.shape[-3] not in (1, q.shape[-3]) and q.shape[-3] > 1:  # heads share keys and values
        heads = constant(np.arange(q.shape[-3]) // (q.shape[-3] // k.shape[-3]))
        k, v = (views.gather(x, heads, axis=-3) for x in (k, v))
    scores = reductions.matmul(q, views.move_axis(k, -1, -2))
    scores = binary("multiply", scores, 1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    for each in filter(None, [mask, causal and constant(np.tri(*scores.shape[-2:], dtype=bool))]):
        hidden = constant(-math.inf, q.dtype)
        scores = composites.select(each, scores, hidden) if each.dtype == "bool" else binary("add", scores, each)
    shares = reductions.softmax(scores, axes=[-1])
    if mask:  # a query that sees no key gives zeros
        shares = composites.select(compute(composites.is_nan, shares), constant(0, q.dtype), shares)
    return reductions.matmul(shares, v)


def _batch_norm(y: Any, x: Node, gamma: Node | None, beta: Node | None, mean: Node, variance: Node, *rest: Any) -> Node:
    training, _, epsilon, *_ = rest
    _require_eval(training)
    ones, zeros = constant(1, variance.dtype), constant(0, variance.dtype)
    return composites.batch_norm(x, 1, gamma or ones, beta or zeros, mean, variance, epsilon)


def _by_channel(x: Node, gamma: Node | None, beta: Node | None) -> Node:
    return scaled(x, *(each and views.along(each, 1, x.rank) for each in (gamma, beta)))


def _instance_norm(y: Result, x: Node, gamma: Node | None, beta: Node | None, *rest: Any) -> Node:
    mean, variance, own_statistics, _, epsilon, _ = rest
    if not own_statistics:
        return _batch_norm(y, x, gamma, beta, mean, variance, False, 0, epsilon)
    _require_eval(mean is not None)
    return _by_channel(standardized(x, range(2, x.rank), epsilon), gamma, beta)


def _group_norm(x: Node, groups: int, gamma: Node | None, beta: Node | None, epsilon: float) -> Node:
    y = standardized(views.shaped(x, x.shape[0], groups, -1), [2], epsilon)
    return _by_channel(views.shaped(y, *x.shape), gamma, beta)


def _layer_norm(y: Any, x: Node, shape: Sequence[int], gamma: Node | None, beta: Node | None, *rest: Any) -> Node:
    return scaled(standardized(x, range(x.rank - len(shape), x.rank), rest[0]), gamma, beta)


def _axes(x: Node, axes: int | Sequence[int] | None) -> Sequence[int]:
    return [axes] if isinstance(axes, int) else axes or range(x.rank)


def _reduction(function: str, y: Result, x: Node, axes: Any = None, *_: Any) -> Node:
    x = x if "float" in x.dtype and "float" in y.dtype else cast(x, y.dtype)
    return views.shaped(reduced(function, x, _axes(x, axes), True), *y.shape)


def _variance(y: Result, x: Node, axes: Any, correction: float | None, keep: bool) -> Node:
    count, biased = x.size // math.prod(y.shape), _reduction("variance", y, x, axes)
    if correction != 0 and varies(count):
        return compute(lambda v: v * count / (number(count) - (correction or 1)), biased)
    return biased if correction == 0 else binary("multiply", biased, count / (count - (correction or 1)))


def _norm(y: Result, x: Node, order: float, axes: Any, *_: Any) -> Node:
    if order != 2:
        raise Unreadable(f"its order is {order}")
    return compute(FUNCTIONS["Sqrt"], _reduction("add", y, compute(FUNCTIONS["SQUARE"], x), axes))


def _extreme_at(function: str, y: Result, x: Node, axis: int | None, keep: bool) -> Node:
    x = views.shaped(x, -1) if axis is None else x
    return views.shaped(reductions.extreme_at(x, function=function, axis=axis or 0), *y.shape)


def _extreme(function: str, y: list[Result], x: Node, axis: int, keep: bool) -> list[Node]:
    return [_reduction(function, y[0], x, axis), _extreme_at(function, y[1], x, axis, keep)]


def _softmax(logarithm: bool, y: Result, x: Node, axis: int, _: Any) -> Node:
    return reductions.softmax(cast(x, y.dtype), axes=[axis], logarithm=logarithm)


def _slice(y: Result, x: Node, axis: int, start: int | None, end: int | None, step: int) -> Node:
    part = views.sliced(x, slices={axis: slice(start, end, step)})
    return x if part.shape == x.shape else part


def _select(y: Result, x: Node, axis: int, at: int) -> Node:
    return views.shaped(views.sliced(x, slices={axis: slice(at, at + 1 or None)}), *y.shape)


def _index(y: Result, x: Node, indices: Sequence[Node | None]) -> Node:
    """Neighbouring axes count as one."""
    given = {axis: each for axis, each in enumerate(indices) if each}
    first, last = min(given), max(given)
    if last - first >= len(given) or any(each.dtype in ("bool", "uint8") for each in given.values()):
        raise Unreadable("it takes a mask, or positions along axes that lie apart")
    sizes, positions = x.shape[first : last + 1], given.pop(first)
    for size, each in zip(sizes[1:], given.values(), strict=True):  # a negative first position stays one
        within = compute(composites.remainder, each, constant(size))
        positions = binary("add", binary("multiply", positions, size), within)
    return views.gather(views.shaped(x, *x.shape[:first], -1, *x.shape[last + 1 :]), positions, axis=first)


def _steps(y: Result, start: float, end: float, step: float = 1, *_: Any) -> Node:
    return _elementwise(lambda at, first, each: first + at * each, y, views.counting(y.shape[0]), start, step)


def _concatenate(y: Result, parts: Sequence[Node], axis: int) -> Node:
    return views.concatenate([cast(x, y.dtype) for x in parts], axis)


_TABLE: dict[str, Callable[..., Any]] = {
    **{name: partial(_elementwise, FUNCTIONS[code]) for name, code in _SHARED.items()},
    "add.Tensor add.Scalar": partial(_sum, "add"),
    "sub.Tensor sub.Scalar": partial(_sum, "subtract"),
    "rsub": lambda y, a, b, alpha: _sum("subtract", y, b, a, alpha),
    "mul": _multiply,
    "div": _divide,
    "log1p": partial(_elementwise, partial(apply, "log1p")),
    "logical_and bitwise_and.Tensor": partial(_logical, "And"),
    "logical_or bitwise_or.Tensor": partial(_logical, "Or"),
    "bitwise_not": _invert,
    "where.self": lambda y, mask, a, b: composites.select(mask, cast(a, y.dtype), cast(b, y.dtype)),
    "masked_fill.Scalar": lambda y, x, mask, value: composites.select(mask, constant(value, y.dtype), x),
    "clamp hardtanh": _clamp,
    "hardsigmoid": lambda y, x: compute(lambda value: clip(value * (1 / 6) + 0.5, 0, 1), x),
    "leaky_relu": lambda y, x, slope: activated("leaky_relu", x, slope),
    "gelu": lambda y, x, form: activated({"none": "gelu", "tanh": "gelu_tanh"}[form], x),
    "softplus": _softplus,
    "elu": _elu,
    "celu": lambda y, x, alpha: _elu(y, x, alpha, 1, 1 / alpha),
    "dropout feature_dropout": _dropout,
    "alias clone detach lift_fresh lift_fresh_copy _to_copy": lambda y, x, *_: x,
    "_assert_tensor_metadata _assert_scalar sym_constrain_range_for_size": lambda *_: [],
    "copy": lambda y, x, source, _: _expanded(y, source),
    "full.default full_like fill.Scalar": lambda y, shape, value, *_: _filled(y, value),
    "empty.memory_format empty_like empty_strided zeros.default zeros_like new_zeros": lambda y, *_: _filled(y),
    "convolution": images.convolution,
    "linear": _linear,
    "matmul mm.default bmm.default": lambda y, a, b: layers.product(a, b),
    "addmm.default baddbmm.default": _addmm,
    "scaled_dot_product_attention": _attention,
    "batch_norm native_batch_norm": _batch_norm,
    "_native_batch_norm_legit_no_training": lambda y, *given: _batch_norm(y, *given[:5], False, *given[5:]),
    "instance_norm": _instance_norm,
    "group_norm": lambda y, x, groups, gamma, beta, epsilon, _: _group_norm(x, groups, gamma, beta, epsilon),
    "native_group_norm": lambda y, x, gamma, beta, *sizes: _group_norm(x, sizes[3], gamma, beta, sizes[4]),
    "layer_norm native_layer_norm": _layer_norm,
    "sum.dim_IntList": partial(_reduction, "add"),
    "mean.dim": partial(_reduction, "mean"),
    "mean.default": lambda y, x, _: _reduction("mean", y, x),
    "prod.dim_int": partial(_reduction, "multiply"),
    "amax max.default any": partial(_reduction, "maximum"),
    "amin min.default": partial(_reduction, "minimum"),
    "var.correction": _variance,
    "linalg_vector_norm": _norm,
    "argmax": partial(_extreme_at, "maximum"),
    "argmin": partial(_extreme_at, "minimum"),
    "max.dim": partial(_extreme, "maximum"),
    "min.dim": partial(_extreme, "minimum"),
    "softmax.int _softmax": partial(_softmax, False),
    "log_softmax.int _log_softmax": partial(_softmax, True),
    "view.default reshape _unsafe_view squeeze unsqueeze": lambda y, x, *_: views.shaped(x, *y.shape),
    "permute": lambda y, x, order: views.transpose(x, order=order),
    "expand": _expanded,
    "repeat": lambda y, x, times: views.tile(views.unsqueeze(x, range(len(times) - x.rank)), times=times),
    "slice.Tensor": _slice,
    "select.int": _select,
    "flip": lambda y, x, axes: views.sliced(x, slices=dict.fromkeys(axes, slice(None, None, -1))),
    "split_with_sizes": lambda y, x, sizes, axis: views.split(x, axis, sizes),
    "cat.default": _concatenate,
    "index.Tensor": _index,
    "index_select.default": lambda y, x, axis, at: views.gather(x, views.shaped(at, -1), axis=axis),
    "embedding": lambda y, table, at, *_: views.gather(table, at, axis=0),
    "pad": images.pad,
    "constant_pad_nd": lambda y, x, widths, value: images.pad(y, x, widths, value=value),
}
for _rank, _linear_name in enumerate(("linear", "bilinear", "trilinear"), 1):
    _TABLE |= {
        f"max_pool{_rank}d max_pool{_rank}d_with_indices": partial(images.max_pool, _rank),
        f"avg_pool{_rank}d": partial(images.avg_pool, _rank),
        f"adaptive_avg_pool{_rank}d _adaptive_avg_pool{_rank}d": partial(images.adaptive_pool, "mean", _rank),
        f"adaptive_max_pool{_rank}d": partial(images.adaptive_pool, "maximum", _rank),
        f"upsample_nearest{_rank}d.vec": lambda y, x, _, factors: images.resized("nearest", y, x, False, factors),
        f"_upsample_nearest_exact{_rank}d.vec": lambda y, x, _, factors: images.resized("exact", y, x, False, factors),
        f"upsample_{_linear_name}{_rank}d.vec": lambda y, x, _, *rest: images.resized("linear", y, x, *rest),
    }
SPELLINGS = by_code(_TABLE)
#: These give constants, which PyTorch works out itself, unless a size varies.
OF_SIZES: dict[str, Callable[..., Any]] = {
    "arange.default": lambda y, end, *_: _steps(y, 0, end),
    "arange.start": lambda y, start, end, *_: _steps(y, start, end),
    "arange.start_step": _steps,
    "fmod": partial(_elementwise, partial(composites.remainder, floored=False)),
    "scalar_tensor": lambda y, value, *_: _filled(y, value),
}
