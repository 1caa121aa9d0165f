"""Positions in tensors, kept as sums of multiples.

In this form the divisions of a reshape cancel, and neighbouring elements visibly differ by a constant.
Factors, constants and bounds may be sizes that vary. What is simplified then holds for their whole range.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvmtc.workload.expression import FUNCTIONS, Expr, Scalar, apply, cast, load, neutral, number
from tvmtc.workload.extent import (
    Size,
    common,
    constant_of,
    divides,
    larger,
    least,
    mapped,
    most,
    plain,
    smaller,
    varies,
)

Shape = tuple[int, ...]


class Index(Expr):
    """`constant` plus multiples of atoms. An atom's `data` starts with its least and its greatest value."""

    @property
    def constant(self) -> Size:
        return plain(self.data[0])

    @property
    def shift(self) -> int:
        """The part of its constant that does not vary."""
        return constant_of(self.constant)

    @property
    def terms(self) -> dict[Expr, int]:
        return dict(zip(self.operands, self.data[1:], strict=True))

    @property
    def bounds(self) -> tuple[int, int]:
        ends = [_scaled(atom.data[0], atom.data[1], factor) for atom, factor in self.terms.items()]
        return self.constant + sum(end[0] for end in ends), self.constant + sum(end[1] for end in ends)

    def within(self, size: Size) -> bool:
        """Whether it is sure to be in range(size)."""
        low, high = self.bounds
        return least(low) >= 0 and most(high - size) < 0

    def __add__(self, other: "Index | int") -> "Index":
        if not isinstance(other, Index):
            return _sum(self.terms, self.constant + other) if other != 0 else self
        terms = defaultdict(int, self.terms)
        for atom, factor in other.terms.items():
            terms[atom] += factor
        return _sum(terms, self.constant + other.constant)

    def __mul__(self, by: int) -> "Index":
        if by == 1:
            return self
        return _sum({atom: factor * by for atom, factor in self.terms.items()}, self.constant * by)

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def __floordiv__(self, by: int) -> "Index":
        whole = _sum({a: factor // by for a, factor in self.terms.items() if divides(by, factor)}, self.constant // by)
        rest = self - whole * by
        steps = dict.fromkeys(common(by, factor) for factor in rest.terms.values())
        for step in sorted(filter(lambda x: x != 1, steps), key=most, reverse=True):
            coarse = _sum({a: k // step for a, k in rest.terms.items() if divides(step, k)}, rest.constant // step)
            if (rest - coarse * step).within(step):  # it never carries
                return whole + coarse // (by // step)
        if (shared := common(by, *rest.terms.values())) != 1:
            return whole + _coarser(rest, shared) // (by // shared)
        low, high = rest.bounds
        return whole + _atom("quotient", (rest,), low // by, high // by, by)

    def __mod__(self, by: int) -> "Index":
        return self - self // by * by


def _scaled(low: Size, high: Size, factor: Size) -> tuple[Size, Size]:
    a, b = low * factor, high * factor
    return (a, b) if least(factor) >= 0 else (b, a) if most(factor) <= 0 else (smaller(a, b), larger(a, b))


def _sum(terms: Mapping[Expr, int], constant: int) -> Index:
    atoms = sorted((atom for atom, factor in terms.items() if factor != 0), key=lambda atom: atom.key)
    return Index("sum", tuple(atoms), (plain(constant), *(plain(terms[atom]) for atom in atoms)))


def _atom(op: str, operands: tuple[Expr, ...], low: int, high: int, *rest: Any) -> Index:
    return fixed(low) if low == high else _sum({Expr(op, operands, (plain(low), plain(high), *rest)): 1}, 0)


def _coarser(x: Index, by: int) -> Index:
    """x // by, where that divides every factor."""
    return _sum({atom: factor // by for atom, factor in x.terms.items()}, x.constant // by)


@functools.lru_cache(maxsize=4096)
def fixed(value: int) -> Index:
    return _sum({}, value)


@functools.lru_cache(maxsize=4096)
def variable(name: str, size: int) -> Index:
    return _atom("variable", (), 0, size - 1, name)


def axes(shape: Shape) -> list[Index]:
    """A variable for each axis of a result."""
    return [variable(f"i{axis}", size) for axis, size in enumerate(shape)]


def clamp(x: Index, size: int) -> Index:
    """The nearest position in range(size)."""
    return x if x.within(size) else _atom("clamp", (x,), *(smaller(larger(v, 0), size - 1) for v in x.bounds), size)


def confine(x: Index, size: int) -> Index:
    """Some position in range(size), and x if x is one. Unlike `clamp`, this keeps a run of elements together."""
    if most(shared := common(size, *x.terms.values())) > 1 and x.terms:
        return confine(_coarser(x, shared), size // shared) * shared + x.constant % shared
    return x if x.within(size) else _atom("confine", (x,), 0, size - 1, size)


def inside(x: Index, size: int) -> Scalar:
    """Whether x is in range(size)."""
    if most(shared := common(size, *x.terms.values())) > 1:
        x, size = _coarser(x, shared), size // shared
    low, high = x.bounds
    if (sure := x.within(size)) or most(high) < 0 or least(low - size) >= 0:
        return number(sure, "bool")
    return Scalar("inside", (x,), (size,), "bool")


def position(x: Scalar, size: int) -> Index:
    """Data as a position, kept within range(size)."""
    if x.op in ("number", "size"):
        return fixed(smaller(larger(plain(x.data[0]), 0), size - 1))
    if x.op == "index" and varies(size) and isinstance(at := x.operands[0], Index):
        return clamp(at, size)
    return _atom("position", (x,), 0, size - 1)


def as_value(x: Index) -> Scalar:
    return Scalar("index", (x,)) if x.terms else number(x.constant, "int32")


def limit_of(reduction: Expr) -> Scalar | None:
    """How many of its terms count, if data says that and the others are masked. They need not be computed."""
    counter, term = reduction.operands
    if term.op != "where" or term.operands[0].op != "less":
        return None
    place, limit = term.operands[0].operands
    masked = place == as_value(_sum({counter: 1}, 0)) and term.operands[2] == neutral(reduction.data[0], term.dtype)
    return limit if masked and isinstance(limit, Scalar) and counter not in limit.variables else None


def flatten(index: Sequence[Index], shape: Shape) -> Index:
    offset = fixed(0)
    for at, size in zip(index, shape, strict=True):
        offset = offset * size + at
    return offset


def unravel(offset: Index, shape: Shape) -> list[Index]:
    above = [offset // math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return [at - above[axis - 1] * shape[axis] if axis else at for axis, at in enumerate(above)]


def substitute(
    root: Expr,
    replacements: Mapping[Expr, Any],
    buffers: Mapping[Any, Any] | None = None,
    resize: Callable[[Size], Size] | None = None,
) -> Any:
    """The formula, simplified again, with indices for variables, values for symbols, and other buffers or sizes."""

    def rebuild(node: Expr, *operands: Any) -> Expr:
        if node in replacements:
            return replacements[node]  # type: ignore[no-any-return]
        data = mapped(node.data, resize) if resize else node.data
        if node.op == "reduce":  # its variable stays an atom, unless it now has one value
            counters = operands[0].operands if resize else node.operands[:1]
            return Scalar("reduce", (*counters, operands[1]), data, node.dtype) if counters else operands[1]
        if isinstance(node, Index):
            return sum((x * factor for x, factor in zip(operands, data[1:], strict=True)), fixed(data[0]))
        if node.op in _SIMPLIFIED:
            return _SIMPLIFIED[node.op](operands[0], data[-1])
        if node.op == "size":
            return number(data[0], node.dtype)
        if node.op in FUNCTIONS:
            return apply(node.op, *operands)
        if node.op == "load" and buffers:
            return load(buffers[node.data[0]], operands[0], node.data[1])
        if isinstance(node, Scalar):
            return Scalar(node.op, operands, node.data, node.dtype)
        return _atom(node.op, operands, *data)

    return root.fold(rebuild)


_SIMPLIFIED: dict[str, Callable[[Any, Any], Expr]] = {
    "quotient": Index.__floordiv__,
    "clamp": clamp,
    "confine": confine,
    "inside": inside,
    "cast": cast,
}
