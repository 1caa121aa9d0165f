"""How the outputs are shared among blocks, warps and lanes."""

import math
from collections.abc import Iterator
from typing import Any

from tvmtc.kernels.common.sizes import cdiv
from tvmtc.kernels.few.geometry import Geometry, W
from tvmtc.kernels.few.setting import Setting
from tvmtc.workload.extent import divisor, most, smaller


def register_limit(warps_per_sm: int) -> int:
    """Per thread. Each quarter of an SM has its own register file, so the fullest quarter decides."""
    return min(255, 512 // cdiv(warps_per_sm, 4) // 8 * 8)


class Tiling:
    """Each block keeps one set of channels and walks over tiles, whose pixels it cuts into strips."""

    def __init__(self, geometry: Geometry, setting: Setting, sms: int) -> None:
        self.tile = (setting.tile_n, setting.tile_d, setting.tile_h, setting.tile_w // setting.fold)
        self.step, self.counts = geometry.step(self.tile), geometry.counts(self.tile)
        self.tiles, self.pixels = math.prod(self.counts), math.prod(self.tile)
        self.warps = setting.pixel_warps * setting.channel_warps
        self.threads = 32 * self.warps

        self.channel_sets = cdiv(geometry.out_channels, setting.channel_warps * setting.warp_channels)
        self.groups = self.channel_sets * setting.channel_warps  # of `warp_channels` channels
        self.walkers = min(most(self.tiles), max(1, sms * setting.blocks_per_sm // self.channel_sets))  # blocks per set
        self.blocks = smaller(self.tiles, self.walkers) * self.channel_sets
        self.rounds = cdiv(most(self.tiles), self.walkers)

        self.strips = cdiv(self.pixels, setting.warp_pixels)
        self.turns = cdiv(self.strips, setting.pixel_warps)
        self.strips_in_rows = self.tile[W] % setting.warp_pixels == 0  # no strip crosses the end of a row


class WarpTile:
    """A warp's accumulators, as m16n8 fragments. Their columns run along the axis that is contiguous in y.

    The columns are permuted, so that each lane ends up with runs of neighbours that it can store at once.
    """

    def __init__(self, geometry: Geometry, setting: Setting) -> None:
        self.pixels, self.channels = setting.warp_pixels, setting.warp_channels
        self.weights_are_a = geometry.planar_y
        if self.weights_are_a:
            self.rows, self.columns = self.channels, self.pixels
            self.run = divisor(geometry.y_vector, self.columns // 4, geometry.out[W], setting.tile_w)
        else:
            self.rows, self.columns = self.pixels, self.channels
            self.run = math.gcd(geometry.y_vector, self.columns // 4, geometry.out_channels)
        self.fragments_m, self.fragments_n = self.rows // 16, self.columns // 8
        self.sums = self.rows * self.columns // 32  # per lane
        self.gathers = self.pixels // 8  # per quad

        self._item = geometry.y_item
        self.stage_pitch = self.pitch(self.columns)
        self.stage_bytes = self.rows * self.stage_pitch if setting.staged_store else 0

    def pitch(self, columns: int) -> int:
        """Of staged rows, in bytes. An odd number of four-lane stores a row spreads the rows over the banks."""
        return (columns // (4 * self.run) | 1) * 4 * self.run * self._item

    def column(self, fragment: int, i: Any) -> Any:
        """Which of the warp's pixels or channels is column i (a number, array or expression) of a B fragment."""
        together = cdiv(self.run, 2)  # fragments that make up one run
        return fragment // together * 8 * together + fragment % together * 2 + i // 2 * 2 * together + i % 2

    def gathered(self, index: int, lane_row: Any) -> Any:
        """The pixel of a strip that the lanes with this `lane // 4` gather for the index-th time."""
        return self.column(index, lane_row) if self.weights_are_a else index * 8 + lane_row

    def runs(self) -> Iterator[tuple[int, int]]:
        """Each run that a lane holds: which eight rows it is in, and where it starts among the lane's columns."""
        for octet in range(self.rows // 8):
            for first in range(0, self.columns // 4, self.run):
                yield octet, first

    def run_start(self, first: int, lane_column: Any) -> Any:
        """The column at which that run starts, for the lanes with this `lane % 4`."""
        return self.column(first // 2, first % 2) + lane_column * self.column(0, 2)

    def sum_index(self, octet: int, i: int) -> int:
        """The accumulator register of a lane's i-th column in some eight rows."""
        return (octet // 2 * self.fragments_n + i // 2) * 4 + octet % 2 * 2 + i % 2
