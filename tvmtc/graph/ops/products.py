"""Operators that multiply activations on tensor cores. They round as their kernels do, and have no formula."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from tvmtc.graph.ir import Unreadable, operator
from tvmtc.graph.ops.elementwise import broadcast_shape
from tvmtc.graph.value import Value
from tvmtc.workload.arrays import rounded
from tvmtc.workload.attention import attend
from tvmtc.workload.dtypes import storage


def _stack_of(operands: Sequence[Value], rows: int, columns: int) -> Value:
    def element(index: object) -> NoReturn:
        raise Unreadable("only a template computes it")

    return Value((*broadcast_shape(*(x.shape[:-2] for x in operands)), rows, columns), operands[0].dtype, element)


def _attended(*operands: np.ndarray, scale: float, guarded: bool, precision: str) -> np.ndarray:
    narrow = (rounded(x, precision) for x in operands[:3])
    return rounded(attend(*narrow, *operands[3:], scale=scale, guarded=guarded, dtype=precision), precision)


@operator(numpy=_attended)
def attention(q: Value, k: Value, v: Value, *bias: Value, scale: float, guarded: bool, precision: str) -> Value:
    """As `Attention` describes it."""
    return _stack_of([q, k, v, *bias], q.shape[-2], v.shape[-1])


def _multiplied(*operands: np.ndarray, scale: float, precision: str) -> np.ndarray:
    x, w = (rounded(each, precision).astype(np.float32) for each in operands)
    return rounded(x @ w.swapaxes(-1, -2) * np.float32(scale), storage(precision))


@operator(numpy=_multiplied)
def product(x: Value, w: Value, *, scale: float, precision: str) -> Value:
    """scale * x @ w.T, of two stacks of matrices."""
    return _stack_of([x, w], x.shape[-2], w.shape[-2])
