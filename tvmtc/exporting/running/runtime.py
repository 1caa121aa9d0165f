"""Load an exported library, and run it on the caller's tensors and stream."""

import contextlib
import functools
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tvmtc.compat.core import tvm, tvm_ffi
from tvmtc.compat.machine import DEVICE, RUN, RUNNING, SKIP, capture, open_machine, open_on_host, view
from tvmtc.errors import UserError, brief
from tvmtc.exporting import manifest
from tvmtc.exporting.manifest import Manifest, Variant
from tvmtc.exporting.running import buckets
from tvmtc.exporting.running.bench import Timing, bench
from tvmtc.exporting.running.buckets import FOR_THIS_CARD
from tvmtc.exporting.running.context import Context
from tvmtc.exporting.running.program import Program, bytes_of, record
from tvmtc.exporting.running.tensors import (
    Output,
    Stream,
    borrowed_inputs,
    in_order,
    is_on_host,
    named_outputs,
    on_gpu,
    require_no_capture,
    stream_handle,
)
from tvmtc.exporting.shapes import Fit, Shapes
from tvmtc.toolchain import driver
from tvmtc.toolchain.streams import Event, as_guest, is_capturing, when_dropped
from tvmtc.workload import extent
from tvmtc.workload.gpu import Gpu


class Model:
    """An exported model on the first visible GPU. `manifest` describes its inputs, outputs and kernels.

    `variants` are those of the library that run here, from the smallest batch or band up.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.manifest: Manifest = manifest.read(path := Path(path))
        gpu, self.variants = buckets.for_this_gpu(self.manifest, path)
        self._using_gpu = functools.partial(_using_gpu, path, self.variants[0].card, gpu)
        self.shapes = Shapes(self.manifest)
        self._plain = not (self.shapes.symbols or self.manifest.more_variants)  # then TVM's machine runs it
        self._programs: list[Program] = []
        self._recording = threading.Lock()
        with self._using_gpu():
            if self._plain:
                self._machine = open_machine(_open(path))
                self._main = self._machine["main"]
            else:
                self._programs = record(open_on_host(_open(path)), self.variants)
        self._last: Event | None = None  # the end of the last call
        if gpu.title != self.variants[0].card:  # only a launch tells what its kernels ask of the card
            zeros = (np.zeros(spec.shape, spec.dtype) for spec in self.manifest.inputs)
            self.bind(*zeros) if self._plain else self.context()

    def output_shapes(self, *shapes: Sequence[int]) -> dict[str, tuple[int, ...]]:
        """By name, for inputs of these shapes. Where a size depends on the data, it is the most that it can be."""
        if len(shapes) != len(self.shapes.inputs):
            problem = f"the model has {len(self.shapes.inputs)} input(s), and got {len(shapes)}"
            raise UserError(problem, "give the shape of each, in their order")
        return {y.name: tuple(y.shape) for y in self.manifest.results_among(self.shapes.of(shapes).outputs)}

    def context(self) -> Context:
        """Memory and graphs for one more caller. Calls to different contexts run at the same time."""
        with self._using_gpu():
            with self._recording:
                self._programs = self._programs or record(self._machine, self.variants)
            return Context(self.shapes, self._programs, self._using_gpu)

    @functools.cached_property
    def _own_context(self) -> Context:
        return self.context()

    def __call__(self, *inputs: Any, stream: Stream = None) -> dict[str, Any]:
        """Run once, on tensors in the inputs' order or on one mapping by name. Return the outputs by name.

        GPU tensors are used in place, and the call only queues work on `stream`: by default PyTorch's current one for
        its tensors, and else the default stream. If all inputs are on the host, it waits and returns NumPy arrays.
        """
        if not self._plain:
            return self._own_context(*inputs, stream=stream)
        given = in_order(self.manifest.inputs, inputs)
        with self._using_gpu():
            outputs = self._queue(given, stream_handle(stream, given))
            return {name: y.numpy() for name, y in outputs.items()} if all(map(is_on_host, given)) else outputs

    def _queue(self, given: list[Any], stream: int) -> dict[str, Output]:
        tensors, waiting = self._placed(given, stream), any(map(is_on_host, given))
        with RUNNING, tvm_ffi.use_raw_stream(DEVICE, stream):
            if self._last:  # all calls share the memory between the layers
                self._last.precede(stream)
            try:
                outputs = self._named(self._main(*tensors))
            finally:
                self._last = end = Event(stream, None if waiting else (self, tensors))
        if waiting:  # the copies are freed on return
            end.wait()
        for y in outputs.values():
            y.written = end
        return outputs

    def bind(self, *inputs: Any) -> "Bound":
        """Fix the tensors, so that the whole model is one CUDA graph. Host arrays are copied to the GPU once."""
        given = in_order(self.shapes.inputs, inputs)
        if not self._plain:
            with self._using_gpu():
                return self._bind_bucket(given, stream_handle(None, given))
        names, kernels = {launch.function for launch in self.manifest.launches}, list[functools.partial[object]]()

        def note(function: Any, name: str, before: bool, result: Any, *arguments: Any) -> int:
            if name in names:
                kernels.append(functools.partial(function, *arguments))  # which keeps their memory ours
            return SKIP if name in names else RUN

        with self._using_gpu():
            tensors = self._placed(given, stream := stream_handle(None, given))
            with RUNNING, tvm_ffi.use_raw_stream(DEVICE, stream):
                self._machine.set_instrument(note)
                try:
                    outputs = self._named(self._machine["launch"](*tensors))
                finally:
                    self._machine.set_instrument(None)
            named = {spec.name: x for spec, x in zip(self.manifest.inputs, tensors, strict=True)}
            return Bound(self, self.variants[0], named, outputs, kernels, stream)

    def _bind_bucket(self, given: list[Any], stream: int) -> "Bound":
        """An input with fewer samples than the bucket is copied before each run."""
        require_no_capture(stream)
        fit, tensors = borrowed_inputs(self.shapes, given, stream)
        tensors = [tvm.runtime.tensor(x, DEVICE) if isinstance(x, np.ndarray) else x for x in tensors]
        variant = (program := self._programs[fit.among(self.variants)]).variant
        whole = {at: x for at, x in enumerate(tensors) if variant.band or bytes_of(x) == bytes_of(variant.inputs[at])}
        arena = tvm.runtime.empty([program.starts[-1]], "uint8", DEVICE)
        places = zip(program.outputs, fit.outputs, strict=True)
        outputs = [view(program.tensor(y, arena, whole), 0, spec.shape, spec.dtype) for y, spec in places]
        named = {spec.name: x for spec, x in zip(self.manifest.inputs, tensors, strict=True)}
        stage = functools.partial(program.stage, arena, {at: x for at, x in enumerate(tensors) if at not in whole})
        kernels, results = program.sized(program.kernels(arena, whole), fit), named_outputs(self.manifest, outputs)
        return Bound(self, _at(variant, fit), named, results, kernels, stream, stage)

    def _placed(self, given: list[Any], stream: int) -> list[Any]:
        require_no_capture(stream)
        return [on_gpu(spec, x, stream) for spec, x in zip(self.manifest.inputs, given, strict=True)]

    def _named(self, result: Any) -> dict[str, Output]:
        return named_outputs(self.manifest, result if len(self.manifest.outputs) > 1 else [result])


class Bound:
    """A model on fixed tensors, with memory of its own. Write to the inputs, run it, and read the outputs."""

    def __init__(
        self,
        model: Model,
        variant: Variant,
        inputs: dict[str, Any],
        outputs: dict[str, Output],
        kernels: list[functools.partial[object]],
        stream: int,
        stage: Callable[[int], None] = lambda stream: None,
    ) -> None:
        """`stage` queues any copies that the kernels need first."""
        self.model, self.inputs, self.outputs, self._stage = model, inputs, outputs, stage
        self.launches, self.kernels, self._band = variant.launches, kernels, variant.band  # a kernel for each launch
        when_dropped(self, vars(self).clear)  # copies of host arrays go back to the driver
        self.launch(stream)
        driver.call("cuStreamSynchronize", stream)
        self._graph = capture(self._launch)

    @as_guest()
    def __call__(self, stream: Stream = None) -> dict[str, Output]:
        """Queue the graph on `stream`, or on the default stream."""
        self._replay(handle := stream_handle(stream, []))
        return self._queued(handle)

    @as_guest()
    def launch(self, stream: Stream = None) -> dict[str, Output]:
        """Queue the kernels one by one, as a capture of the caller's own needs."""
        with tvm_ffi.use_raw_stream(DEVICE, handle := stream_handle(stream, [])):
            self._stage(handle)
            self._launch()
        return self.outputs if is_capturing(handle) else self._queued(handle)

    def results(self) -> Iterator[np.ndarray]:
        """Run the kernels one at a time, and copy each result to the host before a later one reuses its memory."""
        for at, kernel in enumerate(self.kernels):
            y = [x for x in kernel.args if not isinstance(x, int)][-1]
            with as_guest(), tvm_ffi.use_raw_stream(DEVICE, 0):
                kernel()
                result = (y._create_view([self._band.written[at]]) if self._band else y).numpy()
            yield result

    def _replay(self, stream: int) -> None:
        self._stage(stream)
        self._graph(stream)

    def _launch(self) -> None:
        for kernel in self.kernels:
            kernel()

    def _queued(self, stream: int) -> dict[str, Output]:
        end = Event(stream, self)
        for y in self.outputs.values():
            y.written = end
        return self.outputs

    @as_guest()
    def bench(self, runs: int = 500) -> Timing:
        """Time the graph, and each kernel alone. The GPU should have no other work."""
        if runs < 1:
            raise UserError(f"runs is {runs}", "give 1 or more")
        batch = next((x.shape[0] for x in self.inputs.values() if len(x.shape) > 1), 1)
        return bench(self._replay, self.kernels, batch, runs)


