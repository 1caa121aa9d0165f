"""The box of input behind one tile, and its form in shared memory."""

import math

from tvmtc.kernels.common.instructions import is_turing
from tvmtc.kernels.common.sizes import round_up
from tvmtc.kernels.few.geometry import ITEM_BYTES, VECTOR, D, Geometry, H, N, W
from tvmtc.workload.conv import Shape
from tvmtc.workload.extent import divisor, most
from tvmtc.workload.gpu import Gpu

GUARD_BYTES = 16  # before a patch: an element copied into a doubled patch also goes into the slot before its own


def widest_copy(geometry: Geometry, tile_columns: int) -> int:
    """The most elements in a load that is aligned in every row of x and at every tile."""
    advance = (tile_columns - geometry.overlap[W]) * geometry.stride[W] if tile_columns < most(geometry.out[W]) else 0
    return divisor(VECTOR, geometry.size[W] * geometry.per_pixel, advance * geometry.per_pixel)


class Patch:
    """An array of slots, one per element, in rows of interleaved (w, c).

    Gathers must be aligned to words. So if windows start at odd elements, the patch is doubled: a slot is then a word
    that holds its element and the next.
    """

    def __init__(self, geometry: Geometry, tile: Shape, width: int, gpu: Gpu) -> None:
        self.geometry, self.tile, self.width = geometry, tile, width
        self.extents = [(t - 1) * s + span for t, s, span in zip(tile, geometry.stride, geometry.span, strict=True)]
        self.doubled = tile[W] > 1 and geometry.stride[W] * geometry.in_channels % 2 == 1
        self.slot_bytes = 4 if self.doubled else ITEM_BYTES
        self.verbatim = width == VECTOR and geometry.planes == 1 and not self.doubled  # a copy, byte for byte
        self.asynchronous = self.verbatim and not is_turing(gpu)

        # Aligned loads start a little before the first window, which may then start in the middle of a word.
        self.lead = -geometry.pad[W] * geometry.per_pixel % width  # in elements of a row of x
        self.shift = 0 if self.doubled else self.lead * geometry.planes % 2
        self.first_slot = self.lead * geometry.planes - self.shift

        self.widest_store = math.gcd(16, width * geometry.planes * self.slot_bytes) if width > 1 else ITEM_BYTES
        self.alignment = (16 if self.verbatim else 4) // self.slot_bytes  # of every pitch, in slots
        loaded = round_up(self.lead + self.extents[W] * geometry.per_pixel, width) * geometry.planes
        self.row_slots = round_up(loaded + (self.doubled and width == 1), self.alignment)
        self.least_bytes = self.bytes(self.pitches((0, 0, 0)))

    def pitches(self, gaps: Shape) -> Shape:
        """Slots per step along each axis, with these many unused after each sample, plane and row."""
        row = self.row_slots + gaps[H]
        plane = row * self.extents[H] + gaps[D]
        return (plane * self.extents[D] + gaps[N], plane, row, self.geometry.in_channels)

    def store_bytes(self, pitches: Shape) -> int:
        """The widest store of a copy that is aligned in every row."""
        return math.gcd(self.widest_store, *(pitch * self.slot_bytes for pitch in pitches[:W]))

    def bytes(self, pitches: Shape) -> int:
        return round_up(GUARD_BYTES + self.extents[N] * pitches[N] * self.slot_bytes, 16)
