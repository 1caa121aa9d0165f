"""Along one spatial axis: which inputs the outputs of a tile meet, and through which taps."""

import functools
from typing import NamedTuple

from tvmtc.kernels.common.sizes import cdiv, exceeds
from tvmtc.workload.conv import Conv
from tvmtc.workload.extent import most


class Span(NamedTuple):
    """Tile t touches a tensor at t * step + each of the offsets."""

    size: int
    tiles: int
    step: int
    offsets: tuple[int, ...]

    def may_overrun(self, offset: int) -> bool:
        return exceeds((self.tiles - 1) * self.step + offset + 1, self.size)

    @property
    def unguarded(self) -> float:
        """The share of offsets that are inside for every tile."""
        return sum(at >= 0 and not self.may_overrun(at) for at in self.offsets) / max(1, len(self.offsets))


class Axis(NamedTuple):
    x: Span
    y: Span
    pairs: tuple[tuple[tuple[int, int], ...], ...]  # for each unrolled tap: indices into y's and x's offsets
    products: int


@functools.lru_cache(maxsize=1024)
def axis_of(layer: Conv, axis: int, tile: int, rolled: bool) -> Axis:
    """A transposed layer's tiles are whole strides, so that all have the same pairs. Pure padding is left out.

    On a `rolled` axis the kernel loops over the taps, and finds and guards each one's input itself.
    """
    size, outputs, stride = layer.image[axis], layer.out_image[axis], layer.stride[axis]
    tiles = cdiv(outputs, tile)
    y = Span(outputs, tiles, tile * (tiles != 1), tuple(range(min(tile, most(outputs)))))
    if rolled:
        return Axis(Span(size, size, 1, (0,)), y, (((0, 0),),), 1)
    step = y.step // stride if layer.transposed else y.step * stride
    reach = []
    for tap in range(layer.window[axis]):
        shift = tap * layer.dilation[axis] - layer.padding[axis][0]
        if layer.transposed:
            met = [(out, (out - shift) // stride) for out in y.offsets if (out - shift) % stride == 0]
        else:
            met = [(out, out * stride + shift) for out in y.offsets]
        reach.append([(out, at) for out, at in met if -(most(tiles) - 1) * step <= at < most(size)])
    index = {at: i for i, at in enumerate(sorted({at for met in reach for _, at in met}))}
    pairs = tuple(tuple((out, index[at]) for out, at in met) for met in reach)
    return Axis(Span(size, tiles, step, tuple(index)), y, pairs, sum(map(len, pairs)))
