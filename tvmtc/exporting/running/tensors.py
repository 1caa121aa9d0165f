"""The caller's tensors and streams on the way into a model, and its tensors on the way out."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tvmtc.compat.core import tvm, tvm_ffi
from tvmtc.compat.machine import DEVICE
from tvmtc.errors import UserError, brief
from tvmtc.exporting.manifest import Manifest, TensorSpec
from tvmtc.exporting.shapes import Fit, Shapes, spelt
from tvmtc.text import printable
from tvmtc.toolchain.streams import Event, as_guest, is_capturing
from tvmtc.workload.conv import by

#: A CUDA stream: its handle, or an object with `cuda_stream` (PyTorch), `ptr` (CuPy) or `__cuda_stream__`.
Stream = Any
_CUDA, _LEGACY_STREAM, _NO_WAIT = 2, 1, -1  # as DLPack numbers them


class Output:
    """A tensor on the GPU that queued kernels write. Whoever takes it, through DLPack or `numpy`, waits for them.

    If its size depends on the data, the host waits too, and so does asking for its `shape`.
    """

    written: Event

    def __init__(self, tensor: Any, sizes: Any = None) -> None:
        """With `sizes`, its true shape is there, and its elements come first in the tensor."""
        self._tensor, self._sizes, self.dtype = tensor, sizes, tensor.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._sized().shape  # type: ignore[no-any-return]

    @as_guest()
    def _sized(self) -> Any:
        if self._sizes is None:
            return self._tensor
        self.written.wait()
        if min(shape := self._sizes.numpy().tolist()) < 0:
            problem = "on these inputs, a length passes the most that --input-shape gave it"
            raise UserError(problem, "export the model with a larger one")
        return self._tensor._create_view(shape)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.__dlpack_device__()

    @as_guest()
    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        if stream != _NO_WAIT:
            self.written.precede(stream or 0)
        return self._sized().__dlpack__(**options)

    @as_guest()
    def numpy(self) -> np.ndarray:
        self.written.wait()
        return self._sized().numpy()


def named_outputs(manifest: Manifest, tensors: Sequence[Any]) -> dict[str, Output]:
    named = {spec.name: y for spec, y in zip(manifest.outputs, tensors, strict=True)}
    sizes = {name: named[other] for name, other in manifest.shapes.items()}
    return {spec.name: Output(named[spec.name], sizes.get(spec.name)) for spec in manifest.results}


def is_on_host(x: Any) -> bool:
    return bool(x.__dlpack_device__()[0] != _CUDA)


def in_order(specs: list[TensorSpec], inputs: tuple[Any, ...], role: str = "input") -> list[Any]:
    def refusal(problem: str) -> UserError:
        wanted = ", ".join(f"{printable(spec.name)} ({spelt(spec.shape)} {spec.dtype})" for spec in specs)
        return UserError(problem, f"give {wanted}")

    names = [spec.name for spec in specs]
    if len(inputs) == 1 and isinstance(inputs[0], Mapping):
        if wrong := set(inputs[0]) ^ set(names):
            raise refusal(f"these {role}s are missing or unknown: {printable(', '.join(sorted(map(str, wrong))))}")
        inputs = tuple(inputs[0][name] for name in names)
    if len(inputs) != len(names):
        raise refusal(f"the model has {len(names)} {role}(s), and got {len(inputs)}")
    if strangers := [type(x).__name__ for x in inputs if not hasattr(x, "__dlpack_device__")]:
        raise UserError(f"a {strangers[0]} is not a tensor", "give NumPy arrays, or any tensors that support DLPack")
    return list(inputs)


def _is_torch(x: Any) -> bool:
    return bool(getattr(x, "is_cuda", False)) and isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def stream_handle(stream: Stream, inputs: list[Any]) -> int:
    if stream is None:
        return int(sys.modules["torch"].cuda.current_stream(0).cuda_stream) if any(map(_is_torch, inputs)) else 0
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int):
        raise UserError(f"a {type(stream).__name__} is not a CUDA stream", "give a stream, or its handle")
    return handle


def require_no_capture(stream: int) -> None:
    if is_capturing(stream):
        raise UserError("this stream is being captured", "bind the model first, and capture `bound.launch(stream)`")


def borrowed_inputs(shapes: Shapes, given: list[Any], stream: int) -> tuple[Fit, list[Any]]:
    """Each as a contiguous NumPy array or GPU tensor."""
    labels = [f"the input '{printable(spec.name)}'" for spec in shapes.inputs]
    tensors = [_borrowed(label, x, stream) for label, x in zip(labels, given, strict=True)]
    for at, (spec, x) in enumerate(zip(shapes.inputs, tensors, strict=True)):
        if str(x.dtype) != spec.dtype:
            raise shapes.refusal(at, f"{by(x.shape)} {x.dtype}")
    return shapes.of([x.shape for x in tensors]), tensors


def borrowed_outputs(manifest: Manifest, fit: Fit, out: Any, stream: int) -> dict[str, Any]:
    """`out` is a tensor, a sequence or a mapping. An output whose size depends on the data needs room for its most."""
    specs = manifest.results_among(fit.outputs)
    given, tensors = in_order(specs, tuple(out) if isinstance(out, list | tuple) else (out,), "output"), {}
    for spec, y in zip(specs, given, strict=True):
        label, fix = f"the output '{printable(spec.name)}'", f"give {by(spec.shape)} {spec.dtype} on the GPU"
        if is_on_host(y):
            raise UserError(f"{label} is on the host", fix)
        tensors[spec.name] = y = _borrowed(label, y, stream)
        if (list(y.shape), str(y.dtype)) != (spec.shape, spec.dtype):
            raise UserError(f"{label} is {by(y.shape)} {y.dtype}", fix)
    return tensors


def on_gpu(spec: TensorSpec, x: Any, stream: int) -> Any:
    label = f"the input '{printable(spec.name)}'"
    found = (list(x.shape), str(x.dtype).rpartition(".")[2]) if hasattr(x, "dtype") else (spec.shape, spec.dtype)
    if found != (spec.shape, spec.dtype):
        raise UserError(
            f"{label} is {by(found[0])} {found[1]}", f"give {by(spec.shape)} {spec.dtype}, as it was exported"
        )
    x = _borrowed(label, x, stream)
    return tvm.runtime.tensor(x, DEVICE) if isinstance(x, np.ndarray) else x


def _borrowed(label: str, x: Any, stream: int) -> Any:
    kind, number = x.__dlpack_device__()
    if kind == _CUDA and number != 0:
        raise UserError(f"{label} is on GPU {number}", "put it on GPU 0; CUDA_VISIBLE_DEVICES says which that is")
    try:
        if kind != _CUDA:
            return np.asarray(x if isinstance(x, np.ndarray) else np.from_dlpack(x), order="C")
        capsule = x.__dlpack__(stream=stream or _LEGACY_STREAM)  # its producer makes the data ready on that stream
        return tvm_ffi.from_dlpack(capsule, require_alignment=16, require_contiguous=True)
    except (BufferError, RuntimeError, ValueError) as error:
        fix = "give a contiguous tensor that starts at a multiple of 16 bytes and needs no gradient"
        raise UserError(f"{label} cannot be used in place: {brief(error)}", fix) from None
