"""One setting of the few-channel template: what it needs, what it costs, and its kernel."""

import math
from collections.abc import Iterator
from functools import cached_property

from tvmtc.kernels.common.instructions import Multiply, multiplies_of
from tvmtc.kernels.common.sizes import cdiv, ragged
from tvmtc.kernels.common.view import View, view_of
from tvmtc.kernels.few import pooling, proposals
from tvmtc.kernels.few.geometry import ITEM_BYTES, VECTOR, H, geometry_of
from tvmtc.kernels.few.layout import Layout, best_layout
from tvmtc.kernels.few.packing import RegisterOrder, Resized, register_order
from tvmtc.kernels.few.patch import Patch, widest_copy
from tvmtc.kernels.few.reduction import reduction_of
from tvmtc.kernels.few.setting import Setting
from tvmtc.kernels.few.tiling import Tiling, WarpTile
from tvmtc.kernels.few.transfer import Transfer
from tvmtc.kernels.template import ConvPlan, Knobs, Packing, Work
from tvmtc.workload.approximation import cost_of
from tvmtc.workload.conv import HALF_RUN, Conv
from tvmtc.workload.gpu import Gpu

MOST_CHANNELS = 8
MOST_DEPTH = 2048  # the weights of 8 channels then take 256 registers
BASE_REGISTERS = 16  # for indices and pointers
MOST_GATHERED = 32  # registers of weights that a training kernel picks out itself, which spares it the packing kernel
MOST_COPIES = 64  # per thread and patch; each is unrolled


