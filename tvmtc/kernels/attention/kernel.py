"""The attention kernel. Each query keeps the greatest score so far, and its sums are rescaled when that rises."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tvmtc.compat.core import T
from tvmtc.kernels.attention.definition import LEAST
from tvmtc.kernels.attention.plan import AttentionPlan
from tvmtc.kernels.attention.tiles import Mover
from tvmtc.kernels.common import kit
from tvmtc.kernels.common.fragments import Fragments
from tvmtc.kernels.common.instructions import MULTIPLIES
from tvmtc.kernels.common.kit import Expr, assign, keep, ptx, registers, u32, when
from tvmtc.kernels.common.lowering import lower
from tvmtc.kernels.common.sizes import cdiv, ragged, round_up
from tvmtc.workload.expression import number
from tvmtc.workload.extent import least, most

_LOG2_E = math.log2(math.e)


def emit(plan: AttentionPlan, buffers: dict[str, Any], dependent: bool) -> None:
    block = _Block(plan, buffers)
    if dependent:
        kit.await_previous_kernel()
    block.run()


class _Block:
    def __init__(self, plan: AttentionPlan, buffers: dict[str, Any]) -> None:
        self.plan, self.op, op = plan, plan.given, plan.given
        self.multiply, self.rows = MULTIPLIES[op.dtype], range(2 * plan.slabs)
        block, thread, self.shared = kit.launch(plan.blocks, plan.threads, plan.per_sm, plan.shared_bytes)
        *head, tile = kit.unravel(block, (*op.stack, cdiv(op.queries, plan.bm)))
        self.m0, self.warp_row = tile * plan.bm, keep("warp_row", thread // 32 * 16 * plan.slabs)
        self.row, self.column = self.warp_row + thread % 32 // 4, keep("column", thread % 4 * 2)
        starts = {"q": plan.queries_at, "k": 0, "v": plan.tiles["k"].bytes, "y": 0}
        self.q, self.k, self.v, self.y = (
            Mover(plan.tiles[name], buffers[name], head, self.shared + start, thread, plan.threads)
            for name, start in starts.items()
        )
        if op.bias:  # rows past the last query repeat it
            self.bias, corner = kit.pointer(buffers["bias"]), op.bias.offset + self.column
            queries = [T.min(self.m0 + self.row + 8 * row, op.queries - 1) for row in self.rows]
            self.bias_rows = [keep("bias_row", corner + kit.dot([*head, at], op.bias.strides[:-1])) for at in queries]
        self.sums = Fragments("sums", plan.slabs, op.width)
        self.totals = kit.zeros("totals", len(self.rows), "float32")  # of this lane's weights
        self.greatest = registers("greatest", len(self.rows), "float32")
        for row in self.rows:
            assign(self.greatest, row, T.float32(LEAST))

    def run(self) -> None:
        plan, op = self.plan, self.op
        self.q.start_loading(self.m0)
        for step in range(plan.stages - 1):
            if step < plan.most_steps:
                with when(kit.less(step, plan.steps)):
                    self.start_loading(step, step)
            ptx("cp.async.commit_group")
        self.await_oldest()
        self.queries = {
            (slab, channel): self.q.square(0, self.warp_row + 16 * slab, channel, "q")
            for slab, channel in itertools.product(range(plan.slabs), range(0, op.depth, 16))
        }
        whole = plan.steps - ragged(op.keys, plan.bn)
        if whole != 0:
            self.main_loop(whole)
        if whole != plan.steps:
            if whole != 0:
                self.await_oldest()
            self.attend(whole * plan.bn, op.keys - whole * plan.bn, whole % plan.stages * plan.slot_bytes)
        self.write()

    def start_loading(self, step: Expr, slot: Expr) -> None:
        for operand in (self.k, self.v):
            operand.start_loading(step * self.plan.bn, slot * self.plan.slot_bytes)

    def await_oldest(self) -> None:
        ptx("cp.async.wait_group", self.plan.stages - 2)
        kit.sync_block()

    def main_loop(self, steps: int) -> None:
        plan = self.plan
        (reading,), next_reading = kit.counter("reading", [plan.stages], [0])
        (filling,), next_filling = kit.counter("filling", [plan.stages], [plan.stages - 1])
        with T.serial(steps, unroll=False) as step:
            self.await_oldest()
            if plan.most_steps >= plan.stages:  # refill the slot whose last read came before that barrier
                with when(step + plan.stages - 1 < plan.steps):
                    self.start_loading(step + plan.stages - 1, filling)
                next_filling()
            ptx("cp.async.commit_group")
            self.attend(step * plan.bn, plan.bn, keep("slot", reading * plan.slot_bytes))
            next_reading()

    def attend(self, first: Expr, keys: int, slot: Expr) -> None:
        """Take in so many keys and their values."""
        op, longest = self.op, min(most(keys), self.plan.bn)
        scores = Fragments("scores", self.plan.slabs, round_up(longest, 16))
        biases = [self.load_bias(row, first, keys, longest) if op.bias else [] for row in self.rows]
        for channel, key in itertools.product(range(0, op.depth, 16), range(0, longest, 16)):
            queries = [self.queries[slab, channel] for slab in range(self.plan.slabs)]
            scores.accumulate(self.multiply.mma, queries, self.k.square(slot, key, channel, "k"), key, longest)
        for row in self.rows:
            self.weigh(row, scores.row(row)[: cdiv(longest, 8) * 2], biases[row], keys)
        for key in range(0, longest, 16):
            weights = [
                self.rounded([*scores.fragment(slab, key // 8), *scores.fragment(slab, key // 8 + 1)])
                for slab in range(self.plan.slabs)
            ]
            for channel in range(0, op.width, 16):
                self.sums.accumulate(
                    self.multiply.mma, weights, self.v.square(slot, key, channel, "v"), channel, op.width
                )

    def load_bias(self, row: int, first: Expr, keys: int, longest: int) -> list[Expr]:
        cells, words = registers("bias", cdiv(longest, 8) * 2, "uint32"), list[Expr]()
        for key in range(0, longest, 8):
            inside = [self.column < keys - key] * (least(keys) - key < 8)
            words += kit.load_or_zero(cells, key // 4, self.bias(self.bias_rows[row] + first + key), 2, inside, 4)
        return [T.reinterpret("float32", word) for word in words]

    def weigh(self, row: int, scores: list[Expr], bias: list[Expr], keys: int) -> None:
        """Turn a row's scores into the powers of their distance from its new maximum."""
        for at, score in enumerate(scores):
            if bias:
                ptx("fma.rn.f32", score, score, T.float32(self.op.scale), bias[at])
            if (key := at // 2 * 8 + at % 2) + 6 >= least(keys):
                ptx("mov.b32", score, T.Select(self.column < keys - key, score, lower(number(-math.inf), {})))
        old, new = self.greatest[row], _across_lanes(_maximum, functools.reduce(_maximum, scores, self.greatest[row]))
        factor = T.float32(_LOG2_E * (1 if bias else self.op.scale))
        for score in scores:  # a mask can be so large that it overflows when scaled, or cancels only if it is not
            exponent = (score - new) * factor if bias else _computed("fma.rn.f32", score, factor, -(new * factor))
            ptx("ex2.approx.ftz.f32", score, exponent)
        shrink = _computed("ex2.approx.ftz.f32", (old - new) * factor)
        for total in self.sums.row(row):
            ptx("mul.f32", total, total, shrink)
        assign(self.totals, row, sum(scores, self.totals[row] * shrink))
        assign(self.greatest, row, new)

    def rounded(self, values: Sequence[Expr]) -> list[Expr]:
        cells = registers("rounded", len(values) // 2, "uint32")
        words = [cells[i] for i in range(len(values) // 2)]
        for word, low, high in zip(words, values[::2], values[1::2], strict=True):
            ptx(f"cvt.rn.{self.multiply.operand}x2.f32", word, high, low)
        return words

    def write(self) -> None:
        """Through shared memory, where the lanes' pairs join into whole lines."""
        pitch = self.plan.tiles["y"].pitch
        kit.sync_block()
        for row in self.rows:
            total = _across_lanes(lambda a, b: _computed("add.f32", a, b), self.totals[row])
            factor = _computed("rcp.approx.ftz.f32", total)
            if self.op.guarded:
                factor = T.Select(T.EQ(total, T.float32(0)), T.float32(0), factor)
            for at, word in enumerate(self.rounded([x * factor for x in self.sums.row(row)])):
                kit.store("shared", self.shared + (self.row + 8 * row) * pitch + 2 * self.column + 16 * at, [word], 2)
        kit.sync_block()
        self.y.store(self.m0)


def _computed(instruction: str, *operands: Expr) -> Expr:
    cell = registers("value", 1, "float32")
    ptx(instruction, cell[0], *operands)
    return cell[0]


def _maximum(a: Expr, b: Expr) -> Expr:
    return _computed("max.f32", a, b)


def _across_lanes(combine: Callable[[Expr, Expr], Expr], value: Expr) -> Expr:
    """Over the four lanes that share a row."""
    for distance in (1, 2):
        value = combine(value, getattr(T.cuda, "__shfl_xor_sync")(u32(0xFFFFFFFF), value, distance, 32))
    return value
