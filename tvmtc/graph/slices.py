"""Tensors that are some of the channels of a wider buffer: the parts of a split, and those of a concatenation."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tvmtc.graph.ir import Node
from tvmtc.graph.ops import views
from tvmtc.graph.passes.joins import Area
from tvmtc.graph.steps import Buffer, Step, formula_step, loaded_by
from tvmtc.graph.storing import laid_out
from tvmtc.graph.value import Value, held_in
from tvmtc.rewrite.parts import LARGEST_SAMPLE
from tvmtc.workload.expression import load
from tvmtc.workload.extent import most, varies
from tvmtc.workload.index import axes, flatten

_ALIGNMENT = 16  # bytes


class Slice(NamedTuple):
    buffer: Buffer
    pitch: int  # channels of each pixel in the buffer
    first: int


def knobs_for(name: str, pitch: int, first: int) -> dict[str, int]:
    return {f"{name}_pitch": pitch, f"{name}_first": first}


def slice_of(value: Value, dtype: str, copies: int) -> Slice | None:
    """Where a channels-last value lies, if it is an aligned part of a buffer of that type."""
    body, shape = laid_out(value, range(value.rank), copies)
    if body.op != "load" or (buffer := loaded_by(body)[0]).read or most(buffer.size) >= LARGEST_SAMPLE:
        return None
    (pitch, rest), first = divmod(buffer.size, math.prod(shape[:-1])), body.operands[0].data[0]
    if varies(pitch, rest, first, shape[-1]):
        return None
    aligned = math.gcd(pitch, first) * np.dtype(dtype).itemsize % _ALIGNMENT == 0
    if rest or not aligned or pitch == shape[-1] or first + shape[-1] > pitch:
        return None
    expected = load(buffer, flatten(axes(shape), (*shape[:-1], pitch)) + first, dtype)
    return Slice(buffer, pitch, first) if body == expected else None


class Areas:
    """Each kernel that fills a slice makes a new Buffer of the same memory, so readers come after what they need."""

    def __init__(self, copies: int) -> None:
        self.copies, self.latest, self.filled = copies, dict[Area, Buffer](), set[tuple[Area, int]]()

    def fill(self, node: Node, step: Step) -> Buffer:
        """Have a step write its result to the slice of a `placed` node."""
        area = node["area"]
        slices = {**step.slices, **knobs_for("y", area.pitch, node["first"])}
        step = replace(step, slices=slices, into=self.latest.get(area))
        self.latest[area] = Buffer(self.copies * node.size // node.shape[area.axis] * area.pitch, area.dtype, step=step)
        self.filled.add((area, node["first"]))
        return self.latest[area]

    def place(self, node: Node, value: Value, name: str) -> Value:
        """A kernel computes it, unless a layer has written it there."""
        if (node["area"], node["first"]) not in self.filled:
            body, shape = laid_out(value, channels_last(node), self.copies)
            self.fill(node, formula_step(name, shape, node["area"].dtype, body))
        return self.read(node)

    def read(self, node: Node) -> Value:
        """The value of a `placed` or an `assembled` node."""
        area, first = node["area"], node["first"]
        shape = tuple(views.replaced(node.shape, area.axis, area.pitch))
        whole = held_in(self.latest[area], area.dtype, shape, node.dtype, channels_last(node), self.copies)
        return views.sliced.rule(whole, slices={area.axis: slice(first, first + node.shape[area.axis])})


def channels_last(node: Node) -> list[int]:
    """The order of its axes in its area."""
    return [*views.replaced(range(node.rank), node["area"].axis), node["area"].axis]
