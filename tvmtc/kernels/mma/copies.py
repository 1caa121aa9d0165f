"""Copy one step of the implicit GEMM's operands into swizzled shared memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tvmtc.compat.core import T
from tvmtc.kernels.common.gemm import channel_of_column
from tvmtc.kernels.common.kit import (
    Expr,
    Pointer,
    all_of,
    below,
    div_mod,
    dot,
    keep,
    load_or_zero,
    ptx,
    registers,
    shuffle,
    store,
    swizzled,
    u32,
    unravel,
    when,
)
from tvmtc.kernels.common.prologue import first_sample
from tvmtc.kernels.common.sizes import cdiv, exceeds, ragged, round_up, strides
from tvmtc.kernels.mma.plan import MmaPlan
from tvmtc.workload.conv import Conv

Requests = tuple[list[Expr], list[list[Expr]]]  # each row's source, and the conditions for it to be more than zeros


def copy_async(
    target: Expr, source: Expr, size: int, inside: Sequence[Expr], wanted: Sequence[Expr], cached: bool = False
) -> None:
    """If it is `wanted`, so many bytes: from the source if that is `inside`, and else zeros. L1 keeps `cached` ones."""
    read = [T.Select(all_of(*inside), u32(size), u32(0))] if inside else []
    level = "ca" if cached or size < 16 else "cg"
    ptx(f"cp.async.{level}.shared.global", u32(target), source, size, *read, wanted=wanted)


class Rows:
    """The share of a tile that one thread copies: the same few columns of every `apart`-th row."""

    def __init__(
        self,
        threads: int,
        thread: Expr,
        shape: tuple[int, int],
        vector: int,
        tile: Expr,
        held: bool = False,
        cached: bool = False,
    ) -> None:
        """The tile's columns and a copy's `vector` count in halves. A `held` copy waits in registers for `land`."""
        rows, row_bytes, across = shape[0], 2 * shape[1], shape[1] // vector
        self.rows, self.vector, self.apart, self.across, self.thread = rows, vector, threads // across, across, thread
        self.first, self.column = thread // across, keep("column", thread % across * vector)
        self.offsets = range(0, rows, self.apart)
        self.targets = self.periodic(
            lambda row: tile + swizzled(row, self.column // 8, row_bytes) + self.column % 8 * 2, 8, row_bytes
        )
        self.words, self.cached = cdiv(vector, 2), cached
        self.held = registers("held", len(self.offsets) * self.words, "uint32") if held else None

    def periodic(self, value: Callable[[Expr], Expr], period: int, per_row: int) -> list[Expr]:
        """A value for each row, where rows a period apart differ by a constant and so can share a register."""
        kept = {phase: keep("row_base", value(self.first + phase)) for phase in {o % period for o in self.offsets}}
        return [kept[offset % period] + offset // period * period * per_row for offset in self.offsets]

    def shared_out(self, values: Callable[[Expr], list[Expr]]) -> list[list[Expr]]:
        """Those of each row. The lanes that copy the same rows work out one row each, and trade."""
        count, lanes = len(self.offsets), min(32, self.across)
        if count < 3:
            return [values(self.first + offset) for offset in self.offsets]
        rows, leader = [], self.thread % 32 // lanes * lanes
        for start in range(0, count, lanes):
            own = values(self.first + (start + self.thread % lanes) * self.apart)
            rows += [[keep("traded", shuffle(x, leader + i)) for x in own] for i in range(min(lanes, count - start))]
        return rows

    def copy(self, slot: Expr, sources: list[Expr], conditions: list[list[Expr]], wanted: Sequence[Expr] = ()) -> None:
        """If it is `wanted`: each row's source, or zeros where its conditions fail."""
        if self.held is None and self.vector > 1:  # cp.async needs four aligned bytes
            for target, source, inside, offset in zip(self.targets, sources, conditions, self.offsets, strict=True):
                needed = [*wanted, *self._exists(offset)]
                copy_async(target + slot, source, 2 * self.vector, inside, needed, self.cached)
            return
        with when(*wanted):
            held = registers("held", len(sources), "uint32") if self.held is None else self.held
            for i, offset in enumerate(self.offsets):
                load_or_zero(held, i * self.words, sources[i], self.vector, [*conditions[i], *self._exists(offset)])
            if self.held is None:
                self._store(held, slot)

    def land(self, slot: Expr) -> None:
        """Finish a held copy."""
        self._store(self.held, slot)

    def _store(self, held: Any, slot: Expr) -> None:
        for i, offset in enumerate(self.offsets):
            words = [held[i * self.words + e] for e in range(self.words)]
            store("shared", self.targets[i] + slot, words, self.vector, wanted=self._exists(offset))

    def _exists(self, offset: int) -> list[Expr]:
        return [self.first + offset < self.rows] * (offset + self.apart > self.rows)


