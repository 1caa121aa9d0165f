"""Any operator whose elements one expression gives."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tvmtc.workload import encoding, extent
from tvmtc.workload.arrays import Arrays
from tvmtc.workload.dtypes import item_bytes, short
from tvmtc.workload.evaluate import evaluate
from tvmtc.workload.expression import COMPUTED_IN, FUNCTIONS, Expr
from tvmtc.workload.index import Index, Shape, axes, substitute, unravel
from tvmtc.workload.op import TOLERANCES, Op, by

_ONE_STEP = 2e-2  # of a byte, by which fp32's last bit can tip an integer result
_STEPS, _MOST_CHECKED = ("floor", "ceil", "trunc", "rint", "fmod", "binade"), 2**27


@dataclass(frozen=True)
class Formula(Op):
    """A kernel that stores `body`, written in `axes(shape)`, at every position. It names its sources by number."""

    shape: Shape
    dtype: str
    body: Expr
    sources: tuple[tuple[int, str], ...]  # the size and type of each

    @property
    def kind(self) -> str:
        return "formula"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def tensors(self) -> dict[str, Shape]:
        """They are flat."""
        return {f"tensor{at}": (size,) for at, (size, _) in enumerate((*self.sources, (self.size, self.dtype)))}

    @property
    def types(self) -> dict[str, str]:
        return dict(zip(self.tensors, (*(dtype for _, dtype in self.sources), self.dtype), strict=True))

    @cached_property
    def flop(self) -> int:
        """Each function counts once for each distinct value that it gives, and a reduction once for each term."""
        nodes = (node for node in self.body.walk() if node.op in FUNCTIONS or node.op == "reduce")
        return sum(points(frozenset().union(*(x.variables for x in node.operands))) for node in nodes)

    @cached_property
    def bytes_touched(self) -> int:
        """A source may be a whole buffer, of which it reads one slice."""
        loads = [node for node in self.body.walk() if node.op == "load"]
        touched = self.size * item_bytes(self.dtype)
        for at, (size, dtype) in enumerate(self.sources):
            touched += _reached([node.operands[0] for node in loads if node.data[0] == at], size) * item_bytes(dtype)
        return touched

    @property
    def most_elements(self) -> int:
        """Its kernel has 64-bit offsets where it needs them."""
        return 2**63

    @property
    def tolerance(self) -> float:
        """That of the coarsest type that anything is rounded to. Arithmetic on integers alone is exact."""
        nodes = list(self.body.walk())
        if not any("float" in node.dtype for node in nodes):
            return 0.0
        types = {self.dtype, *(node.data[0] for node in nodes if node.op == "cast")}
        return max(TOLERANCES.get(dtype, TOLERANCES["float32"] if "float" in dtype else _ONE_STEP) for dtype in types)

    @property
    def checkable(self) -> bool:
        """Not if fp32's last bit can tip a result by a whole step, or if the reference would fill the memory."""
        nodes = list(self.body.walk())
        steps = any(x.op in _STEPS or (x.op == "cast" and "float" not in x.data[0]) for x in nodes)
        return "float" in self.dtype and not steps and max(points(x.variables) for x in nodes) <= _MOST_CHECKED

    def inputs(self, seed: int = 0) -> dict[str, np.ndarray]:
        """What lies under a root, such as a variance, is positive. Else a check would mostly compare NaN with NaN."""
        roots = (node.operands[0] for node in self.body.walk() if node.op in ("sqrt", "log", "log1p", "power"))
        positive = {f"tensor{x.data[0]}" for root in roots for x in root.walk() if x.op == "load"}
        return {name: np.abs(x) if name in positive else x for name, x in super().inputs(seed).items()}

    def mapped(self, change: Callable[[int], int]) -> "Formula":
        """For `extent.mapped`."""
        old = self.shape, self.sources, list(self.body.extents)
        if (new := extent.mapped(old, change)) == old:
            return self
        return replace(self, shape=new[0], sources=new[1], body=substitute(self.body, {}, resize=change))

    def moved(self, index: Sequence[Index]) -> Expr:
        """The body, at another index than `axes(shape)`."""
        pairs = zip(axes(self.shape), index, strict=True)
        moved: Expr = substitute(self.body, {atom: at for axis, at in pairs for atom in axis.operands})
        return moved

    @cached_property
    def flat(self) -> "Formula":
        """The same, along one axis."""
        return replace(self, shape=(self.size,), body=self.moved(unravel(axes((self.size,))[0], self.shape)))

    def reference(self, arrays: Arrays) -> np.ndarray:
        values = evaluate(self.body, self.shape, lambda source: arrays[f"tensor{source}"])
        with np.errstate(all="ignore"):
            return values.astype(self.dtype).ravel()

    def __str__(self) -> str:
        loops = (node for node in self.body.walk() if node.op == "reduce")
        reductions = dict.fromkeys(f"{node.data[0]} over {by([points(node.operands[:1])])}" for node in loops)
        sizes = [size for size in self.shape if extent.most(size) > 1] or [1]
        return ", ".join([f"{by(sizes)} {short(self.dtype)}", *reductions])

    def to_json(self) -> dict[str, Any]:
        sources, body = list(map(list, self.sources)), encoding.encode(self.body)
        return extent.encoded({"shape": list(self.shape), "dtype": self.dtype, "sources": sources}) | {"formula": body}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Formula":
        sources = tuple((int(size), dtype) for size, dtype in data["sources"])
        formula = cls(tuple(map(int, data["shape"])), data["dtype"], encoding.decode(data["formula"]), sources)
        if not set(formula.types.values()) <= set(COMPUTED_IN):
            raise ValueError("a formula's tensor has an unknown type")
        return formula


def _reached(offsets: Sequence[Any], size: int) -> int:
    """How many of so many elements some offsets can reach. An integer holds a bit for each."""
    union, most = 0, min(size, sum(points(offset.variables) for offset in offsets))
    for offset in offsets:
        bits, (first, last) = 1, offset.bounds
        if first < 0 or last >= min(size, 2**31):  # its terms depend on each other, or it would take too many bits
            return most
        terms = sorted((abs(factor), atom.data[1] - atom.data[0] + 1) for atom, factor in offset.terms.items())
        spans = itertools.accumulate((step * (values - 1) for step, values in terms), initial=0)
        if len(offsets) == 1 and all(step > span for (step, _), span in zip(terms, spans, strict=False)):
            return min(most, math.prod(values for _, values in terms))  # no two coincide
        for step, values in terms:
            done = 1
            while more := min(done, values - done):
                bits, done = bits | bits << more * step, done + more
        union |= bits << first
    return min(most, union.bit_count())


def extents(variables: Iterable[Expr]) -> list[int]:
    return [atom.data[1] + 1 for atom in variables]


def points(variables: Iterable[Expr]) -> int:
    """How many values some variables take together."""
    return math.prod(extents(variables))


def about(variables: Iterable[Expr]) -> int:
    """The same at the typical shape, to choose between ways that are all right."""
    return extent.typical(points(variables))
