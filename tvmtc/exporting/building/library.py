"""A plan and its compiled kernels as Relax functions, in one shared library."""

import functools
import hashlib
import json
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tvmtc.compat.core import IRBuilder, T, tvm
from tvmtc.compat.linking import write_executable
from tvmtc.compat.relax import executable_of, plan_memory, relax
from tvmtc.errors import UserError
from tvmtc.exporting.building.calls import Calls, as_constant
from tvmtc.exporting.building.parts import Part
from tvmtc.exporting.manifest import Manifest
from tvmtc.paths import replacing
from tvmtc.tuning.builder.types import Artifact
from tvmtc.workload import extent
from tvmtc.workload.gpu import Gpu
from tvmtc.workload.index import Shape

_CHECK = "require_gpu"
_DEVICE_ID, _MAJOR, _MINOR = 9, 75, 76  # a field of DLTensor in TIR, and two values of CUdevice_attribute


def build(parts: Sequence[Part], manifest: Manifest, kit: bytes) -> Callable[[Path], None]:
    """What writes the library. It holds the packed weights, and no longer needs the model."""
    gpus = list({part.gpu.name: part.gpu for part in parts}.values())
    checks = {gpu.name: _CHECK + f"_{at}" * bool(at) for at, gpu in enumerate(gpus)}
    constants: list[dict[Any, Any]] = [{} for _ in parts]
    pooled = _pool() if parts[1:] else as_constant
    module = plan_memory(_model("main", parts[0], _CHECK, constants[0], pooled), graph=True)
    for part, variant, known in zip(parts, manifest.variants, constants, strict=True):
        module.update(plan_memory(_model(variant.function, part, checks[part.gpu.name], known, pooled), graph=False))
    builder = relax.BlockBuilder()
    with builder.function("manifest", []):
        builder.emit_func_output(tvm.ir.StringImm(json.dumps(manifest.to_json())))
    module.update(builder.get())
    for gpu in gpus:
        module[checks[gpu.name]] = _gpu_check(gpu, checks[gpu.name])
    kernels = {x.function: x for part in parts for x in part.kernels.values()}
    return functools.partial(_write, executable_of(module, gpus[0]), kernels.values(), kit)


def _pool() -> Callable[[np.ndarray], Any]:
    """One constant for each content, however many variants read it."""
    known: dict[object, Any] = {}

    def pooled(array: np.ndarray) -> Any:
        if (key := (array.shape, array.dtype, hashlib.sha256(array.view(np.uint8).data).digest())) not in known:
            known[key] = as_constant(array)
        return known[key]

    return pooled


def _write(executable: Any, kernels: Collection[Artifact], kit: bytes, path: Path) -> None:
    """The file is replaced in one step, so a program that has the old one open goes on."""
    try:
        with replacing(path) as partial:
            write_executable(executable, [x.host for x in kernels], [x.device for x in kernels], partial, kit)
    except OSError as error:
        fix = "check the free space, there and in TMPDIR; any earlier library is as it was"
        raise UserError(f"cannot write {path}: {error.strerror or error}", fix) from None


def _model(name: str, part: Part, check: str, constants: dict[Any, Any], pooled: Callable[[np.ndarray], Any]) -> Any:
    builder, plan = relax.BlockBuilder(), part.plan
    tensors = {
        port.buffer: relax.Var(
            re.sub(r"\W", "_", port.name, flags=re.ASCII), relax.TensorType(_largest(port.shape), port.buffer.dtype)
        )
        for port in plan.inputs
    }
    with builder.function(name, list(tensors.values()), pure=False):
        for first in list(tensors.values())[:1]:
            builder.emit(relax.Call(relax.ExternFunc(check), [first], ty_args=[relax.AnyType()]))
        calls = Calls(part.kernels, builder.emit, relax.op.reshape, part.overwriting, constants, tensors, pooled)
        calls.compute(plan.buffers)
        results = [calls.shaped(port.buffer, _largest(port.shape)) for port in plan.outputs]
        builder.emit_func_output(results[0] if len(results) == 1 else relax.Tuple(results))
    return builder.get()


def _largest(shape: Shape) -> Shape:
    return extent.at(shape, {x.name: x.most for x in extent.symbols(shape)})


def _gpu_check(gpu: Gpu, name: str) -> Any:
    """Host code that names the card, where the driver would only say that it found no binary."""
    major, minor = gpu.capability
    message = f"this library was exported for the {gpu.title} ({gpu.arch}), and cannot run on this GPU"
    with IRBuilder() as builder, T.prim_func():
        T.func_name(name)
        T.func_attr({"global_symbol": name, "tirx.is_host_func": True})
        device = T.Bind(T.tvm_struct_get(T.arg("tensor", T.handle()), 0, _DEVICE_ID, "int32"))
        found = T.decl_buffer((2,), "int32", data=T.Bind(T.tvm_stack_alloca("shape", 1)))
        for at, attribute in enumerate((_MAJOR, _MINOR)):
            T.buffer_store(found, T.int32(0), [at])
            T.evaluate(T.call_extern("int32", "cuDeviceGetAttribute", T.address_of(found[at]), attribute, device))
        with T.Assert(T.And(T.EQ(found[0], major), found[1] >= minor), message):
            T.evaluate(0)
    return builder.get()
