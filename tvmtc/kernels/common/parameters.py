"""Sizes that vary, as parameters of a kernel. Its host function works them out from the symbols, in every call.

Importing this lets an Extent stand in TIR wherever an int can. To divide by one there, use `kit.div`.
"""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from tvmtc.compat.core import IRBuilder, T, tvm
from tvmtc.workload.dtypes import carrier
from tvmtc.workload.extent import Extent, Size, Symbol, fold, most, varies

_SYMBOLS: ContextVar[dict[Symbol, Any]] = ContextVar("symbols")  # the arguments of the function being traced
_PASSED: ContextVar[dict[tuple[str, Size], tuple[Any, Any]]] = ContextVar("passed")  # each variable, and its value


@contextlib.contextmanager
def signature(
    shapes: Mapping[str, Sequence[Size]], types: Mapping[str, str], symbols: Sequence[Symbol]
) -> Iterator[dict[str, Any]]:
    """Give a function its tensors, and then an int64 for each symbol. It refuses what would make it unsafe.

    A tensor whose size varies comes flat, and may be longer than it needs to be. The body sees its largest shape.
    """
    lengths = {name: tvm.ir.Var(f"{name}_length", "int64") for name, shape in shapes.items() if varies(*shape)}
    given = {**shapes, **{name: [length] for name, length in lengths.items()}}
    tensors = {name: T.arg(name, T.Buffer(tuple(x), carrier(types[name]), align=16)) for name, x in given.items()}
    if not symbols:
        yield tensors
        return
    _SYMBOLS.set({x: T.arg(f"size_{x.name}", tvm.ir.Var(f"size_{x.name}", "int64")) for x in symbols})
    _PASSED.set({})
    for x, value in _SYMBOLS.get().items():
        fits = T.And(T.And(value >= x.least, value <= x.most), T.EQ(value % x.step, T.int64(0)))
        _require(fits, f"{x.name} must be from {x.least} to {x.most}, in steps of {x.step}")
    for name, length in lengths.items():
        _require(length >= wide(size := math.prod(shapes[name])), f"{name} must have {size} elements or more")
        tensors[name] = T.decl_buffer(tuple(map(most, shapes[name])), tensors[name].dtype, data=tensors[name].data)
    with IRBuilder() as body, T.prim_func():  # it is traced first, since it says what is to be passed
        yield tensors
    for variable, value in _PASSED.get().values():
        # TVM would move plain arithmetic into the kernel, and put any other kind of buffer into the GPU's memory.
        cell = T.decl_buffer((1,), variable.ty.dtype, data=T.Bind(T.tvm_stack_alloca("shape", 1)))
        T.buffer_store(cell, value, [0])
        T.Bind(cell[0], var=variable)
    T.add_to_parent(body.get().body)


def wide(size: Size) -> Any:
    """As an int64, computed where it stands."""
    value = fold(size, lambda symbol: _SYMBOLS.get()[symbol], T.min, T.max)
    return T.int64(value) if isinstance(value, int) else value


def passed(size: Size, name: str = "size", dtype: str = "int32", compute: Callable[[Any], Any] = lambda x: x) -> Any:
    """A parameter that the host computes from a size's int64. `name` tells one computation from another."""
    known = _PASSED.get()
    if (name, size) not in known:
        known[name, size] = tvm.ir.Var(name, dtype), T.Cast(dtype, compute(wide(size)))
    return known[name, size][0]


def divided(value: Any, by: Size) -> Any:
    """Of a uint32 under 2**31, in two instructions. The multiplier is 2**shift / by, rounded up, and fits 32 bits."""

    def shift(size: Any) -> Any:
        return T.Cast("int64", 94 - T.clz(2 * size - 1))  # 31 more than the bits of size - 1

    def multiplier(size: Any) -> Any:
        return ((T.int64(1) << shift(size)) - 1) // size + 1

    # Without the cells, TVM would widen both on the host for two kernels, and it cannot pass a uint64.
    cells = T.alloc_buffer((2,), "uint32", scope="local")
    for at, compute in enumerate((multiplier, shift)):
        T.buffer_store(cells, passed(by, compute.__name__, "uint32", compute), [at])
    return T.Cast("uint32", T.Cast("uint64", value) * T.Cast("uint64", cells[0]) >> T.Cast("uint64", cells[1]))


def _require(condition: Any, message: str) -> None:
    with T.Assert(condition, message, "ValueError"):
        T.evaluate(0)


def _mixing(own: Callable[[Any, Any], Any], operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda size, other: operation(passed(size), other) if tvm.ir.is_prim_expr(other) else own(size, other)


Extent.__tvm_ffi_value__ = passed  # type: ignore[attr-defined]
for _name in ("add", "sub", "mul", "lt", "le", "gt", "ge"):
    setattr(Extent, f"__{_name}__", _mixing(getattr(Extent, f"__{_name}__"), getattr(operator, _name)))
for _name, _turned in {"radd": operator.add, "rmul": operator.mul, "rsub": lambda a, b: b - a}.items():
    setattr(Extent, f"__{_name}__", _mixing(getattr(Extent, f"__{_name}__"), _turned))
