"""A tensor as the formula for its elements. Chaining values fuses operators; storing one makes a kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvmtc.workload.expression import Scalar, load
from tvmtc.workload.extent import plain
from tvmtc.workload.index import Index, Shape, axes, flatten, substitute, variable

Element = Callable[[Sequence[Index]], Scalar]
Order = Sequence[int]  # axes, from the slowest in memory to the fastest
SAMPLE = "sample"  # the variable of a formula that differs between the copies of a batch


class Value:
    """`dtype` is the tensor's type. Its elements come in the type that this is computed in."""

    def __init__(self, shape: Sequence[int], dtype: str, element: Element) -> None:
        self.shape: Shape = tuple(map(plain, shape))
        self.dtype, self.rank, self.size = dtype, len(shape), math.prod(self.shape)
        self._element, self._known = element, dict[tuple[Index, ...], Scalar]()

    def __getitem__(self, index: Sequence[Index]) -> Scalar:
        if (key := tuple(index)) not in self._known:
            self._known[key] = self._element(key)
        return self._known[key]

    @property
    def formula(self) -> Scalar:
        return self[axes(self.shape)]


def held_in(source: Any, held: str, shape: Shape, dtype: str, order: Order | None = None, copies: int = 1) -> Value:
    """A tensor of `dtype` in flat memory of the type `held`, with each sample's axes in that `order`."""
    kept = range(len(shape)) if order is None else order

    def element(index: Sequence[Index]) -> Scalar:
        place = [variable(SAMPLE, copies), *(index[axis] for axis in kept)]
        return load(source, flatten(place, (copies, *(shape[axis] for axis in kept))), held)

    return Value(shape, dtype, element)


def stacked(x: Value, copies: int, axis: int = 0) -> Value:
    """With the copies of the batch as a further axis."""

    def element(index: Sequence[Index]) -> Scalar:
        own = x[[*index[:axis], *index[axis + 1 :]]]
        return substitute(own, dict.fromkeys(variable(SAMPLE, copies).operands, index[axis]))  # type: ignore[no-any-return]

    return Value((*x.shape[:axis], copies, *x.shape[axis:]), x.dtype, element)


def unstacked(x: Value, axis: int = 0) -> Value:
    sample = variable(SAMPLE, x.shape[axis])
    return Value((*x.shape[:axis], *x.shape[axis + 1 :]), x.dtype, lambda at: x[[*at[:axis], sample, *at[axis:]]])
