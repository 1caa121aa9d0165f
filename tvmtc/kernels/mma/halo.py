"""A tile's input, loaded once for all taps.

Where a layer keeps its image's size, each tap is a fixed number of pixels from its output in memory's order. So a tile
needs one run of pixels, its patch, which each tap reads from another row on. A lane whose tap lies in the padding reads
zeros instead.
"""

from tvmtc.compat.core import T
from tvmtc.kernels.common import kit
from tvmtc.kernels.common.kit import Expr, Pointer, div_mod, keep
from tvmtc.kernels.common.sizes import cdiv, strides
from tvmtc.kernels.mma.copies import TapBits, copy_async
from tvmtc.kernels.mma.plan import MmaPlan


class Patch:
    """Steps take each tap of `bk` channels in turn. The next channels' patch loads meanwhile, beside this one.

    Its rows are padded, not swizzled, so that a tap's or a slice's place is a plain sum.
    """

    def __init__(self, plan: MmaPlan, x: Pointer, thread: Expr, pipeline: Expr, channel: Expr, m0: Expr) -> None:
        self.plan, self.x, self.m0, self.base = plan, x, m0, pipeline + plan.slots * plan.slot_bytes
        self.zeros = pipeline + plan.pipeline_bytes - plan.zero_bytes
        kit.store("shared", self.zeros + 16 * thread, [kit.u32(0)] * 4, 8, wanted=[thread < plan.zero_bytes // 16])
        self.first, chunk = div_mod(thread, plan.bk // 8)
        self.apart, self.turns = plan.threads // (plan.bk // 8), plan.steps // plan.conv.taps
        self.passes, self.pixel = cdiv(plan.patch_rows, self.apart), keep("pixel", m0 + self.first - plan.lead)
        self.source = keep("source", self.pixel * plan.x_pitch + channel + 8 * chunk)
        self.target = keep("target", self.base + self.first * plan.patch_pitch + 16 * chunk)
        limits = [*plan.conv.window[::-1], self.turns]
        (*taps, self.turn), self._next = kit.counter("tap", limits, [0] * len(limits))
        self.taps = taps[::-1]

    def load_first(self) -> None:
        for down in range(0, self.plan.patch_rows, self.apart):
            self._copy(0, down, [self.first + down < self.plan.patch_rows] * (down + self.apart > self.plan.patch_rows))

    def read_from(self, row: Expr, chunk: Expr) -> list[Expr]:
        """From the lane's place in its first fragment, where each of the first step's fragments lies."""
        self.origin = keep("origin", self.base + row * self.plan.patch_pitch + 16 * chunk)
        self.bits = TapBits(self.plan.conv)
        self.masks = [self.bits.mask(self.bits.corner(self.m0 + row + 16 * i)[1]) for i in range(self.plan.frags_m)]
        return self._aim()

    def advance(self) -> list[Expr]:
        """The same for the next step."""
        self._next()
        return self._aim()

    def _aim(self) -> list[Expr]:
        """A lane's zeros lie in the banks that its data would."""
        plan, need = self.plan, self.bits.need(self.taps)
        shift = self._start(self.turn) + kit.dot(self.taps, plan.tap_pixels) * plan.patch_pitch
        first, down = keep("first", self.origin + shift), 16 * plan.patch_pitch
        zeros = keep("zeros", self.zeros + (first & 127))
        return [keep("at", T.Select(T.EQ(x & need, need), first + i * down, zeros)) for i, x in enumerate(self.masks)]

    def load_share(self) -> None:
        """Of the next patch, after each `advance`. A turn's last steps have none, as theirs would arrive too late."""
        plan, tap = self.plan, kit.dot(self.taps, strides(self.plan.conv.window))
        count = cdiv(self.passes, plan.conv.taps - plan.stages + 1) * (self.turns > 1)
        for index in range(count):
            down = keep("down", ((tap - 1) * count + index) * self.apart)
            self._copy(self.turn + 1, down, [self.turn + 1 < self.turns, kit.below(self.first + down, plan.patch_rows)])

    def _copy(self, turn: Expr, down: Expr, wanted: list[Expr]) -> None:
        plan = self.plan
        source = self.x(self.source + down * plan.x_pitch + turn * plan.bk)
        inside = kit.below(self.pixel + down, plan.conv.pixels)
        copy_async(self.target + self._start(turn) + down * plan.patch_pitch, source, 16, [inside], wanted)

    def _start(self, turn: Expr) -> Expr:
        return (turn & 1) * self.plan.patch_bytes if self.turns > 1 else 0
