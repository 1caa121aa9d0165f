"""The routines in TIR. Each is host code that launches one kernel or several."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

from tvmtc.compat.core import T, sort_ir, tvm
from tvmtc.kernels.common import kit
from tvmtc.kernels.common.lowering import operation
from tvmtc.kernels.common.parameters import passed
from tvmtc.kernels.common.sizes import cdiv
from tvmtc.kernels.formula import kernel as formulas
from tvmtc.kernels.formula.plan import FormulaPlan
from tvmtc.kernels.routine import suppression
from tvmtc.kernels.routine.plan import RoutinePlan
from tvmtc.workload.expression import Expr
from tvmtc.workload.extent import most, varies
from tvmtc.workload.gpu import Gpu
from tvmtc.workload.routines import Recurrence, Routine, Scatter, Seed, Sort, Suppression

_THREADS = 256
_SEEDS_APART = 1_000_000_007  # so that one call's samples do not repeat those of the next
_ATOMICS = {
    ("add", "float32"): "Add",
    ("add", "int32"): "Add",
    ("maximum", "int32"): "Max",
    ("minimum", "int32"): "Min",
}


def emit(plan: RoutinePlan, buffers: dict[str, Any], dependent: bool) -> None:
    _emit(plan.given, buffers, plan.gpu)


@functools.singledispatch
def _emit(op: Routine, buffers: dict[str, Any], gpu: Gpu) -> None:
    raise NotImplementedError(op.kind)


def _flat(buffer: Any, size: int = 0, start: Any = 0) -> Any:
    """So many of its elements, or all."""
    data = kit.let("part", kit.pointer(buffer)(start)) if size else buffer.data
    return T.decl_buffer((most(size) or math.prod(map(int, buffer.shape)),), buffer.dtype, data=data)


@_emit.register
def _sort(op: Sort, buffers: dict[str, Any], gpu: Gpu) -> None:
    """TOPI's merge sort, with its working memory among our arguments, since a CUDA graph allows no allocation."""
    if op.symbols:
        shape = [passed(size) if varies(size) else size for size in op.tensors["x"]]
        buffers = {name: T.decl_buffer(shape, x.dtype, data=x.data) for name, x in buffers.items()}
    x, keys, other_keys, y, other = (buffers[name] for name in ("x", "keys", "other_keys", "y", "other_positions"))
    with tvm.target.Target({"kind": "cuda", "arch": gpu.arch, "max_num_threads": _THREADS}):
        T.add_to_parent(sort_ir(x, keys, other_keys, -1, not op.descending, y, other))


@_emit.register
def _suppress(op: Suppression, buffers: dict[str, Any], gpu: Gpu) -> None:
    suppression.emit(op, {name: _flat(buffer) for name, buffer in buffers.items()})


@contextlib.contextmanager
def _each(count: int) -> Iterator[Any]:
    """A launch with a thread for each of so many numbers."""
    with kit.one_launch():
        block, thread, _ = kit.launch(cdiv(count, _THREADS), _THREADS, 1, 0)
        with kit.when((at := kit.keep("at", block * _THREADS + thread)) < count):
            yield at


@_emit.register
def _seed(op: Seed, buffers: dict[str, Any], gpu: Gpu) -> None:
    with _each(op.samples) as at:
        kit.assign(buffers["y"], at, T.call_extern("int64", "clock64") + at.astype("int64") * _SEEDS_APART)


@_emit.register
def _scatter(op: Scatter, buffers: dict[str, Any], gpu: Gpu) -> None:
    """A copy, and then a thread for each element of the updates. TOPI's takes the updates one after another."""
    with _each(math.prod(op.tensors["y"])) as at:
        kit.assign(_flat(buffers["y"]), at, _flat(buffers["x"])[at])
    with _each(math.prod(op.tensors["updates"])) as at:
        update, column = kit.div_mod(at, op.width)
        row = kit.keep("row", _flat(buffers["places"])[update])
        with kit.when(kit.below(row, op.rows)):
            offset = (kit.div(update, op.updates) * op.rows + row) * op.width + column
            _combine(op, buffers["y"], offset, _flat(buffers["updates"])[at])


def _combine(op: Scatter, y: Any, offset: Any, value: Any) -> None:
    """Atomically, so sums have no fixed order."""
    if name := _ATOMICS.get((op.function, op.dtype)):
        T.evaluate(T.call_extern(op.dtype, f"atomic{name}", kit.pointer(y)(offset), value))
        return
    word, address = f"uint{(bits := op.dtype[-2:])}", kit.pointer(y)(offset)
    seen, done = kit.registers("seen", 3, word), kit.zeros("done", 1, "int32")
    kit.assign(seen, 0, T.reinterpret(word, _flat(y)[offset]))
    with T.While(T.EQ(done[0], 0)):
        new = operation(Expr(op.function, dtype=op.dtype), T.reinterpret(op.dtype, seen[0]), value)
        kit.assign(seen, 2, T.reinterpret(word, new))
        kit.ptx(f"atom.global.cas.b{bits}", seen[1], address, seen[0], seen[2])
        kit.assign(done, 0, kit.i32(T.EQ(seen[0], seen[1])))
        kit.assign(seen, 0, seen[1])


@_emit.register
def _recur(op: Recurrence, buffers: dict[str, Any], gpu: Gpu) -> None:
    """A launch of the step's formula for each step. It spreads over all SMs, whose L1 and L2 then keep the weights."""
    plans = (FormulaPlan(op.step, gpu, knobs) for knobs in FormulaPlan.settings(op.step, gpu))
    plan, (inputs, states, _) = next(x for x in plans if not x.objection()), (size for size, _ in op.step.sources)

    def step(at: Any, before: Any) -> None:
        x, y = _flat(buffers["x"], inputs, at * inputs), _flat(buffers["y"], states, at * states)
        tensors = dict(zip(op.step.tensors, (x, before, _flat(buffers["w"]), y), strict=True))
        with kit.one_launch():
            formulas.emit(plan, tensors, False)

    step(0, _flat(buffers["first"]))
    with T.serial(op.steps - 1) as at:
        step(at + 1, _flat(buffers["y"], states, at * states))
