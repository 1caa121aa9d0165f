"""What the search needs from a template. A plan never loads TVM, and never imports its kernel."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from tvmtc.kernels.norm_sums import NORM, PARTIALS, NormSums
from tvmtc.rewrite.adjoint import as_forward
from tvmtc.rewrite.variant import Adapter
from tvmtc.workload.block import PRECEDING, Block
from tvmtc.workload.conv import Conv, Shape
from tvmtc.workload.dtypes import item_bytes, storage
from tvmtc.workload.extent import most
from tvmtc.workload.gpu import Gpu
from tvmtc.workload.op import Op

Knobs = Mapping[str, int]
BACKWARD = "backward"  # a knob that no search sets: take the pixels from the last to the first
STATISTICS = "statistics"  # another, and the fp32 output that it adds: see `Plan.statistics`
WORKSPACE = "workspace"  # the first argument, where a plan has a `workspace`
VIEWS = ("x", "residual", "y")
Kind = TypeVar("Kind", bound=Op)


def addressable(op: Op) -> bool:
    return max(most(math.prod(shape)) for shape in op.tensors.values()) < op.most_elements


class Placement(NamedTuple):
    """A tensor's channels start at `first`, among the `pitch` that each pixel of its buffer has.

    The knobs NAME_pitch and NAME_first, which no search sets, make one of a plan's `views` such a slice.
    """

    pitch: int
    first: int = 0


def setting_key(template: str, knobs: Knobs) -> object:
    """Without zeros, so that a log from before a knob existed still matches."""
    return template, frozenset(item for item in knobs.items() if item[1])


class Packing(Protocol):
    """How weights are arranged for a kernel, once, ahead of time. Hashable, and equal where the result is."""

    @property
    def shape(self) -> Shape: ...

    def apply(self, w: np.ndarray) -> np.ndarray:
        """From `Conv.w_shape` to `shape`, in any type. It only moves elements and adds zeros."""


@dataclass(frozen=True, kw_only=True)
class Work:
    """What a kernel asks of the chip, in terms that are the same for all templates. The performance model reads it."""

    blocks: int
    threads: int
    shared_bytes: int
    registers: int  # per thread, estimated
    tiles: int  # units of work in all; a persistent block takes several
    steps: int  # of the main loop, per tile
    ahead: int  # steps whose loads are in flight at once
    math_warps: int  # per block
    flop: int  # per tile, padding included; on tensor cores, as if the operands were 2 bytes each
    load_bytes: int  # per tile, from L2 or memory into the SM
    shared_read_bytes: int  # per tile, from shared memory into the tensor cores
    store_bytes: int  # per tile: output, and residual
    instructions: int  # per tile, over all warps
    setup_bytes: int = 0  # per block, loaded once
    exchange_bytes: int = 0  # per tile, partial sums passed on
    cluster: int = 1
    overlapped: bool = False  # one tile's epilogue runs beside the next one's main loop
    warpgroup_mma: bool = False
    cuda_cores: bool = False  # it uses no tensor cores
    store_width: int = 0  # bytes in a lane's store, unless they follow from the count of 2-byte channels
    after_bytes: int = 0  # partial sums in all, which a second kernel reads
    half_sums: bool = False  # the tensor cores sum in fp16


class Plan(ABC, Generic[Kind]):
    """One setting of a template's knobs on one operator and card, and the sizes that follow from it.

    Making a plan and asking for its `objection` takes microseconds: the search does it for thousands.
    Where the operator's sizes vary, the kernel is right for them all. Raising `Varies` is then an objection too.
    """

    template: ClassVar[str]  # the name in logs
    takes: ClassVar[type[Op]]
    cuda_cores: ClassVar[bool] = False  # it uses no tensor cores
    reversible: ClassVar[bool] = False  # it heeds the knob BACKWARD
    fuses: ClassVar[tuple[str, ...]] = ()  # each `Op.neighbour` that it can take on
    parts = 0  # a weight gradient's kernel leaves so many partial sums, which partials.py adds up
    workspace = 0  # words that one call passes from its first kernel to its second, in memory that the caller lends
    norm: NormSums | None = None  # if the knob NORM asks for them
    transposer: Adapter | None = None  # of a channels-first x, which the kernel then takes channels-last

    def __init__(self, op: Kind, gpu: Gpu, knobs: Knobs) -> None:
        """A knob added later defaults to 0, and settings then leave it out, so that they equal those in older logs."""
        self.given, self.gpu, self.knobs = op, gpu, knobs
        self.backward = bool(knobs.get(BACKWARD))

    @classmethod
    def declines(cls, op: Kind, gpu: Gpu) -> str | None:
        """Why no setting of the knobs can take this operator on this card."""
        if not addressable(op):
            return f"its 32-bit offsets take tensors of under {op.most_elements:,} elements"
        return None if op.neighbour in ("", *cls.fuses) else f"it fuses no {op.neighbour}"

    @classmethod
    @abstractmethod
    def settings(cls, op: Kind, gpu: Gpu) -> Iterator[Knobs]:
        """The settings worth trying. Some may still meet an objection.

        Where no performance model ranks them, they come best first.
        """

    @classmethod
    def suited(cls, op: Kind, knobs: Knobs) -> Knobs:
        """For an operator whose sizes vary: a setting for one of its shapes, less what only that shape could use."""
        return knobs

    @abstractmethod
    def objection(self) -> str | None:
        """Why this setting cannot work: what it needs, and the limit."""

    def packing(self) -> Packing | None:
        """Of the tensor "w". None if the kernel takes that as it is, or has none."""
        return None

    @property
    def views(self) -> frozenset[str]:
        """Those of VIEWS that may be slices of wider buffers."""
        return frozenset()

    @property
    def statistics(self) -> Shape | None:
        """(batch, parts, channels, 2), if the kernel can sum up y for a norm at next to no cost.

        The parts have equally many of a sample's pixels. Each gets their mean, and their sum of squared deviations.
        Where sizes vary, that count may be a fraction: the parts then only add up as if they had so many.
        """
        return None

    @cached_property
    def placements(self) -> dict[str, Placement]:
        """Of the tensors that the knobs make slices. Raises ValueError for one that the kernel cannot take."""
        given, placements = self.given, {}
        for name in VIEWS:
            pitch, first = self.knobs.get(f"{name}_pitch", 0), self.knobs.get(f"{name}_first", 0)
            if not pitch and not first:
                continue
            if name not in self.views:
                raise ValueError(f"this {self.template} kernel takes no slice for {name}")
            *pixels, channels = given.tensors[name]
            if not 0 <= first <= pitch - channels or math.gcd(pitch, first) * item_bytes(given.types[name]) % 16:
                raise ValueError(f"{name} must lie within its pitch, and both must align to 16 bytes")
            if most(math.prod(pixels)) * pitch >= given.most_elements:
                raise ValueError(f"the buffer of {name} must have under {given.most_elements:,} elements")
            placements[name] = Placement(pitch, first)
        return placements

    def pitch(self, name: str) -> int:
        """In channels, or 0 for a dense tensor. A kernel is handed a slice's first channel, so it needs no more."""
        return self.placements[name].pitch if name in self.placements else 0

    @property
    def arguments(self) -> dict[str, Shape]:
        """With whole buffers for slices, and any statistics last."""
        shapes = self.given.tensors
        if self.knobs.get(STATISTICS):
            if not self.statistics:
                raise ValueError(f"this {self.template} kernel gives no statistics")
            shapes = {**shapes, STATISTICS: self.statistics}
        return shapes | {name: (*shapes[name][:-1], pitch) for name, (pitch, _) in self.placements.items()}

    @property
    def types(self) -> dict[str, str]:
        return self.given.types

    @property
    def tile_flop(self) -> int:
        """Settings in which this is the same are much alike, so a batch of trials takes few of them."""
        return 0

    def too_large(self, shared_bytes: int, threads: int, registers: int, per_sm: int = 1) -> str | None:
        """The objection to a block that does not fit an SM `per_sm` times."""
        if shared_bytes > self.gpu.shared_bytes:
            return f"needs {shared_bytes} B of shared memory, and the {self.gpu.title} allows {self.gpu.shared_bytes} B"
        if registers > 255:
            return f"needs about {registers} registers a thread, and 255 is the limit"
        if threads > 1024 or self.gpu.resident_blocks(threads, shared_bytes, registers) < per_sm:
            return f"{per_sm} blocks of {threads} threads, {registers} registers and {shared_bytes} B do not fit an SM"
        return None


