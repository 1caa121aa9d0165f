"""Hold a library for a range of shapes under load, and time it beside static exports. See docs/benchmarks.md."""

import functools
import math
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
import psutil
from side_by_side import Group, failures, processes

import tvmtc
from tvmtc.exporting import reference
from tvmtc.exporting.shapes import Fit, Shapes, spelt
from tvmtc.graph.bands import value_at
from tvmtc.precision.agreement import FLOAT_TOLERANCE, Measure
from tvmtc.workload.op import by

FORMAT, PLACE, _ROUNDS = 1, "cuda", 9
RANGES = {
    "resnet50": "1..8,3,256..1024,256..1024",
    "yolo11s": "1..8,3,256..1024,256..1024",
    "vae_decoder": "1..2,4,32..128,32..128",
}
COLUMNS = ["name", "card", "shape", "range_us", "static_us", "context_us", "error", "static_error", "first_call_us"]
COLUMNS += ["first_call_most_us", "shapes", "threads", "requests", "requests_per_s", "samples_per_s"]
COLUMNS += ["p50_us", "p99_us", "different", "gpu_growth_bytes", "host_growth_bytes", "format"]
_HOST_SLACK_BYTES = 32 << 20  # Python's and the driver's own pools move by a little
Reference = Callable[[np.ndarray], tuple[np.ndarray, float]]  # the right output, and the error that is allowed


@click.command()
@click.argument("networks", nargs=-1, metavar="[NAME | FILE.onnx=RANGE]...")
@click.option("--sweep", type=click.IntRange(0), default=3, show_default=True, help="Shapes to time, of each network.")
@click.option("--shapes", type=click.IntRange(1), default=96, show_default=True, help="Those of the load, at most.")
@click.option("--threads", type=click.IntRange(1), default=8, show_default=True)
@click.option("--requests", type=click.IntRange(1), default=100_000, show_default=True)
@click.option("--out", type=click.Path(path_type=Path), default="tvmtc-runs/serving", show_default=True)
def main(networks: tuple[str, ...], sweep: int, shapes: int, threads: int, requests: int, out: Path) -> None:
    """Print the table as CSV. OUT gets it as serving.csv, row by row. It fails if a result is wrong or memory grows.

    A NAME is resnet50, yolo11s or vae_decoder, by default all. A file has one input of floats, and one output.
    The first network takes the load, which is timed on the host from a call until its output is there. So is a shape's
    first call. The sweep is timed on the GPU: the range's graph, a static export's, and a context's whole call.
    """
    out.mkdir(parents=True, exist_ok=True)
    names = networks or tuple(RANGES)
    with processes(len(names)) as (pool, _, group):
        bench = _Bench(out, sweep, group)
        loads = [_Load(shapes, threads, requests), *[None] * (len(names) - 1)]
        failed = failures({pool.submit(bench.run, name, load): name for name, load in zip(names, loads, strict=True)})
        click.echo((table := bench.table()).to_csv(index=False), nl=False)
    for name, rows in table.dropna(subset="range_us").groupby("name"):
        ratio = np.exp(np.log((rows.range_us / rows.static_us).astype(float)).mean())
        click.echo(f"{name}'s range takes {ratio:.3f} times as long, in the geometric mean.", err=True)
    raise SystemExit(bool(failed))


