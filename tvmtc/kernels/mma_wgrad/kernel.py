"""The mma.sync weight gradient. Shared memory holds a row for each pixel, so fragments are read transposed."""

import itertools
from typing import Any

from tvmtc.compat.core import T
from tvmtc.kernels.common import kit
from tvmtc.kernels.common.kit import Expr, below, div_mod, dot, keep, ptx, registers, swizzled, u32, unravel, when
from tvmtc.kernels.common.sizes import strides
from tvmtc.kernels.common.wgrad_sums import PartWriter
from tvmtc.kernels.mma.copies import Rows
from tvmtc.kernels.mma_wgrad.plan import MmaWgradPlan


def emit(plan: MmaWgradPlan, buffers: dict[str, Any], dependent: bool) -> None:
    _run(plan, buffers)


class _Copies:
    """A thread copies the same channels of dy, and the same tap and channels of x, for several pixels."""

    def __init__(
        self, plan: MmaWgradPlan, buffers: dict[str, Any], thread: Expr, pipeline: Expr, corner: list[Expr]
    ) -> None:
        conv, halves, (group, m0, n0) = plan.conv, plan.item // 2, corner
        self.conv, self.dy, self.x = conv, kit.pointer(buffers["dy"]), kit.pointer(buffers["x"])
        x_tile = pipeline + plan.bm * plan.bk * plan.item
        self.dy_rows, self.x_rows = (
            Rows(plan.threads, thread, (plan.bk, width * halves), vector * halves, tile, plan.turing)
            for width, vector, tile in ((plan.bm, plan.dy_vector, pipeline), (plan.bn, plan.x_vector, x_tile))
        )
        channel, column = m0 + self.dy_rows.column // halves, keep("column", n0 + self.x_rows.column // halves)
        self.dy_exists = [channel < conv.group_out] * bool(conv.group_out % plan.bm)
        self.x_exists = [column < conv.depth] * bool(conv.depth % plan.bn)
        self.ragged = plan.parts * plan.steps * plan.bk > conv.pixels
        tap, within = div_mod(column, conv.group_in)
        axes = zip(unravel(tap, conv.window), conv.dilation, conv.padding, strict=True)
        self.reach = [keep("reach", t * gap - before) for t, gap, (before, _) in axes]
        self.dy_channel = keep("dy_channel", group * conv.group_out + channel)
        self.x_channel = keep("x_channel", group * conv.group_in + within)

    def start(self, first_pixel: Expr, slot: Expr) -> None:
        for rows, locate in ((self.dy_rows, self._in_dy), (self.x_rows, self._in_x)):
            pixels = [keep("pixel", first_pixel + rows.first + offset) for offset in rows.offsets]
            places = [(locate(pixel), [pixel < self.conv.pixels] * self.ragged) for pixel in pixels]
            rows.copy(slot, [source for (source, _), _ in places], [inside + exists for (_, inside), exists in places])

    def _in_dy(self, pixel: Expr) -> tuple[Expr, list[Expr]]:
        return self.dy(pixel * self.conv.out_channels + self.dy_channel), self.dy_exists

    def _in_x(self, pixel: Expr) -> tuple[Expr, list[Expr]]:
        conv = self.conv
        if conv.pointwise:
            return self.x(pixel * conv.in_channels + self.x_channel), self.x_exists
        sample, *position = unravel(pixel, (conv.batch, *conv.out_image))
        at = [p * step + reach for p, step, reach in zip(position, conv.stride, self.reach, strict=True)]
        inside = [below(at[axis], conv.image[axis]) for axis in range(conv.rank) if any(conv.padding[axis])]
        offset = dot([sample, *at], strides((conv.batch, *conv.image), conv.in_channels)) + self.x_channel
        return self.x(offset), self.x_exists + inside


