"""Write y straight from registers, where each lane holds a run of neighbouring channels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tvmtc.kernels.common import kit
from tvmtc.kernels.common.epilogue import add_packed, finish
from tvmtc.kernels.common.kit import Expr, div_mod, load_or_zero, registers, store
from tvmtc.kernels.common.requantize import Requantizer
from tvmtc.kernels.common.sizes import cdiv, ragged, strides
from tvmtc.kernels.common.view import View
from tvmtc.workload.extent import varies

Vectors = list[list[Expr]]  # the packed words of each access that a run takes
_EARLY_WORDS = 32  # a lane with more of a quantized layer's constants leaves them in memory until it needs them


@dataclass(frozen=True)
class Place:
    """Where a lane's run lies in the output of the view's plain convolution."""

    pixel: Expr
    channel: Expr  # within the group
    group: Expr
    valid: tuple[Expr, ...] = ()  # conditions besides lying inside y


class _Target(NamedTuple):
    """Where one access lies in y or the residual."""

    offset: Expr
    position: Sequence[Expr]  # in the image; empty unless something needs it
    inside: list[Expr]


def _whole_shape(buffer: Any, shape: Sequence[int]) -> list[int]:
    """Of the buffer that a tensor is, or is a slice of."""
    return [size if varies(size) else int(held) for size, held in zip(shape, buffer.shape, strict=True)]


class Outputs:
    """For float layers. `outputs_for` picks the class."""

    def __init__(
        self, view: View, buffers: Mapping[str, Any], run: int, tile: tuple[int, int], paired: bool = True
    ) -> None:
        """`paired` is that of `finish`."""
        self.paired = paired
        self.shapes = {x: _whole_shape(buffers[x], view.layer.y_shape) for x in ("y", "residual") if x in buffers}
        self.view, self.layer, self.run, self.width = view, view.layer, run, view.store_width(run)
        self.ragged_rows = ragged(view.plain.pixels, tile[0])
        self.ragged_columns = ragged(view.plain.group_out, tile[1])
        self.at = {name: kit.pointer(buffer) for name, buffer in buffers.items() if name not in ("x", "w", "levels")}
        self.words = cdiv(self.width * view.y_item, 4)
        self.firsts = range(0, run, self.width)
        self.needs_position = view.planar or view.dealt is not None or bool(view.layer.shuffle)

    def bias(self, place: Place) -> Vectors:
        """Whatever a run needs for its channels."""
        if not self.layer.bias:
            return []
        return [self._fetch("bias", *self._channel(place, first), self.view.item) for first in self.firsts]

    def early_biases(self, places: Sequence[Place]) -> list[Vectors | None]:
        """For each run of one of a lane's rows, before the main loop."""
        return [self.bias(replace(place, valid=())) for place in places]

    def residual(self, place: Place) -> Vectors:
        targets = (self._target(place, first, "residual") for first in self.firsts) if self.layer.residual else ()
        return [self._fetch("residual", target.offset, target.inside, self.view.item) for target in targets]

    def write(self, place: Place, sums: Sequence[Expr], bias: Vectors, residual: Vectors) -> None:
        cells = registers("out", 4, "uint32")
        for index, first in enumerate(self.firsts):
            words, target = [cells[i] for i in range(self.words)], self._target(place, first)
            addends = (vectors[index] if vectors else [] for vectors in (bias, residual))
            self._finish(place, first, target, sums[first : first + self.width], *addends, words=words)
            store("global", self.at["y"](target.offset), words, self.width, self.view.y_item, target.inside)

    def write_rows(
        self,
        places: Sequence[Place],
        sums_of: Callable[[int], Sequence[Expr]],
        biases: Sequence[Vectors | None],
        residuals: Sequence[Vectors],
    ) -> None:
        """All of a lane's runs, given row by row. Biases that are not yet loaded serve all rows before the next."""
        runs, loaded = len(biases), list(biases)
        for i in sorted(range(len(places)), key=lambda i: i % runs * (None in biases)):
            if (bias := loaded[i % runs]) is None:
                bias = loaded[i % runs] = self.bias(replace(places[i], valid=()))
            self.write(places[i], sums_of(i), bias, residuals[i])

    def _finish(
        self, place: Place, first: int, target: _Target, sums: Sequence[Expr], *addends: list[Expr], words: list[Expr]
    ) -> None:
        bias, residual = addends
        finish(self.layer, add_packed(self.layer.dtype, sums, bias) if bias else sums, residual, words, self.paired)

    def _fetch(self, name: str, offset: Expr, inside: Sequence[Expr], item: int) -> list[Expr]:
        """One access's worth of a tensor, or zeros."""
        count, cells = min(self.width, 16 // item), registers("addend", cdiv(self.width * item, 4), "uint32")
        return [
            word
            for at in range(0, self.width, count)
            for word in load_or_zero(cells, at * item // 4, self.at[name](offset + at), count, inside, item)
        ]

    def _channel(self, place: Place, first: int) -> tuple[Expr, list[Expr]]:
        """The layer's own channel, and the conditions for it to exist."""
        channel = place.channel + first
        inside = [*place.valid, *[channel < self.view.plain.group_out] * self.ragged_columns]
        if self.view.dealt:
            _, channel = div_mod(channel, self.layer.group_out)
        return place.group * self.layer.group_out + channel, inside

    def _target(self, place: Place, first: int, name: str = "y") -> _Target:
        layer, plain, (channel, inside) = self.layer, self.view.plain, self._channel(place, first)
        inside += [kit.less(place.pixel, plain.pixels)] if self.ragged_rows else []
        if not self.needs_position:
            return _Target(place.pixel * self.shapes[name][-1] + channel, (), inside)
        sample, *position = kit.unravel(place.pixel, (plain.batch, *plain.out_image))
        if phases := self.view.dealt:
            phase = kit.unravel(kit.div(place.channel + first, layer.group_out), layer.stride)
            axes = zip(position, layer.stride, phase, phases.shift, strict=True)
            position = [kit.keep("dealt", at * step + p - shift) for at, step, p, shift in axes]
            inside += [kit.below(at, size) for at, size in zip(position, layer.out_image, strict=True)]
        if layer.shuffle:
            *within, channel = kit.unravel(channel, (*layer.shuffle, layer.y_channels))
            position = [at * step + p for at, step, p in zip(position, layer.shuffle, within, strict=True)]
        index = (sample, channel, *position) if self.view.planar else (sample, *position, channel)
        return _Target(kit.dot(index, strides(self.shapes[name])), position, inside)


class QuantizedOutputs(Outputs):
    """A run's "bias" is its scales, followed by its offsets if they are the same for every pixel.

    `seeded` sums start at their `offsets`, which the epilogue then neither loads nor adds.
    """

    def __init__(
        self, view: View, buffers: Mapping[str, Any], run: int, tile: tuple[int, int], seeded: bool = False
    ) -> None:
        super().__init__(view, buffers, run, tile)
        self.requantizer, self.seeded = Requantizer(view.layer, buffers), seeded
        self.needs_position |= not self.requantizer.uniform

    def bias(self, place: Place) -> Vectors:
        names = ["scale"] * (not self.layer.sums) + ["offset"] * (self.requantizer.uniform and not self.seeded)
        channels = (self._channel(place, first) for first in self.firsts)
        return [[word for name in names for word in self._fetch(name, *channel, 4)] for channel in channels]

    def early_biases(self, places: Sequence[Place]) -> list[Vectors | None]:
        words = len(places) * self.run * (1 if self.seeded else 2)
        return super().early_biases(places) if words <= _EARLY_WORDS else [None] * len(places)

    def offsets(self, places: Sequence[Place], runs: int) -> Iterator[list[Expr]]:
        """For all of a lane's runs, given row by row."""
        loaded: list[list[Expr]] = []
        for index, place in enumerate(places):
            if not self.requantizer.uniform:
                yield [
                    word for first in self.firsts for word in self._offsets(place, first, self._target(place, first))
                ]
                continue
            if index < runs:
                channels = (self._channel(replace(place, valid=()), first) for first in self.firsts)
                loaded.append([word for channel in channels for word in self._fetch("offset", *channel, 4)])
            yield loaded[index % runs]

    def _offsets(self, place: Place, first: int, target: _Target) -> list[Expr]:
        at = self.requantizer.offset_row(target.position) + self._channel(place, first)[0]
        return self._fetch("offset", at, target.inside, 4)

    def weight_zeros(self, place: Place) -> list[Expr]:
        return [word for first in self.firsts for word in self._fetch("w_zero", *self._channel(place, first), 4)]

    def _finish(
        self, place: Place, first: int, target: _Target, sums: Sequence[Expr], *addends: list[Expr], words: list[Expr]
    ) -> None:
        (constants, residual), scales = addends, 0 if self.layer.sums else self.width
        if self.seeded:
            sums = list(map(kit.i32, sums))
        else:
            offsets = constants[scales:] or self._offsets(place, first, target)
            sums = [self.requantizer.offset(total, offset) for total, offset in zip(sums, offsets, strict=True)]
        self.requantizer.pack(sums, constants[:scales], residual, words)


def outputs_for(
    view: View, buffers: Mapping[str, Any], run: int, tile: tuple[int, int], seeded: bool = False, paired: bool = True
) -> Outputs:
    if view.layer.quantized:
        return QuantizedOutputs(view, buffers, run, tile, seeded)
    return Outputs(view, buffers, run, tile, paired)