@dataclass(frozen=True)
class _Load:
    shapes: int
    threads: int
    requests: int

    def run(self, model: Any) -> dict[str, Any]:
        """A shape with n times the pixels comes 1/n as often. Each has noise of its own."""
        from tvmtc.compat.machine import view
        from tvmtc.toolchain import driver

        def ask(caller: tuple[Any, int], shape: int) -> tuple[float, bytes]:
            (context, stream), began = caller, time.perf_counter()
            (y,) = context(inputs[shape], stream=stream).values()
            result = y.numpy()
            return time.perf_counter() - began, result.tobytes()

        def serve(thread: int) -> None:
            for at in range(thread, self.requests, self.threads):
                seconds[at], got = ask(callers[thread], order[at])
                equal[at] = got == alone[order[at]]

        rng = np.random.default_rng(0)
        drawn = (_between(model.shapes, rng.random(len(model.shapes.symbols))) for _ in range(self.shapes))
        fits = list({tuple(fit.values.values()): fit for fit in drawn}.values())
        noise = _on_gpu(_noise([max(x.elements for x in fits) + 64 * len(fits)], model.manifest.inputs[0].dtype))
        inputs = [view(noise, 64 * at, x.inputs[0].shape, x.inputs[0].dtype) for at, x in enumerate(fits)]
        shares = 1 / np.array([x.elements for x in fits])
        order = rng.choice(len(fits), self.requests, p=shares / shares.sum()).tolist()
        callers = [(model.context(), driver.open_stream()) for _ in range(self.threads)]
        firsts, alone = zip(*(ask(callers[0], shape) for shape in range(len(fits))), strict=True)
        seconds, equal = np.full(self.requests, np.nan), np.full(self.requests, False)
        with ThreadPoolExecutor(self.threads) as pool:
            list(pool.map(lambda caller: [ask(caller, shape)[0] for shape in range(len(fits))], callers))
            free, resident, start = driver.free_memory(), psutil.Process().memory_info().rss, time.perf_counter()
            list(pool.map(serve, range(self.threads)))
            elapsed = time.perf_counter() - start
            growth = {"gpu": free - driver.free_memory(), "host": psutil.Process().memory_info().rss - resident}
        return {
            **{"shape": spelt(model.shapes.inputs[0].shape), "shapes": len(fits)},
            **{"first_call_us": _micros(np.median(firsts)), "first_call_most_us": _micros(max(firsts))},
            **{"threads": self.threads, "requests": self.requests, "requests_per_s": round(self.requests / elapsed, 1)},
            "samples_per_s": round(sum(fits[at].inputs[0].shape[0] for at in order) / elapsed, 1),
            **{f"p{share}_us": _micros(np.percentile(seconds, share)) for share in (50, 99)},
            "different": int((~equal).sum()),
            **{f"{where}_growth_bytes": grown for where, grown in growth.items()},
        }