class Operand(ABC):
    rows: Rows

    @abstractmethod
    def requests(self, k0: Expr) -> Requests: ...

    def start(self, k0: Expr, slot: Expr, wanted: Sequence[Expr]) -> None:
        self.rows.copy(slot, *self.requests(k0), wanted)


class WeightCopy(Operand):
    def __init__(self, plan: MmaPlan, w: Pointer, thread: Expr, tile: Expr, group: Expr, n0: Expr) -> None:
        self.plan, self.w, self.pitch = plan, w, round_up(plan.conv.depth, 8)
        self.rows = Rows(plan.threads, thread, (plan.bn, plan.bk), 8, tile, plan.turing, plan.caches_w)
        self.channels = self.rows.periodic(lambda row: n0 + channel_of_column(row, plan.run), 4 * plan.run, 1)
        self.origin = keep("w_origin", group * plan.conv.group_out * self.pitch + self.rows.column)

    def requests(self, k0: Expr) -> Requests:
        plan, conv = self.plan, self.plan.conv
        in_depth = [k0 + self.rows.column < self.pitch] * exceeds(plan.steps * plan.shares * plan.bk, self.pitch)
        return (
            [self.w(self.origin + channel * self.pitch + k0) for channel in self.channels],
            [in_depth + [channel < conv.group_out] * ragged(conv.group_out, plan.bn) for channel in self.channels],
        )


class GainCopy(Operand):
    """The table of x_gain or of x_shift."""

    def __init__(self, plan: MmaPlan, tensor: Pointer, thread: Expr, table: Expr, m0: Expr) -> None:
        gains, self.tensor, self.depth = plan.gains, tensor, plan.conv.depth
        self.rows = Rows(plan.threads, thread, (gains.samples, plan.bk), plan.vector, table)
        first = first_sample(gains, m0) + self.rows.first
        self.starts = [keep("gain_row", T.min(first + at, gains.rows - 1) * self.depth) for at in self.rows.offsets]

    def requests(self, k0: Expr) -> Requests:
        k = k0 + self.rows.column
        return [self.tensor(start + k) for start in self.starts], [[k < self.depth]] * len(self.starts)


def window_corner(conv: Conv, pixel: Expr) -> tuple[Expr, list[Expr]]:
    """The sample, and where the window starts. Rows past the last pixel repeat it, so offsets keep to 32 bits."""
    sample, *position = unravel(keep("pixel", T.min(pixel, conv.pixels - 1)), (conv.batch, *conv.out_image))
    axes = zip(position, conv.stride, conv.padding, strict=True)
    return sample, [keep("low", p * step - before) for p, step, (before, _) in axes]


