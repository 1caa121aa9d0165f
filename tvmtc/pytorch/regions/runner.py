"""A region's library, run on PyTorch's tensors, stream and allocator."""

import functools
import tempfile
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from cuda.bindings.driver import CUevent_flags, CUstream_flags

from tvmtc import paths
from tvmtc.compat.core import tvm_ffi
from tvmtc.exporting.building.flat import Argument, Call, Flat
from tvmtc.pytorch import cuda
from tvmtc.pytorch.regions.finding import Spec
from tvmtc.pytorch.views import View, swap_stream
from tvmtc.toolchain import driver
from tvmtc.toolchain.streams import Graph

Launch = tuple[Any, list[Any]]  # a function and its arguments
BRANCHES = 8  # of a CUDA graph, that pack weights side by side
_REMEMBERED = 32  # sets of addresses


class _Frozen(NamedTuple):
    addresses: list[int]  # of the weights
    packed: torch.Tensor
    unsure: list[int]  # the inputs that may need a dense copy
    memory: object  # so that no others get those addresses


class Runner:
    """A function of the region's inputs. It only queues work, and keeps no memory from one call to the next.

    PyTorch's allocator gives a loop the same few addresses. For each set that comes again, all kernels are one graph.
    """

    def __init__(self, flat: Flat, inputs: Sequence[Spec], outputs: Sequence[Spec], device: torch.device) -> None:
        self.outputs, self.device, self._inputs, self._flat = outputs, device, inputs, flat
        self._place, self._ordinal = str(device), cuda.ordinal(str(device))
        self._empty, self._stream = cuda.shortcuts()
        self._constants = torch.from_numpy(np.frombuffer(flat.constants or b"\0", np.uint8).copy()).to(device)
        with tempfile.TemporaryDirectory(dir=paths.cache("pytorch")) as folder:  # the loader goes by a file's name
            Path(folder, "region.so").write_bytes(flat.library)
            self._library = tvm_ffi.load_module(f"{folder}/region.so")
        self._views: dict[Argument, View] = {}
        self._packing = [list(map(self._bound, stage)) for stage in flat.packing]
        self._launches = list(map(self._bound, flat.calls))
        self._weights = [at for at, spec in enumerate(inputs) if spec.weight]
        self._frozen: _Frozen | None = None
        self._graphs: dict[tuple[int, ...], Graph | None] = {}  # the latest last
        self._launching = threading.Lock()  # calls share the views

    def _bound(self, call: Call) -> Launch:
        for x in call.arguments:
            self._views.setdefault(x, View(x.shape, x.dtype, self._ordinal))
        return self._library[call.function], [self._views[x].handle for x in call.arguments]

    def freeze(self, inputs: Sequence[torch.Tensor]) -> None:
        """Pack these weights now, for every call that has them. Others are still packed in each call."""
        with cuda.current(self._place):
            packed, addresses = self._bytes(self._flat.packed_bytes), list(map(torch.Tensor.data_ptr, inputs))
            self._run(inputs, addresses.copy(), range(len(inputs)), packed, packing=True)
        unsure = [at for at, x in enumerate(inputs) if not (self._inputs[at].weight and self._fits(at, x, addresses))]
        memory = [inputs[at].untyped_storage() for at in self._weights]
        self._frozen = _Frozen([addresses[at] for at in self._weights], packed, unsure, memory)

    def thaw(self) -> None:
        """Let go of those weights."""
        self._frozen = None

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        """A small network waits for Python, which therefore asks each of its hundreds of weights one thing only."""
        addresses, frozen = list(map(torch.Tensor.data_ptr, inputs)), self._frozen
        with cuda.current(self._place):
            if frozen and frozen.addresses == [addresses[at] for at in self._weights]:
                return self._run(inputs, addresses, frozen.unsure, frozen.packed, packing=False)
            return self._run(inputs, addresses, range(len(inputs)), self._bytes(self._flat.packed_bytes), packing=True)

    def _bytes(self, count: int) -> torch.Tensor:
        return self._empty((count or 1,), (1,), torch.uint8)

    def _fits(self, at: int, x: torch.Tensor, addresses: Sequence[int]) -> bool:
        return x.stride() == self._inputs[at].strides and not addresses[at] % 16

    def _run(
        self, inputs: Sequence[Any], addresses: list[int], unsure: Iterable[int], packed: torch.Tensor, packing: bool
    ) -> list[torch.Tensor]:
        outputs = [self._empty(y.shape, y.strides, y.dtype) for y in self.outputs]
        loose = (at for at in unsure if not self._fits(at, inputs[at], addresses))
        copies = {at: self._inputs[at].empty(self.device).copy_(inputs[at].detach()) for at in loose}
        for at, copy in copies.items():
            addresses[at] = copy.data_ptr()
        blocks = [*outputs, self._constants, packed, self._bytes(self._flat.scratch_bytes)]
        self._queue(addresses + [x.data_ptr() for x in blocks], packing)
        return outputs

    def _queue(self, addresses: Sequence[int], packing: bool) -> None:
        stream = self._stream(self._ordinal)
        driver.enter_context(self._ordinal)
        with self._launching:
            if cuda.capturing():
                return self._launch(addresses, packing, stream, BRANCHES)
            known = (key := (packing, *addresses)) in self._graphs
            graph = self._graphs.pop(key, None)
            if known and not graph:
                own, _ = _side_stream(self._ordinal, threading.get_ident(), -1)
                graph = Graph(own, lambda: self._launch(addresses, packing, own, BRANCHES))
            self._graphs[key] = graph
            if len(self._graphs) > _REMEMBERED:
                del self._graphs[next(iter(self._graphs))]
            return graph(stream) if graph else self._launch(addresses, packing, stream, 0)

    def _launch(self, addresses: Sequence[int], packing: bool, stream: int, branches: int) -> None:
        for x, view in self._views.items():
            view.data = addresses[x.block] + x.offset
        for stage in self._packing * packing:
            if branches and len(stage) > 1:
                self._side_by_side(stage, stream, min(branches, len(stage)))
            else:
                self._in_turn(stage, stream)
        self._in_turn(self._launches, stream)

    def _in_turn(self, launches: Sequence[Launch], stream: int) -> None:
        before = swap_stream(self._ordinal, stream)
        try:
            for function, views in launches:
                function(*views)
        finally:
            swap_stream(self._ordinal, before)

    def _side_by_side(self, launches: Sequence[Launch], stream: int, count: int) -> None:
        """Within a capture, which the other streams join."""
        sides = [_side_stream(self._ordinal, threading.get_ident(), number) for number in range(count)]
        for number, (side, event) in enumerate(sides):
            driver.call("cuEventRecord", event, stream)
            driver.call("cuStreamWaitEvent", side, event, 0)
            self._in_turn(launches[number::count], side)
        for side, event in sides:
            driver.call("cuEventRecord", event, side)
            driver.call("cuStreamWaitEvent", stream, event, 0)


@functools.cache
def _side_stream(ordinal: int, thread: int, number: int) -> tuple[int, Any]:
    """With an event. It is only ever captured, and each thread has one capture at a time."""
    stream = driver.call("cuStreamCreate", CUstream_flags.CU_STREAM_NON_BLOCKING.value)
    return int(stream), driver.call("cuEventCreate", CUevent_flags.CU_EVENT_DISABLE_TIMING.value)
