"""The mma.sync kernel: later steps load while the tensor cores consume this one."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from tvmtc.compat.core import T
from tvmtc.kernels.common import kit
from tvmtc.kernels.common.exchange import Exchange
from tvmtc.kernels.common.kit import Expr, div_mod, keep, ptx, registers, swizzled, u32, when
from tvmtc.kernels.common.outputs import Place, QuantizedOutputs, outputs_for
from tvmtc.kernels.common.prologue import Scaler
from tvmtc.kernels.common.skipping import taps_in_reach
from tvmtc.kernels.mma.copies import Copy, GainCopy, InputGather, Operand, WeightCopy
from tvmtc.kernels.mma.halo import Patch
from tvmtc.kernels.mma.plan import MmaPlan
from tvmtc.kernels.mma.planar import PlanarGather
from tvmtc.kernels.mma.spreading import PartOutputs, add_parts

_EARLY_WORDS = 32  # addends of up to this many registers load before the main loop, which hides their latency


def emit(plan: MmaPlan, buffers: dict[str, Any], dependent: bool) -> None:
    if not plan.spread:
        return _Kernel(plan, buffers).run(dependent)
    with kit.one_launch():
        _Kernel(plan, buffers).run(dependent)
    with kit.one_launch():
        add_parts(plan, buffers, dependent)


class _WarpTile:
    """A warp's accumulators, and two sets of fragments: one loads while the other is multiplied."""

    def __init__(
        self, plan: MmaPlan, pipeline: Expr, lane: Expr, corner: Sequence[Expr], warp_k: Expr, m0: Expr
    ) -> None:
        self.plan, self.tables, (row, column) = plan, pipeline + plan.gains_at, corner
        fragment_rows = [row + 16 * i for i in range(plan.frags_m)]
        self.scaler = Scaler(plan.gains, m0, fragment_rows, lane) if plan.conv.prologue else None
        self.a, self.b = registers("a", 8 * plan.frags_m, "uint32"), registers("b", 4 * plan.frags_n, "uint32")
        self.sums = kit.zeros("sums", plan.sums, plan.multiply.sum_type)
        self.halves = registers("halves", plan.sums // 2, "uint32") if plan.conv.half_sums else None  # of one step
        # Weights with zero points need the sum of each row of A, which one more product gives: with a B of ones.
        self.row_sums = kit.zeros("row_sums", 4 * plan.frags_m, "uint32") if plan.conv.dtype == "uint8" else None
        a_row, b_row = row + lane % 16, plan.a_rows + column + lane // 16 * 8 + lane % 8
        self.chunks = chunks = [2 * (warp_k * plan.slices + k) for k in range(plan.slices)]
        self.a_from = [keep("a_from", pipeline + swizzled(a_row, chunk + lane // 16, 2 * plan.bk)) for chunk in chunks]
        self.b_from = [
            keep("b_from", pipeline + swizzled(b_row, chunk + lane // 8 % 2, 2 * plan.bk)) for chunk in chunks
        ]

    def load(self, slot: Expr, k: int, patched: Sequence[Expr] = ()) -> None:
        """With a halo, A lies where the first slice's fragments are `patched`."""
        plan = self.plan
        for i, address in enumerate(patched):
            four = (self.a[(k % 2 * plan.frags_m + i) * 4 + e] for e in range(4))
            ptx("ldmatrix.sync.aligned.m8n8.x4.shared.b16", *four, u32(address ^ 32 * k))
        in_slot = (self.a, plan.frags_m, self.a_from), (self.b, plan.frags_n // 2, self.b_from)
        for cells, count, source in in_slot[plan.halo :]:
            with T.unroll(count) as i:
                four = (cells[(k % 2 * count + i) * 4 + e] for e in range(4))
                ptx("ldmatrix.sync.aligned.m8n8.x4.shared.b16", *four, u32(source[k] + slot + i * 32 * plan.bk))
        if self.scaler:
            self.scaler.load(self.tables + slot, self.chunks[k])

    def scale(self, k: int) -> None:
        """Apply any prologue to the fragments that were loaded last."""
        if self.scaler:
            first = k % 2 * self.plan.frags_m
            self.scaler.apply([[self.a[(first + i) * 4 + e] for e in range(4)] for i in range(self.plan.frags_m)])

    def multiply(self, k: int) -> None:
        plan = self.plan
        if plan.conv.dtype == "tf32":
            for cells, count in ((self.a, 4 * plan.frags_m), (self.b, 2 * plan.frags_n)):
                kit.round_to_tf32((cells[k % 2 * count + i] for i in range(count)), plan.gpu)
        with T.unroll(plan.frags_m) as i, T.unroll(plan.frags_n) as j:
            sums = [self.sums[(i * plan.frags_n + j) * 4 + e] for e in range(4)]
            a = [self.a[(k % 2 * plan.frags_m + i) * 4 + e] for e in range(4)]
            b = [self.b[(k % 2 * plan.frags_n + j) * 2 + e] for e in range(2)]
            if self.halves is None:
                kit.mma(plan.multiply, sums, a, b)
            else:
                self._through_halves((i * plan.frags_n + j) * 2, a, b, k)
        if self.row_sums is not None:
            with T.unroll(plan.frags_m) as i:
                sums = [self.row_sums[i * 4 + e] for e in range(4)]
                a = [self.a[(k % 2 * plan.frags_m + i) * 4 + e] for e in range(4)]
                kit.mma(plan.multiply, sums, a, [u32(0x01010101)] * 2)

    def _through_halves(self, first: Expr, a: list[Expr], b: list[Expr], k: int) -> None:
        """A step starts its fp16 sums anew, and ends by adding them to the fp32 ones."""
        assert self.halves is not None
        four = kit.mma_in_halves(self.plan.multiply, [self.halves[first], self.halves[first + 1]], a, b, fresh=k == 0)
        for e, total in enumerate(four if k == self.plan.slices - 1 else ()):
            kit.assign(self.sums, 2 * first + e, self.sums[2 * first + e] + total)

    def pieces(self) -> list[list[Expr]]:
        """The lane's runs of channels, along each of its rows in turn."""
        plan = self.plan
        return [
            [
                self.sums[(half // 2 * plan.frags_n + e // 2) * 4 + half % 2 * 2 + e % 2]
                for e in range(at, at + plan.run)
            ]
            for half, at in itertools.product(range(2 * plan.frags_m), range(0, 2 * plan.frags_n, plan.run))
        ]


class _Kernel:
    def __init__(self, plan: MmaPlan, buffers: dict[str, Any]) -> None:
        self.plan, split = plan, plan.split
        blocks = plan.tiles * plan.shares
        block, thread, pipeline = kit.launch(blocks, plan.threads, 1, plan.shared_bytes, split.blocks)
        tile, rank = div_mod(block, plan.shares)
        m_tile, self.group, n_tile = kit.unravel(tile, (plan.m_tiles, plan.conv.groups, plan.n_tiles))
        m_tile = plan.m_tiles - 1 - m_tile if plan.backward else m_tile
        self.prefetch = functools.partial(kit.prefetch_weights, buffers["w"], plan.gpu, block, blocks, thread)
        turns = plan.steps // plan.conv.taps if plan.halo else plan.steps
        self.m0, self.n0, self.k0 = m_tile * plan.bm, n_tile * plan.bn, rank * turns * plan.bk
        self.steps: Expr = plan.steps
        if plan.skip:
            tap, taps = taps_in_reach(plan.conv, keep("m0", self.m0), plan.bm, T.min, T.max, div_mod)
            each = plan.conv.depth // plan.conv.window[0] // plan.bk
            first, self.steps = kit.share_of(tap * each, taps * each, plan.shares, rank)
            self.k0 = first * plan.bk
        self.lane = thread % 32
        self.warp_k, self.position = kit.unravel(thread // 32, (plan.warps_k, split.positions))
        w_tile = pipeline + 2 * plan.a_rows * plan.bk
        self.weights = WeightCopy(plan, kit.halves_pointer(buffers["w"]), thread, w_tile, self.group, self.n0)
        gather, at = (PlanarGather, kit.pointer) if plan.view.planar else (InputGather, kit.halves_pointer)
        x = at(buffers["x"])
        channel = self.group * plan.conv.group_in + self.k0
        self.patch = Patch(plan, x, thread, pipeline, channel, self.m0) if plan.halo else None
        self.inputs: list[Operand | PlanarGather] = []
        if not plan.halo:
            self.inputs.append(gather(plan, x, thread, pipeline, self.group, self.m0))
        for index, name in enumerate(plan.gains.names):
            table = pipeline + plan.gains_at + index * plan.gains.table_bytes
            self.inputs.append(GainCopy(plan, at(buffers[name]), thread, table, self.m0))
        self.warp = _WarpTile(plan, pipeline, self.lane, self.corner_of(self.position), self.warp_k, self.m0)
        self.epilogue = outputs_for(plan.view, buffers, plan.run, (plan.bm, plan.bn), paired=not plan.turing)
        self.outputs = self.epilogue
        if plan.spread:
            self.outputs, rank = PartOutputs(plan, buffers, rank), 0
        self.exchange = Exchange(split, pipeline + plan.stages_end, rank, thread, plan.multiply)

    def corner_of(self, position: Expr) -> tuple[Expr, Expr]:
        """The row and column of the tile at which a warp starts."""
        down, across = div_mod(position, self.plan.warps_n)
        return down * 16 * self.plan.frags_m, across * 8 * self.plan.frags_n

    def locate(self, position: Expr, piece: Expr) -> Place:
        plan = self.plan
        row, column = self.corner_of(position)
        half, run = div_mod(piece, 2 * plan.frags_n // plan.run)
        pixel = self.m0 + row + half * 8 + self.lane // 4
        return Place(pixel, self.n0 + column + (run * 4 + self.lane % 4) * plan.run, self.group)

    def run(self, dependent: bool) -> None:
        plan = self.plan
        if dependent:  # the pipeline's weights load while the previous kernel ends
            for step in range(min(plan.stages - 1, plan.most_steps)):
                self.start_loading(step, step * plan.slot_bytes, self.weights)
            if plan.most_steps >= plan.stages:
                self.prefetch()
            kit.await_previous_kernel()
        operands = self.inputs if dependent else [self.weights, *self.inputs]
        if self.patch:
            self.patch.load_first()
        for step in range(plan.stages - 1):
            if step < plan.most_steps:
                with when(kit.less(step, plan.steps)):
                    self.start_loading(step, step * plan.slot_bytes, *operands)
            self.commit()
        if plan.split.parts > 1:
            self.reduce_with_others()
        else:
            self.reduce_alone()

    def reduce_with_others(self) -> None:
        plan, exchange = self.plan, self.exchange
        early = plan.sums <= _EARLY_WORDS * plan.split.parts
        exchange.open()
        if early:
            exchange.claim(self.outputs, self.locate)
        self.main_loop()
        exchange.await_neighbours()
        exchange.send(self.position, self.warp_k, self.pieces())
        if not early:
            exchange.claim(self.outputs, self.locate)
        exchange.finish(self.outputs)

    def reduce_alone(self) -> None:
        plan, outputs = self.plan, self.outputs
        early = plan.sums <= 2 * _EARLY_WORDS
        places = [self.locate(self.position, piece) for piece in range(plan.split.pieces)]
        biases = outputs.early_biases(places[: 2 * plan.frags_n // plan.run])
        if not early:
            self.main_loop()
        residuals = [outputs.residual(place) for place in places]
        if early:
            self.main_loop()
        outputs.write_rows(places, self.pieces().__getitem__, biases, residuals)

    def pieces(self) -> list[list[Expr]]:
        """The warp's, less what the weights' zero points have added to them."""
        pieces, row_sums, runs = self.warp.pieces(), self.warp.row_sums, 2 * self.plan.frags_n // self.plan.run
        if row_sums is None:
            return pieces
        assert isinstance(self.epilogue, QuantizedOutputs)
        zeros = [self.epilogue.weight_zeros(self.locate(self.position, run)) for run in range(runs)]
        return [
            [total - zero * row_sums[i // runs * 2] for total, zero in zip(sums, zeros[i % runs], strict=True)]
            for i, sums in enumerate(pieces)
        ]

    def depth_of(self, step: Expr) -> Expr:
        """Where in the reduction a step starts."""
        turn, tap = div_mod(step, self.plan.conv.taps if self.patch else 1)
        return keep("k0", self.k0 + turn * self.plan.bk + tap * self.plan.conv.group_in)

    def start_loading(self, step: Expr, slot: Expr, *operands: Operand | PlanarGather) -> None:
        k0 = self.depth_of(step)
        for operand in operands:
            operand.start(k0, slot)

    def refill(self, step: Expr, slot: Expr) -> list[Copy]:
        """What a step starts, in pieces that its slices share. That slot's last read came before the last barrier."""
        plan, later = self.plan, step + self.plan.stages - 1

        def at_once() -> None:
            with when(later < self.steps):
                self.start_loading(later, slot, self.weights, *self.inputs)

        if not plan.woven:
            return [at_once] * (plan.most_steps >= plan.stages)
        k0, operands = self.depth_of(later), (x for x in (*self.inputs, self.weights) if isinstance(x, Operand))
        copies = [copy for x in operands for copy in x.rows.copies(slot, *x.requests(k0), [later < self.steps])]
        return copies + (self.patch.copies(step) if self.patch else [])

    def commit(self) -> None:
        if not self.plan.turing:
            ptx("cp.async.commit_group")

    def await_oldest(self, slot: Expr) -> None:
        """On Turing it is the only step under way, and goes from registers to its slot only now."""
        if self.plan.turing:
            for operand in (self.weights, *self.inputs):
                if not isinstance(operand, PlanarGather):
                    operand.rows.land(slot)
        else:
            ptx("cp.async.wait_group", self.plan.stages - 2)
        kit.sync_block()

    def main_loop(self) -> None:
        plan, warp = self.plan, self.warp
        (reading,), next_reading = kit.counter("reading", [plan.slots], [0])
        (filling,), next_filling = kit.counter("filling", [plan.slots], [(plan.stages - 1) % plan.slots])
        if self.patch:
            self.patch.read_from(self.corner_of(self.position)[0] + self.lane % 16, warp.chunks[0] + self.lane // 16)
            self.patch.move_to(0)
        patched = [self.patch.fragments[i] for i in range(plan.frags_m)] if self.patch else []
        self.await_oldest(0)
        warp.load(0, 0, patched)
        warp.scale(0)
        last = plan.slices - 1
        with T.serial(self.steps, unroll=False) as step:
            copies = self.refill(step, filling * plan.slot_bytes)
            for k in range(plan.slices):
                if k < last:
                    warp.load(reading * plan.slot_bytes, k + 1, patched)
                    for copy in copies[k::last]:
                        copy()
                elif plan.most_steps > 1:
                    if self.patch:
                        self.patch.move_to(step + 1)
                    self.await_oldest((1 - reading) * plan.slot_bytes)
                    next_reading()
                    warp.load(reading * plan.slot_bytes, 0, patched)  # after the last step: stale data, never used
                if k == (last - 1 if plan.woven else 0):
                    if copies:
                        next_filling()
                    self.commit()
                warp.multiply(k)
                if k < last or plan.most_steps > 1:
                    warp.scale(k + 1)
