"""A built program, loaded and bound to tensors: anyone's, or a problem's."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvmtc.compat.core import tvm, tvm_ffi
from tvmtc.kernels.auxiliary import repacking
from tvmtc.kernels.candidate import MERGE_SUMS, REPACK, SUM_PARTIALS, TRANSPOSE
from tvmtc.kernels.norm_sums import PARTIALS, SUMS
from tvmtc.kernels.template import WORKSPACE
from tvmtc.record.measurement import VALID, WRONG_ANSWER, Measurement
from tvmtc.rewrite.quantize import kernel_arrays
from tvmtc.tuning.builder.types import Artifact, Program
from tvmtc.tuning.measure.device import Buffer, stream
from tvmtc.tuning.measure.problem import Problem
from tvmtc.workload.conv import Conv
from tvmtc.workload.extent import Values, at, varies
from tvmtc.workload.index import Shape

TABLE = "table"  # the tensor that holds `table`, for a kernel that repacks
Launch = tuple[Any, list[Any]]  # a function and its arguments
_DEVICE = tvm.cuda(0)


class Steps:
    """A program's kernels in order, and the tensors that each takes, by name. Whoever launches them owns the memory.

    They have the operator's own names. Unless the kernel repacks, w comes as `arranged` gives it.
    A program for a range of shapes runs at some `values` of its symbols.
    """

    def __init__(self, program: Program, values: Values | None = None) -> None:
        self.scratch: dict[str, tuple[Shape, str]] = {}  # the shape and type of each tensor between two kernels
        self._libraries: list[Any] = []  # a graph refers to their kernels
        self._steps: list[tuple[Any, list[tuple[str, Shape]]]] = []
        variant, kernel, self._values = program.variant, program.kernel, values or {}
        self._sizes = [self._values[name] for name in kernel.symbols]
        op, result = variant.inner, variant.inner.output
        inner = {name: (name, shape) for name, shape in op.tensors.items()}
        inner |= {x: self._reserve(f"inner {x}", op.tensors[x], op.types[x]) for x in variant.adapters}

        def adapt(name: str, source: str, target: str) -> None:
            sides = variant.adapters[name].tensors
            self._add(program.adapters[name], [(source, sides["source"]), (target, sides["target"])])

        for name in sorted(variant.adapters.keys() - {result}):
            adapt(name, name, inner[name][0])
        if kernel.transposer:
            first, sides = next(iter(inner)), kernel.transposer.tensors
            inner[first] = self._reserve("transposed", sides["target"], op.types[first])
            self._add(kernel, [(first, sides["source"]), inner[first]], TRANSPOSE)
        if kernel.packing and kernel.repacks:  # in training the weights are packed in every call
            inner["w"] = self._reserve("packed", kernel.packing.shape, op.types["w"])
            self._add(kernel, [("w", op.tensors["w"]), (TABLE, ()), inner["w"]], REPACK)
        elif kernel.packing:
            inner["w"] = ("w", kernel.packing.shape)
        if kernel.parts:
            inner[result] = self._reserve("partials", (kernel.parts, math.prod(op.tensors[result])), "float32")
        if kernel.norm:
            inner |= {name: (name, shape) for name, shape in kernel.norm.inputs.items()}
            inner[PARTIALS] = self._reserve(PARTIALS, kernel.norm.partials, "float32")
        workspace = [self._reserve(WORKSPACE, (kernel.workspace,), "uint32")] if kernel.workspace else []
        self._add(kernel, [*workspace, *inner.values()])
        if kernel.norm:
            self._add(kernel, [inner[PARTIALS], (SUMS, kernel.norm.shape)], MERGE_SUMS)
        if kernel.parts:
            self._add(kernel, [inner[result], (result, op.tensors[result])], SUM_PARTIALS)
        if result in variant.adapters:
            adapt(result, inner[result][0], result)

    def _reserve(self, name: str, shape: Shape, dtype: str) -> tuple[str, Shape]:
        self.scratch[name] = at(shape, self._values), dtype
        return name, shape

    def _add(self, artifact: Artifact, tensors: list[tuple[str, Shape]], function: str = "") -> None:
        self._libraries.append(tvm.runtime.load_module(str(artifact.library)))
        flat = [(name, (at(math.prod(shape), self._values),) if varies(*shape) else shape) for name, shape in tensors]
        self._steps.append((self._libraries[-1][function or artifact.function], flat))

    def bind(self, view: Callable[[str, Shape], Any]) -> list[Launch]:
        """`view` gives the named memory as a TVM tensor of that shape, or of its own for ()."""
        return [(function, [*(view(*x) for x in tensors), *self._sizes]) for function, tensors in self._steps]


def launch(launches: Sequence[Launch], handle: int) -> None:
    """On the stream with that handle."""
    with tvm_ffi.use_raw_stream(_DEVICE, handle):
        for function, tensors in launches:
            function(*tensors)


def arranged(program: Program, w: np.ndarray) -> np.ndarray:
    """Weights padded and packed, as a model's are when it is built."""
    shape, packing = program.variant.inner.tensors["w"], program.kernel.packing
    w = np.pad(w, [(0, padded - size) for padded, size in zip(shape, w.shape, strict=True)])
    return packing.apply(w) if packing else w


def table(program: Program) -> np.ndarray:
    assert program.kernel.packing
    return np.ascontiguousarray(repacking.table(program.variant.inner, program.kernel.packing))


class Loaded:
    """Calling it launches the program's kernels on the stream. For a range, the problem is that at some `values`."""

    def __init__(self, program: Program, problem: Problem, values: Values | None = None) -> None:
        self.problem, kernel, buffers = problem, program.kernel, dict(problem.buffers)
        self._steps, self._tolerance = Steps(program, values), kernel.slack * problem.op.tolerance
        scratch = {name: Buffer(*kind) for name, kind in self._steps.scratch.items()}
        self._written = [list(buffers.values())[-1], *scratch.values()]
        if kernel.repacks:
            if (REPACK, kernel.packing) not in problem.packed:
                problem.packed[REPACK, kernel.packing] = Buffer.holding(table(program))
            buffers[TABLE] = problem.packed[REPACK, kernel.packing]
        elif "w" in buffers and problem.op.kind != "product":
            buffers["w"] = _weights(program, problem)
        if values and isinstance(op := program.variant.inner, Conv) and op.quantized:  # its borders have other cases
            buffers["offset"] = Buffer.holding(kernel_arrays(op, problem.arrays)["offset"])
        buffers |= scratch
        self._launches = self._steps.bind(lambda name, shape: buffers[name].tensor(shape))

    def __call__(self) -> None:
        launch(self._launches, stream())

    def check(self, run: Any) -> Measurement:
        """Poison the outputs, `run` this program or a graph of it, and compare with the reference."""
        for buffer in self._written:
            buffer.poison()
        run()
        error = self.problem.error()
        if not all(buffer.guard_intact() for buffer in self._written):
            return Measurement(WRONG_ANSWER, detail="it wrote past the end of a tensor")
        if math.isinf(error):
            return Measurement(WRONG_ANSWER, detail="its output holds NaN or Inf, or was not all written")
        if error > self._tolerance:
            return Measurement(WRONG_ANSWER, error=error, detail=f"error {error:.2g} > {self._tolerance:g}")
        return Measurement(VALID, error=error)


def _weights(program: Program, problem: Problem) -> Buffer:
    """Most candidates share the last one's."""
    key = program.variant.pad, program.kernel.packing
    if not any(key):
        return problem.buffers["w"]
    if key not in problem.packed:
        problem.packed[key] = Buffer.holding(arranged(program, problem.arrays["w"]))
    return problem.packed[key]
