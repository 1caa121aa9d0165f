"""Check and time the kernels that are predicted for training passes, beside cuDNN, with no search.

Its rows are those of bench.py, and a column `norm` may list the knobs of a batch norm's sums. cuDNN has the row's own
layout. It prints a CSV. See docs/benchmarks.md.
"""

import contextlib
import csv
import functools
import importlib.metadata
import math
import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
from bench_rows import Row, conv_of, read_rows

from tvmtc.kernels.candidate import TVMTC, Candidate
from tvmtc.kernels.norm_sums import ADDED, MASKED, NORM, SUMS, NormSums
from tvmtc.record.log import Log
from tvmtc.record.measurement import CRASHED, VALID, Measurement
from tvmtc.record.trial import Setting, Trial
from tvmtc.toolchain import driver
from tvmtc.tuning.assignment import assign
from tvmtc.tuning.builder.pool import Builders
from tvmtc.tuning.builder.types import Program
from tvmtc.tuning.measure import device, timing
from tvmtc.tuning.measure.problem import Problem
from tvmtc.tuning.measure.program import Loaded
from tvmtc.tuning.measure.reference import Reference
from tvmtc.tuning.measure.turns import Turns
from tvmtc.tuning.search.prior import Prior
from tvmtc.worker import Worker, WorkerError
from tvmtc.workload.arrays import random_array
from tvmtc.workload.conv import Conv
from tvmtc.workload.layer import Layer

_POOL = 262_147  # a prime count of random values, which a large tensor repeats
_COLUMNS = (
    "name",
    "count",
    "batch",
    "pass",
    "norm",
    "cudnn_us",
    "ours_us",
    "speedup",
    "predicted_us",
    "kernel",
    "note",
)


class _Problem(Problem):
    """Its tensors are filled on the GPU, as the host would take longer over them than all the timing does."""

    def __init__(self, conv: Conv, norm: NormSums | None) -> None:
        rng, (*inputs, (output, shape)) = np.random.default_rng(0), conv.tensors.items()
        scales = (1.0, conv.terms**-0.5)
        self.op, self.packed = conv, {}
        self.arrays = {"w": random_array(conv.w_shape, conv.dtype, rng, scales[1])} if output != "dw" else {}
        self.buffers = {
            name: _repeating(self.arrays.get(name, random_array((_POOL,), conv.dtype, rng, scale)), size)
            for (name, size), scale in zip(inputs, scales, strict=True)
        }
        if norm:  # an addend of zeros and a positive mask leave the result as it is
            pool = np.abs(random_array((_POOL,), "float32", rng)) + 1
            for name, size in {**norm.inputs, SUMS: norm.shape}.items():
                self.buffers[name] = _repeating((pool * (name != "addend")).astype(norm.types[name]), size)
        self.buffers[output] = device.Buffer(shape, conv.types[output])
        self._reference = Reference(conv, self.arrays, self.buffers)

    def error(self) -> float:
        return self._reference.error(self.buffers[self.op.output].address, 1.0)


def _repeating(pool: np.ndarray, shape: tuple[int, ...]) -> device.Buffer:
    source, buffer = device.Buffer.holding(pool), device.Buffer(shape, str(pool.dtype))
    done = min(source.bytes, buffer.bytes)
    driver.call("cuMemcpyDtoDAsync", buffer.address, source.address, done, device.stream())
    while size := min(done, buffer.bytes - done):
        driver.call("cuMemcpyDtoDAsync", buffer.address + done, buffer.address, size, device.stream())
        done += size
    device.synchronize()
    return buffer


def measure(programs: Sequence[Program]) -> list[Measurement]:
    """In the worker, as is the next."""
    conv = programs[0].variant.outer
    assert isinstance(conv, Conv)
    problem, results = _Problem(conv, programs[0].kernel.norm), []
    for program in (Loaded(each, problem) for each in programs):
        if (result := program.check(program)).outcome == VALID:
            result = replace(result, time_us=timing.time_us([timing.capture(program)], 2)[0])
        results.append(result)
    return results


def time_cudnn(conv: Conv) -> float:
    """In benchmark mode, and in the layer's own layout."""
    import torch

    from tvmtc.tuning.measure import cudnn, torch_graph

    cudnn.prepare()
    torch.cuda.empty_cache()  # of the last row's graph

    def tensor(*shape: int) -> torch.Tensor:
        order = range(len(shape)) if conv.channels_first else (0, *range(2, len(shape)), 1)
        return torch.empty_permuted(shape, list(order), dtype=getattr(torch, conv.dtype), device="cuda").normal_()

    x, dy = tensor(conv.batch, conv.in_channels, *conv.image), tensor(conv.batch, conv.out_channels, *conv.out_image)
    w = tensor(conv.out_channels, conv.group_in, *conv.window)
    geometry = (conv.stride, [pad for pad, _ in conv.padding], conv.dilation, False, [0] * conv.rank, conv.groups)
    call = functools.partial(torch.convolution, x, w, None, *geometry)
    if conv.direction != "fwd":
        wanted = [conv.direction == "dgrad", conv.direction == "wgrad", False]
        call = functools.partial(torch.ops.aten.convolution_backward, dy, x, w, None, *geometry, wanted)
    call()
    device.synchronize()
    return timing.time_us([timing.capture(call, torch_graph.record)], 2)[0]


