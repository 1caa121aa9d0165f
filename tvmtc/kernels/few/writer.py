"""From a strip's sums to y: bias, residual, activation and the stores."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tvmtc.kernels.common import kit
from tvmtc.kernels.common.epilogue import finish, float_of
from tvmtc.kernels.common.instructions import is_turing
from tvmtc.kernels.common.kit import Expr, Pointer, keep, load_or_zero, when
from tvmtc.kernels.common.sizes import cdiv, ragged
from tvmtc.kernels.few.plan import FewPlan
from tvmtc.kernels.few.position import Position


class Target(NamedTuple):
    """Where a warp's part of a tile goes."""

    origin: Sequence[Expr]
    offset: Expr  # in y


def exists_in_y(plan: FewPlan, position: Position, target: Target, strip: Expr, pixel: Expr) -> list[Expr]:
    """The conditions for a pixel of a strip to lie in its tile and in the image."""
    geometry, tiling = plan.geometry, plan.tiling
    exists = [strip + pixel < tiling.pixels] * bool(tiling.pixels % plan.warp.pixels)
    if axes := [axis for axis in range(4) if ragged(geometry.out[axis], tiling.tile[axis])]:
        within = position.coordinates(strip, pixel)
        exists += [kit.below(target.origin[axis] + within[axis], geometry.out[axis]) for axis in axes]
    return exists


class Writer:
    def __init__(self, plan: FewPlan, position: Position, tensors: Mapping[str, Pointer], stages: Expr) -> None:
        """`stages` is the shared memory that staged stores pass through."""
        self.plan, self.position, self.warp, self.tensors = plan, position, plan.warp, tensors
        self.stage = stages + position.warp * plan.warp.stage_bytes
        self.item, self.vector = plan.geometry.y_item, plan.geometry.y_vector
        self.bias: list[Expr] = []

    def load_bias(self) -> None:
        """One value for each of the lane's channels."""
        if not self.plan.conv.bias:
            return
        warp, position, count = self.warp, self.position, self.plan.conv.out_channels
        if warp.weights_are_a:
            width = 1
            channels = [8 * octet + position.lane_row for octet in range(warp.rows // 8)]
        else:
            width = math.gcd(warp.run, count)
            channels = [warp.run_start(i, position.lane_column) for i in range(0, warp.columns // 4, width)]
        for channel in channels:
            index = position.first_channel + channel
            if self.plan.tiling.groups * warp.channels > count:  # folded channels repeat it; surplus ones take any
                _, index = kit.div_mod(index, count)
            words = self._words("packed_bias", width)
            kit.load("global", words, self.tensors["bias"](index), width, self.item)
            self.bias += [float_of(self.plan.conv.dtype, words, i) for i in range(width)]

    def widen_bias(self) -> None:
        """Convert it once, outside the loops. This waits for its load."""
        if self.bias:
            wide = kit.registers("bias", len(self.bias), "float32")
            for i, value in enumerate(self.bias):
                kit.assign(wide, i, value)
            self.bias = [wide[i] for i in range(len(self.bias))]

    def target(self, origin: Sequence[Expr]) -> Target:
        geometry = self.plan.geometry
        offset = kit.dot(origin, geometry.y_strides) + self.position.first_channel * geometry.y_channel
        return Target(origin, keep("y_corner", offset))

    def fetch_residual(self, target: Target, strip: Expr) -> list[list[Expr]]:
        """The words of each run. They load while the strip is multiplied."""
        if not self.plan.conv.residual:
            return []
        runs, words = [], cdiv(self.warp.run * self.item, 4)
        for octet, first in self.warp.runs():
            cells = kit.registers("residual", words, "uint32")
            offset, exists = self._locate(target, strip, *self._run_place(octet, first))
            load_or_zero(cells, 0, self.tensors["residual"](offset), self.warp.run, exists, self.item)
            runs.append([cells[i] for i in range(words)])
        return runs

    def write(self, target: Target, strip: Expr, sums: Any, residual: Sequence[Sequence[Expr]]) -> None:
        warp = self.warp
        for index, (octet, first) in enumerate(warp.runs()):
            values = [self._biased(sums, octet, i) for i in range(first, first + warp.run)]
            words = self._words("rounded", warp.run)
            finish(
                self.plan.conv, values, residual[index] if residual else (), words, paired=not is_turing(self.plan.gpu)
            )
            self._put(target, strip, *self._run_place(octet, first), words)
        if warp.stage_bytes:
            self._drain_stage(target, strip)

    def _put(self, target: Target, strip: Expr, pixel: Expr, channel: Expr, words: list[Expr]) -> None:
        """Where a finished run goes."""
        if self.warp.stage_bytes:
            kit.store("shared", self._staged(pixel, channel), words, self.warp.run, self.item)
        else:
            self._store(target, strip, pixel, channel, words, self.warp.run)

    def _biased(self, sums: Any, octet: int, i: int) -> Expr:
        """Starting the sums at the bias would save this addition, but take twice the registers."""
        value = sums[self.warp.sum_index(octet, i)]
        return value + self.bias[octet if self.warp.weights_are_a else i] if self.bias else value

    def _run_place(self, octet: int, first: int) -> tuple[Expr, Expr]:
        """The pixel and the channel at which one of the lane's runs starts."""
        row = 8 * octet + self.position.lane_row
        column = self.warp.run_start(first, self.position.lane_column)
        return (column, row) if self.warp.weights_are_a else (row, column)

    def _staged(self, pixel: Expr, channel: Expr) -> Expr:
        row, column = (channel, pixel) if self.warp.weights_are_a else (pixel, channel)
        return self.stage + row * self.warp.stage_pitch + column * self.item

    def _drain_stage(self, target: Target, strip: Expr) -> None:
        """Neighbouring lanes store neighbouring vectors, which fills whole sectors."""
        per_row = self.warp.columns // self.vector
        vectors = self.warp.rows * per_row
        kit.sync_warp()
        for start in range(0, vectors, 32):
            index = start + self.position.lane
            row, column = index // per_row, index % per_row * self.vector
            pixel, channel = (column, row) if self.warp.weights_are_a else (row, column)
            with when(start + 32 <= vectors or index < vectors):
                words = self._words("vector", self.vector)
                kit.load("shared", words, self._staged(pixel, channel), self.vector, self.item)
                self._store(target, strip, pixel, channel, words, self.vector)
        kit.sync_warp()

    def _store(self, target: Target, strip: Expr, pixel: Expr, channel: Expr, words: list[Expr], count: int) -> None:
        offset, exists = self._locate(target, strip, pixel, channel)
        with when(*exists):
            kit.store(
                "global" + ".cs" * self.plan.setting.streaming, self.tensors["y"](offset), words, count, self.item
            )

    def _locate(self, target: Target, strip: Expr, pixel: Expr, channel: Expr) -> tuple[Expr, list[Expr]]:
        """An output's offset in y, and the conditions for it to exist."""
        geometry, tiling, position = self.plan.geometry, self.plan.tiling, self.position
        exists = exists_in_y(self.plan, position, target, strip, pixel)
        if tiling.groups * self.warp.channels > geometry.out_channels:
            exists.append(position.first_channel + channel < geometry.out_channels)
        offset = target.offset + position.offset(strip, pixel, geometry.y_strides) + channel * geometry.y_channel
        return offset, exists

    def _words(self, name: str, elements: int) -> list[Expr]:
        count = cdiv(elements * self.item, 4)
        cells = kit.registers(name, count, "uint32")
        return [cells[i] for i in range(count)]
