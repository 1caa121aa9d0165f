"""The direct kernel: rows of input stream through registers, and meet weights from shared memory."""

import contextlib
from collections.abc import Iterable
from typing import Any

from tvmtc.compat.core import T
from tvmtc.kernels.common import kit
from tvmtc.kernels.common.kit import Expr, keep, registers, when
from tvmtc.kernels.common.sizes import ragged
from tvmtc.kernels.direct.cells import Cells
from tvmtc.kernels.direct.patch import Patch, input_patch, output_patch, stream_rows
from tvmtc.kernels.direct.plan import DirectPlan
from tvmtc.kernels.direct.weights import TileWeights, WeightCopy
from tvmtc.kernels.direct.writer import Writer
from tvmtc.workload.conv import Shape

Rows = Iterable[tuple[Shape, Cells]]


def emit(plan: DirectPlan, buffers: dict[str, Any], dependent: bool) -> None:
    _Kernel(plan, buffers).run(dependent)


class _Kernel:
    def __init__(self, plan: DirectPlan, buffers: dict[str, Any]) -> None:
        self.plan, self.tile, self.x = plan, plan.tile, kit.pointer(buffers["x"])
        tile, each = plan.tile, plan.passes * plan.tile.y.run
        block, thread, self.shared = kit.launch(plan.blocks, plan.threads, plan.per_sm, plan.shared_bytes)
        pixel_block, channel_block = kit.div_mod(block, plan.sets // plan.lanes)
        self.copy = WeightCopy(plan, buffers, thread, self.shared, channel_block * plan.lanes * each)
        if tile.planar:  # neighbouring threads follow the tensors' fastest axis
            self.share, self.lane, self.slot = kit.unravel(thread, (plan.shares, plan.lanes, plan.slots))
        else:
            self.slot, self.lane, self.share = kit.unravel(thread, (plan.slots, plan.lanes, plan.shares))
        index, self.active = keep("tile", pixel_block * plan.slots + self.slot), []
        if ragged(tile.count, plan.slots):  # threads past the end repeat the last tile, and write nothing
            index, self.active = keep("clamped", T.min(index, tile.count - 1)), [index < tile.count]
        self.place = kit.unravel(index, tile.grid)
        channel_set = keep("channel_set", channel_block * plan.lanes + self.lane)
        self.first_output = channel_set * each
        self.first_input = kit.div(channel_set, plan.group_sets) * (tile.groups * plan.conv.group_in)
        self.writer = Writer(plan, buffers)

    def run(self, dependent: bool) -> None:
        if dependent:
            kit.await_previous_kernel()
        if self.plan.passes > 1:
            self.pass_over_patch()
        else:
            self.sum_once()

    def pass_over_patch(self) -> None:
        """Each pass's stores drain while the next one multiplies."""
        rows = self.rows(0, 0)
        self.copy.finish()
        held = list(rows)
        with T.serial(self.plan.passes, unroll=False) as turn:
            patch, sums, scales = self.begin(self.first_output + turn * self.tile.y.run)
            self.multiply(held, turn, sums)
            self.write(patch, sums, scales)

    def sum_once(self) -> None:
        plan, tile = self.plan, self.tile
        patch, sums, scales = self.begin(self.first_output)
        if plan.steps == 1:  # x and the weights travel together
            rows = self.rows(self.share, 0)
            self.copy.finish()
            self.multiply(rows, self.share, sums)
        else:
            self.copy.finish()
            with _loop(tile.chunks // plan.shares) as turn, _loop(tile.rolled_taps) as tap:
                chunk = turn * plan.shares + self.share
                self.multiply(self.rows(chunk, tap), tap * tile.chunks + chunk, sums)
        (self.write_together if plan.shares > 1 else self.write)(patch, sums, scales)

    def begin(self, channel: Expr) -> tuple[Patch, Cells, list[Expr]]:
        patch = output_patch(self.tile, self.place, channel, self.active, self.plan.pitch("y"))
        sums = self.writer.start(patch, channel, [self.share < 1] * (self.plan.shares > 1))
        return patch, sums, self.writer.scales(channel)

    def rows(self, chunk: Expr, rolled_tap: Expr) -> Rows:
        channel = self.first_input + chunk * self.tile.inputs
        patch = input_patch(self.tile, self.place, channel, rolled_tap, self.plan.pitch("x"))
        ahead = self.tile.x.row_count if self.plan.holds_patch else self.tile.rows_ahead
        return stream_rows(self.tile, patch, self.x, ahead)

    def multiply(self, rows: Rows, which: Expr, sums: Cells) -> None:
        """`which` counts the lane's tiles of weights."""
        plan = self.plan
        weights = TileWeights(plan.conv, self.shared + 4 * (self.lane * plan.lane_pitch + which * plan.tile_pitch))
        terms: Iterable[tuple[Expr, int, int]] = (
            (cells[source], output, weight) for row, cells in rows for source, output, weight in self.tile.terms(row)
        )
        for value, output, weight in sorted(terms, key=lambda term: term[2]) if plan.holds_patch else terms:
            sums[output] += value * weights[weight]

    def write(self, patch: Patch, sums: Cells, scales: list[Expr]) -> None:
        residuals = [self.writer.residual(patch, target) for target in self.writer.targets]
        for target, residual in zip(self.writer.targets, residuals, strict=True):
            self.writer.write(patch, target, [sums[cell] for cell in target.cells], scales, residual)

    def write_together(self, patch: Patch, sums: Cells, scales: list[Expr]) -> None:
        """The shares deal out the pieces, and each adds up its own in a fixed order."""
        plan, word = self.plan, registers("word", 1, "uint32")
        first, apart = (self.slot * plan.lanes + self.lane) * plan.shares, 1  # the threads on this tile
        if self.tile.planar:
            first, apart = self.lane * plan.slots + self.slot, plan.lanes * plan.slots
        inbox = keep("inbox", self.shared + plan.weight_bytes + 4 * first)
        mine = keep("mine", inbox + 4 * apart * self.share)
        for cell in range(self.tile.y.cells):
            kit.store("shared", mine + 4 * cell * plan.threads, [T.reinterpret("uint32", sums[cell])], 1, 4)
        kit.sync_block()
        for index, target in enumerate(self.writer.targets):
            with when(T.EQ(self.share, index % plan.shares)):
                residual, cells = self.writer.residual(patch, target), target.cells
                totals = Cells("totals", len(cells), plan.conv).fill()
                with T.serial(plan.shares, unroll=True) as share:
                    for i, cell in enumerate(cells):
                        kit.load("shared", [word[0]], inbox + 4 * (cell * plan.threads + share * apart), 1, 4)
                        totals[i] += T.reinterpret(totals.dtype, word[0])
                self.writer.write(patch, target, [totals[i] for i in range(len(cells))], scales, residual)


def _loop(extent: int) -> Any:
    return T.serial(extent, unroll=False) if extent > 1 else contextlib.nullcontext(0)