def candidates(row: Row, builders: Builders, count: int) -> dict[Candidate, float]:
    """With their predicted times: the favourite, and then likely ones that differ from those before."""
    conv, gpu = conv_of(row), builders.gpu
    asked = {knob: 1 for knob in (NORM, ADDED, MASKED) if knob in row.get("norm", "").split()}
    variants = assign(Layer(name="", workload=conv), gpu, TVMTC, dtype=conv.dtype, pad=None, connected=False).variants
    times = dict(pair for x in variants for pair in builders.favourites(x, Prior(gpu.sm), 40 * count, asked).result())
    knobs = {x: {x.variant, x.template, *x.schedule.items()} for x in times}
    scores, chosen = {x: math.log(time_us) for x, time_us in times.items()}, dict[Candidate, float]()
    while scores and len(chosen) < count:
        del scores[best := min(scores, key=scores.__getitem__)]
        chosen[best] = times[best]
        scores = {x: score + 0.25 / 2 ** len(knobs[x] - knobs[best] or [0]) for x, score in scores.items()}
    return chosen


@click.command()
@click.argument("workloads", type=click.Path(path_type=Path), default=Path(__file__).with_name("training.csv"))
@click.option("--settings", default=1, help="Kernels for each row that has no column of this name.")
@click.option("--seconds", default=math.inf, help="Start no row after so long.")
@click.option("--log", type=click.Path(path_type=Path), help="A folder that gets the trials.")
def main(workloads: Path, settings: int, seconds: float, log: Path | None) -> None:
    gpu, rows, start = driver.local_gpu(), read_rows(workloads), time.monotonic()
    where = Setting(gpu.name, driver.version(), importlib.metadata.version("apache-tvm"))
    table, threads = csv.writer(sys.stdout, lineterminator="\n"), ThreadPoolExecutor(32)
    table.writerow(_COLUMNS)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])

    def build(row: Row) -> dict[Candidate, tuple[float, Future[Program]]]:
        chosen = candidates(row, builders, int(row.get("settings") or settings))
        return {candidate: (time_us, builders.program(candidate)) for candidate, time_us in chosen.items()}

    with Builders(gpu) as builders, contextlib.closing(Worker(Path(__file__).stem)) as worker:
        builders.warm_up()
        for row, building in [(row, threads.submit(build, row)) for row in rows]:
            if time.monotonic() - start > seconds:
                break
            conv, built, cudnn = conv_of(row), building.result(), math.nan
            wait(futures := [future for _, future in built.values()])
            with Turns(None).take():
                try:
                    cudnn = math.nan if row.get("norm") else worker.call("time_cudnn", conv, timeout=60)
                except WorkerError as error:
                    click.echo(f"cuDNN on {conv}: {error}", err=True)
                results = _results(worker, dict(zip(built, futures, strict=True)))
            for candidate, result in results.items():
                ours, knobs = result.time_us or math.nan, (f"{k}={v}" for k, v in candidate.schedule.items() if v)
                times = (
                    f"{x:.2f}" if math.isfinite(x) else "" for x in (cudnn, ours, cudnn / ours, built[candidate][0])
                )
                kernel = " ".join([*["transposed"] * candidate.variant.transposed, candidate.template, *knobs])
                table.writerow([*(row.get(column, "") for column in _COLUMNS[:5]), *times, kernel, result.detail])
                if log and not row.get("norm"):
                    Log(log).append(Trial(candidate, result, where))
            sys.stdout.flush()
        threads.shutdown(wait=False, cancel_futures=True)


def _results(worker: Worker, building: dict[Candidate, Future[Program]]) -> dict[Candidate, Measurement]:
    results = {x: Measurement(CRASHED, detail=str(future.exception() or "")) for x, future in building.items()}
    programs = {x: future.result() for x, future in building.items() if not future.exception()}
    try:
        results |= zip(
            programs, worker.call("measure", [*programs.values()], timeout=10) if programs else (), strict=True
        )
    except WorkerError as error:
        worker.stop()
        results |= dict.fromkeys(programs, Measurement(CRASHED, detail=f"one of the row's kernels failed: {error}"))
    return results


if __name__ == "__main__":
    main()
