"""Turn a value into a buffer: one that exists, a constant, or the result of a new kernel."""

import math
from collections.abc import Callable

import numpy as np

from tvmtc.graph.steps import Buffer, formula_step, loaded_by
from tvmtc.graph.value import SAMPLE, Order, Value, held_in
from tvmtc.workload.evaluate import evaluate
from tvmtc.workload.expression import Expr, Scalar
from tvmtc.workload.extent import most, symbols
from tvmtc.workload.formula import about
from tvmtc.workload.index import Index, Shape, axes, flatten, substitute

_MOST_LOADS, _MOST_NODES, _SPREAD = 32, 200, 16


def reductions_in(value: Value) -> set[Expr]:
    return {node for node in value.formula.walk() if node.op == "reduce"}


def is_costly(value: Value) -> bool:
    """Whether reading it twice would cost more than storing it. What is broadcast, such as a norm's mean, is free."""
    loads = (node for node in value.formula.walk() if node.op == "load" and not node.data[0].is_ready)
    whole = about(value.formula.variables)
    return sum(about(node.variables) * _SPREAD > whole for node in loads) > 1 or bool(reductions_in(value))


def moved_type(value: Value) -> str | None:
    """The one type that it loads, if it only picks among those elements. Storing it in that loses nothing."""
    picks = ("load", "where", "inside", "maximum", "minimum")
    nodes = [node for node in value.formula.walk() if isinstance(node, Scalar)]
    types = {node.data[1] for node in nodes if node.op == "load"}
    exact = all((node.data[0] if node.op == "reduce" else node.op) in picks for node in nodes)
    return types.pop() if exact and len(types) == 1 else None


def is_unwieldy(value: Value) -> bool:
    """Bounding every formula keeps kernels small, and the work of planning linear."""
    nodes = list(value.formula.walk())
    return len(nodes) > _MOST_NODES or sum(node.op == "load" for node in nodes) > _MOST_LOADS


class Store:
    """What is stored twice in the same way has one buffer."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[Scalar, Shape, str], Buffer] = {}

    def __call__(
        self, value: Value, name: str, dtype: str, order: Order | None = None, copies: int | None = None
    ) -> tuple[Buffer, Value]:
        """The buffer, and the value as read from that. `name` is for any kernel.

        By default the axes keep the order in which they are read, and there are as many copies as samples.
        """
        order = natural_order(value) if order is None else order
        body, shape = laid_out(value, order, copies)
        if (key := (body, shape, dtype)) not in self._buffers:
            self._buffers[key] = _buffer(name, *key)
        return self._buffers[key], held_in(self._buffers[key], dtype, value.shape, value.dtype, order, shape[0])


def laid_out(value: Value, order: Order, copies: int | None) -> tuple[Scalar, Shape]:
    """Its formula and its shape, with the copies as a first axis and the others in that order."""
    sample = next((atom for atom in value.formula.variables if atom.data[-1] == SAMPLE), None)
    shape = (copies or (sample.data[1] + 1 if sample else 1), *(value.shape[axis] for axis in order))
    copy, *place = axes(shape)
    body = value[[place[list(order).index(axis)] for axis in range(value.rank)]]
    return substitute(body, {sample: copy}) if sample else body, shape


def _buffer(name: str, body: Scalar, shape: Shape, dtype: str) -> Buffer:
    size, sources = math.prod(shape), loaded_by(body)
    if body.op == "load" and (body.operands[0], sources[0].size, sources[0].dtype) == (
        flatten(axes(shape), shape),
        size,
        dtype,
    ):
        return sources[0]
    fixed = all(source.read for source in sources) and not symbols((shape, body))
    if fixed and all(node.op != "reduce" for node in body.walk()):
        return Buffer(size, dtype, read=_folding(body, shape, dtype))
    return Buffer(size, dtype, step=formula_step(name, shape, dtype, body))


def _folding(body: Scalar, shape: Shape, dtype: str) -> Callable[[], np.ndarray]:
    return lambda: evaluate(body, shape, lambda source: source.read()).astype(dtype, order="C")


def natural_order(value: Value) -> list[int]:
    """Its axes, from the slowest to the fastest in the memory that it reads."""
    offsets = [node.operands[0] for node in value.formula.walk() if node.op == "load"]
    widest = max(offsets, key=lambda offset: len(offset.variables), default=None)
    terms = widest.terms if isinstance(widest, Index) else {}

    def stride(axis: int) -> float:
        own = axes(value.shape)[axis].variables
        return min((most(abs(factor)) for atom, factor in terms.items() if own & atom.variables), default=math.inf)

    return sorted(range(value.rank), key=stride, reverse=True)
