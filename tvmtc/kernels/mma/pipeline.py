"""A tile's reduction: later steps load while the tensor cores consume this one."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tvmtc.compat.core import T
from tvmtc.kernels.common import kit
from tvmtc.kernels.common.kit import Expr, div_mod, keep, ptx, when
from tvmtc.kernels.common.skipping import taps_in_reach
from tvmtc.kernels.mma.copies import GainCopy, InputGather, Operand, WeightCopy
from tvmtc.kernels.mma.halo import Patch
from tvmtc.kernels.mma.plan import MmaPlan
from tvmtc.kernels.mma.planar import PlanarGather
from tvmtc.kernels.mma.warp import WarpTile
from tvmtc.workload.extent import least


class Tile(NamedTuple):
    m0: Expr
    n0: Expr
    group: Expr
    rank: Expr  # of this block, among those that share it


class Pipeline:
    def __init__(self, plan: MmaPlan, buffers: dict[str, Any], thread: Expr, shared: Expr, tile: Tile) -> None:
        self.plan, conv, (m0, n0, group, rank) = plan, plan.conv, tile
        self.k0 = rank * (plan.steps // conv.taps if plan.halo else plan.steps) * plan.bk
        self.steps: Expr = plan.steps
        if plan.skip:
            tap, taps = taps_in_reach(conv, keep("m0", m0), plan.bm, T.min, T.max, div_mod)
            each = conv.depth // conv.window[0] // plan.bk
            first, self.steps = kit.share_of(tap * each, taps * each, plan.shares, rank)
            self.k0 = first * plan.bk
        self.first_m0, self.stride = m0, plan.walkers * plan.bm * (-1 if plan.backward else 1)  # of a persistent block
        self.next = kit.registers("next", 2, "int32")  # where the next step to be loaded starts: its depth and pixel
        if plan.per_sm:
            m0 = self.next[1]
        w_tile = shared + 2 * plan.a_rows * plan.bk
        self.weights = WeightCopy(plan, kit.halves_pointer(buffers["w"]), thread, w_tile, group, n0)
        gather, at = (PlanarGather, kit.pointer) if plan.view.planar else (InputGather, kit.halves_pointer)
        x = at(buffers["x"])
        self.patch = Patch(plan, x, thread, shared, group * conv.group_in + self.k0, m0) if plan.halo else None
        self.inputs: list[Operand | PlanarGather] = [] if plan.halo else [gather(plan, x, thread, shared, group, m0)]
        for index, name in enumerate(plan.gains.names):
            table = shared + plan.gains_at + index * plan.gains.table_bytes
            self.inputs.append(GainCopy(plan, at(buffers[name]), thread, table, m0))

    def fill(self, dependent: bool, prefetch: Callable[[], None]) -> None:
        """Start every stage. A `dependent` kernel's weights load while the previous one ends."""
        plan, filled = self.plan, min(self.plan.stages, self.plan.most_steps)
        if dependent:
            for step in range(filled):
                self._seek(step)
                self.weights.start(self.next[0], step * plan.slot_bytes, [])
            if plan.most_steps > plan.stages:
                prefetch()
            kit.await_previous_kernel()
        if self.patch:
            self.patch.load_first()
        operands = self.inputs if dependent else [self.weights, *self.inputs]
        for step in range(plan.stages):
            if step:
                self._land(0)
            self._seek(step)
            if step < filled:
                with when(step < least(plan.steps) or self._exists(step)):
                    for operand in operands:
                        operand.start(self.next[0], step * plan.slot_bytes, [])
            self._commit()
        self._seek(plan.stages)

    def begin(self, warp: WarpTile) -> None:
        """Wait for the first step, and load its first fragments. Each step does that for the next."""
        (self.reading,), self.next_reading = kit.counter("reading", [self.plan.slots], [0])
        if self.patch:
            warp.aim(self.patch.read_from(*warp.a_corner))
        self._await_all_but(self.plan.stages - 1)
        warp.load(0, 0)

    def feed(self, warp: WarpTile) -> None:
        """One tile's main loop. With a halo it takes a line of taps at a time, which leaves little to work out."""
        plan = self.plan
        span = plan.conv.window[-1] if self.patch else 1
        warp.clear()
        with T.serial(self.steps // span, unroll=False) as line:
            for column in range(span):
                slots = [column % plan.slots, (column + 1) % plan.slots]
                if span % plan.slots:
                    slots = [keep("slot", self.reading), self.reading]
                    self.next_reading()
                self._step(warp, line * span + column, column, *(slot * plan.slot_bytes for slot in slots))

    def _step(self, warp: WarpTile, step: Expr, column: int, slot: Expr, next_slot: Expr) -> None:
        """Its barrier follows the last read of its slot, which is then refilled at once."""
        plan, patched = self.plan, self.patch.advance(column) if self.patch else []
        for k in range(plan.slices):
            warp.scale(k)
            if k < plan.slices - 1:
                warp.load(slot, k + 1)
            elif plan.most_steps > 1:
                warp.aim(patched)
                self._land(next_slot)
                self._await_all_but(plan.stages - 2)
                warp.load(next_slot, 0)  # after the last step: stale data, never used
                self._refill(slot, column, self._exists(step + plan.stages))
            warp.multiply(k)

    def _refill(self, slot: Expr, column: int, wanted: Expr) -> None:
        plan, conv, depth = self.plan, self.plan.conv, self.next[0]
        for operand in [*self.inputs, self.weights] * (plan.most_steps > plan.stages):
            operand.start(depth, slot, [wanted])
        if self.patch:
            self.patch.load_share(column)
        self._commit()
        stride = conv.group_in if self.patch else plan.bk
        if self.patch and (column + plan.stages + 1) % conv.window[-1] == 0:  # after the last tap, the next channels
            stride += T.Select(depth < conv.depth - conv.group_in, 0, plan.bk - conv.depth)
        if plan.per_sm:  # after the last step, the next tile
            within = depth < (plan.steps - 1) * plan.bk
            kit.assign(self.next, 1, self.next[1] + T.Select(within, 0, self.stride))
            stride = T.Select(within, stride, -depth)
        kit.assign(self.next, 0, depth + stride)

    def _seek(self, step: int) -> None:
        """Make one of the block's first steps the next to be loaded."""
        plan = self.plan
        tiles, step = divmod(step, plan.steps) if plan.per_sm else (0, step)
        turn, tap = divmod(step, plan.conv.taps if self.patch else 1)
        kit.assign(self.next, 0, self.k0 + turn * plan.bk + tap * plan.conv.group_in)
        if plan.per_sm:
            kit.assign(self.next, 1, self.first_m0 + tiles * self.stride)

    def _exists(self, step: Expr) -> Expr:
        """Of the next step to be loaded."""
        return kit.below(self.next[1], self.plan.conv.pixels) if self.plan.per_sm else kit.less(step, self.steps)

    def _commit(self) -> None:
        if not self.plan.turing:
            ptx("cp.async.commit_group")

    def _land(self, slot: Expr) -> None:
        """On Turing one step is under way, and goes from registers to its slot only now."""
        for operand in (self.weights, *self.inputs) if self.plan.turing else ():
            if not isinstance(operand, PlanarGather):
                operand.rows.land(slot)

    def _await_all_but(self, steps: int) -> None:
        if not self.plan.turing:
            ptx("cp.async.wait_group", steps)
        kit.sync_block()
