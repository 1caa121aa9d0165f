"""A range of batches, as --batch and --input-shape spell it, and the few batches that are compiled for it."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from tvmtc.errors import UserError
from tvmtc.graph import limits
from tvmtc.text import printable

Batch = int | str | None  # or a range, as "1..32"
_RANGE = r"([0-9]{1,10})\s*\.\.\s*([0-9]{1,10})"
_FIRST_SIZE = re.compile(rf"((?:^|=)[\s\[(]*){_RANGE}(?![0-9])")
_OTHER_SIZE = re.compile(rf"[xX,]\s*{_RANGE}(?=[^=]*?(?:$|,[^,=]*=))")
_ONLY_SIZE = re.compile(rf"{_FIRST_SIZE.pattern}[\s,\])]*(?:$|,[^,=]*=)")
_STEPPED_FIRST = re.compile(rf"{_FIRST_SIZE.pattern}\s*:[^=]*?(?:$|,[^,=]*=)")
_WASTE = 1.12  # the samples that run over those that were given, in the geometric mean over the range


class Span(NamedTuple):
    least: int
    most: int

    def __str__(self) -> str:
        return f"{self.least}..{self.most}"

    @property
    def buckets(self) -> list[int]:
        """From the largest down: the powers of two, the numbers halfway between them, and more if those waste much."""
        steps = (size << power for power in range(self.most.bit_length()) for size in (1, 3))
        ends = sorted({self.least - 1, self.most, *(x for x in steps if self.least <= x < self.most)})
        while True:
            gaps = {gap: _waste(*gap) for gap in itertools.pairwise(ends)}
            if sum(gaps.values()) <= math.log(_WASTE) * (self.most - self.least + 1):
                return ends[:0:-1]
            ends = sorted([*ends, sum(max(gaps, key=gaps.__getitem__)) // 2])


def _waste(below: int, bucket: int) -> float:
    """The sum of log(bucket / n), over the batches that it serves."""
    return (bucket - below) * math.log(bucket) - math.lgamma(bucket + 1) + math.lgamma(below + 1)


class Settled(NamedTuple):
    """What a reader is given: the largest batch, and the shapes of one sample in place of those with a range."""

    batch: int | None
    input_shapes: tuple[str, ...]
    span: Span | None


def settle(batch: Batch, input_shapes: Sequence[str]) -> Settled:
    if stepped := next(filter(_STEPPED_FIRST.search, input_shapes), None):
        raise UserError(f"--input-shape '{printable(stepped)}' has a step on the batch", "give it none, as in 1..32")
    spans = {_span(*found.groups()[1:]) for text in input_shapes for found in _FIRST_SIZE.finditer(text)}
    if alone := next(filter(_ONLY_SIZE.search, input_shapes), None):
        problem = f"--input-shape '{printable(alone)}' has a range on an input of one axis, which all samples share"
        raise UserError(problem, "give it one size, or save the model with a second axis there")
    spans |= set() if batch is None else {_of_batch(batch)}
    if len(spans) > 1:
        raise UserError("--batch and --input-shape give more than one batch", "give them all the same range")
    if not spans:
        return Settled(None, tuple(input_shapes), None)
    span = spans.pop()
    return Settled(span.most, of_one_sample(input_shapes), span if span.least < span.most else None)


def has_other_ranges(input_shapes: Sequence[str]) -> bool:
    """On any axis but the batch."""
    return any(int(x[1]) != int(x[2]) for text in input_shapes for x in _OTHER_SIZE.finditer(text))


def of_one_sample(input_shapes: Sequence[str]) -> tuple[str, ...]:
    return tuple(_FIRST_SIZE.sub(r"\g<1>1", text) for text in input_shapes)


def _of_batch(batch: int | str) -> Span:
    if not isinstance(batch, str):
        limits.require_batch(batch)
        return Span(batch, batch)
    if not (found := re.fullmatch(f"{_RANGE}|([0-9]{{1,10}})", batch.strip())):
        raise UserError(f"cannot read --batch '{printable(batch)}'", "give a number, or a range such as 1..32")
    return _of_batch(int(found[3])) if found[3] else _span(found[1], found[2])


def _span(least: str, most: str) -> Span:
    if not 1 <= int(least) <= int(most) <= limits.SIZE:
        raise UserError(f"{least}..{most} is no range of batches", "give the least and then the most, such as 1..32")
    return Span(int(least), int(most))
