"""The copy of a patch from x into shared memory, in two halves: `fetch` starts it and `land` completes it."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvmtc.compat.core import T
from tvmtc.kernels.common import kit
from tvmtc.kernels.common.kit import Expr, Pointer, keep, load_or_zero, ptx, when
from tvmtc.kernels.few.geometry import ITEM_BYTES, W
from tvmtc.kernels.few.transfer import Span, Transfer
from tvmtc.workload.conv import Shape


class Item(NamedTuple):
    """One of a thread's copies, counted from the corner of the patch."""

    source: Expr  # element of x
    target: Expr  # byte of the patch
    indices: list[Expr]  # along each span
    exists: list[Expr]  # conditions: the last pass or repeat may run past the box


class Copier(ABC):
    def __init__(self, transfer: Transfer, pitches: Shape, x: Pointer, thread: Expr, threads: int) -> None:
        self.transfer, self.patch, self.pitches, self.x = transfer, transfer.patch, pitches, x
        self.items = list(self._items(thread, threads))
        if transfer.words:
            self.fetched = kit.registers("fetched", len(self.items) * transfer.words, "uint32")

    @abstractmethod
    def fetch(self, origin: Sequence[Expr], base: Expr) -> None:
        """Start loading the patch of the tile at `origin`, bound for the shared address `base`."""

    @abstractmethod
    def land(self, base: Expr) -> None:
        """Finish this thread's part of the patch."""

    def _items(self, thread: Expr, threads: int) -> Iterator[Item]:
        spans, box = self.transfer.spans, self.transfer.box
        x_steps = [kit.one_parameter(span.step * span.x_stride) for span in spans]
        byte_steps = [self._slots_per_item(span) * self.patch.slot_bytes for span in spans]
        skipped = kit.dot([span.skipped for span in spans], byte_steps)

        passes = []
        for start in range(0, math.prod(box), threads):
            indices = kit.unravel(start + thread, box)
            source, target = keep("source", kit.dot(indices, x_steps)), keep("target", kit.dot(indices, byte_steps))
            exists = [start + thread < math.prod(box)] if start + threads > math.prod(box) else []
            passes.append(Item(source, target, indices, exists))

        corners = itertools.product(*(range(0, span.items, extent) for span, extent in zip(spans, box, strict=True)))
        for corner, item in itertools.product(corners, passes):
            left = [span.items - start for span, start in zip(spans, corner, strict=True)]
            yield Item(
                item.source + kit.dot(corner, x_steps),
                item.target + (kit.dot(corner, byte_steps) + skipped),
                [index + start for index, start in zip(item.indices, corner, strict=True)],
                item.exists + [i < n for i, n, extent in zip(item.indices, left, box, strict=True) if n < extent],
            )

    def _slots_per_item(self, span: Span) -> int:
        if span.axis is None:
            return 1
        return self.patch.width * self.patch.geometry.planes if span.axis == W else self.pitches[span.axis]

    def _corner(self, origin: Sequence[Expr]) -> tuple[list[Expr], Expr]:
        """The coordinates of a patch's first item, and its offset in x."""
        spans = self.transfer.spans
        lows = [0 if span.axis is None else keep("low", origin[span.axis] * span.scale + span.low) for span in spans]
        return lows, keep("x_corner", kit.dot(lows, [span.x_stride for span in spans]))

    def _inside(self, lows: Sequence[Expr], indices: Sequence[Expr]) -> list[Expr]:
        """The conditions for an item to be in x, and not in its padding."""
        axes = zip(self.transfer.spans, lows, indices, strict=True)
        # TVM fails on an unsigned cast of a value that it knows may be negative; `keep` hides the range.
        return [kit.below(low + i * span.step, span.limit) for span, low, i in axes if span.limit]


class AsyncCopier(Copier):
    """16 bytes at a time, past the registers."""

    def fetch(self, origin: Sequence[Expr], base: Expr) -> None:
        lows, corner = self._corner(origin)
        for item in self.items:
            with when(*item.exists):  # a source size of 0 reads nothing and writes zeros
                size = T.Select(kit.all_of(*self._inside(lows, item.indices)), kit.u32(16), kit.u32(0))
                ptx("cp.async.cg.shared.global", kit.u32(base + item.target), self.x(corner + item.source), 16, size)
        ptx("cp.async.commit_group")

    def land(self, base: Expr) -> None:
        ptx("cp.async.wait_group", 0)


class ElementCopier(Copier):
    """One element at a time, which needs no alignment."""

    def fetch(self, origin: Sequence[Expr], base: Expr) -> None:
        lows, corner = self._corner(origin)
        for i, item in enumerate(self.items):
            wanted = item.exists + self._inside(lows, item.indices)
            load_or_zero(self.fetched, i, self.x(corner + item.source), 1, wanted)

    def land(self, base: Expr) -> None:
        for i, item in enumerate(self.items):
            with when(*item.exists):
                kit.store("shared", base + item.target, [self.fetched[i]], 1)
                if self.patch.doubled:
                    kit.store("shared", base + item.target - ITEM_BYTES, [self.fetched[i]], 1)


class VectorCopier(Copier):
    """A vector from each plane, interleaved or doubled in registers."""

    def fetch(self, origin: Sequence[Expr], base: Expr) -> None:
        transfer, width = self.transfer, self.patch.width
        lows, corner = self._corner(origin)
        for i, item in enumerate(self.items):
            first = i * transfer.words
            wanted = item.exists + self._inside(lows, item.indices)
            for plane in range(transfer.planes):
                address = self.x(corner + item.source + plane * self.patch.geometry.x_plane)
                load_or_zero(self.fetched, first + plane * width // 2, address, width, wanted)
            if transfer.reads_ahead:
                wanted = item.exists + self._inside(lows, [*item.indices[:-1], item.indices[-1] + 1])
                load_or_zero(self.fetched, first + transfer.words - 1, self.x(corner + item.source + width), 2, wanted)

    def land(self, base: Expr) -> None:
        per_store = self.patch.store_bytes(self.pitches) // 4
        for i, item in enumerate(self.items):
            words = self._rearranged(self._words(i))
            with when(*item.exists):
                for first in range(0, len(words), per_store):
                    kit.store("shared", base + item.target + 4 * first, words[first : first + per_store], 2 * per_store)

    def _words(self, item: int) -> list[Expr]:
        return [self.fetched[item * self.transfer.words + i] for i in range(self.transfer.words)]

    def _rearranged(self, fetched: Sequence[Expr]) -> list[Expr]:
        """An item's words as the patch has them."""
        width, planes = self.patch.width, self.transfer.planes
        order = [plane * width + i for i in range(width) for plane in range(planes)] + [planes * width]
        firsts = range(0, planes * width, 1 if self.patch.doubled else 2)
        return [_pair(fetched, order[first], order[first + 1]) for first in firsts]


def _pair(words: Sequence[Expr], low: int, high: int) -> Expr:
    """Two of the halves of some words, as one word. This compiles to at most one byte permutation."""
    if low % 2 == 0 and high == low + 1:
        return words[low // 2]
    bottom = words[low // 2] >> kit.u32(16) if low % 2 else words[low // 2] & kit.u32(0xFFFF)
    top = words[high // 2] & kit.u32(0xFFFF0000) if high % 2 else words[high // 2] << kit.u32(16)
    return bottom | top


def copier_for(transfer: Transfer) -> type[Copier]:
    if transfer.patch.asynchronous:
        return AsyncCopier
    return ElementCopier if transfer.patch.width == 1 else VectorCopier
