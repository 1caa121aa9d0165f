"""The knobs of the attention template, and what follows from them."""

import itertools
import math
from collections.abc import Iterator

from tvmtc.kernels.common.sizes import cdiv, ragged, round_up
from tvmtc.kernels.template import Knobs, Plan
from tvmtc.workload.attention import Attention, fits
from tvmtc.workload.extent import most
from tvmtc.workload.gpu import Gpu

_MMA_SYNC_FLOP, _L2_BYTES = 2560, 32  # the most that an SM multiplies with mma.sync, and loads, in a cycle
_REGISTERS = 244  # of a thread's 255, as the estimate can be a little low
_LATENCY = 600  # of a load, in cycles


class Tile:
    """Some tokens of q, k, v or y in shared memory. Its lines run along the axis that is contiguous in the tensor."""

    def __init__(self, op: Attention, name: str, tokens: int) -> None:
        self.place, shape = op.places[name], op.shapes[name]
        self.transposed = self.place.vector(shape, -2) > self.place.vector(shape, -1)
        self.vector = self.place.vector(shape, -2 if self.transposed else -1)
        self.extents, self.strides = self.oriented(*shape[-2:]), self.oriented(*self.place.strides[-2:])
        self.lines, self.length = self.oriented(tokens, round_up(shape[-1], 16))
        self.pitch = 2 * self.length + 16  # an odd multiple of 16 bytes, so that eight lines cover all banks
        self.bytes = self.lines * self.pitch

    def oriented(self, token: int, channel: int) -> tuple[int, int]:
        """As a line and a position in it."""
        return (channel, token) if self.transposed else (token, channel)


class AttentionPlan(Plan[Attention]):
    """A block takes `bm` queries of one head, which its `warps` share out, and meets them with `bn` keys a step.

    Keys and values come through a pipeline of `stages`.
    """

    template = "attention"
    takes = Attention

    def __init__(self, op: Attention, gpu: Gpu, knobs: Knobs) -> None:
        super().__init__(op, gpu, knobs)
        self.bm, self.bn, self.warps, self.stages = knobs["bm"], knobs["bn"], knobs["warps"], knobs["stages"]
        self.threads, self.slabs = 32 * self.warps, self.bm // self.warps // 16  # of 16 queries, per warp
        self.blocks, self.steps = op.heads * cdiv(op.queries, self.bm), cdiv(op.keys, self.bn)
        self.tiles = {name: Tile(op, name, self.bn if name in "kv" else self.bm) for name in "qkvy"}
        self.slot_bytes = self.tiles["k"].bytes + self.tiles["v"].bytes
        # The queries pass through the slot that is filled last, and the results through all of them.
        self.most_steps = most(self.steps)
        self.queries_at = min(self.stages - 1, self.most_steps) * self.slot_bytes
        slots = min(self.stages, self.most_steps) * self.slot_bytes
        self.shared_bytes = max(slots, self.queries_at + self.tiles["q"].bytes, self.tiles["y"].bytes)
        self.copies = sum(cdiv(x.lines * x.length, x.vector * self.threads) for x in map(self.tiles.__getitem__, "kv"))
        slab = round_up(op.depth, 16) // 4 + round_up(op.width, 8) // 2 + self.bn // (1 if op.bias else 2) + 6
        self.registers = self.slabs * slab + (44 + self.copies if self.most_steps > 1 else 24)
        if self.slabs == 1 and self.bn == 16:  # nothing is smaller, so the widest heads may spill a little
            self.registers = min(_REGISTERS, self.registers)
        # Blocks that are to share an SM. Registers are granted in each quarter of it.
        warps = 4 * (512 // round_up(self.registers, 8))
        room = min(gpu.resident_blocks(self.threads, self.shared_bytes, self.registers), warps // self.warps)
        self.per_sm = min(room, cdiv(most(self.blocks), gpu.sms))

    @classmethod
    def declines(cls, op: Attention, gpu: Gpu) -> str | None:
        if gpu.sm < 80:
            return f"it needs the asynchronous copies of sm_80, and the {gpu.title} is sm_{gpu.sm}"
        if not fits(op.depth, op.width):
            return "its heads are too large for a warp's registers, or of an odd size"
        if any(Tile(op, name, 16).vector < 2 for name in "qkv") or op.y.vector(op.shapes["y"], -1) < 2:
            return "it copies aligned pairs of elements"
        if op.bias and (op.bias.vector((*op.stack, op.queries, 2), -1) < 2 or ragged(op.bias.size, 2)):
            return "it reads the bias in aligned pairs of keys"
        return super().declines(op, gpu)

    @classmethod
    def settings(cls, op: Attention, gpu: Gpu) -> Iterator[Knobs]:
        plans = []
        lengths = sorted({min(bn, round_up(op.keys, 16)) for bn in (16, 32, 64, 128)})
        for slabs, warps, bn in itertools.product((1, 2), range(1, 9), lengths):
            if 16 * slabs * (warps - 1) < max(op.queries, 64):
                for stages in sorted({min(stages, cdiv(op.keys, bn) + 1) for stages in (2, 3, 4)}):
                    plans.append(cls(op, gpu, {"bm": 16 * slabs * warps, "bn": bn, "warps": warps, "stages": stages}))
        return (plan.knobs for plan in sorted((x for x in plans if not x.objection()), key=cls._cycles))

    def objection(self) -> str | None:
        if self.bm % (16 * self.warps) or self.bn % 16 or self.stages < 2:
            return "a warp takes queries and keys 16 at a time, through at least 2 stages"
        if any(tile.length > tile.vector * self.threads for tile in self.tiles.values()):
            return f"{self.threads} threads cannot copy a whole line"
        if self.registers > _REGISTERS or not self.per_sm:
            return f"{self.threads} threads with {self.registers} registers and {self.shared_bytes} B do not fit an SM"
        return None

    def _cycles(self) -> float:
        """A rough time of the busiest SM, which serves only to order the settings."""
        op, gpu = self.given, self.gpu
        blocks, channels = cdiv(self.blocks, gpu.sms), op.depth + op.width
        rate = min(gpu.peak_tflops(op.dtype) * 1e3 / gpu.clock_ghz / gpu.sms, _MMA_SYNC_FLOP) / 4
        # For a warp and a key: the products, the exponentials, and the reading of fragments, which all slabs share.
        key = self.slabs * (32 * channels / rate + 4) + channels / 32
        warp = round_up(op.keys, 16) * key + self.steps * (self.slabs * (40 + op.width / 2) + 30 + 12 * self.copies)
        # An SM has four schedulers. Those with few warps idle, and so do all while a lone block waits or starts.
        idle = 0.5 / cdiv(self.per_sm * self.warps, 4) + 0.1 / self.per_sm
        busy = cdiv(blocks * self.warps, 4) * warp * (1 + idle) + 2 * _LATENCY * blocks / self.per_sm**2
        waiting = blocks / self.per_sm * _LATENCY * (1 + self.steps / (self.stages - 1))
        return math.hypot(busy, waiting, blocks * (self.bm + op.keys) * channels * 2 / _L2_BYTES)

    @property
    def tile_flop(self) -> int:
        return self.bm * self.bn
