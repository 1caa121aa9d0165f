"""A tile's input, loaded once for all taps.

Where a layer keeps its image's size, each tap is a fixed number of pixels from its output in memory's order. So a tile
needs one run of pixels, its patch, which each tap reads from another row on. A lane whose tap lies in the padding reads
zeros instead.
"""

from tvmtc.compat.core import T
from tvmtc.kernels.common import kit
from tvmtc.kernels.common.kit import Expr, Pointer, div_mod, keep
from tvmtc.kernels.common.sizes import cdiv, strides
from tvmtc.kernels.mma.copies import TapBits, copy_async, window_corner
from tvmtc.kernels.mma.plan import MmaPlan


class Patch:
    """Steps take each tap of `bk` channels in turn. The next channels' patch loads meanwhile, beside this one.

    Its rows are padded, not swizzled, so that a slice's place is a constant offset. cp.async is slow unless it writes
    whole sectors of 32 bytes. So only each pair of rows is padded, and the second swaps the halves of its sectors.
    """

    def __init__(self, plan: MmaPlan, x: Pointer, thread: Expr, pipeline: Expr, channel: Expr, m0: Expr) -> None:
        self.plan, self.x, self.m0, self.base = plan, x, m0, pipeline + plan.slots * plan.slot_bytes
        self.zeros = pipeline + plan.pipeline_bytes - plan.zero_bytes
        kit.store("shared", self.zeros + 16 * thread, [kit.u32(0)] * 4, 8, wanted=[thread < plan.zero_bytes // 16])
        row, chunk = div_mod(thread, plan.bk // 8)
        self.apart, self.turns = plan.threads // (plan.bk // 8), plan.steps // plan.conv.taps
        self.share = cdiv(cdiv(plan.patch_rows, self.apart), plan.conv.taps - plan.stages + 1) * self.apart  # of rows
        pixel, self.target = keep("pixel", m0 + row - plan.lead), self._place(row, chunk)
        self.source = keep("source", pixel * plan.x_pitch + channel + 8 * chunk)
        # Only taps in the padding would reach a row outside x, so that is left as it is.
        self.top = keep("top", T.max(0, -pixel))
        self.height = keep("height", T.max(0, T.min(plan.patch_rows - row, plan.conv.pixels - pixel) - self.top))
        limits = [*plan.conv.window[-2::-1], self.turns]
        (*line, self.turn), self._next_line = kit.counter("line", limits, [0] * len(limits))
        self.line = line[::-1]

    def _place(self, row: Expr, chunk: Expr) -> Expr:
        return keep("place", self.base + row * self.plan.patch_pitch + 16 * chunk - 32 * (row & chunk & 1))

    def _start(self, turn: Expr) -> Expr:
        return (turn & 1) * self.plan.patch_bytes if self.turns > 1 else 0

    def load_first(self) -> None:
        self._load_from(0, 0)
        self._load(0, self.plan.patch_rows)

    def load_share(self, column: int) -> None:
        """Of the next patch. A turn's last steps have none, as theirs would arrive too late."""
        if self.turns > 1:
            self._load(column * self.share, self.share)

    def _load_from(self, turn: Expr, down: Expr) -> None:
        """All that `_load` needs, so that it adds only constants."""
        plan = self.plan
        self._source = keep("source", self.source + down * plan.x_pitch + turn * plan.bk)
        self._target = keep("target", self.target + self._start(turn) + down * plan.patch_pitch)
        self._row = keep("row", down - self.top)
        self._height = keep("height", T.Select(kit.all_of(turn < self.turns), self.height, 0))

    def _load(self, first: int, rows: int) -> None:
        for down in range(first, first + rows, self.apart):
            source, wanted = self.x(self._source + down * self.plan.x_pitch), kit.below(self._row + down, self._height)
            copy_async(self._target + down * self.plan.patch_pitch, source, 16, [], [wanted])

    def read_from(self, row: Expr, chunk: Expr) -> list[Expr]:
        """From the lane's place in its first fragment, where each of the first step's fragments lies."""
        self.origins = [self._place(row + odd, chunk) - odd * self.plan.patch_pitch for odd in range(2)]
        self.bits = TapBits(self.plan.conv)
        corners = (window_corner(self.plan.conv, self.m0 + row + 16 * i) for i in range(self.plan.frags_m))
        self.masks = [self.bits.mask(low) for _, low in corners]
        return self._aim(0)

    def advance(self, column: int) -> list[Expr]:
        """The same for the step after the one with this tap of its line."""
        window = self.plan.conv.window
        if column == 0:
            self._load_from(self.turn + 1, kit.dot([*self.line, 0], strides(window)) * self.share)
        if column + 1 == window[-1]:
            self._next_line()
        return self._aim((column + 1) % window[-1])

    def _aim(self, column: int) -> list[Expr]:
        """A lane's zeros lie in the banks that its data would."""
        pitch, taps = self.plan.patch_pitch, [*self.line, column]
        down = kit.i32(keep("down", kit.dot(taps, self.plan.tap_pixels)))
        first = keep("first", T.Select(T.EQ(down & 1, 0), *self.origins) + self._start(self.turn) + down * pitch)
        zeros, insides = keep("zeros", self.zeros + (first & 127)), self.bits.inside(self.masks, taps)
        return [keep("at", T.Select(inside, first + 16 * i * pitch, zeros)) for i, inside in enumerate(insides)]
