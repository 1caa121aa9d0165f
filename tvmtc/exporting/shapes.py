"""The shapes that a library takes, and those that it then gives. deploying/c/shapes.h agrees."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvmtc.errors import UserError
from tvmtc.exporting.manifest import Manifest, TensorSpec, Variant
from tvmtc.text import printable
from tvmtc.workload import extent
from tvmtc.workload.extent import Size
from tvmtc.workload.op import by

_REMEMBERED = 1024


@dataclass(frozen=True)
class Fit:
    """A library's tensors in one call."""

    values: dict[str, int]  # of its symbols
    copies: int  # the samples that run side by side
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]

    @functools.cached_property
    def elements(self) -> int:
        return sum(math.prod(x.shape) for x in self.inputs)

    def among(self, variants: Sequence[Variant]) -> int:
        """The first that serves it, of one card's from the smallest up."""
        serving = (x.band.elements >= self.elements if x.band else x.copies >= self.copies for x in variants)
        return list(serving).index(True)


class Shapes:
    """`inputs`, `outputs` and `copies` hold Extents where they vary. A range of batches is one symbol."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest, self.inputs, self.outputs = manifest, manifest.inputs, manifest.outputs
        self.copies: Size = manifest.copies
        if ranges := manifest.ranges:
            self.copies = extent.decode(ranges.copies)
            self.inputs, self.outputs = _decoded(self.inputs, ranges.inputs), _decoded(self.outputs, ranges.outputs)
        elif batches := manifest.batches:
            self.copies = extent.ranged("batch", batches.least, batches.most)
            self.inputs = _stacked(self.inputs, batches.input_rows, self.copies)
            self.outputs = _stacked(self.outputs, batches.output_rows, self.copies)
        self.symbols = extent.symbols(self.inputs)
        places = [(at, axis, size) for at, x in enumerate(self.inputs) for axis, size in enumerate(x.shape)]
        self._axes = {x: [place for place in places if extent.symbols(place[2]) == [x]] for x in self.symbols}
        self._fit = functools.lru_cache(_REMEMBERED)(functools.partial(_fit, self._axes, self._tensors))

    @property
    def _tensors(self) -> tuple[Size, list[TensorSpec], list[TensorSpec]]:
        return self.copies, self.inputs, self.outputs

    def at(self, values: dict[str, int]) -> Fit:
        return Fit(values, *extent.at(self._tensors, values))

    @property
    def usual(self) -> Fit:
        """For a caller who has no inputs: the middle band's typical shape, or else the largest batch."""
        bands = [x.band for x in self.manifest.variants if x.band and x.target == self.manifest.target]
        return self.at(bands[len(bands) // 2].typical if bands else {x.name: x.most for x in self.symbols})

    def of(self, shapes: Sequence[Sequence[int]]) -> Fit:
        """For inputs with these shapes, which must be within the library's range."""
        fit = self._fit(tuple(map(tuple, shapes)))
        for at, (spec, shape) in enumerate(zip(fit.inputs, shapes, strict=True)):
            if list(shape) != spec.shape:
                raise self.refusal(at, by(shape) or "a scalar")
        return fit

    def refusal(self, at: int, found: str) -> UserError:
        spec = self.inputs[at]
        fix = f"give {spelt(spec.shape)} {spec.dtype}, as it was exported"
        for symbol in extent.symbols(spec):
            if len(axes := self._axes[symbol]) > 1 and symbol.size == self.copies:
                fix += ", with as many samples in each input"
            elif len(axes) > 1:
                named = (f"axis {axis} of '{printable(self.inputs[other].name)}'" for other, axis, _ in axes)
                fix += f", with {' equal to '.join(named)}"
        return UserError(f"the input '{printable(spec.name)}' is {found}", fix)


def spelt(shape: Sequence[Size]) -> str:
    """As in (1..8)x3x(256..1024 by 32)."""
    return "x".join(map(_spelt, shape))


def _spelt(size: Size) -> str:
    least, most = extent.least(size), extent.most(size)
    step = extent.divisor(size - least)
    return str(size) if least == most else f"({least}..{most}{f' by {step}' * (step > 1)})"


def _fit(axes: dict[extent.Symbol, list[tuple[int, int, Size]]], tensors: Any, shapes: Sequence[Sequence[int]]) -> Fit:
    """With each symbol as near as it can be to what the first of its axes says."""
    values = {}
    for symbol, ((at, axis, size), *_) in axes.items():
        value = shapes[at][axis] * symbol.most // extent.most(size) if axis < len(shapes[at]) else 0
        values[symbol.name] = min(max(symbol.least, value - value % symbol.step), symbol.most)
    return Fit(values, *extent.at(tensors, values))


def _decoded(specs: list[TensorSpec], shapes: list[list[Any]]) -> list[TensorSpec]:
    return [replace(x, shape=list(map(extent.decode, shape))) for x, shape in zip(specs, shapes, strict=True)]


def _stacked(specs: list[TensorSpec], rows: list[int], samples: Size) -> list[TensorSpec]:
    return [replace(x, shape=[n * samples, *x.shape[1:]]) if n else x for x, n in zip(specs, rows, strict=True)]
