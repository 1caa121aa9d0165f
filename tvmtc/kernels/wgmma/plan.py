"""The knobs of the wgmma template, and what follows from them."""

import math
from collections.abc import Iterator

from tvmtc.kernels.common import skipping
from tvmtc.kernels.common.gemm import Gains, Split, fold_patches, weight_rows
from tvmtc.kernels.common.instructions import MULTIPLIES
from tvmtc.kernels.common.sizes import cdiv, ragged, round_up
from tvmtc.kernels.common.view import View, view_of
from tvmtc.kernels.norm_sums import ADDED, MASKED, NORM, NormSums
from tvmtc.kernels.template import ConvPlan, Knobs, Packing, Work
from tvmtc.kernels.wgmma.halo import WIDTH, Halo
from tvmtc.kernels.wgmma.proposals import tilings
from tvmtc.rewrite.variant import Adapter
from tvmtc.workload.conv import Conv, Shape
from tvmtc.workload.dtypes import FP8, INTEGERS, ITEM_BYTES, storage
from tvmtc.workload.extent import divisor, least, most, smaller, varies
from tvmtc.workload.gpu import Gpu

_MOST_STAGES = 12
_COARSE_RUN = 512  # the most products that a coarse instruction adds up, before its sums go into fp32 ones
_MOST_EMPTY_PHASES = 8  # the stores of each are unrolled
_DEPTH_HIDING_STATISTICS = 768  # one warp takes about as long over a value as the tensor cores over this many products

_IM2COL_REACH = {1: 1 << 15, 2: 1 << 7, 3: 1 << 4}  # by rank: a tensor map stores its corners as signed fields


def beyond_tma(conv: Conv) -> str | None:
    """Why TMA cannot load the windows of a layer whose channels are 2 bytes each."""
    if conv.group_in % 8:
        return "TMA needs input channels that fill multiples of 16 bytes"
    if max(conv.stride) > 8 or max(*conv.span, *map(max, conv.padding)) >= _IM2COL_REACH[conv.rank]:
        return f"TMA takes strides up to 8, and windows and padding under {_IM2COL_REACH[conv.rank]}"
    return None


def _unpackable(view: View) -> bool:
    """Whether TMA can load a training pass's weights as they lie. wgmma transposes only 16-bit operands."""
    if (
        not view.given.training
        or view.item != 2
        or view.layer.group_out % 8
        or fold_patches(view.halves) != view.halves
    ):
        return False
    if separate := view.separate:
        zeros_suffice = len(separate.empty) <= _MOST_EMPTY_PHASES * (view.layer == view.layer.bare)
        return zeros_suffice and not (view.layer.residual or view.planar) and not beyond_tma(separate.grid)
    return not view.dealt


