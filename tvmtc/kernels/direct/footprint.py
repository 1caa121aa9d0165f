"""The part of a tensor that one thread touches, as rows along the last axis, each cut into aligned accesses."""

import functools
import itertools
import math
from collections import defaultdict
from typing import NamedTuple

from tvmtc.kernels.common.sizes import cdiv
from tvmtc.kernels.direct.axis import Span
from tvmtc.workload.conv import Shape
from tvmtc.workload.extent import divisor


class Piece(NamedTuple):
    """One access. It lies wholly inside the image or wholly outside."""

    column: int  # of its first element, from the tile's origin
    channel: int
    cells: tuple[int | None, ...]  # where each element belongs in a row, which is (offset, channel); None if unused


class Footprint:
    """`run` neighbouring channels, starting at a multiple of `run`, at the offsets of each span."""

    def __init__(self, spans: tuple[Span, ...], channels: int, run: int, planar: bool, item: int) -> None:
        self.spans, self.channels, self.run, self.item = spans, channels, run, item
        self.planar = planar and channels > 1
        self.pieces, self.row_words = _cut(spans[-1], channels, run, self.planar, item)
        self.row_count = math.prod(len(span.offsets) for span in spans[:-1])
        self.row_cells = len(spans[-1].offsets) * run
        self.cells, self.accesses = self.row_count * self.row_cells, self.row_count * len(self.pieces)

    @property
    def rows(self) -> list[Shape]:
        """Each as indices into the offsets of the leading spans."""
        return list(itertools.product(*(range(len(span.offsets)) for span in self.spans[:-1])))

    @functools.cached_property
    def load_instructions(self) -> int:
        """To read all of it into 32-bit numbers. A guarded load takes a predicate and zeros."""
        guarded = 1 - math.prod(span.unguarded for span in self.spans)
        guards = guarded * (self.accesses + self.row_count * self.row_words / 2)
        return round(self.accesses + guards + self.cells * (self.item < 4))

    def cache_clocks(self, lanes: int, distinct: int) -> float:
        """For a warp to pass all of it through L1, a line a clock.

        In channels-last tensors, `lanes` neighbouring lanes stand on one tile and take `distinct` runs of channels.
        """
        covered = self.item * (1 if self.planar else min(32, distinct) * self.run)
        tiles, pitch = 32 / min(32, lanes), self.item * (1 if self.planar else self.channels)
        for span in reversed(self.spans):
            along = min(tiles, span.tiles)
            if along > 1:
                covered = round(along * min(span.step * pitch, max(128, covered)))
            tiles, pitch = tiles / along, pitch * span.size
        if tiles > 1:  # further samples
            covered = round(tiles * min(pitch * (self.channels if self.planar else 1), max(128, covered)))
        return self.accesses * max(2, covered / 128)  # a warp's addresses alone take two clocks

    def block_bytes(self, tiles: float, channels: int) -> int:
        """What some consecutive tiles touch together, in whole sectors."""
        extents = []
        for span in reversed(self.spans):
            if not span.offsets:
                return 0
            along = min(tiles, span.tiles)
            reach = (along - 1) * span.step + span.offsets[-1] - span.offsets[0] + 1
            extents.append(min(span.size, reach, along * len(span.offsets)))
            tiles = max(1, tiles / span.tiles)
        size = channels * self.item
        if not self.planar and channels < self.channels:  # on average, for a run that starts anywhere it can
            size += 32 - math.gcd(32, size)
        return round(tiles * math.prod(extents) * size)


@functools.lru_cache(maxsize=4096)
def _cut(span: Span, channels: int, run: int, planar: bool, item: int) -> tuple[tuple[Piece, ...], int]:
    """A row's pieces, and the registers that they fill."""
    pitch = 1 if planar else channels
    aligned = divisor(span.size * pitch, span.step * pitch) if planar or run == channels else math.gcd(run, channels)
    width = math.gcd(16 // item, aligned)
    vectors: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
    for cell, (column, channel) in enumerate(itertools.product(span.offsets, range(run))):
        plane, at = (channel, column) if planar else (0, column * pitch + channel)
        vectors[plane, at // width][at] = cell
    pieces = []
    for (plane, _), cells in vectors.items():
        count = 1 << (min(cells) ^ max(cells)).bit_length()  # the narrowest aligned access that covers them
        first = min(cells) // count * count
        pieces.append(Piece(first // pitch, plane + first % pitch, tuple(map(cells.get, range(first, first + count)))))
    return tuple(pieces), sum(cdiv(len(piece.cells) * item, 4) for piece in pieces)
