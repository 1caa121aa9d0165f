"""What the two implicit-GEMM plans share: weight packing, channel order and the sizes of a split reduction."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tvmtc.kernels.common.sizes import cdiv, ragged, round_up
from tvmtc.kernels.common.view import View
from tvmtc.kernels.template import Packing
from tvmtc.workload.conv import CHANNELS_FIRST, Conv, Shape
from tvmtc.workload.extent import divisor, least, most


@functools.lru_cache(maxsize=256)
def fold_patches(conv: Conv) -> Conv:
    """The same channels-last bytes, read as a convolution with more channels and smaller strides.

    Where windows move in whole groups of pixels, as in a patch embedding, a group is one pixel with all their channels,
    which copies in wide vectors. Where they do not overlap from line to line, each band of lines is a sample.
    """
    group = divisor(conv.stride[-1], conv.window[-1], conv.image[-1], conv.padding[-1][0])
    if group == 1 or conv.groups > 1 or conv.dilation[-1] > 1 or (conv.in_channels % 8 == 0 and group <= 8):
        return conv
    if conv.layout == CHANNELS_FIRST:
        return conv
    before, after = conv.padding[-1]
    folded = replace(
        conv,
        in_channels=conv.in_channels * group,
        image=(*conv.image[:-1], conv.image[-1] // group),
        window=(*conv.window[:-1], conv.window[-1] // group),
        stride=(*conv.stride[:-1], conv.stride[-1] // group),
        padding=(*conv.padding[:-1], (before // group, after // group)),
    )
    band = conv.stride[0]
    if conv.rank == 1 or conv.span[0] != band or ragged(conv.image[0], band) or any(conv.padding[0]):
        return folded
    bands = conv.batch * conv.image[0] // band
    return replace(folded, batch=bands, image=(band, *folded.image[1:]), stride=(1, *folded.stride[1:]))


def channel_of_column(column: Any, run: int) -> Any:
    """The output channel that a column of B should compute, for integers, arrays or TIR.

    A lane's accumulators hold two columns out of every eight. In this order they are `run` neighbouring channels, which
    the lane stores with one instruction.
    """
    period = 4 * run
    return column // period * period + column % 8 // 2 * run + column % period // 8 * 2 + column % 2


@dataclass(frozen=True)
class WeightRows:
    """A row per output channel, zero-padded to whole 16-byte chunks."""

    channels: int
    depth: int
    run: int = 2  # rows come in the order of `channel_of_column`; 2 is the natural one
    chunk: int = 8  # elements in 16 bytes

    @property
    def shape(self) -> Shape:
        return (
            self.channels if self.run == 2 else round_up(self.channels, 4 * self.run),
            round_up(self.depth, self.chunk),
        )

    def apply(self, w: np.ndarray) -> np.ndarray:
        rows = np.zeros(self.shape, w.dtype)
        rows[: self.channels, : self.depth] = w.reshape(self.channels, self.depth)
        return rows[channel_of_column(np.arange(len(rows)), self.run)]


def weight_rows(view: View, run: int = 2) -> Packing:
    return view.packing(WeightRows(view.plain.out_channels, view.plain.depth, run, 16 // view.item))


@dataclass(frozen=True)
class Split:
    """A tile's reduction, split over the blocks of a cluster and over warps within each.

    A piece is `run` sums in each lane of a warp. Every piece has one owner, which adds up all its parts.
    """

    blocks: int
    warps_k: int
    positions: int  # warps that cover the tile once
    pieces: int  # per warp
    run: int
    overlaid: bool = False  # the inbox takes the place of the last pipeline stages, once all blocks are done with them

    @property
    def parts(self) -> int:
        return self.blocks * self.warps_k

    @property
    def piece_bytes(self) -> int:
        return 32 * self.run * 4

    @property
    def slots(self) -> int:
        """The most pieces that one block owns."""
        return cdiv(self.positions * self.pieces, self.blocks)

    @property
    def inbox_bytes(self) -> int:
        return self.slots * self.parts * self.piece_bytes if self.parts > 1 else 0

    @property
    def shared_bytes(self) -> int:
        """The inbox, and after it the barrier that counts what other blocks have sent."""
        return self.inbox_bytes * (not self.overlaid) + 16 * (self.blocks > 1)


class Gains:
    """A prologue's x_gain and x_shift load with each step, as swizzled tables with a row for each sample of the tile.

    Past the last channel they are zero like x, so the prologue's result is too.
    """

    def __init__(self, conv: Conv, tile_pixels: int, bk: int) -> None:
        self.conv, self.bk, self.names = conv, bk, conv.prologue.tensors if conv.prologue else ()
        self.rows = conv.batch if conv.prologue and conv.prologue.per_sample else 1
        self.sample_pixels = pixels = conv.pixels // self.rows
        beyond = tile_pixels - divisor(pixels, tile_pixels)  # the most that a tile has past its first sample
        self.samples = min(most(self.rows), 1 + cdiv(beyond, least(pixels)))
        self.table_bytes = round_up(self.samples, 8) * 2 * bk
        self.shared_bytes = len(self.names) * self.table_bytes
        self.loaded_rows = len(self.names) * self.samples

    def words(self, fragments: int) -> int:
        """That a lane reads for so many fragments of A."""
        return len(self.names) * (4 * fragments if self.samples > 1 else 2)


def tile_count(conv: Conv, bm: int, bn: int) -> int:
    return conv.groups * cdiv(conv.pixels, bm) * cdiv(conv.group_out, bn)


def covering(sizes: Sequence[int], extent: int) -> Iterator[int]:
    """Tile sizes worth trying on an axis: those that waste under a third of it, and the smallest that covers it."""
    for size in sizes:
        if size >= extent:
            yield size
            return
        if 2 * round_up(extent, size) < 3 * extent or size == sizes[0]:
            yield size
