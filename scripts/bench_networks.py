"""Time whole networks in fp16, exported by tvmtc, beside PyTorch in the same run. See docs/benchmarks.md."""

import copy
import functools
import math
import runpy
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnx
import pandas as pd
from bench_model import Contender, arrays_of, captured
from side_by_side import Group, failures, processes

import tvmtc
from tvmtc.cli.arguments import Duration
from tvmtc.errors import brief
from tvmtc.exporting import reference
from tvmtc.precision.agreement import FLOAT_TOLERANCE, Measure

FORMAT, _ROUNDS = 1, 15
COLUMNS = ["name", "card", "eager_us", "compile_us", "tvmtc_us", "error", "search_s", "unsearched_us", "format"]
Result = tuple[dict[str, Any], list[dict[str, Any]]]  # a network's row, and those of its kernels


@click.command()
@click.argument("networks", nargs=-1, metavar="[NAME | FILE.onnx=TWIN.py]...")
@click.option("--time", "seconds", type=Duration(), help="To search first, for each network.")
@click.option("--searches", type=click.IntRange(1), default=1, show_default=True, help="How many run at once.")
@click.option("--peers/--no-peers", default=True, show_default=True, help="Time eager PyTorch and torch.compile too.")
@click.option("--widen/--no-widen", default=True, show_default=True, help="Let the export check fp16 on the CPU.")
@click.option("--out", type=click.Path(path_type=Path), default="tvmtc-runs/networks", show_default=True)
def main(networks: tuple[str, ...], seconds: float | None, searches: int, peers: bool, widen: bool, out: Path) -> None:
    """Print the table as CSV. OUT gets it as networks.csv, and each kernel's time as kernels.csv.

    A NAME is one of scripts/networks.py, by default all of its ZOO. TWIN.py has a function `build()`, which returns the
    same network as a module, and then its inputs. Networks compile side by side, and are timed in turn.
    """
    from networks import ZOO

    out.mkdir(parents=True, exist_ok=True)
    names = networks or tuple(ZOO)
    with processes(len(names)) as (pool, manager, group):
        tolerance, searched = FLOAT_TOLERANCE if widen else math.inf, [manager.Event() for _ in names]
        bench = _Bench(out, seconds, peers, tolerance, group)
        turns = zip(names, [None] * searches + searched, searched, strict=False)
        failed = failures({pool.submit(bench.run, *turn): turn[0] for turn in turns})
        click.echo(bench.table().to_csv(index=False), nl=False)
    raise SystemExit(bool(failed))


@dataclass(frozen=True)
class _Network:
    name: str
    file: Path
    module: Any
    inputs: list[Any]
    deployed: bool = False  # ONNX Runtime gives the right outputs, and not PyTorch in fp32
    detector: bool = False

    @property
    def arrays(self) -> list[np.ndarray]:
        return [x.numpy() for x in self.inputs]


