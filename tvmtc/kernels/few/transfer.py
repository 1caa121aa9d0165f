"""Which thread moves which part of x into a patch."""

import functools
import math
from typing import NamedTuple

from tvmtc.kernels.common.sizes import cdiv, exceeds
from tvmtc.kernels.few.geometry import N, W
from tvmtc.kernels.few.patch import Patch
from tvmtc.workload.conv import Shape
from tvmtc.workload.extent import varies

MOST_PASSES = 32


class Span(NamedTuple):
    """One axis of the box that a block copies. Item i is at the coordinate origin * scale + low + i * step of x."""

    axis: int | None  # whose origin and pitch apply; None for the planes of channels-first input
    items: int
    x_stride: int  # per coordinate
    scale: int = 0
    low: int = 0
    step: int = 1
    limit: int = 0  # of the coordinates; 0 if none can fall outside x
    skipped: int = 0  # items of the patch before item 0
    partial: bool = False  # some items are never copied


class Share(NamedTuple):
    """The threads cover `box` items in `passes` passes, and the box is repeated to cover the rest."""

    box: Shape
    passes: int
    copies: int  # per thread


class Transfer:
    """An item is one element, or else `patch.width` elements from each plane of x."""

    def __init__(self, patch: Patch, threads: int) -> None:
        geometry = patch.geometry
        self.patch = patch
        self.reads_ahead = patch.doubled and patch.width > 1  # an item's last slot also holds the next element
        self.spans = [self._span(axis) for axis in range(4)]
        if patch.width == 1 and geometry.planes > 1:
            self.spans.insert(N + 1, Span(None, geometry.planes, geometry.x_plane))
        self.box, self.passes, self.copies = _share(tuple(span.items for span in self.spans), threads)

        self.planes = geometry.planes if patch.width > 1 else 1  # per item
        self.words = 0 if patch.asynchronous else self.planes * cdiv(patch.width, 2) + self.reads_ahead  # per item
        # Gathers reach slots that the copy leaves out: padding, or the other half of a row's last word.
        self.needs_zeros = patch.width == 1 or any(span.partial for span in self.spans)

    def _span(self, axis: int) -> Span:
        patch, geometry = self.patch, self.patch.geometry
        unit, step, lead, ahead = 1, 1, 0, False
        if axis == W:
            unit, step, lead, ahead = geometry.per_pixel, patch.width, patch.lead, self.reads_ahead
        items = cdiv(lead + patch.extents[axis] * unit, step)
        x_stride, scale = geometry.x_strides[axis] // unit, geometry.stride[axis] * unit
        low, limit = -geometry.pad[axis] * unit - lead, geometry.size[axis] * unit
        last_origin = (geometry.counts(patch.tile)[axis] - 1) * geometry.step(patch.tile)[axis]

        skipped = -low // step
        fixed = last_origin == 0 and not varies(limit)  # the padding never moves, so it keeps its first zeros
        if fixed and skipped < items and not ahead:
            inside = min(items - skipped, limit // step)
            return Span(axis, inside, x_stride, scale, 0, step, 0, skipped, inside < items)
        safe = low >= 0 and not exceeds(last_origin * scale + low + items * step + ahead, limit)
        return Span(axis, items, x_stride, scale, low, step, 0 if safe else limit)


@functools.lru_cache(maxsize=4096)
def _share(counts: Shape, threads: int) -> Share:
    """The box is part of one span and all of the later ones. A pass costs more than a repeat: it holds addresses."""
    options = []
    for split, count in enumerate(counts):
        outer, inner = math.prod(counts[:split]), math.prod(counts[split + 1 :])
        for passes in range(cdiv(inner, threads), min(MOST_PASSES, cdiv(count * inner, threads)) + 1):
            repeats = cdiv(count, passes * threads // inner)
            copies = passes * repeats * outer
            options.append((copies + 2 * passes, copies, split, cdiv(count, repeats), passes))
    _, copies, split, chunk, passes = min(options)
    return Share((*[1] * split, chunk, *counts[split + 1 :]), passes, copies)