class WgmmaPlan(ConvPlan):
    """A team of `warpgroups` computes `bm` pixels by `bn` channels, `bk` channels of one tap a step.

    stages: steps in the pipeline, which one thread fills through TMA.
    teams: two take turns, so that one's epilogue hides behind the other's main loop.
    buffers: output tiles in shared memory for each team; with none it stores from its registers.
    per_sm: blocks that stay on each SM and walk the tiles.
    resident: a block keeps its weights.
    trim: tiles give up rows until the last wave is full.
    halo: the height of a tile that keeps its input for all taps, or 0 to load each tap's rows anew. In 3-D it
        loads once for each tap along the depth.
    phased: such a tile lies in one phase of a transposed layer, and starts where that phase's pixels do.
    multicast: two blocks take neighbouring tiles and share the loading of their weights.
    split: blocks of a cluster that share one tile's reduction.
    overlay: they pass their sums through the memory of the pipeline's stages, which lets a large tile have enough.
    skip: a tile leaves out the rows of taps that lie wholly in the padding.
    unpacked: the weights are read as they lie, transposed for an input gradient. A tile takes the phases of a
        transposed layer in turns, each with its own taps. With no buffers or split, warps store by rows.

    In training it also takes a channels-first layer: x is transposed first, and lanes store y as it lies.
    """

    template = "wgmma"
    reversible = True
    fuses = ("shortcut", "prologue", "shuffle")

    def __init__(self, conv: Conv, gpu: Gpu, knobs: Knobs) -> None:
        super().__init__(conv, gpu, knobs)
        self.view, self.multiply = view_of(conv), MULTIPLIES[conv.dtype]
        self.unpacked = bool(knobs.get("unpacked"))
        self.turned = self.unpacked and conv.direction == "dgrad"  # a row of the weights runs along y's channels
        self.separate = self.view.separate if self.unpacked else None
        if self.view.planar:
            layer, pixels = self.view.layer, math.prod(self.view.layer.image)
            self.transposer = Adapter(
                layer.batch, layer.in_channels, pixels, True, layer.in_channels, storage(layer.dtype)
            )
        self.turns = len(self.separate.phases) if self.separate else 1  # of a tile
        self.conv = conv = self.separate.grid if self.separate else fold_patches(self.view.halves)
        self.bm, self.bn, self.bk, self.stages = knobs["bm"], knobs["bn"], knobs["bk"], knobs["stages"]
        self.warpgroups, self.teams, self.per_sm = knobs["warpgroups"], knobs["teams"], knobs["per_sm"]
        self.resident, self.skip = bool(knobs["resident"]), bool(knobs.get("skip"))
        height = knobs["halo"]
        self.phases = self.view.dealt if knobs.get("phased") else None
        image = self.phases.image if self.phases else conv.out_image
        self.halo = Halo(conv, height, self.bm // (WIDTH * height), image) if height else None
        self.slabs = self.bm // self.warpgroups // 64  # of 64 rows, per warpgroup
        self.sums = self.slabs * self.bn // 2
        self.split = Split(knobs["split"], 1, 4 * self.warpgroups, self.sums // 8, 8, bool(knobs.get("overlay")))
        self.buffers = 0 if self.split.blocks > 1 else self.teams * knobs["buffers"]
        unstaged = self.unpacked and not self.buffers and self.split.blocks == 1
        self.by_rows = unstaged and not self.view.planar
        self.by_planes = unstaged and self.view.planar and not conv.residual
        item = self.view.y_item
        longest = 16 if item == 1 and self.split.blocks == 1 else 8
        natural = (self.buffers and item > 1) or (self.view.planar and self.split.blocks == 1)
        self.run = 2 if natural else math.gcd(longest, self.bn // 4)  # channels that lie together in a lane
        self.pair = 1 + knobs.get("multicast", 0)
        self.cluster = self.split.blocks * self.pair
        self.panel = math.gcd(64, self.bn)  # channels in one TMA store
        self.channel_steps = cdiv(conv.group_in, self.bk)
        self.taps = self.view.layer.taps if self.separate else conv.taps
        self.all_steps = self.taps * self.channel_steps
        self.steps = cdiv(self.all_steps, self.split.blocks)
        run = _COARSE_RUN * self.view.item // (2 * self.bk)
        self.flush = run if self.multiply.coarse and self.steps > run else 0  # steps between additions to fp32 sums
        self._tile(bool(knobs["trim"]))
        even = self.by_planes and not self.halo and divisor(self.rows, math.prod(conv.out_image)) % 2 == 0
        self.plane_run = 1 + even  # pixels of a channels-first y that a lane stores at once
        self.gains = Gains(conv, self.rows, self.bk)
        # A prologue takes A through registers, this many channels of a step at a time.
        self.part = self.bk if not conv.prologue else 32 if self.bk == 64 and self.slabs == 1 else 16
        self.math_threads = 128 * self.warpgroups * self.teams
        self._lay_out_shared_memory()
        if knobs.get(NORM):
            parts = self.walkers // self.columns * self.pair * self.math_threads // 32
            self.norm = NormSums(self.given, bool(knobs.get(ADDED)), bool(knobs.get(MASKED)), parts)

        self.registers = self.sums + (40 if conv.quantized else self.bn * item // 16 * conv.bias) + 32
        #: A block meets the same channels in all its tiles, and keeps their scales and offsets in registers.
        self.keeps_constants = item == 1 and self.buffers > 0 and self.walkers % self.columns == 0 and self.bn <= 128
        self.registers += self.keeps_constants * (self.bn // 2 - 32)
        held = self.keeps_constants and conv.tensors["offset"][0] == 1
        #: The sums start at the layer's offsets. A coarse instruction would lose the products beside a large one.
        self.seeded = conv.dtype in INTEGERS and self.split.blocks == 1 and not held
        self.registers += self.sums * bool(self.flush)
        if conv.prologue:  # two parts' fragments, and their addresses
            self.registers += self.slabs * self.part // 2 + self.gains.words(self.slabs) + 8
        if not self.buffers and self.split.blocks == 1:  # addresses, and a residual that loads during the main loop
            self.registers += 4 * self.slabs + self.sums * item // 4 * conv.residual
        if self.norm:  # its sums, and its origins or the rows that it loads
            panels, loaded = self.bn // self.panel, len(self.norm.like_result) * self.panel // 4
            self.registers += 16 * panels + (5 * panels + 16 if self.norm.forward else loaded + 8)
        # With setmaxnreg the copying warpgroup hands its registers to two multiplying ones.
        self.rebalance = self.math_threads == 256 and self.registers > 160
        self.threads = self.math_threads + (128 if self.rebalance else 64)

    def _tile(self, trim: bool) -> None:
        conv = self.conv
        self.n_tiles = cdiv(conv.group_out, self.bn)
        self.columns = conv.groups * self.n_tiles
        room = max(1, self.gpu.sms * self.per_sm // self.pair)
        if self.resident or self.knobs.get(NORM):  # a block must meet the same columns every time
            room = max(1, room // self.columns) * self.columns
        self.rows = self.bm
        if trim and not conv.symbols:
            waves = cdiv(cdiv(conv.pixels, self.bm * self.pair) * self.columns, room)
            self.rows = cdiv(conv.pixels, waves * room // self.columns * self.pair)
        self.m_tiles = math.prod(self.halo.grid) if self.halo else cdiv(conv.pixels, self.rows)
        self.tiles = cdiv(self.m_tiles, self.pair) * self.columns  # or pairs of them
        #: Blocks, or clusters. A shape with fewer tiles launches only so many.
        self.walkers = most(self.tiles) if self.split.blocks > 1 else min(most(self.tiles), room)
        self.rounds = cdiv(most(self.tiles), self.walkers)
        self.blocks = smaller(self.tiles, self.walkers) * self.cluster

    def _lay_out_shared_memory(self) -> None:
        """Inputs, weights, output tiles or the inbox, and barriers; all aligned to the swizzle's 1024."""
        self.a_rows = math.prod(self.halo.patch) if self.halo else self.rows  # in one load
        self.gains_at = 2 * max(self.a_rows, self.bm) * self.bk
        self.a_bytes = round_up(self.gains_at + self.gains.shared_bytes, 1024)
        self.b_bytes = round_up(2 * self.bn * self.bk, 1024)
        self.buffer_bytes = self.view.y_item * self.bm * self.bn
        self.outputs_bytes = self.buffers * self.buffer_bytes + self.split.shared_bytes
        self.outputs_bytes += self.by_rows * self.math_threads * self.panel  # 16 rows for each warp
        self.a_slots, b_slots, self.barriers = self._slots(self.stages)
        self.weights_at = self.a_slots * self.a_bytes
        self.outputs_at = self.weights_at + b_slots * self.b_bytes
        self.barriers_at = self.outputs_at + self.outputs_bytes
        self.shared_bytes = self.shared_bytes_with(self.stages)

    def _slots(self, stages: int) -> tuple[int, int, int]:
        """Of inputs, of weights and of barriers, for a pipeline this deep."""
        # A patch loads with its first tap. With this many, the pipeline's barriers also show that its place is free.
        inputs = cdiv(stages - 1, self.halo.taps) + 1 if self.halo else stages
        barriers = 2 * stages + 2 + self.buffers * (1 + self.bn // self.panel)
        return inputs, self.steps if self.resident else stages, barriers

    def shared_bytes_with(self, stages: int) -> int:
        inputs, weights, barriers = self._slots(stages)
        return inputs * self.a_bytes + weights * self.b_bytes + self.outputs_bytes + 8 * barriers + 1024

    @classmethod
    def declines(cls, conv: Conv, gpu: Gpu) -> str | None:
        if not gpu.hopper:
            return f"wgmma exists only on Hopper, and the {gpu.title} is sm_{gpu.sm}"
        if conv.channels_first and not conv.training:
            return "it takes channels-first tensors only in training"
        item = ITEM_BYTES[conv.dtype]
        if conv.shortcut and (item > 2 or conv.dtype == FP8 or conv.parts[0].in_channels * item % 32):
            return "it fuses a shortcut in fp16, bf16 or int8, after channels that fill multiples of 32 bytes"
        if reason := super().declines(conv, gpu) or View.declines(conv, gpu):
            return reason
        if conv.dtype == "uint8":
            return "it takes no zero points in the weights"
        return next(filter(None, map(beyond_tma, fold_patches(view_of(conv).halves).parts)), None)

    @classmethod
    def settings(cls, conv: Conv, gpu: Gpu) -> Iterator[Knobs]:
        """Each tiling with the deepest pipeline that fits, and with a shallow one."""
        for knobs in tilings(view_of(conv), gpu, _unpackable(view_of(conv))):
            plan = cls(conv, gpu, {**knobs, "stages": 2})
            if plan.rounds == 1 and (plan.resident or plan.teams > plan.turns or knobs["buffers"] > 1):
                continue  # these only help from a block's second tile on
            if (knobs["trim"] and plan.rows > 0.97 * plan.bm) or (not plan.split.overlaid and plan.objection()):
                continue
            deepest = min(max(2, plan.steps * plan.rounds), _MOST_STAGES)
            while deepest > 2 and plan.shared_bytes_with(deepest) > (gpu.shared_bytes + 1024) // plan.per_sm - 1024:
                deepest -= 1
            skip = plan._can_skip() and skipping.pays(plan.conv, plan.rows * plan.pair)
            for stages in sorted({deepest, min(deepest, 4)}):
                yield {**knobs, "stages": stages, **({"skip": 1} if skip else {})}

    @classmethod
    def suited(cls, conv: Conv, knobs: Knobs) -> Knobs:
        return {**knobs, "trim": 0}

    def _can_skip(self) -> bool:
        """Teams and patches find their place in the pipeline from the count of tiles before."""
        shareable = self.all_steps // self.conv.window[0] >= self.split.blocks
        return shareable and self.teams == 1 and not (self.halo or self.resident or self.separate)

    def _can_slice(self, name: str) -> bool:
        return not self.unpacked and (name != "x" or self.conv == self.view.halves)  # folded pixels must adjoin

    @property
    def sums_clipped_tiles(self) -> bool:
        """No tile divides every image of a range, so there the statistics leave out what lies outside."""
        return bool(self.halo and self.conv.rank == 2 and self.conv.symbols) and not self._has_whole_tiles

    @property
    def _has_whole_tiles(self) -> bool:
        filled = self.rows == self.bm and self.m_tiles * self.bm == self.conv.pixels
        return filled and not ragged(self.m_tiles, self.pair)

    @property
    def statistics(self) -> Shape | None:
        conv, batch = self.conv, self.given.batch
        summed = self._has_whole_tiles or self.sums_clipped_tiles
        in_one_sample = not ragged(self.m_tiles, batch) and (not self.halo or self.halo.box[-1] == 1)
        hidden = self.buffers and not conv.quantized and least(conv.depth) >= _DEPTH_HIDING_STATISTICS
        if summed and in_one_sample and hidden and self.given.direction == "fwd":
            return batch, self.m_tiles // batch, conv.out_channels, 2
        return None

    def objection(self) -> str | None:
        if self.bm % (64 * self.warpgroups) or self.bm > 256 or self.bn % 8 or self.bn > 256 or self.stages < 2:
            return "a warpgroup takes 64 rows at a time, a tile at most 256x256, and the pipeline at least 2 steps"
        if self.conv.quantized and self.bn > 224:
            return "an 8-bit tile is at most 224 channels wide"
        if self.conv.shortcut and self.conv.parts[0].in_channels % self.bk:
            return "a step would reach from x into the shortcut"
        if self.conv.groups != 1 and ragged(self.conv.group_out, self.bn):
            return "a tile would reach into the next group's channels"
        if self.conv.groups != 1 and ragged(self.conv.group_in, self.bk) and self.given.kind == "product":
            return "a step would reach into the next matrix, and take on any NaN of another sample"
        if self.buffers and (self.conv.group_out % 8 or self.bn % 16):
            return "TMA stores output channels in multiples of 8, from tiles that are multiples of 16 wide"
        if self.buffers and (self.view.y_item > 2 or self.view.dealt or self.view.planar or self.given.shuffle):
            return "only whole tiles of 8-bit or 16-bit outputs pass through shared memory"
        if self.buffers and self.conv.quantized and (self.conv.group_out % 16 or self.bn % 64):
            return "TMA stores 8-bit channels in multiples of 16, from tiles that are multiples of 64 wide"
        if self.resident and varies(self.columns, self.steps):
            return "resident weights must have one size"
        if self.pair > 1 and (self.resident or self.split.blocks > 1 or self.bn % 16):
            return "multicast halves the weights of each step, so they are neither resident nor split"
        if self.halo:
            if not Halo.suits(self.conv) or math.prod(self.halo.box) != self.bm or self.halo.height % 8:
                return "a halo needs a 2-D or 3-D window with stride 1, and a tile made of whole 8x8 squares"
            if self.split.blocks > 1 or self.rows < self.bm or not self.halo.loadable:
                return "a tile with a halo is neither split nor trimmed, and reaches over at most 256 pixels"
        if self.phases and (not self.halo or self.view.layer.group_out % self.bn):
            return "a phased tile has a halo, and the channels of one phase"
        if self.split.blocks > 1:
            if self.teams > 1 or self.resident or self.rows < self.bm or self.bn % 32:
                return "a split tile has one team, all its rows, a multiple of 32 channels and no resident weights"
            if (self.split.blocks - 1) * self.steps >= self.all_steps:
                return f"{self.all_steps} steps leave one of {self.split.blocks} blocks with none"
        if self.split.overlaid and not 0 < self.split.inbox_bytes <= self.outputs_at:
            return "an overlay needs a split tile whose sums fit the pipeline's stages"
        if self.skip and not self._can_skip():
            return "skipping needs one team, no halo or resident weights, and a step for each block in a row of taps"
        if (self.unpacked or self.norm) and (reason := self._training_objection()):
            return reason
        if self.rebalance and (self.registers > 232 or self.per_sm > 1):
            return f"needs about {self.registers} registers a thread, and two warpgroups alone on an SM get 232"
        # Registers are granted per quarter of an SM, so warps count in fours.
        threads = round_up(self.threads * self.per_sm, 128) // self.per_sm
        return self.too_large(self.shared_bytes, threads, 168 if self.rebalance else self.registers, self.per_sm)

    def _training_objection(self) -> str | None:
        conv = self.conv
        if self.norm and (not self.by_rows or (self.separate and self.separate.empty)):
            return "a batch norm's sums need stores by rows, and taps in every phase"
        if self.norm and self.norm.forward and (self.norm.added or self.norm.masked):
            return "only an input gradient takes an addend or a mask"
        if not _unpackable(self.view) or self.phases or self.bn % 16:
            return "unpacked weights are for 16-bit training passes, in tiles that are multiples of 16 wide"
        if self.turned and conv.groups > 1 and conv.group_in % self.bk:
            return "a step would reach into the next group's weights"
        if self.separate and (self.halo or not self.by_rows):
            return "a tile that takes phases in turns has no halo, and stores by rows"
        return "stores by rows add no residual" if self.by_rows and conv.residual else None

    def work(self) -> Work:
        conv, steps = self.conv, self.steps
        if self.skip:
            steps = skipping.typical_steps(conv, self.rows * self.pair, steps, self.tiles * self.cluster, self.gpu.sms)
        depth = steps * self.bk
        rows, columns = min(self.rows, conv.pixels), min(self.bn, conv.group_out)
        inputs = self.a_rows // self.halo.taps if self.halo else rows + self.gains.loaded_rows
        # Where a lone warpgroup stores from its registers, the compiler drops the slabs that trimming has emptied.
        multiplied = round_up(self.rows, 64) if self.warpgroups == 1 and not self.buffers else self.bm
        warps, epilogue = 4 * self.warpgroups, (2 + 2 * conv.residual) * (1 + conv.quantized)
        phases = math.prod(self.view.layer.stride) if self.separate else 1
        tensors = 1 + conv.residual + (len(self.norm.like_result) if self.norm else 0)
        epilogue = (epilogue + 4 * tensors * bool(self.norm)) * self.turns
        step = 25 + self.slabs * self.bk // 4 * (3 if conv.prologue else 1) + (self.flush and self.sums // self.flush)
        read = multiplied // 64 * (64 + self.bn) + 4 * warps * self.gains.words(self.slabs)
        return Work(
            blocks=self.blocks,
            threads=self.threads,
            shared_bytes=self.shared_bytes,
            registers=168 if self.rebalance else self.registers,
            tiles=self.tiles * self.cluster,
            steps=steps,
            ahead=self.stages - 1,
            math_warps=self.math_threads // 32,
            flop=2 * multiplied * self.bn * depth,
            load_bytes=(inputs + columns * (not self.resident)) * depth * 2,
            shared_read_bytes=read * depth * 2,
            store_bytes=rows * columns * self.view.y_item * tensors * phases // self.split.blocks,
            instructions=warps * (steps * step + self.sums * epilogue),
            setup_bytes=self.resident * columns * depth * 2,
            exchange_bytes=self.split.inbox_bytes,
            cluster=self.cluster,
            overlapped=self.teams > 1,
            warpgroup_mma=True,
            store_width=16
            if self.buffers or self.by_rows
            else self.plane_run * self.view.store_width(max(8, self.run)) * self.view.y_item,
        )

    def packing(self) -> Packing | None:
        return None if self.unpacked else weight_rows(self.view, self.run)
