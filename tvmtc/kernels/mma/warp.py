"""What one warp multiplies."""

import itertools
from collections.abc import Sequence
from typing import Any

from tvmtc.compat.core import T
from tvmtc.kernels.common import kit
from tvmtc.kernels.common.kit import Expr, keep, ptx, registers, swizzled, u32
from tvmtc.kernels.common.prologue import Scaler
from tvmtc.kernels.mma.plan import MmaPlan


class WarpTile:
    """A warp's accumulators, and two sets of fragments: one loads while the other is multiplied."""

    def __init__(
        self, plan: MmaPlan, pipeline: Expr, lane: Expr, corner: Sequence[Expr], warp_k: Expr, m0: Expr
    ) -> None:
        self.plan, self.tables, (row, column) = plan, pipeline + plan.gains_at, corner
        fragment_rows = [row + 16 * i for i in range(plan.frags_m)]
        self.scaler = Scaler(plan.gains, m0, fragment_rows, lane) if plan.conv.prologue else None
        self.a, self.b = registers("a", 8 * plan.frags_m, "uint32"), registers("b", 4 * plan.frags_n, "uint32")
        self.sums: Any = None
        self.halves = registers("halves", plan.sums // 2, "uint32") if plan.conv.half_sums else None  # of one step
        # Weights with zero points need the sum of each row of A, which one more product gives: with a B of ones.
        self.row_sums: Any = None
        a_row, b_row = row + lane % 16, plan.a_rows + column + lane // 16 * 8 + lane % 8
        self.chunks = chunks = [2 * (warp_k * plan.slices + k) for k in range(plan.slices)]
        self.a_corner = a_row, chunks[0] + lane // 16  # the lane's row and chunk in its first fragment
        self.patched: Any = registers("patched", plan.frags_m, "int32") if plan.halo else None
        self.a_from = [keep("a_from", pipeline + swizzled(a_row, chunk + lane // 16, 2 * plan.bk)) for chunk in chunks]
        self.b_from = [
            keep("b_from", pipeline + swizzled(b_row, chunk + lane // 8 % 2, 2 * plan.bk)) for chunk in chunks
        ]

    def clear(self) -> None:
        """For a tile."""
        plan = self.plan
        self.sums = kit.zeros("sums", plan.sums, plan.multiply.sum_type)
        if plan.conv.dtype == "uint8":
            self.row_sums = kit.zeros("row_sums", 4 * plan.frags_m, "uint32")

    def aim(self, patched: Sequence[Expr]) -> None:
        """With a halo, a step's fragments of A start at these addresses."""
        for i, address in enumerate(patched):
            kit.assign(self.patched, i, address)

    def load(self, slot: Expr, k: int) -> None:
        plan = self.plan
        for i in range(plan.frags_m * plan.halo):
            four = (self.a[(k % 2 * plan.frags_m + i) * 4 + e] for e in range(4))
            ptx("ldmatrix.sync.aligned.m8n8.x4.shared.b16", *four, u32(self.patched[i] + 32 * k))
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
        a, b = self._factors(self.a, k, plan.frags_m, 4), self._factors(self.b, k, plan.frags_n, 2)
        for j in range(plan.frags_n):
            for i in range(plan.frags_m)[:: -1 if j % 2 else 1]:  # each product keeps an operand of the last
                first = (i * plan.frags_n + j) * 4
                if self.halves is None:
                    kit.mma(plan.multiply, [self.sums[first + e] for e in range(4)], a[i], b[j])
                else:
                    self._through_halves(first // 2, a[i], b[j], k)
        if self.row_sums is not None:
            for i in range(plan.frags_m):
                kit.mma(plan.multiply, [self.row_sums[i * 4 + e] for e in range(4)], a[i], [u32(0x01010101)] * 2)

    def _factors(self, cells: Any, k: int, count: int, size: int) -> list[list[Expr]]:
        fragments = ([cells[(k % 2 * count + i) * size + e] for e in range(size)] for i in range(count))
        return [kit.factors(self.plan.conv.dtype, self.plan.gpu, words) for words in fragments]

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
