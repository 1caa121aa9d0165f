"""Hold one library under load from many threads, and time its batches beside static exports. See docs/serving.md."""

import functools
import math
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
import psutil

import tvmtc
from tvmtc.compat.core import tvm
from tvmtc.compat.machine import DEVICE
from tvmtc.exporting import feeds
from tvmtc.exporting.running import buckets
from tvmtc.precision.agreement import FLOAT_TOLERANCE, QUANTIZED_TOLERANCE, Measure
from tvmtc.toolchain import driver
from tvmtc.tuning.measure import device, timing

FORMAT, _ROUNDS = 1, 15
_HOST_SLACK_BYTES = 32 << 20  # Python's and the driver's own pools move by a little
Requests = dict[int, list[Any]]  # by batch, each input on the GPU


@click.command()
@click.argument("source", metavar="MODEL | RUN", type=click.Path(exists=True, path_type=Path))
@click.option("--most", type=click.IntRange(2), default=32, show_default=True, help="The largest batch.")
@click.option("--sweep", type=click.IntRange(1), multiple=True, help="A batch to time.  [default: 1, 5, 8, 20, 32]")
@click.option("--threads", type=click.IntRange(1), default=8, show_default=True)
@click.option("--requests", "count", type=click.IntRange(1), default=100_000, show_default=True)
@click.option("--out", type=click.Path(path_type=Path), default="tvmtc-runs/serving", show_default=True)
def main(source: Path, most: int, sweep: tuple[int, ...], threads: int, count: int, out: Path) -> None:
    """Print the table as CSV. OUT gets it as serving.csv. It fails if a result differs or memory grows.

    The first row is the load, timed on the host from a call until its outputs are there. The others are the sweep,
    timed on the GPU: a context's call with its copies, beside the graph of an export for that batch alone.
    """
    tvmtc.export(source, out / "range.so", batch=f"1..{most}", tolerance=math.inf)
    model, rows = tvmtc.load(out / "range.so"), []
    driver.enter_context()
    requests = _requests(model, most)

    def keep(row: dict[str, Any]) -> None:
        rows.append({"name": model.manifest.model, "card": driver.local_gpu().name, **row})
        pd.DataFrame(rows, dtype=object).assign(format=FORMAT).to_csv(out / "serving.csv", index=False)

    keep(load := _load(model, requests, threads, count))
    for batch in (x for x in sweep or (1, 5, 8, 20, 32) if x <= most):
        tvmtc.export(source, static := out / f"batch{batch}.so", batch=batch, tolerance=math.inf)
        keep({"batch": batch, **_beside(model, tvmtc.load(static), requests[batch])})
    click.echo((out / "serving.csv").read_text(), nl=False)
    if ratios := [row["range_us"] / row["static_us"] for row in rows[1:]]:
        click.echo(
            f"The range takes {np.exp(np.log(ratios).mean()):.3f} times as long, in the geometric mean.", err=True
        )
    if load["different"] or load["gpu_growth_bytes"] > 0 or load["host_growth_bytes"] > _HOST_SLACK_BYTES:
        raise click.ClickException("under load, a result differed or memory grew")


def _requests(model: Any, most: int) -> Requests:
    """Each batch starts at another sample, so that no result passes for another's."""
    noise = feeds.noise(model.manifest.inputs)
    return {
        batch: [
            tvm.runtime.tensor(noise[x.name][-x.shape[0] :] if x.shape else noise[x.name], DEVICE)
            for x in buckets.inputs_of(model.manifest, batch)
        ]
        for batch in range(1, most + 1)
    }


def _load(model: Any, requests: Requests, threads: int, count: int) -> dict[str, Any]:
    """A batch of n comes 1/n as often as a batch of 1."""

    def ask(caller: tuple[Any, int], batch: int) -> list[bytes]:
        context, stream = caller
        return [y.numpy().tobytes() for y in context(*requests[batch], stream=stream).values()]

    def serve(thread: int) -> None:
        for at in range(thread, count, threads):
            began = time.perf_counter()
            got = ask(callers[thread], batches[at])
            seconds[at], equal[at] = time.perf_counter() - began, got == alone[batches[at]]

    callers, shares = [(model.context(), driver.open_stream()) for _ in range(threads)], 1 / np.array(list(requests))
    batches = np.random.default_rng(0).choice(list(requests), count, p=shares / shares.sum()).tolist()
    alone = {batch: ask(callers[0], batch) for batch in requests}
    seconds, equal = np.full(count, np.nan), np.full(count, False)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda caller: [ask(caller, batch) for batch in requests], callers))
        free, resident, start = driver.free_memory(), psutil.Process().memory_info().rss, time.perf_counter()
        list(pool.map(serve, range(threads)))
        elapsed = time.perf_counter() - start
        growth = {"gpu": free - driver.free_memory(), "host": psutil.Process().memory_info().rss - resident}
    return {
        "batch": f"1..{max(requests)}",
        "threads": threads,
        "requests": count,
        "requests_per_s": round(count / elapsed, 1),
        "samples_per_s": round(sum(batches) / elapsed, 1),
        **{f"p{share}_us": round(1e6 * float(np.percentile(seconds, share)), 1) for share in (50, 99)},
        "different": int((~equal).sum()),
        **{f"{where}_growth_bytes": grown for where, grown in growth.items()},
    }


def _beside(model: Any, static: Any, inputs: list[Any]) -> dict[str, float]:
    ranged = functools.partial(model.context(), *inputs, stream=device.stream())
    fixed = functools.partial(static.bind(*inputs), device.stream())
    error = max(Measure()(a.numpy(), b.numpy()) for a, b in zip(ranged().values(), fixed().values(), strict=True))
    if not error <= (QUANTIZED_TOLERANCE if model.manifest.quantized else FLOAT_TOLERANCE):
        raise click.ClickException(f"the range differs from a static export by {error:.2g}")
    times = timing.time_us([timing.Graph(call, 1, 0.0, call, lambda body: body) for call in (ranged, fixed)], _ROUNDS)
    return {"range_us": round(times[0], 1), "static_us": round(times[1], 1), "error": float(f"{error:.2g}")}


if __name__ == "__main__":
    main()
