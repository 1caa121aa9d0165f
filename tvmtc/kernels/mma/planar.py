"""Gather one step of the implicit GEMM's A from a channels-first tensor."""

import math
from collections.abc import Sequence

from tvmtc.kernels.common import kit
from tvmtc.kernels.common.kit import Expr, Pointer, below, div_mod, dot, keep, unravel, when
from tvmtc.kernels.common.sizes import strides
from tvmtc.kernels.mma.copies import window_corner
from tvmtc.kernels.mma.plan import MmaPlan


class PlanarGather:
    """Neighbouring lanes read neighbouring pixels. Each collects 16 bytes of channels, and stores them as one chunk."""

    def __init__(self, plan: MmaPlan, x: Pointer, thread: Expr, tile: Expr, group: Expr, m0: Expr) -> None:
        self.plan, self.x, self.thread, self.tile = plan, x, thread, tile
        self.conv = conv = plan.view.plain
        self.plane, self.starts = math.prod(conv.image), range(0, plan.bm * plan.bk // 8, plan.threads)
        self.corners: dict[int, tuple[Expr, list[Expr]]] = {}
        for phase in {start % plan.bm for start in self.starts}:
            sample, low = window_corner(conv, m0 + (phase + thread) % plan.bm)
            self.corners[phase] = keep("corner", dot([sample, group * conv.group_in, *low], strides(conv.x_shape))), low

    def start(self, k0: Expr, slot: Expr, wanted: Sequence[Expr]) -> None:
        with when(*wanted):
            self._gather(k0, slot)

    def _gather(self, k0: Expr, slot: Expr) -> None:
        plan, conv, item = self.plan, self.conv, self.plan.view.item
        chunks = []
        for start in self.starts:
            chunk, row = (start + self.thread) // plan.bm, (start + self.thread) % plan.bm
            corner, low = self.corners[start % plan.bm]
            k = keep("k", (k0 + 8 * chunk) // 8 * (16 // item))
            tap, channel = div_mod(k, conv.group_in)
            reach = [t * d for t, d in zip(unravel(tap, conv.window), conv.dilation, strict=True)]
            inside = [k < conv.depth]
            inside += [below(low[i] + reach[i], conv.image[i]) for i in range(conv.rank) if any(conv.padding[i])]
            source = keep("source", corner + channel * self.plane + dot(reach, strides(conv.image)))
            held = kit.registers("held", 16 // item, "uint32")
            bits = [
                kit.load_or_zero(held, e, self.x(source + e * self.plane), 1, inside, item)[0]
                for e in range(16 // item)
            ]
            chunks.append((chunk, row, bits))
        for start, (chunk, row, bits) in zip(self.starts, chunks, strict=True):
            with when(start + plan.threads <= self.starts.stop or chunk < plan.bk // 8):
                kit.store("shared", self.tile + slot + kit.swizzled(row, chunk, 2 * plan.bk), kit.join(bits, item), 8)