class FewPlan(ConvPlan):
    template = "few"
    fuses = ("pooling",)

    def __init__(self, conv: Conv, gpu: Gpu, knobs: Knobs) -> None:
        super().__init__(conv, gpu, knobs)
        self.setting = setting = Setting(**{name: knobs[name] for name in Setting._fields if name in knobs})
        self.view = view_of(conv)
        self.conv = self.view.halves
        self.geometry = geometry_of(self.conv, setting.fold, self.pitch("y"))
        self._misfit = self._why_misfit()
        if self._misfit:
            return
        self.tiling = Tiling(self.geometry, setting, gpu.sms)
        self.warp = WarpTile(self.geometry, setting)
        self.patch = Patch(self.geometry, self.tiling.tile, setting.copy_width, gpu)
        self.reduction = reduction_of(self.geometry, self.patch.shift)
        self.transfer = Transfer(self.patch, self.tiling.threads)
        self.weight_registers = self.reduction.steps * setting.warp_channels // 4
        plain = conv.training and self.view.plain == conv and setting.fold == 1
        self.gathers_weights = plain and self.weight_registers <= MOST_GATHERED
        self.pooling = pooling.Pooling(conv, self.tiling, self.warp, setting.channel_warps) if conv.pool else None

        # The layout search may pad a patch, but only within the room that is set aside here.
        self.patches = min(2, self.tiling.rounds)
        stages = self.pooling.stage_bytes if self.pooling else self.tiling.warps * self.warp.stage_bytes
        per_block = gpu.shared_bytes_for(setting.blocks_per_sm)
        least = self.patch.least_bytes
        self.patch_room = max(least, min(2 * least + 1024, (per_block - stages) // self.patches) // 16 * 16)
        self.shared_bytes = self.patches * self.patch_room + stages

    @classmethod
    def declines(cls, conv: Conv, gpu: Gpu) -> str | None:
        if reason := super().declines(conv, gpu) or View.declines(conv, gpu):
            return reason
        if conv.pool and (reason := pooling.refusal(conv)):
            return reason
        view = view_of(conv)
        if conv.groups > 1 or conv.dtype == "uint8" or view.dealt:
            return "it takes no grouped, uint8 or strided transposed convolutions"
        if view.halves.in_channels > MOST_CHANNELS:
            return f"it is for up to {MOST_CHANNELS * 2 // view.item} input channels, not {view.plain.in_channels}"
        if view.planar and view.item != ITEM_BYTES and (conv.quantized or view.plain.in_channels > 1):
            return "it reads TF32 and 8-bit types from channels-last tensors"
        if view.halves.depth > MOST_DEPTH:
            return f"it keeps the weights in registers, and filters of {view.plain.depth} do not fit"
        for setting in proposals.smallest(view.halves):
            if objection := cls(conv, gpu, setting._asdict()).objection():
                return (
                    f"it keeps the weights in registers and a window in shared memory, and even one pixel {objection}"
                )
        return None

    @classmethod
    def settings(cls, conv: Conv, gpu: Gpu) -> Iterator[Knobs]:
        def fits(setting: Setting) -> bool:
            return cls(conv, gpu, setting._asdict()).objection() is None

        return (setting._asdict() for setting in proposals.propose(view_of(conv).halves, gpu, fits))

    @classmethod
    def suited(cls, conv: Conv, knobs: Knobs) -> Knobs:
        """Its loads must be aligned in rows of every length."""
        fold = knobs.get("fold", 1)
        widest = widest_copy(geometry_of(view_of(conv).halves, fold), knobs["tile_w"] // fold)
        return {**knobs, "copy_width": math.gcd(knobs.get("copy_width", 1), widest)}

    def _can_slice(self, name: str) -> bool:
        """Rows of x, and folded pixels of y, must adjoin. The residual shares its offsets with y."""
        return name == "y" and self.setting.fold == 1 and not self.given.residual

    def objection(self) -> str | None:
        if self._misfit:
            return self._misfit
        tiling, per_sm, registers = self.tiling, self.setting.blocks_per_sm, self.registers()
        if reason := self.too_large(self.shared_bytes, tiling.threads, registers, per_sm):
            return reason
        if self.transfer.copies > MOST_COPIES:
            return f"needs {self.transfer.copies} copies a thread for each patch, and {MOST_COPIES} is the limit"
        return None

    def _why_misfit(self) -> str | None:
        """What the knobs need of the shape and of each other, before any size can follow from them."""
        setting, geometry = self.setting, self.geometry
        if self.conv.quantized and (setting.fold > 1 or setting.staged_store):
            return "quantized outputs are neither folded nor staged"
        if self.conv.pool:
            if setting.fold > 1 or setting.staged_store or setting.streaming or setting.tile_n * setting.tile_d > 1:
                return "a pooled tile lies in one image, and is neither folded, staged again nor streamed"
            steps = geometry.step((1, 1, setting.tile_h, setting.tile_w))[H:]
            if any(step < 1 or step % axis.stride for step, axis in zip(steps, self.conv.pool, strict=True)):
                return "a pooled tile must be made of whole windows"
        if setting.fold > 1 and geometry.planar_y:
            return "folding needs channels-last output"
        if ragged(self.conv.out_image[-1], setting.fold) or setting.tile_w % setting.fold:
            return f"a fold of {setting.fold} must divide the rows of the output and of the tile"
        pixels, channels = proposals.fragment(geometry)
        if setting.warp_pixels % pixels or setting.warp_channels % channels:
            return f"a warp needs multiples of {pixels} pixels and {channels} channels"
        if setting.staged_store and not proposals.can_stage(geometry, setting.tile_w):
            return "staged stores need whole vectors along the axis that is contiguous in y"
        if (widest := widest_copy(geometry, setting.tile_w // setting.fold)) % setting.copy_width:
            return f"loads {setting.copy_width} elements at once, and its patches are aligned to {widest}"
        return None

    @property
    def _multiply(self) -> Multiply:
        return multiplies_of(self.gpu)[self.conv.dtype]

    def registers(self) -> int:
        """The fewest with which the compiler is likely not to spill."""
        conv, warp, tiling, transfer = self.conv, self.warp, self.tiling, self.transfer
        bias = conv.bias * warp.channels // (8 if warp.weights_are_a else 4)
        bias = warp.channels // 4 + warp.run + 4 if conv.quantized else bias
        held = BASE_REGISTERS + self.weight_registers + bias + self.reduction.patterns + 16 * bool(self.pooling)
        held += self.weight_registers * self._multiply.widened

        strip = warp.sums + 2 * warp.gathers + conv.residual * warp.sums // min(2, warp.run)
        strip += warp.sums // 2 * conv.half_sums + 16 * self._multiply.coarse + 8 * self._multiply.widened
        if self.setting.unroll_strips:  # two strips overlap, and each turn's addresses are worked out ahead
            strip += warp.sums + (tiling.turns - 1) * (warp.gathers // 2 if tiling.strips_in_rows else 2 * warp.gathers)

        copy = transfer.copies * transfer.words * 5 // 4 + 3 * (transfer.passes - 1)
        # After the first, a patch is fetched while the strips of the one before are multiplied.
        return held + (strip + copy if tiling.rounds > 1 else max(strip, copy + 8))

    def work(self) -> Work:
        tiling, warp, steps = self.tiling, self.warp, self.reduction.steps
        strips = tiling.strips * self.setting.channel_warps
        copied = math.prod(span.items for span in self.transfer.spans) * self.transfer.planes * self.patch.width
        channels = min(self.geometry.out_channels, self.setting.channel_warps * warp.channels)
        pooled = self.pooling
        outputs = math.prod(pooled.tile) if pooled else tiling.pixels
        instructions = strips * self._strip_instructions() + tiling.warps * self._tile_instructions()
        return Work(
            blocks=tiling.blocks,
            threads=tiling.threads,
            shared_bytes=self.shared_bytes,
            registers=self.registers(),
            tiles=tiling.tiles * tiling.channel_sets,
            steps=1,
            ahead=1,
            math_warps=min(tiling.warps, strips),
            flop=2 * strips * warp.pixels * warp.channels * 16 * steps * (1 + self._multiply.widened),
            load_bytes=copied * ITEM_BYTES,
            shared_read_bytes=strips * warp.pixels * 16 * steps * ITEM_BYTES
            + (pooled.read_bytes + tiling.pixels * channels * ITEM_BYTES if pooled else 0),
            store_bytes=outputs * channels * self.view.y_item * (1 + self.conv.residual),
            instructions=instructions + (pooled.instructions if pooled else 0),
            setup_bytes=tiling.threads * self.weight_registers * 4,
            overlapped=True,
            store_width=16 if warp.stage_bytes or pooled else min(16, warp.run * self.view.y_item),
            half_sums=self.conv.half_sums,
        )

    def _strip_instructions(self) -> int:
        conv, warp = self.conv, self.warp
        products = self.reduction.steps * (2 * warp.gathers + warp.fragments_m * warp.fragments_n)
        products += self.reduction.steps * warp.sums * (self._multiply.coarse + self._multiply.widened)
        products += 2 * warp.sums * cdiv(16 * self.reduction.steps, HALF_RUN) * conv.half_sums
        divisions = 0 if self.tiling.strips_in_rows else 8 * warp.gathers
        addresses = 12 + divisions + self.reduction.patterns
        activation = 0 if conv.activation == "relu" else min(16, cost_of(conv.epilogue, conv.dtype) - conv.residual)
        arithmetic = warp.sums * (conv.bias + 4 * conv.quantized + 2 * conv.residual + activation) + warp.sums // min(
            2, warp.run
        )
        stores = 2 * (1 + conv.residual) * warp.sums // warp.run
        staging = 8 * cdiv(warp.sums, VECTOR) if warp.stage_bytes else 0
        return products + addresses + arithmetic + stores + staging

    def _tile_instructions(self) -> int:
        """Of one warp, outside its strips: finding the tile, and copying its patch."""
        patch, transfer = self.patch, self.transfer
        checks = 2 * sum(span.limit > 0 for span in transfer.spans)
        if patch.asynchronous:
            return 40 + transfer.copies * (5 + checks)
        item_bytes = transfer.planes * patch.width * patch.slot_bytes
        loads = transfer.planes + transfer.reads_ahead
        moves = item_bytes // patch.widest_store + item_bytes // 4 * (patch.width > 1)
        return 40 + transfer.copies * (3 * loads + checks + transfer.words + moves)

    @cached_property
    def layout(self) -> Layout:
        """This takes milliseconds, so only packing and tracing ask for it."""
        return best_layout(self.patch, self.reduction, self.warp, self.patch_room)

    @cached_property
    def order(self) -> RegisterOrder:
        return register_order(self.reduction, self.layout.quads, self.warp, self.tiling.groups)

    def packing(self) -> Packing | None:
        if self.gathers_weights:
            return None
        return self.view.packing(self.order if self.view.item == ITEM_BYTES else Resized(self.order, self.view.item))
