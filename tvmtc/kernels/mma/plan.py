"""The knobs of the mma.sync template, and what follows from them."""

import math
from collections.abc import Iterator

from tvmtc.kernels.common import skipping
from tvmtc.kernels.common.gemm import Gains, Split, fold_patches, weight_rows
from tvmtc.kernels.common.instructions import is_turing, multiplies_of
from tvmtc.kernels.common.sizes import cdiv, round_up, strides
from tvmtc.kernels.common.view import View, view_of
from tvmtc.kernels.mma.proposals import MOST_SPREAD, can_skip, keeps_image, tilings, walks
from tvmtc.kernels.template import ConvPlan, Knobs, Packing, Work
from tvmtc.rewrite.adjoint import as_forward
from tvmtc.workload.conv import HALF_RUN, Conv
from tvmtc.workload.extent import divisor, most, smaller, varies
from tvmtc.workload.gpu import Gpu

_CACHED_BYTES = 32 << 10  # larger weights lose by passing through L1


class MmaPlan(ConvPlan):
    """A block computes `bm` pixels by `bn` channels, taking `bk` of the reduction a step through so many `stages`.

    Its warps stand `warps_m` by `warps_n` on the tile, `warps_k` deep. `split` blocks of a cluster share one tile
    (Hopper). On any card `spread` blocks can, through memory and a second kernel.
    With `skip` a tile leaves out the rows of taps that lie wholly in the padding.
    With `overlay` warps pass their sums through the memory of the stages, of which smaller cards have little.
    With `halo` it loads its input once for all taps.
    With `per_sm` so many blocks stay on each SM and walk the pixels of a 1x1 layer, loading ahead across tiles.

    Where the layer has `half_sums`, each step is summed in fp16, and then added to the sums in fp32.
    """

    template = "mma"
    reversible = True
    fuses = ("prologue", "shuffle")

    def __init__(self, conv: Conv, gpu: Gpu, knobs: Knobs) -> None:
        super().__init__(conv, gpu, knobs)
        self.view, self.multiply = view_of(conv), multiplies_of(gpu)[conv.dtype]
        self.turing = is_turing(gpu)  # the next step waits in registers, so there are two stages
        self.conv = conv = fold_patches(self.view.halves)
        self.bm, self.bn, self.bk, self.stages = knobs["bm"], knobs["bn"], knobs["bk"], knobs["stages"]
        self.warps_m, self.warps_n, self.warps_k = knobs["warps_m"], knobs["warps_n"], knobs["warps_k"]
        self.threads = 32 * self.warps_m * self.warps_n * self.warps_k
        self.frags_m, self.frags_n = self.bm // self.warps_m // 16, self.bn // self.warps_n // 8
        self.slices = self.bk // 16 // self.warps_k  # of 16, per warp and step
        self.run = math.gcd(16 if self.view.y_item == 1 else 8, 2 * self.frags_n)
        self.vector = divisor(8, conv.group_in)  # halves of x in one copy
        pieces = self.frags_m * self.frags_n * 4 // self.run
        overlaid = bool(knobs.get("overlay"))
        self.split = Split(knobs["split"], self.warps_k, self.warps_m * self.warps_n, pieces, self.run, overlaid)
        self.m_tiles, self.n_tiles = cdiv(conv.pixels, self.bm), cdiv(conv.group_out, self.bn)
        self.tiles = self.m_tiles * conv.groups * self.n_tiles
        self.spread, self.part_width = knobs.get("spread", 0), round_up(conv.group_out, 4 * self.run)
        self.workspace = self.spread * conv.pixels * conv.groups * self.part_width
        self.shares = self.spread or self.split.blocks  # blocks to a tile
        self.steps = cdiv(conv.depth, self.bk * self.shares)
        # Many blocks that fetch parts of the same few lines queue up in L2, for twice the time. L1 spares them that.
        repeated = most(self.tiles) > gpu.sms
        self.caches_w = repeated and 2 * most(conv.out_channels * conv.depth) <= _CACHED_BYTES
        self.caches_x = repeated and conv.pointwise and most(conv.depth) < 32
        self.skip = bool(knobs.get("skip"))
        self.per_sm, self.walkers, self.rounds = knobs.get("per_sm", 0), self.m_tiles, 1  # blocks along the pixels
        if self.per_sm:
            self.walkers = max(1, self.per_sm * gpu.sms // most(conv.groups * self.n_tiles))
            self.rounds = cdiv(most(self.m_tiles), self.walkers)
        self.blocks = smaller(self.m_tiles, self.walkers) * conv.groups * self.n_tiles * self.shares
        self.most_steps = most(self.steps) * self.rounds  # of a block
        self.slots = min(self.stages, self.most_steps)
        self.halo = bool(knobs.get("halo")) and keeps_image(conv)
        self.a_rows = 0 if self.halo else self.bm  # in a slot
        self.gains, self.gains_at = Gains(conv, self.bm, self.bk), (self.a_rows + self.bn) * self.bk * 2
        self.slot_bytes = self.gains_at + self.gains.shared_bytes
        self.pipeline_bytes = self.slots * self.slot_bytes
        if self.halo:
            axes = list(zip(strides(conv.image), conv.dilation, conv.padding, strict=True))
            self.tap_pixels = [pixels * gap for pixels, gap, _ in axes]  # from one tap to the next
            self.lead = sum(pixels * before for pixels, _, (before, _) in axes)
            self.patch_rows = self.bm + sum(pixels * sum(padding) for pixels, _, padding in axes)
            self.patch_pitch = 2 * self.bk + 16  # on average; any eight rows then cover all banks
            self.patch_bytes = round_up(self.patch_rows * self.patch_pitch, 128)
            self.zero_bytes = 128 + 32 * self.slices  # after the patches: from any bank on, enough for a step
            self.pipeline_bytes += min(2, self.steps // conv.taps) * self.patch_bytes + self.zero_bytes
        self.stages_end = max(self.pipeline_bytes, self.split.inbox_bytes * overlaid)
        self.shared_bytes = self.stages_end + self.split.shared_bytes
        self.x_rows = cdiv(self.patch_rows, conv.taps) if self.halo else self.bm  # loaded for each step
        self.x_copies = cdiv(self.x_rows * self.bk, self.vector * self.threads)  # per thread and step
        self.w_copies = cdiv(self.bn * self.bk, 8 * self.threads)
        self.sums = self.frags_m * self.frags_n * 4
        fragments = 8 * self.frags_m + 4 * self.frags_n + self.gains.words(self.frags_m)
        self.registers = self.sums + fragments + self.x_copies * (2 if conv.taps > 1 else 1) + self.frags_n + 24
        self.registers += 16 * conv.quantized + 4 * self.frags_m * (conv.dtype == "uint8")
        self.registers += bool(self.per_sm) * (4 * self.frags_m + 2 * self.frags_n)
        self.registers += self.halo * (2 * self.frags_m + 4)
        self.registers += 16 // self.view.item * self.view.planar
        self.registers += self.sums // 2 * conv.half_sums + 16 * (self.multiply.coarse or self.multiply.widened)
        if self.turing:
            self.registers += self.x_copies * cdiv(self.vector, 2) * (not self.view.planar) + 4 * self.w_copies

    @classmethod
    def declines(cls, conv: Conv, gpu: Gpu) -> str | None:
        if conv.groups != 1 and (channels := most(as_forward(conv).group_in)) < 4:
            return f"{channels}-channel groups leave the tensor cores almost nothing to multiply"
        if reason := super().declines(conv, gpu) or View.declines(conv, gpu):
            return reason
        if view_of(conv).planar and view_of(conv).halves.group_in % 8:
            return "it gathers channels-first tensors 16 bytes of channels at a time"
        return None

    @classmethod
    def settings(cls, conv: Conv, gpu: Gpu) -> Iterator[Knobs]:
        """Each tiling, and where many tiles are short, the same with as many persistent blocks as fit."""
        yield from tilings(view_of(conv).halves, gpu)
        for knobs in walks(view_of(conv).halves, gpu):
            plans = (cls(conv, gpu, {**knobs, "per_sm": per_sm}) for per_sm in (4, 3, 2, 1))
            if (plan := next((x for x in plans if not x.objection()), None)) and plan.rounds > 1:
                yield plan.knobs

    @property
    def x_pitch(self) -> int:
        """In halves."""
        return self.pitch("x") * self.view.item // 2 or self.conv.in_channels

    def _can_slice(self, name: str) -> bool:
        return name != "x" or self.conv == self.view.halves  # folded pixels must adjoin

    def objection(self) -> str | None:
        if self.bm % (16 * self.warps_m) or self.bn % (16 * self.warps_n):
            return "a warp's tile must be a multiple of 16x16"
        if self.bk % (32 * self.warps_k) or self.bk & (self.bk - 1) or self.stages < 2:
            return "a step must be a power of two with 32 or more for each warp, and the pipeline at least 2 deep"
        if self.conv.half_sums and 16 * self.slices > HALF_RUN:
            return f"a warp's step must have at most {HALF_RUN} products, which it sums in fp16"
        if self.turing and self.stages > 2:
            return "without cp.async the pipeline is 2 deep"
        if self.threads % (self.bk // self.vector):
            return f"{self.threads} threads cannot copy whole rows of {self.bk}"
        if self.split.blocks > 1 and not self.gpu.hopper:
            return "only Hopper splits a reduction across a cluster"
        if self.spread and (self.split.blocks > 1 or not 1 < self.spread <= MOST_SPREAD):
            return f"a reduction spreads over 2 to {MOST_SPREAD} blocks, which form no cluster"
        if most(self.workspace) >= self.given.most_elements:
            return f"its partial sums must have under {self.given.most_elements:,} elements"
        if self.skip and not can_skip(self.conv, self.bk, self.stages * self.shares):
            return "skipping needs rows of taps that are whole steps, enough to fill each block's pipeline"
        if self.knobs.get("halo"):
            if not self.halo or self.view.planar or self.skip or self.conv.group_in % (self.bk * self.shares):
                return "a halo needs a small window that keeps one size of image, and channels in whole steps"
            if self.turing or self.stages > self.conv.taps or self.threads % (self.bk // 4):
                return "a halo needs cp.async, no more stages than it has taps, and threads for two rows"
        if self.per_sm and (not self.conv.pointwise or self.view.planar or self.gains.rows != 1):
            return "only a channels-last 1x1 layer with stride 1 and no gate has persistent blocks"
        if self.per_sm and (self.split.parts > 1 or self.spread or self.skip or varies(self.steps)):
            return "a persistent block takes each tile's whole reduction, of one size, in each warp"
        return self.too_large(self.shared_bytes, self.threads, self.registers, self.per_sm or 1)

    def work(self) -> Work:
        conv, view, warps, steps = self.conv, self.view, self.threads // 32, self.steps
        if self.skip:
            steps = skipping.typical_steps(conv, self.bm, steps, self.tiles * self.shares, self.gpu.sms)
        depth = steps * self.bk
        multiplies = self.slices * self.frags_m * self.frags_n * self.multiply.issues
        fragment_loads = self.slices * (self.frags_m + self.frags_n // 2 + cdiv(self.gains.words(self.frags_m), 4))
        step = multiplies + fragment_loads + self.x_copies * (5 if conv.taps > 1 else 3) + 2 * self.w_copies + 20
        step += (self.x_copies + self.w_copies) * 3 * self.turing
        step += 2 * self.sums * conv.half_sums
        step += self.x_copies * 40 // view.item * view.planar
        step += self.slices * 4 * self.frags_m * bool(conv.prologue) + 4 * len(self.gains.names)
        rows, columns = min(self.bm, conv.pixels), min(self.bn, conv.group_out)
        inputs = self.x_rows if self.halo else rows + self.gains.loaded_rows
        epilogue = self.sums * (1 if self.spread else 8 if conv.quantized else 3)
        stored = 4 if self.spread else view.y_item * (1 + conv.residual)  # bytes for each output
        return Work(
            blocks=self.blocks,
            threads=self.threads,
            shared_bytes=self.shared_bytes,
            registers=self.registers,
            tiles=self.tiles * self.shares,
            steps=steps,
            ahead=1 if view.planar else min(self.stages - 1, self.steps * self.rounds),
            math_warps=warps,
            flop=2 * self.bm * self.bn * depth * (1 + self.multiply.widened),
            load_bytes=(inputs + columns) * depth * 2,
            shared_read_bytes=warps * steps * fragment_loads * 512,
            store_bytes=rows * columns * stored // self.split.blocks,
            instructions=warps * (steps * step + self.x_copies * (8 + 4 * sum(conv.window)) + epilogue + 40),
            exchange_bytes=self.split.inbox_bytes,
            cluster=self.split.blocks,
            store_width=16 if self.spread else view.store_width(self.run) * view.y_item,
            after_bytes=4 * self.workspace,
            half_sums=conv.half_sums,
        )

    def packing(self) -> Packing:
        return weight_rows(self.view)