class BlockPlan(Plan[Block]):
    """These are ranked by their own estimates."""

    takes = Block
    fuses: ClassVar[tuple[str, ...]] = (PRECEDING,)

    @abstractmethod
    def estimate_us(self) -> float:
        """With no search it is compared with the layers' own predicted times, so it must err on the slow side."""

    @property
    def arguments(self) -> dict[str, Shape]:
        return super().arguments | ({"w": packing.shape} if (packing := self.packing()) else {})


class ConvPlan(Plan[Conv]):
    """The performance model ranks these by their `work`."""

    takes = Conv
    unpacked = False  # a kernel on tensor cores takes a training pass's weights as they lie

    def __init__(self, conv: Conv, gpu: Gpu, knobs: Knobs) -> None:
        super().__init__(conv, gpu, knobs)
        self.conv = conv  # a template may put another view of the same tensors here

    @abstractmethod
    def work(self) -> Work: ...

    @property
    def tile_flop(self) -> int:
        return self.work().flop

    @property
    def views(self) -> frozenset[str]:
        given = self.given
        if given.direction != "fwd" or given.quantized or given.channels_first:
            return frozenset()
        return frozenset(name for name in VIEWS if name in given.tensors and self._can_slice(name))

    def _can_slice(self, name: str) -> bool:
        return False

    @property
    def arguments(self) -> dict[str, Shape]:
        """In the order of `Conv.tensors`, with w packed. An input gradient's are named as its adjoint's.

        A weight gradient with `parts` ends in fp32 "partials". That of a transposed layer is computed as its adjoint's,
        in which x and dy change places. What a norm's sums need comes last.
        """
        given = self.given
        if self.knobs.get(NORM) and not self.norm:
            raise ValueError(f"this {self.template} kernel gives no sums for a batch norm")
        if given.direction == "wgrad":
            operands = dict(zip(("dy", "x") if given.transposed else ("x", "dy"), given.tensors.values(), strict=False))
            return operands | (
                {"partials": (self.parts, math.prod(given.w_shape))} if self.parts else {"dw": given.w_shape}
            )
        shapes = as_forward(given).tensors if given.direction == "dgrad" else super().arguments
        shapes |= {"x": self.transposer.tensors["target"]} if self.transposer else {}
        sums = {**self.norm.inputs, PARTIALS: self.norm.partials} if self.norm else {}
        return {**shapes, "w": packing.shape if (packing := self.packing()) else given.w_shape, **sums}

    @property
    def types(self) -> dict[str, str]:
        special = {**self.given.types, "partials": "float32", STATISTICS: "float32"} | (
            self.norm.types if self.norm else {}
        )
        return {name: special.get(name, storage(self.given.dtype)) for name in self.arguments}
