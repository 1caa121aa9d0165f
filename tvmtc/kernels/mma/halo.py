"""A tile's input, loaded once for all taps.

Where a layer keeps its image's size, each tap is a fixed number of pixels from its output in memory's order. So a tile
needs one run of pixels, its patch, which each tap reads from another row on. A lane whose tap lies in the padding reads
zeros instead.
"""

import functools

from tvmtc.compat.core import T
from tvmtc.kernels.common import kit
from tvmtc.kernels.common.kit import Expr, Pointer, div_mod, keep
from tvmtc.kernels.common.sizes import cdiv
from tvmtc.kernels.mma.copies import Copy, TapBits, copy_async
from tvmtc.kernels.mma.plan import ZERO_BYTES, MmaPlan


class Patch:
    """Steps take each tap of `bk` channels in turn. The next channels' patch loads meanwhile, beside this one."""

    def __init__(self, plan: MmaPlan, x: Pointer, thread: Expr, pipeline: Expr, channel: Expr, m0: Expr) -> None:
        self.plan, self.x, self.m0, self.base = plan, x, m0, pipeline + plan.slots * plan.slot_bytes
        self.zeros = pipeline + plan.pipeline_bytes - ZERO_BYTES
        with kit.when(thread < ZERO_BYTES // 16):
            kit.store("shared", self.zeros + 16 * thread, [kit.u32(0)] * 4, 8)
        self.first, self.chunk = div_mod(thread, plan.bk // 8)
        self.apart, self.channel = plan.threads // (plan.bk // 8), keep("channel", channel + 8 * self.chunk)
        self.passes, self.turns = cdiv(plan.patch_rows, self.apart), plan.steps // plan.conv.taps
        self.fragments = kit.registers("fragments", plan.frags_m, "int32")

    def load_first(self) -> None:
        for index in range(self.passes):
            self._copy(0, index, [])

    def copies(self, step: Expr) -> list[Copy]:
        """Its share of the next patch. The last steps of a turn have none, as theirs would arrive too late."""
        turn, tap = div_mod(step, self.plan.conv.taps)
        count = cdiv(self.passes, self.plan.conv.taps - self.plan.stages + 2) * (self.turns > 1)
        return [functools.partial(self._copy, turn + 1, tap * count + i, [turn + 1 < self.turns]) for i in range(count)]

    def _copy(self, turn: Expr, index: Expr, wanted: list[Expr]) -> None:
        plan, row = self.plan, keep("row", self.first + index * self.apart)
        pixel = keep("pixel", self.m0 + row - plan.lead)
        target = self._start(turn) + kit.swizzled(row, self.chunk, 2 * plan.bk)
        source = self.x(pixel * plan.x_pitch + self.channel + turn * plan.bk)
        copy_async(target, source, 16, [kit.below(pixel, plan.conv.pixels)], [*wanted, row < plan.patch_rows])

    def _start(self, turn: Expr) -> Expr:
        return self.base + (turn & 1) * self.plan.patch_bytes if self.turns > 1 else self.base

    def read_from(self, row: Expr, chunk: Expr) -> None:
        """The lane's row in its first fragment, and its chunk of the first slice."""
        self.row, self.first_chunk, self.bits = row, chunk, TapBits(self.plan.conv)
        self.masks = [self.bits.mask(self.bits.corner(self.m0 + row + 16 * i)[1]) for i in range(self.plan.frags_m)]

    def move_to(self, step: Expr) -> None:
        """Set `fragments` for the step's first slice. A lane's zeros lie in the banks that its data would."""
        plan, (turn, tap) = self.plan, div_mod(step, self.plan.conv.taps)
        taps = kit.unravel(tap, plan.conv.window)
        row = keep("row", self.row + kit.dot(taps, plan.tap_pixels))
        offset, need = keep("offset", kit.swizzled(row, self.first_chunk, 2 * plan.bk)), self.bits.need(taps)
        first, zeros = keep("first", self._start(turn) + offset), keep("zeros", self.zeros + (offset & ZERO_BYTES - 1))
        for i, mask in enumerate(self.masks):
            kit.assign(self.fragments, i, T.Select(T.EQ(mask & need, need), first + i * 32 * plan.bk, zeros))
