"""Where a thread stands in its block, and where a pixel lies in its tile."""

import math
from collections.abc import Sequence

from tvmtc.compat.core import T
from tvmtc.kernels.common.kit import Expr, div, keep, unravel
from tvmtc.kernels.common.sizes import strides
from tvmtc.kernels.few.geometry import W
from tvmtc.kernels.few.plan import FewPlan


class Position:
    def __init__(self, plan: FewPlan, block: Expr, thread: Expr) -> None:
        self.tiling, self.strip_pixels = plan.tiling, plan.setting.warp_pixels
        channel_warps, channel_sets = plan.setting.channel_warps, plan.tiling.channel_sets
        self.thread, self.warp, self.lane = thread, thread // 32, thread % 32
        self.lane_row, self.lane_column = self.lane // 4, thread % 4  # in a fragment
        self.pixel_warp = keep("pixel_warp", self.warp // channel_warps)
        self.group = keep("group", block % channel_sets * channel_warps + self.warp % channel_warps)
        self.first_channel = self.group * plan.setting.warp_channels
        self.first_tile = block // channel_sets

    def origin(self, tile: Expr) -> list[Expr]:
        """The coordinates of a tile's first output."""
        indices = unravel(tile, self.tiling.counts)
        return [keep("origin", index * extent) for index, extent in zip(indices, self.tiling.step, strict=True)]

    def coordinates(self, strip: Expr, pixel: Expr) -> list[Expr]:
        """In the tile, of a pixel of the strip that starts at the pixel `strip`."""
        if not self.tiling.strips_in_rows:
            return unravel(strip + pixel, self.tiling.tile)
        *outer, column = unravel(strip, self.tiling.tile)
        return [*outer, column + pixel]

    def offset(self, strip: Expr, pixel: Expr, steps: Sequence[int], clamp: bool = False) -> Expr:
        """Of that pixel, in an array with these steps along the axes. `clamp` keeps a ragged strip in the tile."""
        tiling, tile = self.tiling, self.tiling.tile
        index = strip if tiling.strips_in_rows else strip + pixel  # within rows, all lanes share the divisions
        index = keep("index", T.min(index, tiling.pixels - 1) if clamp and tiling.pixels % self.strip_pixels else index)
        offset = index * steps[W]
        for axis, pixels in enumerate(strides(tile)[:W]):
            jump = steps[axis] - tile[axis + 1] * steps[axis + 1]  # at each carry into this axis
            if jump != 0 and math.prod(tile[: axis + 1]) > 1:
                offset += div(index, pixels) * jump
        return keep("offset", offset) + (pixel * steps[W] if tiling.strips_in_rows else 0)
