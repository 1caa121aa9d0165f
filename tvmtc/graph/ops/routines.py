"""The operators that `workload.routines` computes. Readers use them through selection.py and its neighbours."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from tvmtc.graph.ir import Operator, Unreadable
from tvmtc.graph.value import Value
from tvmtc.workload.expression import COMPUTED_IN, Expr
from tvmtc.workload.extent import most
from tvmtc.workload.index import Shape
from tvmtc.workload.routines import Recurrence, Routine, Scatter, Seed, Sort, Suppression

_LONGEST_SORT = Sort.run * 65535  # TOPI counts its runs along the second axis of its grid
#: For each operator: its kernel's workload, from the copies of the batch, the operands and the attributes.
WORKLOADS: dict[object, Callable[..., Routine]] = {}


def _routine(workload: Callable[..., Routine], result: Callable[..., tuple[Shape, str]]) -> Operator:
    """`result` gives a shape and a type from the same operands and attributes."""

    def element(index: object) -> NoReturn:
        raise Unreadable("only its own kernel computes it")

    def rule(*operands: Value, **attributes: Any) -> Value:
        *shapes, _ = workload(1, *operands, **attributes).tensors.values()
        if [x.size for x in operands] != list(map(math.prod, shapes)):
            raise Unreadable("the shapes of its operands do not agree")
        return Value(*result(*operands, **attributes), element)

    def in_numpy(*arrays: np.ndarray, **attributes: Any) -> np.ndarray:
        op = workload(1, *(Value(x.shape, x.dtype.name, element) for x in arrays), **attributes)
        named = zip(op.tensors.items(), arrays, strict=False)
        return op.reference({name: x.reshape(shape).astype(op.types[name], copy=False) for (name, shape), x in named})

    rule.__name__ = workload.__name__.strip("_")
    WORKLOADS[made := Operator(rule, numpy=in_numpy)] = workload
    return made


def _wide(x: Value) -> str:
    return COMPUTED_IN[x.dtype].replace("bool", "int32")


def _argsort(copies: int, x: Value, *, descending: bool) -> Routine:
    if most(x.shape[-1]) > _LONGEST_SORT:
        raise Unreadable(f"it sorts {most(x.shape[-1]):,} elements, and the limit is {_LONGEST_SORT:,}")
    return Sort(copies * math.prod(x.shape[:-1]), x.shape[-1], _wide(x), descending)


def _suppress(copies: int, boxes: Value, order: Value, counts: Value, threshold: Value, *, most: int) -> Routine:
    images, classes, count = order.shape
    return Suppression(copies * images, classes, count, most)


def _scatter(copies: int, x: Value, places: Value, updates: Value, *, function: str) -> Routine:
    rows, width = x.shape
    return Scatter(copies, rows, places.size, width, function, _wide(x))


def _recur(copies: int, x: Value, first: Value, w: Value, *, sources: Sequence[int], cell: Sequence[Expr]) -> Routine:
    steps, batch, groups, slots, units = x.shape
    return Recurrence(steps, copies * batch, groups, units, slots, tuple(sources), tuple(cell), COMPUTED_IN[x.dtype])


seed = _routine(Seed, lambda: ((), Seed.dtype))
argsort = _routine(_argsort, lambda x, **_: (x.shape, "int32"))
suppress = _routine(_suppress, lambda boxes, order, *_, most: ((*order.shape[:2], most), "int32"))
scatter = _routine(_scatter, lambda x, *_, function: (x.shape, _wide(x)))
recur = _routine(_recur, lambda x, first, w, **_: ((x.shape[0], *first.shape[1:]), x.dtype))
