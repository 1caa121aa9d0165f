"""A variant as a list of kernel calls on one block of memory. deploying/c/program.h records it in the same way."""

import bisect
import functools
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvmtc.compat.core import tvm, tvm_ffi
from tvmtc.compat.machine import DEVICE, RUN, SKIP, rehearse, view
from tvmtc.exporting.manifest import TensorSpec, Variant
from tvmtc.exporting.shapes import Fit
from tvmtc.kernels.common.sizes import round_up
from tvmtc.toolchain import driver

_ALIGNMENT = 512


class Place(NamedTuple):
    block: Any  # a weight, or a number: the inputs come first, and then the memory that Relax has planned
    offset: int
    shape: tuple[int, ...]
    dtype: str


@dataclass
class Program:
    variant: Variant
    calls: list[tuple[Any, list[Place]]]  # one for each of the variant's launches
    outputs: list[Place]
    starts: list[int]  # of each block in an arena, and then the end of the last
    loaded: bool = False  # its kernels have run once

    def kernels(self, arena: Any, inputs: Mapping[int, Any]) -> list[functools.partial[object]]:
        """The `inputs`, by position, are read where they are. The others have a place in the arena."""
        return [functools.partial(kernel, *(self.tensor(x, arena, inputs) for x in at)) for kernel, at in self.calls]

    def sized(self, kernels: list[functools.partial[object]], fit: Fit) -> list[functools.partial[object]]:
        """Its kernels, with the sizes that they take after their tensors."""
        if not (band := self.variant.band):
            return kernels
        pairs = zip(kernels, band.symbols, strict=True)
        return [functools.partial(kernel, *(fit.values[name] for name in names)) for kernel, names in pairs]

    def tensor(self, place: Place, arena: Any, inputs: Mapping[int, Any]) -> Any:
        block, offset, shape, dtype = place
        if not isinstance(block, int):
            return view(block, offset, shape, dtype)
        if block not in inputs:
            return view(arena, self.starts[block] + offset, shape, dtype)
        held = (bytes_of(inputs[block]) - offset) // _element_bytes(dtype)  # fewer, at a smaller shape of a range
        return view(inputs[block], offset, shape if math.prod(shape) <= held else (held,), dtype)

    def stage(self, arena: Any, inputs: Mapping[int, Any], stream: int) -> None:
        """Queue copies of these inputs into their places, with zeros for the samples that a bucket has more."""
        for at, x in inputs.items():
            to, size = arena.data_ptr() + self.starts[at], bytes_of(x)
            if isinstance(x, tvm_ffi.Tensor):
                driver.call("cuMemcpyDtoDAsync", to, x.data_ptr(), size, stream)
            else:
                driver.call("cuMemcpyHtoDAsync", to, x.ctypes.data, size, stream)
            if not self.variant.band and (spare := bytes_of(self.variant.inputs[at]) - size):
                driver.call("cuMemsetD8Async", to + size, 0, spare, stream)


def bytes_of(x: TensorSpec | Any) -> int:
    return math.prod(x.shape) * _element_bytes(x.dtype)


@functools.cache
def _element_bytes(dtype: Any) -> int:
    return int(tvm_ffi.dtype(str(dtype)).itemsize)


def record(machine: Any, variants: list[Variant]) -> list[Program]:
    """Weights that are not on the GPU yet are copied there, once for all, and only if one of these uses them."""
    weights: dict[tuple[int, int], Any] = {}
    programs = [_record(machine, variant, weights) for variant in variants]
    driver.call("cuStreamSynchronize", 0)
    return programs


def _record(machine: Any, variant: Variant, weights: dict[tuple[int, int], Any]) -> Program:
    inputs = [tvm.runtime.empty(spec.shape, spec.dtype) for spec in variant.inputs]
    names, calls, tensors = {launch.function for launch in variant.launches}, [], list(inputs)

    def note(function: Any, name: str, before: bool, result: Any, *arguments: Any) -> int:
        if name in names:
            calls.append((function, [x for x in arguments if not isinstance(x, int)]))
        elif name == "vm.builtin.alloc_tensor" and not before:
            tensors.append(result)  # which keeps any other from getting its address
        return SKIP if name in names or name.startswith("require_gpu") else RUN

    result = rehearse(machine, variant.function, inputs, note)
    sizes: dict[int, int] = {}  # by address
    for x in tensors:
        sizes[x.data_ptr()] = max(sizes.get(x.data_ptr(), 0), bytes_of(x))
    blocks = sorted((address, number) for number, address in enumerate(sizes))

    def place(x: Any) -> Place:
        start, number = blocks[bisect.bisect(blocks, (address := x.data_ptr(), math.inf)) - 1]
        if start <= address < start + sizes[start]:
            return Place(number, address - start, x.shape, str(x.dtype))
        if (key := (address, bytes_of(x))) not in weights:
            weights[key] = x if x.device == DEVICE else x.copyto(DEVICE)
        return Place(weights[key], 0, x.shape, str(x.dtype))

    return Program(
        variant,
        [(function, list(map(place, arguments))) for function, arguments in calls],
        list(map(place, result if len(variant.outputs) > 1 else [result])),
        [0, *itertools.accumulate(round_up(size, _ALIGNMENT) for size in sizes.values())],
    )
