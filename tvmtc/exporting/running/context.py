"""Memory and CUDA graphs for one caller of a model. A call copies its tensors in, replays a graph and copies out."""

import collections
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from tvmtc.compat.core import tvm, tvm_ffi
from tvmtc.compat.machine import DEVICE, RUNNING, capture, idle_among, stream_key
from tvmtc.exporting.manifest import Manifest
from tvmtc.exporting.running import buckets
from tvmtc.exporting.running.program import Program, bytes_of
from tvmtc.exporting.running.tensors import (
    Output,
    Stream,
    borrowed_inputs,
    borrowed_outputs,
    in_order,
    is_on_host,
    named_outputs,
    require_no_capture,
    stream_handle,
)
from tvmtc.toolchain import driver
from tvmtc.toolchain.streams import Event, Graph, when_dropped


class Context:
    """It shares its model's weights, and nothing else. Its own calls run in turn, on whichever threads and streams."""

    def __init__(
        self, manifest: Manifest, programs: Sequence[Program], using_gpu: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._manifest, self._using_gpu, self._turn = manifest, using_gpu, threading.Lock()
        self._last: Event | None = None  # the end of the last call
        self._results: dict[object, collections.deque[Any]] = collections.defaultdict(collections.deque)
        when_dropped(self, vars(self).clear)
        self._stream = driver.open_stream()
        when_dropped(self, driver.call, "cuStreamDestroy", self._stream)
        self._arena = tvm.runtime.empty([max(program.starts[-1] for program in programs)], "uint8", DEVICE)
        self._buckets = [
            (program, self._captured(program), [program.tensor(y, self._arena, {}) for y in program.outputs])
            for program in programs
        ]

    def _captured(self, program: Program) -> Graph:
        kernels = program.kernels(self._arena, {})

        def launch() -> None:
            for kernel in kernels:
                kernel()

        with RUNNING, tvm_ffi.use_raw_stream(DEVICE, self._stream):  # TVM's loading of a kernel is not safe in threads
            if not program.loaded:
                driver.call("cuMemsetD8Async", self._arena.data_ptr(), 0, program.starts[-1], self._stream)
                launch()
                driver.call("cuStreamSynchronize", self._stream)
                program.loaded = True
        return capture(launch)

    def __call__(self, *inputs: Any, out: Any = None, stream: Stream = None) -> dict[str, Any]:
        """Run once, as a model's call does. Host inputs go by default on a stream of the context's own.

        `out` has a GPU tensor for each output, in their order or by name.
        """
        given = in_order(self._manifest.inputs, inputs)
        on_host = list(map(is_on_host, given))
        with self._using_gpu():
            require_no_capture(
                handle := self._stream if stream is None and all(on_host) else stream_handle(stream, given)
            )
            samples, tensors = borrowed_inputs(self._manifest, given, handle)
            targets = {} if out is None else borrowed_outputs(self._manifest, samples, out, handle)
            with self._turn:
                outputs, end = self._queue(samples, tensors, targets, handle)
            for y in outputs.values():
                y.written = end
            if any(on_host):  # the caller may now change its arrays
                end.wait()
            return {name: y.numpy() for name, y in outputs.items()} if all(on_host) and out is None else outputs

    def _queue(
        self, samples: int, inputs: list[Any], targets: dict[str, Any], stream: int
    ) -> tuple[dict[str, Output], Event]:
        program, graph, sources = next(bucket for bucket in self._buckets if bucket[0].variant.copies >= samples)
        results = [
            targets[spec.name] if spec.name in targets else self._unused(source, stream)._create_view(spec.shape)
            for spec, source in zip(buckets.outputs_of(self._manifest, samples), sources, strict=True)
        ]
        if self._last:
            self._last.precede(stream)
        try:
            program.stage(self._arena, dict(enumerate(inputs)), stream)
            graph(stream)
            for y, source in zip(results, sources, strict=True):
                driver.call("cuMemcpyDtoDAsync", y.data_ptr(), source.data_ptr(), bytes_of(y), stream)
        finally:
            self._last = end = Event(stream, (self, inputs, targets))
        return named_outputs(self._manifest, results), end

    def _unused(self, like: Any, stream: int) -> Any:
        """A dropped output's memory is reused, on the stream that made it."""
        known = self._results[stream_key(stream), like.shape, like.dtype]
        if (found := idle_among(known)) is None:
            known.append(found := tvm.runtime.empty(like.shape, like.dtype, DEVICE))
        return found