@dataclass(frozen=True)
class _Bench:
    out: Path
    seconds: float | None
    peers: bool
    tolerance: float
    group: Group

    def table(self) -> pd.DataFrame:
        return pd.DataFrame([row for row, _ in self.group.results.values()], columns=COLUMNS)

    def run(self, text: str, turn: threading.Event | None, searched: threading.Event) -> None:
        """The search waits for `turn`. Until it ends, the files hold the figures with no search."""
        try:
            self._run(text, turn, searched)
        finally:
            searched.set()  # after a failure too, or the next search would wait for ever

    def _run(self, text: str, turn: threading.Event | None, searched: threading.Event) -> None:
        with self.group.together():
            with self.group.together():  # torch.compile uses the GPU as it compiles
                name, file, library, measure = self._compile(text)
            with self.group.alone():
                self._keep(name, 0, measure({"tvmtc": library}))
        if self.seconds:
            if turn:
                turn.wait()
            run = tvmtc.tune(file, seconds=self.seconds, out=self.out / name)
            searched.set()
            tvmtc.export(run, tuned := self.out / f"{name}-tuned.so", tolerance=self.tolerance, jobs=self.group.jobs)
            with self.group.alone():
                self._keep(name, self.seconds, measure({"unsearched": library, "tvmtc": tuned}))

    def _compile(self, text: str) -> tuple[str, Path, Path, Callable[[dict[str, Path]], Result]]:
        import torch

        from tvmtc.tuning.measure import cudnn

        torch.set_num_threads(self.group.jobs)
        torch.set_grad_enabled(False)
        network = self._network(text)
        name, file, library = network.name, network.file, self.out / f"{network.name}.so"
        export = ["export", file, "-o", library, f"--jobs={self.group.jobs}", f"--tolerance={self.tolerance}"]
        with subprocess.Popen([sys.executable, "-m", "tvmtc", *map(str, export)], stdout=sys.stderr) as exporting:
            with self.group.alone():
                cudnn.prepare()
            want = self._reference(network)
            contenders = self._peers(network) if self.peers else {}
        if exporting.returncode:
            raise RuntimeError("it was not exported")
        return name, file, library, lambda libraries: _measure(libraries, dict(contenders), network, want)

    def _keep(self, name: str, seconds: float, result: Result) -> None:
        row, kernels = result
        click.echo(f"{time.strftime('%X')} {name}: {row}", err=True)
        row |= {"name": name, "search_s": seconds, "format": FORMAT}
        self.group.results[name] = row, [{"network": name, **kernel} for kernel in kernels]
        self.table().to_csv(self.out / "networks.csv", index=False)
        every = [kernel for _, own in self.group.results.values() for kernel in own]
        pd.DataFrame(every).to_csv(self.out / "kernels.csv", index=False)

    def _network(self, text: str) -> _Network:
        import networks
        import torch

        file, _, twin = text.partition("=")
        if twin:
            module, *inputs = runpy.run_path(twin)["build"]()
            return _Network(Path(file).stem, Path(file), module.eval(), [x.cpu() for x in inputs])
        module, *inputs = networks.build((networks.ZOO | networks.FURTHER | networks.DEPLOYED)[text])
        if deployed := text in networks.DEPLOYED:  # past 2 GB, tracing writes a file for each weight
            (path := self.out / f"{text}-onnx" / f"{text}.onnx").parent.mkdir(exist_ok=True)
            torch.onnx.export(module, tuple(inputs), str(path), dynamo=False, opset_version=18)
        else:
            torch.onnx.export(module, tuple(inputs), path := self.out / f"{text}.onnx", verbose=False)
        return _Network(text, path, module, inputs, deployed, text in networks.DETECTORS)

    def _reference(self, network: _Network) -> list[np.ndarray]:
        import torch

        if network.deployed:
            names = [x.name for x in onnx.load(network.file, load_external_data=False).graph.input]
            return list(reference.run(network.file, dict(zip(names, network.arrays, strict=True))).values())
        with self.group.alone():
            torch.backends.cudnn.allow_tf32 = False
            return arrays_of(network.module.cuda()(*(x.cuda() for x in network.inputs)))

    def _peers(self, network: _Network) -> dict[str, Contender]:
        """Frozen and channels-last."""
        import torch
        from torch._inductor import config

        layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
        with self.group.alone():
            half = copy.deepcopy(network.module).cuda().half()
            half = half.to(memory_format=layouts.get(network.inputs[0].ndim, torch.channels_last))
            inputs = [x.cuda().half() if x.is_floating_point() else x.cuda() for x in network.inputs]
            inputs = [x.contiguous(memory_format=layouts.get(x.ndim, torch.contiguous_format)) for x in inputs]
        if network.detector:  # it makes tensors as it runs, and those on the host would stall it
            torch.set_default_device("cuda")
        config.freezing, config.compile_threads, contenders = True, self.group.jobs, {}
        for name, function in (("eager", half), ("compile", torch.compile(half, dynamic=False))):
            try:
                function(*inputs)
                with self.group.alone():
                    contenders[name] = _contender(function, inputs, f"{network.name} ({name})")
            except Exception as error:  # torch.compile needs Triton and a C compiler
                click.echo(f"{network.name} ({name}) was not timed: {brief(error)}", err=True)
        return contenders


def _contender(function: Callable[..., Any], inputs: list[Any], label: str) -> Contender:
    """As one CUDA graph, unless it waits for the GPU on the way, as PyTorch's NMS does."""
    import torch

    plain = functools.partial(function, *inputs), arrays_of(function(*inputs))
    torch.cuda.set_sync_debug_mode("error")
    try:
        function(*inputs)
    except RuntimeError:
        click.echo(f"{label} waits for the GPU, so it is timed from Python", err=True)
        return plain
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return captured(function, *inputs)


def _measure(
    libraries: dict[str, Path], contenders: dict[str, Contender], network: _Network, want: list[np.ndarray]
) -> Result:
    """The contenders take turns. A library whose output is wrong gets no time."""
    from tvmtc.toolchain import driver
    from tvmtc.tuning.measure import device, timing

    for name, library in libraries.items():
        bound = (model := tvmtc.load(library)).bind(*network.arrays)
        contenders[name] = functools.partial(bound, device.stream()), [y.numpy() for y in bound.outputs.values()]
    errors = {
        name: max(Measure(rows=1 if network.detector else None)(*pair) for pair in zip(got, want, strict=True))
        for name, (_, got) in contenders.items()
    }
    click.echo(f"{network.name}'s errors: {errors}", err=True)
    right = {
        name: call for name, (call, _) in contenders.items() if name not in libraries or errors[name] <= FLOAT_TOLERANCE
    }
    graphs = [timing.Graph(call, 1, 0.0, call, lambda body: body) for call in right.values()]
    times = {f"{name}_us": round(each, 1) for name, each in zip(right, timing.time_us(graphs, _ROUNDS), strict=True)}
    launches = zip(model.manifest.launches, bound.bench(1).kernel_us, strict=True)
    kernels = [{**vars(launch), "time_us": round(each, 2)} for launch, each in launches]
    return {"card": driver.local_gpu().name, **times, "error": float(f"{errors['tvmtc']:.2g}")}, kernels


if __name__ == "__main__":
    main()