class _Fragments:
    """Reads one operand, 16 of its columns at a time. A warp's columns start at a multiple of their count."""

    def __init__(self, plan: MmaWgradPlan, tile: Expr, width: int, first: Expr, lane: Expr, is_a: bool) -> None:
        self.plan, self.tile, self.row_bytes, self.is_a = plan, tile, width * plan.item, is_a
        if plan.item == 2:
            later_pixels, later_columns = (lane // 16, lane // 8 % 2) if is_a else (lane // 8 % 2, lane // 16)
            self.bases = [
                keep("base", swizzled(later_pixels * 8 + lane % 8, first // 8 + later_columns, self.row_bytes))
            ]
        else:  # the order of a sum is free, and with lanes two pixels apart the swizzle keeps their banks apart
            rows = (lane % 4 * 2 + odd for odd in range(2))
            self.bases = [
                keep("base", swizzled(r, first // 4 + lane // 16, self.row_bytes) + lane // 4 % 4 * 4) for r in rows
            ]

    def load(self, slot: Expr, k: int, index: int) -> list[Expr]:
        cells, item = registers("fragment", 4, "uint32"), self.plan.item
        start, words = self.tile + slot + k * self.plan.multiply.depth * self.row_bytes, [cells[e] for e in range(4)]
        if item == 2:
            ptx("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16", *words, u32(start + (self.bases[0] ^ 32 * index)))
        for e in range(4) if item == 4 else ():
            odd, octet = divmod(e, 2) if self.is_a else divmod(e, 2)[::-1]
            kit.load("shared", [words[e]], start + (self.bases[odd] ^ 32 * (2 * index + octet)), 1, item)
        return words


def _run(plan: MmaWgradPlan, buffers: dict[str, Any]) -> None:
    conv, ahead = plan.conv, plan.stages - 1
    block, thread, pipeline = kit.launch(plan.parts * plan.tiles, plan.threads, 1, plan.shared_bytes)
    part, group, m_tile, n_tile = unravel(block, (plan.parts, conv.groups, plan.m_tiles, plan.n_tiles))
    m0, n0, lane = m_tile * plan.bm, n_tile * plan.bn, thread % 32
    down, across = div_mod(thread // 32, plan.warps_n)
    row, column = down * 16 * plan.frags_m, across * 8 * plan.frags_n
    copies, sums = _Copies(plan, buffers, thread, pipeline, [group, m0, n0]), kit.zeros("sums", plan.sums, "float32")
    dy = _Fragments(plan, pipeline, plan.bm, row, lane, is_a=True)
    x = _Fragments(plan, pipeline + plan.bm * plan.bk * plan.item, plan.bn, column, lane, is_a=False)

    def prefetch(step: Expr, slot: Expr) -> None:
        with when(step < plan.steps):
            copies.start((part * plan.steps + step) * plan.bk, slot * plan.slot_bytes)
        if not plan.turing:
            ptx("cp.async.commit_group")

    with T.serial(ahead, unroll=False) as step:
        prefetch(step, step)
    (reading,), next_reading = kit.counter("reading", [plan.stages], [0])
    (filling,), next_filling = kit.counter("filling", [plan.stages], [ahead])
    with T.serial(plan.steps, unroll=False) as step:
        if plan.turing:
            for rows in (copies.dy_rows, copies.x_rows):
                rows.land(reading * plan.slot_bytes)
        else:
            ptx("cp.async.wait_group", ahead - 1)
        kit.sync_block()
        for k in range(plan.bk // plan.multiply.depth):
            a = [dy.load(reading * plan.slot_bytes, k, i) for i in range(plan.frags_m)]
            b = [word for j in range(plan.frags_n // 2) for word in x.load(reading * plan.slot_bytes, k, j)]
            if k == 0:  # its arithmetic hides the first fragments' latency
                prefetch(step + ahead, filling)
            *a, b = (kit.factors(conv.dtype, plan.gpu, words) for words in (*a, b))
            for i, j in itertools.product(range(plan.frags_m), range(plan.frags_n)):
                four = [sums[(i * plan.frags_n + j) * 4 + e] for e in range(4)]
                kit.mma(plan.multiply, four, a[i], b[2 * j : 2 * j + 2])
        next_reading()
        next_filling()

    writer = PartWriter(conv, buffers["partials"], part, group, plan.covered)
    with T.unroll(2 * plan.frags_m) as half, T.unroll(plan.frags_n) as j:
        pair = [sums[(half // 2 * plan.frags_n + j) * 4 + half % 2 * 2 + e] for e in range(2)]
        writer.write(m0 + row + 8 * half + lane // 4, n0 + column + 8 * j + lane % 4 * 2, pair)
