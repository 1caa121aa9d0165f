"""Memory and CUDA graphs for one caller of a model. A call copies its tensors in, replays a graph and copies out."""

import collections
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from tvmtc.compat.core import tvm, tvm_ffi
from tvmtc.compat.machine import DEVICE, RUNNING, capture, idle_among, stream_key
from tvmtc.exporting.manifest import TensorSpec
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
from tvmtc.exporting.shapes import Fit, Shapes
from tvmtc.toolchain import driver
from tvmtc.toolchain.streams import Event, Graph, when_dropped

_MOST_GRAPHS = 128  # of a range's shapes; the one that was used longest ago makes room


class Context:
    """It shares its model's weights, and nothing else. Its own calls run in turn, on whichever threads and streams."""

    def __init__(
        self, shapes: Shapes, programs: Sequence[Program], using_gpu: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._shapes, self._manifest, self._using_gpu, self._turn = shapes, shapes.manifest, using_gpu, threading.Lock()
        self._last: Event | None = None  # the end of the last call
        self._results: dict[object, collections.deque[Any]] = collections.defaultdict(collections.deque)
        self._graphs = collections.OrderedDict[tuple[int, ...], Graph]()  # by the program, and any sizes that it takes
        when_dropped(self, vars(self).clear)
        self._stream = driver.open_stream()
        when_dropped(self, driver.call, "cuStreamDestroy", self._stream)
        self._programs, self._variants = programs, [program.variant for program in programs]
        self._arena = tvm.runtime.empty([max(program.starts[-1] for program in programs)], "uint8", DEVICE)
        self._kernels = [program.kernels(self._arena, {}) for program in programs]
        self._sources = [[program.tensor(y, self._arena, {}) for y in program.outputs] for program in programs]
        least = shapes.at({x.name: x.least for x in shapes.symbols})
        for at, program in enumerate(programs):
            self._load(at, least)
            if not program.variant.band:
                self._graph(at, least)

    def _launch(self, at: int, fit: Fit) -> None:
        for kernel in self._programs[at].sized(self._kernels[at], fit):
            kernel()

    def _load(self, at: int, fit: Fit) -> None:
        with RUNNING, tvm_ffi.use_raw_stream(DEVICE, self._stream):  # TVM's loading of a kernel is not safe in threads
            if not (program := self._programs[at]).loaded:
                driver.call("cuMemsetD8Async", self._arena.data_ptr(), 0, program.starts[-1], self._stream)
                self._launch(at, fit)
                driver.call("cuStreamSynchronize", self._stream)
                program.loaded = True

    def _graph(self, at: int, fit: Fit) -> Graph:
        if (key := (at, *fit.values.values()) if self._manifest.ranges else (at,)) not in self._graphs:
            if self._manifest.ranges and len(self._graphs) == _MOST_GRAPHS:
                self._graphs.popitem(last=False)
            self._graphs[key] = capture(lambda: self._launch(at, fit))
        self._graphs.move_to_end(key)
        return self._graphs[key]

    def __call__(self, *inputs: Any, out: Any = None, stream: Stream = None) -> dict[str, Any]:
        """Run once, as a model's call does. Host inputs go by default on a stream of the context's own.

        `out` has a GPU tensor for each output, in their order or by name.
        """
        given = in_order(self._shapes.inputs, inputs)
        on_host = list(map(is_on_host, given))
        with self._using_gpu():
            require_no_capture(
                handle := self._stream if stream is None and all(on_host) else stream_handle(stream, given)
            )
            fit, tensors = borrowed_inputs(self._shapes, given, handle)
            targets = {} if out is None else borrowed_outputs(self._manifest, fit, out, handle)
            with self._turn:
                outputs, end = self._queue(fit, tensors, targets, handle)
            for y in outputs.values():
                y.written = end
            if any(on_host):  # the caller may now change its arrays
                end.wait()
            return {name: y.numpy() for name, y in outputs.items()} if all(on_host) and out is None else outputs

    def _queue(
        self, fit: Fit, inputs: list[Any], targets: dict[str, Any], stream: int
    ) -> tuple[dict[str, Output], Event]:
        at = fit.among(self._variants)
        program, graph, sources = self._programs[at], self._graph(at, fit), self._sources[at]
        results = [targets[y.name] if y.name in targets else self._unused(y, stream) for y in fit.outputs]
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

    def _unused(self, like: TensorSpec, stream: int) -> Any:
        """A dropped output's memory is reused, on the stream that made it. Its few sizes serve all shapes."""
        size = math.prod(like.shape)
        size = 1 << (size - 1).bit_length() if self._shapes.symbols else size
        if (found := idle_among(known := self._results[stream_key(stream), size, like.dtype])) is None:
            known.append(found := tvm.runtime.empty([size], like.dtype, DEVICE))
        return found._create_view(like.shape)
