"""A layer's prologue, as one packed fma on each word of A's fragments."""

from collections.abc import Sequence

from tvmtc.compat.core import T
from tvmtc.kernels.common.gemm import Gains
from tvmtc.kernels.common.kit import Expr, div, div_mod, keep, ptx, registers, swizzled, u32

_MINUS_ZEROS = 0x80008000  # adding them changes no product


def first_sample(gains: Gains, first_pixel: Expr) -> Expr:
    """The row of x_gain and x_shift with which a tile's tables start."""
    return div(first_pixel, gains.sample_pixels) if gains.rows != 1 else 0


class Scaler:
    """Each lane points ldmatrix at the row of its pixel's sample, so the gains arrive laid out as the fragment is."""

    def __init__(self, gains: Gains, first_pixel: Expr, fragment_rows: Sequence[Expr], lane: Expr) -> None:
        self.gains, self.samples, self.half, self.count = gains, [0], lane // 8 % 2, 2
        if gains.samples > 1:  # otherwise two words serve all rows
            _, start = div_mod(first_pixel, gains.sample_pixels)
            samples = (div(start + row + lane % 16, gains.sample_pixels) for row in fragment_rows)
            self.samples = [keep("sample", T.min(sample, gains.samples - 1)) for sample in samples]
            self.half, self.count = lane // 16, 4
        self.words = [[registers(name, self.count, "uint32") for name in gains.names] for _ in self.samples]

    def load(self, tables: Expr, chunk: Expr) -> None:
        """For the 16 channels from a chunk of 8 on."""
        for sample, words in zip(self.samples, self.words, strict=True):
            address = tables + swizzled(sample, chunk + self.half, 2 * self.gains.bk)
            for table, cells in enumerate(words):
                instruction = f"ldmatrix.sync.aligned.m8n8.x{self.count}.shared.b16"
                ptx(instruction, *(cells[e] for e in range(self.count)), u32(address + table * self.gains.table_bytes))

    def apply(self, fragments: Sequence[Sequence[Expr]]) -> None:
        """In place. The instruction's ReLU keeps a NaN."""
        conv = self.gains.conv
        assert conv.prologue
        instruction = f"fma.rn{'.relu' * conv.prologue.relu}.{'b' * (conv.dtype == 'bfloat16')}f16x2"
        for index, fragment in enumerate(fragments):
            gain, *shift = self.words[index % len(self.words)]
            for e, word in enumerate(fragment):
                at = e * self.count // 4
                ptx(instruction, word, word, gain[at], shift[0][at] if shift else u32(_MINUS_ZEROS))
