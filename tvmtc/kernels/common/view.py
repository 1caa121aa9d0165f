"""A layer as the tensor-core templates see it: a plain forward convolution whose input channels are 2 bytes each.

In 32-bit words, the operands of mma.sync and wgmma lie alike for every type. So loading needs to know only bytes: a
TF32 channel counts as two, and two 8-bit channels count as one. Only the instruction and the epilogue differ.
"""

import functools
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tvmtc.kernels.common.instructions import MULTIPLIES, is_turing
from tvmtc.kernels.template import Packing
from tvmtc.rewrite.adjoint import adjoint_weights, as_forward
from tvmtc.rewrite.pairs import can_pair, pair_pixels, pair_weights
from tvmtc.rewrite.phases import Phases
from tvmtc.rewrite.separate_phases import SeparatePhases
from tvmtc.workload.conv import CHANNELS_FIRST, Conv, Shape
from tvmtc.workload.dtypes import FP8, ITEM_BYTES, short
from tvmtc.workload.extent import divisor
from tvmtc.workload.gpu import Gpu


def lacks_tensor_cores(conv: Conv, gpu: Gpu, on_turing: bool = False) -> str | None:
    """A template runs `on_turing` if it can load through registers."""
    if conv.dtype not in MULTIPLIES:
        return f"the tensor cores do not multiply {short(conv.dtype)}" + ", only TF32" * (conv.dtype == "float32")
    if not gpu.multiplies(conv.dtype):
        return f"the {gpu.title} has no tensor cores for {short(conv.dtype)}"
    if is_turing(gpu) and not on_turing:
        return f"it needs the asynchronous copies of sm_80, and the {gpu.title} is sm_{gpu.sm}"
    return None


@dataclass(frozen=True)
class View:
    given: Conv  # a forward pass or an input gradient

    @staticmethod
    def declines(conv: Conv, gpu: Gpu) -> str | None:
        if conv.direction == "wgrad":
            return "it computes no weight gradients"
        if reason := lacks_tensor_cores(conv, gpu, on_turing=True):
            return reason
        if is_turing(gpu) and (conv.prologue or conv.pool):
            return f"fusing its {conv.neighbour} needs the packed arithmetic of sm_80"
        if conv.prologue and (ITEM_BYTES[conv.dtype] != 2 or conv.channels_first):
            return "it fuses a prologue in fp16 or bf16, channels-last"
        if view_of(conv).plain.group_in * ITEM_BYTES[conv.dtype] % 2:
            return "the tensor-core kernels load 8-bit channels in pairs"
        if conv.dtype == "uint8" and conv.transposed and set(conv.stride) != {1}:
            return "a strided transposed layer needs weights that are zero, and these have a zero point"
        return None

    @cached_property
    def layer(self) -> Conv:
        """What the epilogue sees."""
        return as_forward(self.given)

    @cached_property
    def item(self) -> int:
        return ITEM_BYTES[self.given.dtype]

    @cached_property
    def y_item(self) -> int:
        return 4 if self.given.sums else self.item

    @cached_property
    def dealt(self) -> Phases | None:
        """Set if the outputs of `plain` have to be dealt out to their pixels."""
        return phases if self.layer.transposed and not (phases := Phases(self.layer)).in_place else None

    @cached_property
    def separate(self) -> SeparatePhases | None:
        """The other way to compute such a layer, where there is one."""
        return SeparatePhases(self.layer) if self.dealt and SeparatePhases.suits(self.layer) else None

    @cached_property
    def planar(self) -> bool:
        return self.layer.layout == CHANNELS_FIRST

    @cached_property
    def paired(self) -> bool:
        """Not for uint8: the weights that pairing adds are zero, where they would have to be the zero point."""
        return self.layer.dtype in ("int8", FP8) and self.layer.group_in % 2 == 1 and can_pair(self.layer)

    @cached_property
    def plain(self) -> Conv:
        if self.paired:
            return pair_pixels(self.layer)
        return Phases(self.layer).plain if self.layer.transposed else self.layer.shuffled(())

    @cached_property
    def halves(self) -> Conv:
        """What the main loop sees."""
        side = self.plain.shortcut
        side = side and side._replace(channels=side.channels * self.item // 2)
        return replace(self.plain, in_channels=self.plain.in_channels * self.item // 2, shortcut=side)

    def store_width(self, run: int) -> int:
        """How many of a run of neighbouring channels one aligned store can take."""
        return 1 if self.planar else divisor(run, self.layer.y_channels // self.layer.groups, 16 // self.y_item)

    def packing(self, of_plain: Packing) -> Packing:
        return of_plain if self.plain == self.given else _Rearranged(self.given, of_plain)


view_of = functools.lru_cache(maxsize=256)(View)


@dataclass(frozen=True)
class _Rearranged:
    given: Conv
    of_plain: Packing

    @property
    def shape(self) -> Shape:
        return self.of_plain.shape

    def apply(self, w: np.ndarray) -> np.ndarray:
        layer = as_forward(self.given)
        w = adjoint_weights(self.given, w) if self.given.direction == "dgrad" else w
        w = pair_weights(layer, w) if view_of(self.given).paired else w
        return self.of_plain.apply(Phases(layer).weights(w) if layer.transposed else w)
