"""Buffers, and the steps that fill them."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from tvmtc.graph import limits
from tvmtc.graph.ir import require_size
from tvmtc.rewrite.variant import Variant
from tvmtc.workload.conv import Shape
from tvmtc.workload.expression import Expr
from tvmtc.workload.formula import Formula
from tvmtc.workload.index import substitute

_SERIALS = itertools.count()


@dataclass(eq=False, repr=False)
class Buffer:
    """Flat memory: an input of the model, a constant (which has `read`), or the result of a `step`."""

    size: int
    dtype: str
    read: Callable[[], np.ndarray] | None = None
    step: "Step | None" = None
    beside: "Buffer | None" = None  # for a layer's statistics: its result, whose step writes both
    weight: bool = False  # an input that is one, or what follows from such inputs and constants alone
    serial: int = field(default_factory=_SERIALS.__next__)  # a buffer is made after those that it is computed from

    def __post_init__(self) -> None:
        require_size(self.size, limits.CONSTANT_ELEMENTS if self.read else limits.ELEMENTS)
        if needs := self.step.needs if self.step else [self.beside] if self.beside else ():
            self.weight = any(x.weight for x in needs) and all(x.is_ready for x in needs)
            self.weight = self.weight and not (self.step and self.step.variant.inner.symbols)

    @property
    def is_ready(self) -> bool:
        """Before the first launch that depends on the model's data."""
        return bool(self.read or self.weight)

    def __repr__(self) -> str:
        return f"buffer{self.serial}"

    @property
    def bytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize


@dataclass(frozen=True, eq=False)
class Step:
    """One launch. Its result is the last argument, after `sources`."""

    name: str  # text from the model's file
    kernel: Formula | Variant
    sources: tuple[Buffer, ...]  # of a layer, in the order of `Conv.tensors`, with weights as in `Conv.w_shape`
    slices: Mapping[str, int] = field(default_factory=dict)  # the knobs for those tensors that are parts of buffers
    into: Buffer | None = None  # its result is the memory of this, with one more slice filled in
    #: For one part of a layer: the elements at which its x, residual and y start in their buffers.
    starts: Mapping[str, int] = field(default_factory=dict)

    @property
    def needs(self) -> tuple[Buffer, ...]:
        return (*self.sources, *filter(None, (self.into, *(x.beside for x in self.sources))))

    @property
    def variant(self) -> Variant:
        return self.kernel if isinstance(self.kernel, Variant) else Variant(self.kernel)


def loaded_by(body: Expr) -> list[Buffer]:
    return list(dict.fromkeys(node.data[0] for node in body.walk() if node.op == "load"))


def formula_step(name: str, shape: Shape, dtype: str, body: Expr) -> Step:
    """With its buffers numbered, a formula that occurs again is the same kernel."""
    sources = loaded_by(body)
    numbered = substitute(body, {}, {buffer: number for number, buffer in enumerate(sources)})
    return Step(name, Formula(shape, dtype, numbered, tuple((x.size, x.dtype) for x in sources)), tuple(sources))


def needed_for(results: Iterable[Buffer]) -> list[Buffer]:
    """Everything that the results are computed from, and they themselves, in an order that works."""
    found, stack = set[Buffer](), list(results)
    while stack:
        if (buffer := stack.pop()) not in found:
            found.add(buffer)
            stack += buffer.step.needs if buffer.step else ()
    return sorted(found, key=lambda buffer: buffer.serial)


@dataclass(frozen=True)
class Abilities:
    """What a plan needs to know of a layer's kernel, besides its variant."""

    pack: Callable[[np.ndarray], np.ndarray] | None = None  # how it wants its weights
    slices: Collection[str] = ()  # the tensors that it can take as parts of wider buffers
    statistics: Shape | None = None  # as `kernels.template.Plan` has them
