"""The knobs of the pair template, and what follows from them."""

import itertools
import math
from collections.abc import Iterator

from tvmtc.kernels.common.gemm import covering
from tvmtc.kernels.common.sizes import cdiv
from tvmtc.kernels.common.view import lacks_tensor_cores
from tvmtc.kernels.pair.packing import PERIOD, Chunks
from tvmtc.kernels.template import VIEWS, BlockPlan, Knobs
from tvmtc.workload.approximation import cost_of
from tvmtc.workload.block import Block
from tvmtc.workload.dtypes import ITEM_BYTES
from tvmtc.workload.extent import most, smaller
from tvmtc.workload.gpu import Gpu

_MOST_STAGES = 6
# None of these was fitted to measurements.
_MMA_SYNC_FLOP, _L2_BYTES = 2560, 32  # the most that an SM multiplies with mma.sync, and loads, in a cycle
_STEP_CYCLES, _TILE_CYCLES, _LAUNCH_US = 300, 2500, 2.0  # of waiting
_OF_PEAK = 0.85  # for the tensor cores and for memory


class PairPlan(BlockPlan):
    """Each of a block's `warpgroups` takes tiles of `bm` pixels on its own, and `bk` hidden channels a step.

    A step's weights come through a pipeline of `stages`. With a stage for each step of a tile, they are loaded once.
    """

    template = "pair"
    reversible = True

    def __init__(self, op: Block, gpu: Gpu, knobs: Knobs) -> None:
        super().__init__(op, gpu, knobs)
        self.first, self.second = op.layers
        self.bm, self.warpgroups, self.stages = knobs["bm"], knobs["warpgroups"], knobs["stages"]
        self.chunks = Chunks(op, knobs["bk"])
        self.depth, self.bk, self.bn = self.chunks.sizes
        self.steps, self.stage_bytes = self.chunks.shape[0], 2 * self.chunks.shape[1]
        self.resident = self.stages == self.steps
        self.slabs, self.threads = self.bm // 64, 128 * self.warpgroups
        self.tiles = cdiv(self.first.pixels, self.bm)
        self.walkers = min(most(self.tiles), gpu.sms)  # blocks; a shape with fewer tiles launches only so many
        self.blocks = smaller(self.tiles, self.walkers)
        self.shared_bytes = self.stages * (self.stage_bytes + 16) + PERIOD  # with two barriers each
        # x, the sums of y, and the last step's operand; and then either this step's sums or the residual
        passing = max(self.bk // 2, self.bn // 4 * self.second.residual)
        self.registers = self.slabs * (self.depth // 4 + self.bn // 2 + self.bk // 4 + passing) + 32

    @classmethod
    def declines(cls, op: Block, gpu: Gpu) -> str | None:
        if len(op.layers) != 2 or not all(x.pointwise and x.groups == 1 and not x.transposed for x in op.layers):
            return "it takes two 1x1 layers with stride 1 and one group"
        if ITEM_BYTES[op.dtype] != 2 or any(x.channels_first for x in op.layers) or op.layers[0].in_channels % 8:
            return "it takes fp16 or bf16, channels-last, with input channels in multiples of 8"
        return lacks_tensor_cores(op.layers[0], gpu) or super().declines(op, gpu)

    @classmethod
    def settings(cls, op: Block, gpu: Gpu) -> Iterator[Knobs]:
        """Each with resident weights if they fit, and else with the deepest pipeline that does."""
        lengths = covering((16, 32, 48, 64, 96, 128), op.layers[0].out_channels)
        for bk, bm, warpgroups in itertools.product(lengths, (64, 128), range(1, 7)):
            plan = cls(op, gpu, {"bm": bm, "bk": bk, "warpgroups": warpgroups, "stages": 1})
            room = (gpu.shared_bytes - PERIOD) // (plan.stage_bytes + 16)
            if warpgroups <= cdiv(plan.tiles, plan.blocks):
                yield {**plan.knobs, "stages": plan.steps if plan.steps <= room else min(room, _MOST_STAGES)}

    def objection(self) -> str | None:
        if self.bm % 64 or self.bk % 16 or max(self.bk, self.bn) > 256:
            return "a warpgroup takes 64 pixels and 16 channels at a time, and up to 256 channels of y"
        if not (self.resident or 3 <= self.stages < self.steps) or self.stages > self.threads:
            return "a step uses two stages while a third loads, unless there is one for each step"
        return self.too_large(self.shared_bytes, self.threads, self.registers)

    def packing(self) -> Chunks:
        return self.chunks

    @property
    def views(self) -> frozenset[str]:
        return frozenset(VIEWS).intersection(self.given.tensors)

    @property
    def tile_flop(self) -> int:
        return self.bm * self.bk

    def estimate_us(self) -> float:
        """The busiest SM's rounds of tiles, in which the tensor cores and the epilogues overlap only in part."""
        op, gpu, hidden = self.given, self.gpu, self.steps * self.bk
        rate = _OF_PEAK * gpu.peak_tflops(op.dtype) * 1e3 / gpu.clock_ghz / gpu.sms
        if gpu.hopper:  # a narrow wgmma takes as long as one of 64 columns
            tensor = 2 * self.bm * self.steps * (self.depth * max(self.bk, 64) + self.bk * max(self.bn, 64)) / rate
        else:  # each warp reads all weights from shared memory
            weights = hidden * (self.depth + self.bn)
            tensor = max(2 * self.bm * weights / min(rate, _MMA_SYNC_FLOP), weights / 16 / _OF_PEAK)
        first, second = (cost_of(x.epilogue, op.dtype) for x in op.layers)
        issue = self.slabs * (hidden * (first + 2) + self.bn * (second + 5) + self.depth) / 2 + 50 * self.steps
        alone = tensor + issue + self.steps * _STEP_CYCLES + _TILE_CYCLES
        loading, cycles = self.steps * self.stage_bytes / _L2_BYTES, 0.0
        for left in range(tiles := cdiv(self.tiles, self.blocks), 0, -self.warpgroups):
            together = min(left, self.warpgroups) * math.hypot(tensor, issue)
            cycles += _longest(together, alone, loading * (left == tiles or not self.resident))
            cycles += loading / 2 * (self.stages == 3 and not self.resident)  # a load starts only half a step early
        return _LAUNCH_US + _longest(cycles / gpu.clock_ghz / 1e3, gpu.memory_us(op) / _OF_PEAK)


def _longest(*bounds: float) -> float:
    """Two that are close cost more than either."""
    return math.pow(sum(bound**4 for bound in bounds), 1 / 4)
