"""Max pooling on the way out: a tile's outputs gather in shared memory, and only their maxima go to y."""

import functools
from collections.abc import Mapping, Sequence

from tvmtc.compat.core import T
from tvmtc.kernels.common import kit
from tvmtc.kernels.common.kit import Expr, Pointer, keep, when
from tvmtc.kernels.common.sizes import cdiv, exceeds, ragged
from tvmtc.kernels.few.geometry import ITEM_BYTES, VECTOR, H, N, W
from tvmtc.kernels.few.plan import FewPlan
from tvmtc.kernels.few.position import Position
from tvmtc.kernels.few.writer import Target, Writer

_WORDS = 4  # in a vector


class Pooler(Writer):
    def __init__(self, plan: FewPlan, position: Position, tensors: Mapping[str, Pointer], stages: Expr) -> None:
        super().__init__(plan, position, tensors, stages)
        assert plan.pooling
        self.pooling, self.stage = plan.pooling, stages
        self.own_channel = position.warp % plan.setting.channel_warps * plan.warp.channels  # among the block's

    def target(self, origin: Sequence[Expr]) -> Target:
        return Target(origin, origin[N] * self.plan.geometry.y_strides[N])

    def _put(self, target: Target, strip: Expr, pixel: Expr, channel: Expr, words: list[Expr]) -> None:
        place = (strip + pixel) * self.pooling.pitch + (self.own_channel + channel) * ITEM_BYTES
        kit.store("shared", self.stage + place, words, self.warp.run)

    def finish(self, target: Target) -> None:
        """The barrier that starts the next tile keeps its strips out of the stage until all this is read."""
        pooling, threads = self.pooling, self.plan.tiling.threads
        kit.sync_block()
        with T.serial(cdiv(pooling.items, threads), unroll=False) as turn:
            item = keep("item", turn * threads + self.position.thread)
            with when(pooling.items % threads == 0 or item < pooling.items):
                self._pool(target, *kit.unravel(item, pooling.box))

    def _pool(self, target: Target, band: Expr, column: Expr, vector: Expr) -> None:
        """Some outputs one below the other, which share the maxima along the lines that their windows share."""
        plan, pooling, (down, across) = self.plan, self.pooling, self.plan.conv.pool
        base = self.stage + vector * (VECTOR * ITEM_BYTES)
        lefts = [
            keep("left", base + self._nearest(target, W, column * across.stride + tap) * pooling.pitch)
            for tap in range(across.window)
        ]

        @functools.cache
        def along(line: int) -> list[Expr]:
            above = self._nearest(target, H, band * (pooling.band * down.stride) + line)
            return self._largest([self._read(left + above * (plan.tiling.tile[W] * pooling.pitch)) for left in lefts])

        channel = self.position.first_channel - self.own_channel + vector * VECTOR
        top = keep("top", kit.div(target.origin[H], down.stride) + band * pooling.band)
        left = keep("column", kit.div(target.origin[W], across.stride) + column)
        start = keep("start", target.offset + kit.dot((top, left), plan.geometry.y_strides[H:]) + channel)
        ends = (*plan.conv.y_image, plan.conv.out_channels)
        for row in range(pooling.band):
            words = self._largest([along(row * down.stride + tap) for tap in range(down.window)])
            places = zip((top + row, left, channel), ends, (*pooling.tile, pooling.channels), strict=True)
            with when(*(at < end for at, end, extent in places if ragged(end, extent))):
                self._store_maxima(self.tensors["y"](start + row * plan.geometry.y_strides[H]), words)

    def _store_maxima(self, address: Expr, words: list[Expr]) -> None:
        kit.store("global", address, words, VECTOR)

    def _nearest(self, target: Target, axis: int, at: Expr) -> Expr:
        """A line or column of the tile, or the nearest that is in the image: that one is in the window too."""
        pool, size = self.plan.conv.pool[axis - H], self.plan.conv.out_image[axis - H]
        first = pool.before - target.origin[axis]
        at = T.max(at, first) if pool.before else at
        at = T.min(at, first + size - 1) if exceeds(self.plan.geometry.out[axis], pool.before + size) else at
        return keep("nearest", at)

    def _read(self, address: Expr) -> list[Expr]:
        words = self._words("pooled", VECTOR)
        kit.load("shared", words, address, VECTOR)
        return words

    def _largest(self, vectors: Sequence[list[Expr]]) -> list[Expr]:
        largest, *others = vectors
        for other in others:
            words = self._words("largest", VECTOR)
            for i in range(_WORDS):
                kit.ptx(f"max.NaN.{'b' * (self.plan.conv.dtype == 'bfloat16')}f16x2", words[i], largest[i], other[i])
            largest = words
        return largest
