"""Which taps of a window meet padding. A quantized layer's zero-point correction depends on nothing else."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmtc.workload.extent import most


@dataclass(frozen=True)
class Border:
    """Along one axis of the output: `head` and `tail` positions are each a case, and those between repeat."""

    size: int
    head: int
    period: int
    tail: int

    @classmethod
    def of(cls, size: int, head: int, period: int, tail: int) -> "Border":
        return cls(size, head, period, tail) if head + period + tail <= size else cls(size, size - 1, 1, 0)

    @property
    def cases(self) -> int:
        return self.head + self.period + self.tail

    @property
    def case_of_each(self) -> list[int]:
        """For each position."""
        between = (self.head + at % self.period for at in range(self.size - self.head - self.tail))
        return [*range(self.head), *between, *range(self.cases - self.tail, self.cases)]

    @property
    def examples(self) -> list[int]:
        """A position for each case, in order."""
        return [*range(self.head + self.period), *range(self.size - self.tail, self.size)]


@dataclass(frozen=True)
class Cuts:
    """In place of a `Border` where the size varies. A case is a phase, and how many taps are cut off at each end.

    A position's phase repeats with the `period`. Times `scale`, it loses a tap for each `gap` or part of one by which
    it is below `start`, which makes at most `head` taps; and likewise above `end`, which makes at most `tail`.
    """

    period: int
    scale: int
    gap: int
    start: int
    end: int
    head: int
    tail: int

    @classmethod
    def of(cls, size: int, period: int, scale: int, gap: int, start: int, end: int) -> "Cuts":
        head, tail = (-(-max(0, beyond) // gap) for beyond in (start, most((size - 1) * scale - end)))
        return cls(period, scale, gap, start, end, head, tail)

    @property
    def cases(self) -> int:
        return self.period * (self.head + 1) * (self.tail + 1)

    def case(self, phase: Any, head: Any, tail: Any) -> Any:
        return (phase * (self.head + 1) + head) * (self.tail + 1) + tail

    @property
    def each_case(self) -> np.ndarray:
        """The phases, the taps cut off at the head, and those at the tail: a column of each."""
        return np.indices((self.period, self.head + 1, self.tail + 1)).reshape(3, -1, 1)