def _at(variant: Variant, fit: Fit) -> Variant:
    """With numbers for its sizes. The floors of a band's launches are those of its typical shape."""
    if not (band := variant.band):
        return variant
    launches = [x if fit.values == band.typical else replace(x, floor_us=None) for x in variant.launches]
    written = [extent.at(extent.decode(size), fit.values) for size in band.written]
    return replace(variant, launches=launches, band=replace(band, written=written))


@contextlib.contextmanager
def _using_gpu(path: Path, card: str, gpu: Gpu) -> Iterator[None]:
    """What the driver refuses becomes a UserError. TVM tells of it only in words."""
    try:
        with as_guest():
            yield
    except (RuntimeError, driver.DriverError) as error:
        if "out of memory" in str(error).lower().replace("_", " "):
            problem = "the model does not fit the GPU's free memory"
            fix = "export it with a smaller --batch or range, or make fewer contexts"
        elif needed := re.search(r"dynamic shared memory size to (\d+)", str(error)):
            problem = (
                f"{path} was exported for the {card}, and needs {int(needed[1]):,} bytes of "
                f"shared memory, where the {gpu.title} has {gpu.shared_bytes:,}"
            )
            fix = FOR_THIS_CARD
        elif status := re.search(r"CUDA_ERROR_\w+", str(error)):
            problem = f"the driver of the {gpu.title} could not run {path} ({status[0]})"
            fix = f"run `tvmtc doctor`, and {FOR_THIS_CARD}"
        else:
            raise
        raise UserError(problem, fix) from None


def _open(path: Path) -> Any:
    """Under a fresh name: for a path that it has seen, the system's loader gives the old library back."""
    with tempfile.TemporaryDirectory() as folder:
        (alias := Path(folder, "model.so")).symlink_to(path.resolve())
        try:
            return tvm_ffi.load_module(str(alias))
        except Exception as error:
            raise UserError(f"cannot load {path}: {brief(error)}", "run `tvmtc doctor`, or export it again") from None
