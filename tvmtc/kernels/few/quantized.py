"""From a strip's 32-bit sums to an 8-bit, channels-last y."""

from collections.abc import Mapping, Sequence
from typing import Any

from tvmtc.compat.core import T
from tvmtc.kernels.common import kit
from tvmtc.kernels.common.kit import Expr, Pointer, ptx, u32
from tvmtc.kernels.common.lowering import lower
from tvmtc.kernels.common.outputs import Place, QuantizedOutputs, Vectors
from tvmtc.kernels.common.requantize import Requantizer
from tvmtc.kernels.common.sizes import cdiv, strides
from tvmtc.kernels.few.geometry import VECTOR, H
from tvmtc.kernels.few.plan import FewPlan
from tvmtc.kernels.few.pooler import Pooler
from tvmtc.kernels.few.position import Position
from tvmtc.kernels.few.writer import Target, exists_in_y
from tvmtc.rewrite.quantize import unclipped

_WHOLE = 1536.0  # fp16 counts in ones around it, and its last byte is then a two's complement integer


class QuantizedWriter:
    """Takes the place of `Writer`. Its targets count pixels."""

    def __init__(self, plan: FewPlan, position: Position, buffers: Mapping[str, Any]) -> None:
        self.plan, self.position, self.warp = plan, position, plan.warp
        self.outputs = QuantizedOutputs(plan.view, buffers, plan.warp.run, (1, plan.tiling.groups * plan.warp.channels))
        self.constants: dict[int, Vectors] = {}

    def load_bias(self) -> None:
        for first in range(0, self.warp.columns // 4, self.warp.run):
            self.constants[first] = self.outputs.bias(Place(0, self._channel(first), 0))

    def widen_bias(self) -> None:
        """The constants are 32 bits wide as they are."""

    def target(self, origin: Sequence[Expr]) -> Target:
        return Target(origin, kit.keep("y_corner", kit.dot(origin, strides(self.plan.geometry.out))))

    def fetch_residual(self, target: Target, strip: Expr) -> list[Vectors]:
        return [self.outputs.residual(self._place(target, strip, *run)) for run in self.warp.runs()]

    def write(self, target: Target, strip: Expr, sums: Any, residual: Sequence[Any]) -> None:
        for (octet, first), addend in zip(self.warp.runs(), residual, strict=True):
            run = [sums[self.warp.sum_index(octet, i)] for i in range(first, first + self.warp.run)]
            self.outputs.write(self._place(target, strip, octet, first), run, self.constants[first], addend)

    def _channel(self, first: int) -> Expr:
        return self.position.first_channel + self.warp.run_start(first, self.position.lane_column)

    def _place(self, target: Target, strip: Expr, octet: int, first: int) -> Place:
        pixel = 8 * octet + self.position.lane_row
        index = target.offset + self.position.offset(strip, pixel, strides(self.plan.geometry.out))
        exists = exists_in_y(self.plan, self.position, target, strip, pixel)
        return Place(kit.keep("pixel", index), self._channel(first), 0, tuple(exists))


class QuantizedPooler(Pooler):
    """The stage holds y + `_WHOLE` in fp16, whose maxima take one instruction for two. Only those are clipped.

    The sums start at `seeds`, the offsets of a window that meets no padding. Other pixels trade those for their own.
    """

    def __init__(
        self,
        plan: FewPlan,
        position: Position,
        buffers: Mapping[str, Any],
        tensors: Mapping[str, Pointer],
        stages: Expr,
    ) -> None:
        super().__init__(plan, position, tensors, stages)
        self.requantizer, self.scales = Requantizer(plan.conv, buffers), dict[int, list[Expr]]()
        self.seeds: list[Expr] = []  # for each of a lane's columns
        axes = zip(plan.conv.image, plan.conv.padding, plan.conv.span, plan.conv.stride, strict=True)
        self.interior = [(cdiv(pad, step), (size + pad - span) // step) for size, (pad, _), span, step in axes]

    def load_bias(self) -> None:
        row = self._offset_row([kit.i32(first) for first, _ in self.interior])
        for first in range(0, self.warp.columns // 4, self.warp.run):
            self.scales[first] = self._constants("scale", self._channel(first))
            self.seeds += self._constants("offset", row + self._channel(first))

    def write(self, target: Target, strip: Expr, sums: Any, residual: Sequence[Sequence[Expr]]) -> None:
        warp, formula, levels = self.warp, unclipped(self.plan.conv), self.requantizer.levels
        shift = 0.0 if self.plan.conv.clip else _WHOLE
        levels = levels | {"base": levels["base"] + (_WHOLE - shift)}  # where it can, the last addition does both
        for octet in range(warp.rows // 8):
            self._correct_border(target, strip, octet, sums)
        for octet, first in warp.runs():
            values = []
            for i, scale in enumerate(self.scales[first], first):
                total = kit.i32(sums[warp.sum_index(octet, i)])
                value = lower(formula, {**levels, "total": total, "scale": T.reinterpret("float32", scale)}, T.Bind)
                values.append(value + shift if shift else value)
            words = self._words("whole", warp.run)
            for index, word in enumerate(words):
                ptx("cvt.rn.f16x2.f32", word, values[2 * index + 1], values[2 * index])
            self._put(target, strip, *self._run_place(octet, first), words)

    def _store_maxima(self, address: Expr, words: list[Expr]) -> None:
        ends, clipped = self._words("ends", 4), self._words("clipped", VECTOR)
        for end, name in zip(ends, ("low", "high"), strict=True):
            ptx("cvt.rn.f16x2.f32", end, *[self.requantizer.levels[name] + _WHOLE] * 2)
        for result, word in zip(clipped, words, strict=True):
            ptx("max.NaN.f16x2", result, word, ends[0])
            ptx("min.NaN.f16x2", result, result, ends[1])
        for index in range(2):
            ptx("prmt.b32", clipped[index], clipped[2 * index], clipped[2 * index + 1], u32(0x6420))
        kit.store("global", address, clipped[:2], VECTOR, 1)

    def _correct_border(self, target: Target, strip: Expr, octet: int, sums: Any) -> None:
        if self.requantizer.uniform:
            return
        warp, within = self.warp, self.position.coordinates(strip, 8 * octet + self.position.lane_row)
        axes = zip(target.origin[H:], within[H:], self.plan.conv.pool, strict=True)
        position = [kit.keep("position", start + at - pool.before) for start, at, pool in axes]
        gaps = [T.min(at - first, last - at) for at, (first, last) in zip(position, self.interior, strict=True)]
        with kit.when(T.min(*gaps) < 0):
            row = self._offset_row(position)
            for first in range(0, warp.columns // 4, warp.run):
                for i, offset in enumerate(self._constants("offset", row + self._channel(first)), first):
                    kit.assign(sums, at := warp.sum_index(octet, i), sums[at] + offset - self.seeds[i])

    def _offset_row(self, position: Sequence[Expr]) -> Expr:
        """A pixel outside the layer's image takes the nearest one's. No window reads it."""
        axes = zip(position, self.plan.conv.out_image, strict=True)
        return self.requantizer.offset_row([kit.keep("nearest", T.min(T.max(at, 0), size - 1)) for at, size in axes])

    def _channel(self, first: int) -> Expr:
        """A run past the last channel repeats an earlier one, and is not stored."""
        plan, channel = self.plan, self.position.first_channel + self._run_place(0, first)[1]
        ragged = plan.tiling.groups * self.warp.channels > plan.conv.out_channels
        return T.min(channel, plan.conv.out_channels - self.warp.run) if ragged else channel

    def _constants(self, name: str, first: Expr) -> list[Expr]:
        run, cells = self.warp.run, kit.registers(name, self.warp.run, "uint32")
        words = [cells[i] for i in range(run)]
        for at in range(0, run, 4):
            kit.load("global", words[at : at + 4], self.tensors[name](first + at), min(4, run), 4)
        return words
