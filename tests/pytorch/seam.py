"""Stands in for torch.cuda on the emulator: CPU tensors are carried to emulated memory for each launch, and back."""

import ctypes
import math

import torch
from cuda.bindings.driver import CUstreamCaptureMode
from torch._inductor import config

from tests import forks
from tvmtc import worker
from tvmtc.compat.core import tvm
from tvmtc.pytorch import cuda
from tvmtc.pytorch.calls import lies_last
from tvmtc.pytorch.kernel import Kernel
from tvmtc.pytorch.regions import runner
from tvmtc.toolchain import driver
from tvmtc.tuning.measure import device

captured = None  # during a capture, every tensor that it has met, with its twin
pooled = []


def install():
    torch.cuda.is_available = lambda: False  # a build for CUDA would take the emulator for a GPU
    torch.Tensor.is_pinned = lambda tensor: False  # nor should it ask its driver
    cuda.obstacle = lambda place: ""
    cuda.capturing = lambda: captured is not None
    cuda.shortcuts = lambda: (empty, lambda ordinal: device.stream())
    Kernel._launch, runner.Runner._queue = launch, queue
    runner.BRANCHES = 0  # the emulator captures one stream
    config.cpp.simdlen, config.cpp.vec_isa_ok = 1, True  # Inductor's vector code takes g++ seconds for each kernel
    worker.Popen = forks.start


def empty(*arguments):
    """A capture keeps what was allocated in it."""
    tensor = torch._C._dynamo.guards._empty_strided_cpu(*arguments)
    if captured is not None:
        pooled.append(tensor)
    return tensor


def _upload(pairs):
    for host, twin in pairs:
        driver.call("cuMemcpyHtoD", twin.data_ptr(), host.data_ptr(), host.nbytes)


def _download(pairs):
    for host, twin in pairs:
        driver.call("cuMemcpyDtoH", host.data_ptr(), twin.data_ptr(), host.nbytes)


def launch(kernel, tensors, *rest, real=Kernel._launch):
    pairs = {} if captured is None else captured
    driver.enter_context()
    for host in tensors:
        assert host.is_contiguous() or lies_last(host)
        assert host.data_ptr() % 16 == 0
        if host.data_ptr() not in pairs:
            pairs[host.data_ptr()] = host, tvm.runtime.empty((host.nbytes,), "uint8", tvm.cuda(0))
    if captured is None:
        _upload(pairs.values())
    real(kernel, [pairs[host.data_ptr()][1] for host in tensors], *rest)
    if captured is None:
        _download(pairs.values())


def queue(region, addresses, packing, real=runner.Runner._queue):
    region._graphs = dict.fromkeys(region._graphs)  # the emulator runs each graph once
    flat, sizes = region._flat, [math.prod(x.shape) * x.dtype.itemsize for x in (*region._inputs, *region.outputs)]
    sizes += [len(flat.constants), flat.packed_bytes, flat.scratch_bytes]
    memory = ((ctypes.c_char * (size or 1)).from_address(at) for at, size in zip(addresses, sizes, strict=True))
    tensors = [torch.frombuffer(each, dtype=torch.uint8) for each in memory]
    launch(region, tensors, real=lambda _, twins: real(region, [x.data_ptr() for x in twins], packing))


def capture(call):
    """Its result, which a replay fills, and the replay. Only our own launches are recorded."""
    global captured
    captured = pairs = {}
    relaxed = CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED  # like PyTorch's allocator, twins take memory
    driver.call("cuStreamBeginCapture", device.stream(), relaxed)
    try:
        result = call()
    finally:
        captured = None
        graph = driver.call("cuStreamEndCapture", device.stream())

    def replay():
        _upload(pairs.values())
        runnable = driver.call("cuGraphInstantiate", graph, 0)  # the emulator runs each once
        driver.call("cuGraphLaunch", runnable, device.stream())
        _download(pairs.values())

    return result, replay
