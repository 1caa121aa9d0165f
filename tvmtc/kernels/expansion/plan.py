"""The knobs of the expansion template, and what follows from them."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tvmtc.kernels.common.sizes import cdiv, round_up
from tvmtc.kernels.common.view import lacks_tensor_cores
from tvmtc.kernels.template import BlockPlan, Knobs
from tvmtc.workload.approximation import instructions_of
from tvmtc.workload.block import Block
from tvmtc.workload.dtypes import ITEM_BYTES
from tvmtc.workload.evaluate import evaluate_at
from tvmtc.workload.extent import most
from tvmtc.workload.gpu import Gpu
from tvmtc.workload.index import Shape

_REGISTERS = 232  # of a thread's 255, as the estimate can be a little low
_LAUNCH_US, _LATENCY = 1.3, 800  # of a load, in cycles
_STALLS = 1.3  # on top of the busiest unit's cycles, however many warps there are


@dataclass(frozen=True)
class LaneWords:
    """A warp's constants in the order in which its lanes load them. Each four lanes serve a pair of channels.

    A lane's words are its A fragments of the 1x1 layer, and then the pair's taps, first biases and second biases.
    """

    op: Block

    @property
    def shape(self) -> Shape:
        first, second = self.op.layers
        return cdiv(first.out_channels, 16), cdiv(first.in_channels // 4 + second.taps + 2, 4), 32, 8

    def apply(self, w: np.ndarray) -> np.ndarray:
        (first, second), channels = self.op.constants(w), self.op.layers[0].out_channels
        biases = [own.get("bias", np.zeros(channels, w.dtype)) for own in (first, second)]
        matrix, others = (
            np.pad(x.reshape(channels, -1), ((0, -channels % 16), (0, 0)))
            for x in (first["w"], np.column_stack([second["w"].reshape(channels, -1), *biases]))
        )
        warps, vectors = self.shape[:2]
        fragments = matrix.reshape(warps, 8, 2, -1, 4, 2).transpose(0, 1, 4, 3, 2, 5).reshape(warps, 32, -1)
        pairs = others.reshape(warps, 8, 2, -1).swapaxes(2, 3).reshape(warps, 8, -1).repeat(4, 1)
        lanes = np.concatenate([fragments, pairs], 2)
        lanes = np.pad(lanes, ((0, 0), (0, 0), (0, 8 * vectors - lanes.shape[2])))
        return np.ascontiguousarray(lanes.reshape(warps, 32, vectors, 8).swapaxes(1, 2))


class ExpansionPlan(BlockPlan):
    """A thread walks down a strip of `tile_h` by `tile_w` results, for two channels.

    A block has four strips, and each of its `warps` 16 channels. Each step of the pipeline brings a stride's rows of x.
    """

    template = "expansion"

    def __init__(self, op: Block, gpu: Gpu, knobs: Knobs) -> None:
        super().__init__(op, gpu, knobs)
        self.tile_h, self.tile_w, self.warps, self.stages = (knobs[x] for x in ("tile_h", "tile_w", "warps", "stages"))
        self.first, self.second = first, second = op.layers
        (taps_down, taps_across), (self.stride, stride_across) = second.window, second.stride
        self.strips = second.batch, cdiv(second.out_image[0], self.tile_h), cdiv(second.out_image[1], self.tile_w)
        self.grid = cdiv(math.prod(self.strips), 4), cdiv(first.out_channels, 16 * self.warps)
        self.threads, self.blocks, self.vectors = 32 * self.warps, math.prod(self.grid), first.in_channels // 8
        self.unfinished = cdiv(taps_down, self.stride) - 1  # rows of results that wait for later rows of x
        self.steps = self.tile_h + self.unfinished
        # The columns under a strip's windows, less those that are padding in every strip. They make two segments.
        left, reach = second.padding[1][0], (self.tile_w - 1) * stride_across + taps_across
        self.columns = range(left if self.strips[2] == 1 else 0, min(reach, left + most(second.image[1])))
        self.half = cdiv(len(self.columns), 2)
        self.segment_bytes = 16 * (self.half * self.vectors | 1)  # odd, so that eight segments cover all banks
        self.slot_bytes = self.stride * 8 * self.segment_bytes
        self.shared_bytes = self.stages * self.slot_bytes
        self.copies = cdiv(self.half * self.vectors, 4 * self.warps)  # for a thread and a row
        sums = 2 * self.tile_w * (self.unfinished + (self.stride > 1 and taps_down % self.stride == 0))
        self.registers = sums + 4 * self.half + 2 * second.taps + 3 * self.vectors + self.copies + 46
        warps = 4 * (512 // round_up(self.registers, 8))  # registers are granted in each quarter of an SM
        room = min(gpu.resident_blocks(self.threads, self.shared_bytes, self.registers), warps // self.warps)
        self.per_sm = min(room, cdiv(most(self.blocks), gpu.sms))

    @classmethod
    def declines(cls, op: Block, gpu: Gpu) -> str | None:
        first, second, *more = op.layers
        depthwise = second.rank == 2 and second.group_in == second.group_out == 1 and second.span == second.window
        if more or not (first.pointwise and first.groups == 1 and depthwise):
            return "it takes a 1x1 layer, and then a 2-D depthwise one with no dilation"
        if second.residual or any(x.transposed or x.channels_first for x in op.layers):
            return "it takes plain channels-last layers with no residual"
        if ITEM_BYTES[op.dtype] != 2 or first.in_channels % 8 or first.out_channels % 2:
            return "it reads 8 channels of 16 bits at a time, and writes 2"
        if any(stride > taps for stride, taps in zip(second.stride, second.window, strict=True)):
            return "its windows must leave no gaps"
        if evaluate_at(first.epilogue, {"sum": 0}) != 0:
            return "it pads before the first activation, which must therefore keep zero"
        return lacks_tensor_cores(first, gpu) or super().declines(op, gpu)

    @classmethod
    def settings(cls, op: Block, gpu: Gpu) -> Iterator[Knobs]:
        (height, width), slabs = op.layers[1].out_image, cdiv(op.layers[1].out_channels, 16)
        choices = {
            "tile_h": _even_shares(height, (2, 4, 7, 10, 14, 20, 28, 40, 64)),
            "tile_w": _even_shares(width, (2, 4, 6, 7, 8, 10, 12, 14, 16)),
            "warps": _even_shares(slabs, (2, 3, 4, 6, 8, 12)),
            "stages": (3, 2),
        }
        plans = (cls(op, gpu, dict(zip(choices, x, strict=True))) for x in itertools.product(*choices.values()))
        return (plan.knobs for plan in sorted((x for x in plans if not x.objection()), key=cls.estimate_us))

    def objection(self) -> str | None:
        if self.stages < 2 or not self.columns:
            return "it needs at least 2 stages, and a strip that meets the image"
        if self.registers > _REGISTERS or not self.per_sm:
            return f"{self.threads} threads with {self.registers} registers and {self.shared_bytes} B do not fit an SM"
        return None

    def packing(self) -> LaneWords:
        return LaneWords(self.given)

    def estimate_us(self) -> float:
        """From a warp's cycles in each unit of its quarter of an SM."""
        op, gpu, second = self.given, self.gpu, self.second
        rows, results = (self.tile_h - 1) * self.stride + second.window[0], 2 * self.tile_h * self.tile_w
        (plain, special), (last_plain, last_special) = (instructions_of(x.epilogue, op.dtype) for x in op.layers)
        row = self.half * (4 * plain + cdiv(self.vectors, 2) + cdiv(self.vectors, 4)) + 4 * self.copies + 24
        issue = rows * row + results * (second.taps + last_plain + 1.2) + self.steps * 30 + 3 * second.taps + 200
        special_functions = 8 * (rows * 4 * self.half * special + results * last_special)
        rate = min(gpu.peak_tflops(op.dtype) * 1e3 / gpu.clock_ghz / gpu.sms, 2560) / 4  # as far as mma.sync goes
        products = rows * self.half * self.vectors
        memory_port = 4 * products + 8 * results
        lanes = gpu.fp32_tflops * 500 / gpu.clock_ghz / gpu.sms / 4  # 16 on an A100
        units = (max(issue, results * second.taps * 32 / lanes), special_functions, 2048 * products / rate, memory_port)
        blocks = cdiv(self.blocks, gpu.sms)
        idle = 0.7 / cdiv(self.per_sm * self.warps, 4) + 0.1 / self.per_sm
        busy = cdiv(blocks * self.warps, 4) * _overlapped(*units) * (_STALLS + idle)
        waiting = cdiv(blocks, self.per_sm) * _LATENCY * self.steps / (self.stages - 1)
        loading = blocks * self.steps * self.slot_bytes / 24
        clock = 1e3 * gpu.clock_ghz
        cycles = _overlapped(busy, waiting, loading, gpu.memory_us(op) / 0.8 * clock)
        return _LAUNCH_US + (cycles + _LATENCY * (1 + blocks / self.per_sm**2)) / clock

    @property
    def tile_flop(self) -> int:
        return self.tile_h * self.tile_w


def _even_shares(size: int, limits: tuple[int, ...]) -> list[int]:
    """For each limit, the least share of which as few cover the size."""
    return sorted({cdiv(size, cdiv(size, limit)) for limit in limits})


def _overlapped(*cycles: float) -> float:
    return math.pow(sum(x**4 for x in cycles), 1 / 4)