class TapBits:
    """Where they fit a word, a bit for each tap of each padded axis says whether it is outside the image."""

    def __init__(self, conv: Conv) -> None:
        self.conv, self.padded = conv, [axis for axis in range(conv.rank) if any(conv.padding[axis])]
        self.first_bit = {axis: sum(conv.window[a] for a in self.padded if a < axis) for axis in self.padded}
        self.fit = 0 < sum(conv.window[axis] for axis in self.padded) < 32

    def mask(self, low: Sequence[Expr]) -> Expr:
        conv = self.conv
        mask = sum(
            T.Select(all_of(below(low[axis] + tap * conv.dilation[axis], conv.image[axis])), 0, 1 << (first + tap))
            for axis, first in self.first_bit.items()
            for tap in range(conv.window[axis])
        )
        return keep("mask", mask)

    def inside(self, masks: Iterable[Expr], taps: Sequence[Expr]) -> list[Expr]:
        """For each mask, whether the tap with these coordinates is."""
        bits = keep("bits", sum(T.int32(1 << first) << taps[axis] for axis, first in self.first_bit.items()))
        return [T.EQ(mask & bits, 0) for mask in masks]


class InputGather(Operand):
    """Row m of A is the window of output pixel m, with the reduction in the order (tap, channel)."""

    def __init__(self, plan: MmaPlan, x: Pointer, thread: Expr, tile: Expr, group: Expr, m0: Expr) -> None:
        conv = plan.conv
        self.plan, self.x = plan, x
        self.rows = Rows(plan.threads, thread, (plan.bm, plan.bk), plan.vector, tile, plan.turing, plan.caches_x)
        self.x_strides, self.bits = strides((conv.batch, *conv.image), plan.x_pitch), TapBits(conv)
        self.m0, self.channel = m0, group * conv.group_in
        if conv.pointwise:
            self.windows = [self._window(self.rows.first + offset) for offset in self.rows.offsets]
        else:
            self.windows = self.rows.shared_out(self._window)

    def _window(self, row: Expr) -> list[Expr]:
        """Its corner in x, and then what `_inside` needs. Rows past the last pixel are zeros, which load faster."""
        conv, pixel = self.plan.conv, self.m0 + row
        if conv.pointwise:
            return [pixel * self.plan.x_pitch + self.channel]
        sample, low = window_corner(conv, pixel)
        corner = keep("corner", dot([sample, *low], self.x_strides) + self.channel)
        if self.bits.fit:
            return [corner, keep("mask", T.Select(all_of(*self._exists(row)), self.bits.mask(low), -1))]
        return [corner, *(low[axis] for axis in self.bits.padded)]

    def _exists(self, row: Expr) -> list[Expr]:
        return [self.m0 + row < self.plan.conv.pixels] * ragged(self.plan.conv.pixels, self.plan.bm)

    def _inside(self, taps: list[Expr], reach: list[Expr]) -> list[list[Expr]]:
        if self.bits.fit:
            return [[each] for each in self.bits.inside((mask for _, mask in self.windows), taps)]
        image, axes = self.plan.conv.image, self.bits.padded
        return [
            self._exists(self.rows.first + offset)
            + [below(low + reach[axis], image[axis]) for low, axis in zip(lows, axes, strict=True)]
            for offset, (_, *lows) in zip(self.rows.offsets, self.windows, strict=True)
        ]

    def requests(self, k0: Expr) -> Requests:
        plan, conv = self.plan, self.plan.conv
        k = k0 + self.rows.column
        if conv.taps == 1:
            tap, channel = 0, k
        elif conv.group_in % plan.bk:
            tap, channel = div_mod(k, conv.group_in)
        else:  # the whole step lies in one tap, so this arithmetic is the same in every lane and nearly free
            tap, channel = div_mod(k0, conv.group_in)
            channel += self.rows.column
        taps = unravel(tap, conv.window)
        reach = [t * d for t, d in zip(taps, conv.dilation, strict=True)]
        shift = keep("shift", dot(reach, self.x_strides[1:]) + channel)
        in_depth = [k < conv.depth] * exceeds(plan.steps * plan.shares * plan.bk, conv.depth)
        sources = [self.x(corner + shift) for corner, *_ in self.windows]
        return sources, [in_depth + inside for inside in self._inside(taps, reach)]
