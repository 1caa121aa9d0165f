"""A warp's products: weights that stay in registers, by fragments gathered from the patch."""

import itertools
from collections.abc import Sequence
from typing import Any

from tvmtc.compat.core import T
from tvmtc.kernels.common import kit
from tvmtc.kernels.common.instructions import multiplies_of
from tvmtc.kernels.common.kit import Expr, Pointer, keep
from tvmtc.kernels.few.geometry import ITEM_BYTES, VECTOR
from tvmtc.kernels.few.packing import NO_WEIGHT
from tvmtc.kernels.few.plan import FewPlan
from tvmtc.kernels.few.position import Position
from tvmtc.workload.conv import HALF_RUN

_HALF_STEPS = HALF_RUN // 16  # after so many, fp16 sums are added to the fp32 ones


class Multiplier:
    def __init__(self, plan: FewPlan, position: Position) -> None:
        self.plan, self.position, self.warp = plan, position, plan.warp
        self.loads = plan.order.shape[1]
        self.weights = kit.registers("weights", 4 * self.loads, "uint32")
        self.quad_offsets = self._quad_offsets()
        self._loose: list[list[Expr]] = []  # for each register of weights, the loads that make it up

    def load_weights(self, w: Pointer) -> None:
        if self.plan.gathers_weights:
            return self._gather_weights(w)
        for i in range(self.loads):
            address = w(((self.position.group * self.loads + i) * 32 + self.position.lane) * VECTOR)
            kit.load("global", [self.weights[4 * i + e] for e in range(4)], address, VECTOR)

    def _gather_weights(self, w: Pointer) -> None:
        """From weights as they lie, into the order of packing.py. A 16-bit weight has a load to itself."""
        plan, warp, position, (sources,) = self.plan, self.warp, self.position, self.plan.order.sources
        width, octets = plan.view.item // ITEM_BYTES, 1 + warp.weights_are_a
        rows = range(warp.channels // 8)
        within = [8 * i + position.lane_row if warp.weights_are_a else warp.column(i, position.lane_row) for i in rows]
        channels = [keep("channel", position.first_channel + channel) for channel in within]
        ragged = plan.tiling.groups * warp.channels > plan.conv.out_channels
        cells = kit.registers("loose", 2 // width * plan.weight_registers, "uint32")
        self._loose = [[cells[i * 2 // width + at] for at in range(2 // width)] for i in range(plan.weight_registers)]
        for quad, half in itertools.product(range(2 * plan.reduction.steps), range(0, 2, width)):
            four = sources[8 * quad + half : 8 * quad + 8 : 2]
            source = keep("source", four[0] + _pick(tuple(each - four[0] for each in four), position.lane_column))
            for row, channel in enumerate(channels):
                register = (quad // 2 * len(rows) + row // octets * octets) * 2 + quad % 2 * octets + row % octets
                wanted = [source > NO_WEIGHT] * (NO_WEIGHT in four) + [channel < plan.conv.out_channels] * ragged
                address = w(channel * plan.conv.depth + source)
                kit.load_or_zero(cells, register * 2 // width + half, address, width, wanted)

    def join_weights(self) -> None:
        """This waits for the loads of gathered weights, and of those that are rounded or widened."""
        for register, pieces in enumerate(self._loose):
            kit.assign(self.weights, register, *kit.join(pieces, self.plan.view.item))
        self._factors = self._ready([self.weights[i] for i in range(self.plan.weight_registers)])

    def _ready(self, words: list[Expr]) -> list[Expr]:
        return kit.factors(self.plan.conv.dtype, self.plan.gpu, words)

    def multiply(self, patch: Expr, strip: Expr, seeds: Sequence[Expr] = ()) -> Any:
        """The sums of one strip, in registers. They start at 0, or at the `seeds` of the lane's columns."""
        warp, multiply = self.warp, multiplies_of(self.plan.gpu)[self.plan.conv.dtype]
        sums = kit.registers("sums", warp.sums, multiply.sum_type)
        halves = kit.registers("halves", warp.sums // 2, "uint32") if self.plan.conv.half_sums else None
        for octet, (i, seed) in itertools.product(range(warp.rows // 8), enumerate(seeds)):
            kit.assign(sums, warp.sum_index(octet, i), seed)
        corners = self._window_corners(patch, strip)
        for step in range(self.plan.reduction.steps):
            inputs = [self._gather(corners, quad) for quad in (2 * step, 2 * step + 1)]
            for i, j in itertools.product(range(warp.fragments_m), range(warp.fragments_n)):
                if warp.weights_are_a:
                    a = [self._factors[(step * warp.fragments_m + i) * 4 + e] for e in range(4)]
                    b = [quad[j] for quad in inputs]
                else:
                    a = [quad[2 * i + octet] for quad in inputs for octet in range(2)]
                    b = [self._factors[(step * warp.fragments_n + j) * 2 + e] for e in range(2)]
                first = (i * warp.fragments_n + j) * 4
                if halves is None:
                    kit.mma(multiply, [sums[first + e] for e in range(4)], a, b, fresh=not (step or seeds))
                    continue
                words = [halves[first // 2], halves[first // 2 + 1]]
                four = kit.mma_in_halves(multiply, words, a, b, fresh=step % _HALF_STEPS == 0)
                if (step + 1) % _HALF_STEPS == 0 or step + 1 == self.plan.reduction.steps:
                    for e, total in enumerate(four, first):
                        kit.assign(sums, e, total if step < _HALF_STEPS else sums[e] + total)
        return sums

    def _quad_offsets(self) -> list[tuple[Expr, int]]:
        """Per quad, the bytes from a window's corner to this lane's word: a register, and an immediate.

        Quads whose words lie alike share the register.
        """
        layout, patch = self.plan.layout, self.plan.patch
        registers: dict[tuple[int, ...], Expr] = {}
        offsets = []
        for quad in layout.quads:
            places = [(patch.first_slot + layout.slot(word)) * patch.slot_bytes for word in quad]
            pattern = tuple(place - places[0] for place in places)
            if pattern not in registers:
                registers[pattern] = keep("pattern", _pick(pattern, self.position.lane_column))
            offsets.append((registers[pattern], places[0]))
        return offsets

    def _window_corners(self, patch: Expr, strip: Expr) -> list[Expr]:
        """The shared address of the window of each pixel that this lane gathers."""
        plan, position = self.plan, self.position
        axes = zip(plan.layout.pitches, plan.geometry.stride, strict=True)
        steps = [pitch * stride * plan.patch.slot_bytes for pitch, stride in axes]
        pixels = [self.warp.gathered(index, position.lane_row) for index in range(self.warp.gathers)]
        return [keep("corner", patch + position.offset(strip, pixel, steps, clamp=True)) for pixel in pixels]

    def _gather(self, corners: list[Expr], quad: int) -> list[Expr]:
        if quad == len(self.quad_offsets):  # the last step has only one
            return self._ready([kit.zeros("none", 1, "uint32")[0]]) * len(corners)
        words = kit.registers("gathered", len(corners), "uint32")
        register, immediate = self.quad_offsets[quad]
        for i, corner in enumerate(corners):
            kit.load("shared", [words[i]], corner + register + immediate, 2)
        return self._ready([words[i] for i in range(len(corners))])


def _pick(pattern: tuple[int, ...], index: Expr) -> Expr:
    """pattern[index], for a pattern that starts at 0 and is often evenly spaced."""
    excess = {i: pattern[i] - i * pattern[1] for i in (2, 3)}
    return index * pattern[1] + sum(T.Select(T.EQ(index, i), extra, 0) for i, extra in excess.items() if extra)
