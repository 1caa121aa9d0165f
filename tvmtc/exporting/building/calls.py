"""A plan's steps as Relax calls of their compiled kernels. Over a range, the calls are those of its largest shape."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tvmtc.compat.core import tvm
from tvmtc.compat.relax import relax
from tvmtc.graph.steps import Buffer, Step
from tvmtc.tuning.builder.types import Artifact
from tvmtc.workload.dtypes import FP8, carrier
from tvmtc.workload.index import Shape


def as_constant(array: np.ndarray) -> Any:
    return relax.const(tvm.runtime.tensor(array))


@dataclass
class Calls:
    kernels: Mapping[Step, Artifact]
    emit: Callable[[Any], Any]  # binds an expression, and returns the variable
    view: Callable[[Any, Shape], Any]  # an operator that reshapes without a copy
    overwriting: Collection[Step] = ()  # these leave their result in their last source
    constants: dict[tuple[Buffer, str, int], Any] = field(default_factory=dict)
    tensors: dict[Buffer, Any] = field(default_factory=dict)  # the inputs, and then all that has been computed
    constant: Callable[[np.ndarray], Any] = as_constant

    def compute(self, buffers: Sequence[Buffer]) -> None:
        """In that order."""
        statistics = {buffer.beside: buffer for buffer in buffers if buffer.beside}
        for buffer in buffers:
            if buffer.step and buffer not in self.tensors:
                self._call(buffer.step, [buffer, *filter(None, [statistics.get(buffer)])])

    def _call(self, step: Step, results: list[Buffer]) -> None:
        kernel, operands = self.kernels[step], [self._operand(step, at) for at in range(len(step.sources))]
        if step.starts:
            y = results[0]
            self.tensors[y] = self.tensors[step.into] if step.into else self._allocated((y.size,), y.dtype)
            operands.append(self._part(y, step, len(operands)))
        elif step.into or step in self.overwriting:
            operands.append(self.shaped(step.into, kernel.arguments[len(operands)][0]) if step.into else operands[-1])
            self.tensors[results.pop(0)] = operands[-1]
        fresh = [relax.TensorType(*argument) for argument in kernel.arguments[len(operands) :]]
        if kernel.workspace:
            operands.insert(0, self._allocated((kernel.workspace,), "uint32"))
        if sizes := [tvm.tirx.IntImm("int64", symbol.most) for symbol in step.variant.inner.symbols]:
            made = [self._allocated(*argument) for argument in kernel.arguments[-len(fresh) :] if fresh]
            self.tensors |= zip(results, made, strict=False)
            operands += [*made, *sizes]
        if sizes or not fresh:
            self.emit(relax.Call(relax.ExternFunc(kernel.function), operands, ty_args=[relax.AnyType()]))
        elif len(fresh) == 1:
            self.tensors[results[0]] = self.emit(relax.op.call_dps_packed(kernel.function, operands, fresh[0]))
        else:
            both = self.emit(relax.op.call_dps_packed(kernel.function, operands, fresh))
            self.tensors |= {buffer: self.emit(relax.TupleGetItem(both, at)) for at, buffer in enumerate(results)}

    def shaped(self, buffer: Buffer, shape: Shape) -> Any:
        own = tuple(map(int, (tensor := self.tensors[buffer]).ty.shape.values))
        if math.prod(shape) < math.prod(own):  # in a range, the most is not always at the largest shape
            return self.emit(relax.op.memory.view(tensor, relax.ShapeExpr(shape)))
        return tensor if own == shape else self.emit(self.view(tensor, shape))

    def _operand(self, step: Step, position: int) -> Any:
        kernel, source = self.kernels[step], step.sources[position]
        if list(step.variant.inner.tensors)[position] in step.starts:
            return self._part(source, step, position)
        if not source.read:
            return self.shaped(source, kernel.arguments[position][0])
        if (key := (source, kernel.function, position)) not in self.constants:
            self.constants[key] = self.constant(constant_of(step, position, kernel))
        return self.constants[key]

    def _allocated(self, shape: Shape, dtype: str) -> Any:
        return self.emit(relax.op.builtin.alloc_tensor(relax.ShapeExpr(shape), carrier(dtype), 0))

    def _part(self, buffer: Buffer, step: Step, position: int) -> Any:
        """A view. A kernel takes no tensor with an offset, so that goes into its address."""
        if buffer.read and buffer not in self.tensors:
            self.tensors[buffer] = self.constant(_carried(buffer.read(), buffer.dtype))
        shape, dtype = self.kernels[step].arguments[position]
        offset = step.starts[list(step.variant.inner.tensors)[position]] * np.dtype(dtype).itemsize
        view = self.emit(relax.op.memory.view(self.tensors[buffer], relax.ShapeExpr(shape), None, offset))
        return self.emit(relax.op.memory.ensure_zero_offset(view))


def constant_of(step: Step, position: int, kernel: Artifact) -> np.ndarray:
    """One of the step's sources, as the kernel takes it."""
    (shape, dtype), read = kernel.arguments[position], step.sources[position].read
    assert read
    array, (name, own_shape) = read(), list(step.variant.inner.tensors.items())[position]
    array = kernel.packing.apply(array.reshape(own_shape)) if kernel.packing and name == "w" else array
    return _carried(array.reshape(shape), FP8 if step.sources[position].dtype == FP8 else dtype)


def _carried(array: np.ndarray, dtype: str) -> np.ndarray:
    return np.ascontiguousarray(array, dtype).view(carrier(dtype))