@dataclass(frozen=True)
class _Bench:
    out: Path
    sweep: int
    group: Group

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(list(self.group.results.values()), columns=COLUMNS, dtype=object)

    def run(self, text: str, load: _Load | None) -> None:
        """The static exports compile, at a low priority, while the load runs."""
        with ThreadPoolExecutor(self.sweep or 1) as exports:
            with self.group.together():  # the GPU's memory then changes only in a process's turn
                file, sizes, want = self._network(text)
                model = tvmtc.load(self._export(file, sizes, self.group.jobs))
                rng, count = np.random.default_rng(1), len(model.shapes.symbols)
                fits = [_between(model.shapes, (at + rng.random(count)) / self.sweep) for at in range(self.sweep)]
                jobs = max(1, self.group.jobs // (self.sweep or 1))
                statics = {exports.submit(self._export, file, by(x.inputs[0].shape), jobs): x for x in fits}
            with self.group.alone():
                row = self._keep(file.stem, load.run(model)) if load else {}
            for static in as_completed(statics):
                with self.group.alone():
                    self._keep(file.stem, _beside(model, tvmtc.load(static.result()), statics[static], want))
        if row and (row["different"] or row["gpu_growth_bytes"] > 0 or row["host_growth_bytes"] > _HOST_SLACK_BYTES):
            raise RuntimeError("under load, a result differed or memory grew")

    def _export(self, file: Path, sizes: str, jobs: int) -> Path:
        library = self.out / f"{file.stem}-{'range' if '..' in sizes else sizes}.so"
        words = ["export", file, "-o", library, f"--input-shape={sizes}", f"--jobs={jobs}", "--tolerance=inf"]
        subprocess.run([sys.executable, "-m", "tvmtc", *map(str, words)], stdout=sys.stderr, check=True)
        return library

    def _keep(self, name: str, row: dict[str, Any]) -> dict[str, Any]:
        from tvmtc.toolchain import driver

        click.echo(f"{time.strftime('%X')} {name}: {row}", err=True)
        about = {"name": name, "card": driver.local_gpu().name, "format": FORMAT}
        self.group.results[f"{name} {row['shape']}"] = row | about
        self.table().to_csv(self.out / "serving.csv", index=False)
        return row

    def _network(self, text: str) -> tuple[Path, str, Reference]:
        """Its file, its range, and what gives the right output: PyTorch in fp32, or for a file ONNX Runtime."""
        name, _, sizes = text.partition("=")
        if sizes:
            return Path(name), sizes, functools.partial(_in_its_runtime, Path(name))
        import networks
        import torch

        torch.set_num_threads(self.group.jobs)
        torch.backends.cudnn.allow_tf32 = False
        make, (_, channels, *_) = networks.ZOO[name]
        side = 8 if name == "vae_decoder" else 64  # tracing runs it
        module, x = networks.build((make, (2, channels, 2 * side, side)))
        for part in (each for each in module.modules() if hasattr(each, "dynamic")):
            part.dynamic = True  # YOLO's head then makes its anchors anew for each shape
        axes, file = {"x": {0: "n", 2: "h", 3: "w"}}, self.out / f"{name}.onnx"
        torch.onnx.export(module, (x,), str(file), dynamo=False, opset_version=18, input_names=["x"], dynamic_axes=axes)
        return file, RANGES[name], functools.partial(_in_pytorch, module)


def _in_pytorch(module: Any, array: np.ndarray) -> tuple[np.ndarray, float]:
    """The exports widen no layer. On large images, fp16 itself takes YOLO's scores past the usual tolerance."""
    import torch

    module, x = module.to(PLACE), torch.from_numpy(array).to(PLACE)
    right = module(x).cpu().numpy()
    with torch.autocast(PLACE, torch.float16):
        narrow = module(x).float().cpu().numpy()
    theirs = Measure()(narrow, right)
    return right, max(FLOAT_TOLERANCE, 2 * theirs if math.isfinite(theirs) else 0)


def _in_its_runtime(file: Path, x: np.ndarray) -> tuple[np.ndarray, float]:
    import onnx

    (y,) = reference.run(file, {onnx.load(file, load_external_data=False).graph.input[0].name: x}).values()
    return y, FLOAT_TOLERANCE


def _between(shapes: Shapes, ways: Sequence[float] | np.ndarray) -> Fit:
    """With each symbol so far from its least to its most, on a logarithmic scale."""
    pairs = zip(shapes.symbols, ways, strict=True)
    return shapes.at({x.name: value_at(x, way) for x, way in pairs})


def _noise(shape: Sequence[int], dtype: str) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)


def _on_gpu(x: np.ndarray) -> Any:
    from tvmtc.compat.core import tvm

    return tvm.runtime.tensor(x, tvm.cuda(0))


def _micros(seconds: Any) -> float:
    return round(1e6 * float(seconds), 1)


def _beside(model: Any, static: Any, fit: Fit, want: Reference) -> dict[str, Any]:
    """A library whose output is wrong gets no time."""
    from tvmtc.tuning.measure import device, timing

    x, stream = _on_gpu(array := _noise(fit.inputs[0].shape, fit.inputs[0].dtype)), device.stream()
    calls = {name: functools.partial(each.bind(x), stream) for name, each in (("range", model), ("static", static))}
    calls["context"], began = functools.partial(model.context(), x, stream=stream), time.perf_counter()
    (y,) = calls["context"]().values()
    y.written.wait()
    first, (right, allowed) = time.perf_counter() - began, want(array)
    errors = {name: Measure()(y.numpy(), right) for name, call in calls.items() for y in call().values()}
    if not all(error <= allowed for error in errors.values()):
        raise RuntimeError(f"at {by(array.shape)}, the errors are {errors}")
    times = timing.time_us(
        [timing.Graph(call, 1, math.inf, call, lambda body: body) for call in calls.values()], _ROUNDS
    )
    return {
        **{"shape": by(array.shape), "first_call_us": _micros(first)},
        **{f"{name}_us": round(each, 1) for name, each in zip(calls, times, strict=True)},
        **{"error": float(f"{errors['range']:.2g}"), "static_error": float(f"{errors['static']:.2g}")},
    }


if __name__ == "__main__":
    main()
