"""Move the tiles of q, k, v and y between their tensors, shared memory and the tensor cores' fragments."""

from collections.abc import Iterator, Sequence
from typing import Any

from tvmtc.compat.core import T
from tvmtc.kernels.attention.plan import Tile
from tvmtc.kernels.common import kit
from tvmtc.kernels.common.kit import Expr, all_of, keep, ptx, u32, when
from tvmtc.kernels.common.sizes import ragged


class Mover:
    """A thread copies the same vector of every `apart`-th line."""

    def __init__(self, tile: Tile, buffer: Any, head: Sequence[Expr], shared: Expr, thread: Expr, threads: int) -> None:
        self.tile, self.at, self.shared, self.lane = tile, kit.pointer(buffer), shared, thread % 32
        across = tile.length // tile.vector
        self.apart = threads // across
        self.line, vector = kit.div_mod(thread, across)
        self.position = vector * tile.vector
        self.takes_part = threads % across == 0 or self.line < self.apart
        corner = tile.place.offset + kit.dot(head, tile.place.strides[:-2])
        self.in_tensor = keep("in_tensor", corner + self.line * tile.strides[0] + self.position)
        self.in_tile = keep("in_tile", shared + self.line * tile.pitch + 2 * self.position)

    def _vectors(self, token: Expr) -> Iterator[tuple[Expr, Expr, list[Expr]]]:
        """Of the tile that starts at a token: each one's two addresses, and the conditions for it to exist."""
        tile, start = self.tile, self.tile.oriented(token, 0)
        source = keep("source", self.in_tensor + kit.dot(start, tile.strides))
        left = [keep("left", size - at) for size, at in zip(tile.extents, start, strict=True)]
        with when(self.takes_part):
            for line in range(0, tile.lines, self.apart):
                inside = [kit.less(self.line + line, left[0])] * ragged(tile.extents[0], tile.lines)
                inside += [kit.less(self.position, left[1])] * ragged(tile.extents[1], tile.length)
                with when(line + self.apart <= tile.lines or self.line + line < tile.lines):
                    yield self.in_tile + line * tile.pitch, self.at(source + line * tile.strides[0]), inside

    def start_loading(self, token: Expr, slot: Expr = 0) -> None:
        """What lies outside the matrix becomes zero."""
        size = 2 * self.tile.vector
        for target, source, inside in self._vectors(token):
            read = [T.Select(all_of(*inside), u32(size), u32(0))] if inside else []
            ptx(f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global", u32(target + slot), source, size, *read)

    def store(self, token: Expr) -> None:
        vector = self.tile.vector
        for source, target, inside in self._vectors(token):
            cells = kit.registers("held", vector // 2, "uint32")
            kit.load("shared", words := [cells[i] for i in range(vector // 2)], source, vector)
            with when(*inside):
                kit.store("global", target, words, vector)

    def square(self, slot: Expr, token: Expr, channel: int, operand: str) -> list[Expr]:
        """16 tokens by 16 channels: the A fragment of "q", or two B fragments of "k" or of "v"."""
        tile, lane = self.tile, self.lane
        fast, slow = lane // 8 % 2 * 8, lane // 16 * 8
        line, position = tile.oriented(*((slow, fast) if operand == "k" else (fast, slow)))
        own = self.shared + (line + lane % 8) * tile.pitch + 2 * position
        address = own + slot + kit.dot(tile.oriented(token, channel), (tile.pitch, 2))
        cells = kit.registers(operand, 4, "uint32")
        words = [cells[i] for i in range(4)]
        turned = tile.transposed != (operand == "v")  # a word holds two neighbours in the sum
        ptx(f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * turned}.shared.b16", *words, u32(address))
        return words
