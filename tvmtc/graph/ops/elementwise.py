"""Operators that give each element from the same element of each operand, with broadcasting."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvmtc.graph.ir import Node, Unreadable, constant, operator
from tvmtc.graph.value import Value
from tvmtc.workload import expression
from tvmtc.workload.conv import by
from tvmtc.workload.dtypes import FP8
from tvmtc.workload.expression import COMPUTED_IN, Expr, Scalar, apply, clip, symbol
from tvmtc.workload.extent import most, require_same
from tvmtc.workload.index import Index, Shape, substitute


def spread(x: Value, index: Sequence[Index]) -> Scalar:
    """The element of x that broadcasting puts at an index."""
    return x[[at * (most(size) > 1) for at, size in zip(index[len(index) - x.rank :], x.shape, strict=True)]]


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    """For a rule that needs that, as `require_same` is."""
    return len(a) == len(b) and all(map(require_same, a, b))


def broadcast_shape(*shapes: Sequence[int]) -> Shape:
    rank = max(map(len, shapes))
    axes = zip(*((*[1] * (rank - len(x)), *x) for x in shapes), strict=True)
    sizes = [[size for size in axis if size != 1] or [1] for axis in axes]
    if not all(require_same(size, each[0]) for each in sizes for size in each[1:]):
        raise Unreadable(f"its operands of {' and '.join(map(by, shapes))} do not broadcast")
    return tuple(each[0] for each in sizes)


def _across(function: Callable[..., Scalar], dtype: str, *operands: Value) -> Value:
    shape = broadcast_shape(*(x.shape for x in operands))
    return Value(shape, dtype, lambda index: function(*(spread(x, index) for x in operands)))


def symbols_of(operands: Sequence[Any]) -> list[Scalar]:
    """What a `pointwise` formula calls its operands."""
    if strange := [x.dtype for x in operands if x.dtype not in COMPUTED_IN]:
        raise Unreadable(f"its type is {strange[0] or 'unknown'}")
    return [symbol(str(at), COMPUTED_IN[x.dtype]) for at, x in enumerate(operands)]


@operator()
def pointwise(*operands: Value, formula: Expr, dtype: str) -> Value:
    names = symbols_of(operands)
    return _across(lambda *values: substitute(formula, dict(zip(names, values, strict=True))), dtype, *operands)


def compute(function: Callable[..., Scalar], *operands: Node, dtype: str | None = None) -> Node:
    """The result has the first operand's type, or is a truth value, unless `dtype` says otherwise. Integers wrap."""
    for x in operands:
        x.shape  # noqa: B018 (an unknown shape is the cause to name, ahead of an unknown type)
    formula = function(*symbols_of(operands))
    dtype = dtype or ("bool" if formula.dtype == "bool" else operands[0].dtype)
    if dtype not in COMPUTED_IN:
        raise Unreadable(f"its type is {dtype or 'unknown'}")
    formula = expression.cast(formula, COMPUTED_IN[dtype] if "float" in dtype else dtype)
    return pointwise(*operands, formula=formula, dtype=dtype)


def binary(function: str, a: Node, b: Node | float) -> Node:
    """One of `expression.FUNCTIONS`."""
    other = b if isinstance(b, Node) else constant(b, COMPUTED_IN[a.dtype])
    return compute(lambda x, y: apply(function, x, y), a, other)


def cast(x: Node, dtype: str) -> Node:
    """It rounds, saturates or wraps as `expression.cast` does."""
    if dtype not in COMPUTED_IN:
        raise Unreadable(f"it casts to {dtype or 'an unknown type'}")
    return x if x.dtype == dtype else compute(lambda value: expression.cast(value, dtype), x, dtype=dtype)


def is_cast(node: Node) -> bool:
    alone = node.op is pointwise and len(node.inputs) == 1
    return alone and node["formula"] == expression.cast(symbols_of(node.inputs)[0], node.dtype)


@operator()
def quantize(x: Value, scale: Value, zero: Value) -> Value:
    """To the type of the zero point. That of fp8 is 0."""
    if zero.dtype == FP8:
        return _across(lambda value, step, _: expression.cast(value / step, FP8), FP8, x, scale, zero)
    ends = np.iinfo(zero.dtype)

    def rounded(value: Scalar, step: Scalar, offset: Scalar) -> Scalar:
        steps = clip(apply("rint", value / step) + offset, ends.min, ends.max)
        return expression.cast(steps, COMPUTED_IN[zero.dtype])

    return _across(rounded, zero.dtype, x, scale, zero)


@operator()
def dequantize(x: Value, scale: Value, zero: Value) -> Value:
    """To the type of the scale."""
    symbols_of([x, scale, zero])
    return _across(
        lambda value, step, offset: expression.cast(value - offset, step.dtype) * step, scale.dtype, x, scale, zero
    )
