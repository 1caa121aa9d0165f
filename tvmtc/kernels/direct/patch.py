"""A thread's footprint at its place in a tensor: addresses, guards and loads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvmtc.compat.core import T
from tvmtc.kernels.common import kit
from tvmtc.kernels.common.kit import Expr, i32, keep, registers
from tvmtc.kernels.common.sizes import cdiv, strides
from tvmtc.kernels.direct.cells import Cells, number_of
from tvmtc.kernels.direct.footprint import Footprint, Piece
from tvmtc.kernels.direct.tile import Tile
from tvmtc.workload.conv import Shape

Fetched = list[list[Expr]]  # the words of each piece of a row


@dataclass
class Patch:
    """`origin` is a pixel of `sample`. Nothing is read or written unless all of `valid` hold."""

    footprint: Footprint
    sample: Expr
    origin: Sequence[Expr]
    channel: Expr
    valid: Sequence[Expr] = ()
    pitch: int = 0  # of a slice

    def __post_init__(self) -> None:
        footprint, image = self.footprint, [span.size for span in self.footprint.spans]
        if footprint.planar:
            per_sample, self.per_channel, *self.strides = strides((1, footprint.channels, *image))
        else:
            per_sample, *self.strides, self.per_channel = strides((1, *image, self.pitch or footprint.channels))
        start = (self.sample, self.channel, *self.origin)
        self.base = keep("base", kit.dot(start, (per_sample, self.per_channel, *self.strides)))

    def locate(self, row: Shape, piece: Piece) -> tuple[Expr, list[Expr]]:
        """The offset of a piece, and the conditions for it to be in the tensor."""
        spans, inside = self.footprint.spans, list(self.valid)
        shifts = [*(span.offsets[i] for span, i in zip(spans, row, strict=False)), piece.column]
        for span, origin, shift in zip(spans, self.origin, shifts, strict=True):
            inside += [origin >= -shift] if shift < 0 else []
            inside += [kit.less(origin, span.size - shift)] if span.may_overrun(shift) else []
        *steps, per_channel = map(kit.one_parameter, (*self.strides, self.per_channel))
        return self.base + (kit.dot(shifts, steps) + piece.channel * per_channel), inside

    def fetch(self, tensor: kit.Pointer, row: Shape) -> Fetched:
        return [self.fetch_piece(tensor, row, piece) for piece in self.footprint.pieces]

    def fetch_piece(self, tensor: kit.Pointer, row: Shape, piece: Piece) -> list[Expr]:
        count, item, (offset, inside) = len(piece.cells), self.footprint.item, self.locate(row, piece)
        return kit.load_or_zero(
            registers("raw", cdiv(count * item, 4), "uint32"), 0, tensor(offset), count, inside, item
        )

    def unpack(self, dtype: str, fetched: Fetched, cells: Cells, first: int = 0) -> None:
        for piece, words in zip(self.footprint.pieces, fetched, strict=True):
            for index, cell in enumerate(piece.cells):
                if cell is not None:
                    cells[first + cell] = number_of(dtype, words, index)


def output_patch(tile: Tile, place: Sequence[Expr], channel: Expr, valid: Sequence[Expr] = (), pitch: int = 0) -> Patch:
    """`place` is the tile's in `Tile.grid`."""
    origin = [at * axis.y.step for at, axis in zip(place[1:], tile.axes, strict=True)]
    return Patch(tile.y, place[0], origin, channel, valid, pitch)


def input_patch(tile: Tile, place: Sequence[Expr], channel: Expr, rolled_tap: Expr, pitch: int = 0) -> Patch:
    layer, valid = tile.layer, []
    origin = [at * axis.x.step for at, axis in zip(place[1:], tile.axes, strict=True)]
    for axis, tap in enumerate(kit.unravel(rolled_tap, layer.window[: tile.rolled])):
        stride, shift = layer.stride[axis], tap * layer.dilation[axis] - layer.padding[axis][0]
        if layer.transposed:
            spread = keep("spread", i32(place[1 + axis] - shift))
            origin[axis], rest = kit.div_mod(keep("positive", T.max(spread, 0)), stride)
            valid += [kit.below(spread, layer.image[axis] * stride), rest < 1]
        else:
            origin[axis] = keep("origin", place[1 + axis] * stride + shift)
            valid += [kit.below(origin[axis], layer.image[axis])] * any(layer.padding[axis])
    return Patch(tile.x, place[0], origin, channel, valid, pitch)


def stream_rows(tile: Tile, patch: Patch, x: kit.Pointer, ahead: int) -> Iterator[tuple[Shape, Cells]]:
    """Start loading `ahead` rows now. Then give each row of input with its cells, while later rows load."""
    rows = tile.x.rows
    loading = [patch.fetch(x, row) for row in rows[:ahead]]

    def remaining() -> Iterator[tuple[Shape, Cells]]:
        for index, row in enumerate(rows):
            cells = Cells("row", tile.x.row_cells, tile.layer)
            patch.unpack(tile.layer.dtype, loading[index], cells)
            yield row, cells
            if len(loading) < len(rows):
                loading.append(patch.fetch(x, rows[len(loading)]))

    return remaining()
