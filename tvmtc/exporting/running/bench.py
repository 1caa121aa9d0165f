"""Time a bound model: whole, as one CUDA graph, and kernel by kernel."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tvmtc.compat.core import tvm, tvm_ffi
from tvmtc.toolchain import driver
from tvmtc.tuning.measure import device, timing

_WARM_UP, _KERNEL_ROUNDS = 20, 2


@dataclass(frozen=True)
class Timing:
    latency_us: dict[str, float]  # of one replay, between events: min, p50, p90, p99 and max
    samples_per_second: float  # at the mean latency
    kernel_us: list[float]  # for each of the manifest's launches: repeated alone, so with its data in L2
    runs: int


def bench(graph: Callable[[int], object], kernels: Sequence[Callable[[], object]], batch: int, runs: int) -> Timing:
    """`graph` queues the whole model on a stream."""
    stream = device.stream()
    driver.call("cuCtxSynchronize")
    kernel_us = [_alone(kernel) for kernel in kernels]
    replay = functools.partial(graph, stream)
    times = np.array(timing._between_events([replay] * (_WARM_UP + runs))[_WARM_UP:])  # and the outputs are right again
    marks = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
    latency = {name: float(np.percentile(times, share)) for name, share in marks.items()}
    return Timing(latency, 1e6 * batch / float(times.mean()), kernel_us, runs)


def _alone(kernel: Callable[[], object]) -> float:
    def call() -> None:
        with tvm_ffi.use_raw_stream(tvm.cuda(0), device.stream()):
            kernel()

    return timing.time_us([timing.capture(call)], _KERNEL_ROUNDS)[0]
