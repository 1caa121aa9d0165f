"""Time whole networks called from Python: eager, under Inductor, and under our back end. See docs/benchmarks.md."""

import copy
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import networks
import pandas as pd
import torch
from side_by_side import Group, failures, processes
from torch._inductor import config

import tvmtc.pytorch

FORMAT, PLACE = 1, "cuda"
COLUMNS = ["name", "work", "batch", "card", "mode", "eager_us", "inductor_us", "tvmtc_us", "format"]
TRAINED = ("resnet50:256", "resnet50:64", "convnext_tiny:64", "unet3d:2")
_ROUNDS, _ROUND_SECONDS, _WARM_UPS = 7, 0.1, 3
#: Our distance from eager PyTorch may be so many times Inductor's, or else this small.
_SLACK, _CLOSE = 3.0, 0.01


@click.command()
@click.option("--infer", "inferred", multiple=True, metavar="NAME[:BATCH]", help="Time its fp16 inference.")
@click.option("--train", "trained", multiple=True, metavar="NAME[:BATCH]", help="Time its bf16 autocast training step.")
@click.option("--mode", default="reduce-overhead", show_default=True, help="For both compilers.")
@click.option("--freeze/--no-freeze", default=True, show_default=True, help="Weights for inference, under both.")
@click.option("--run", type=click.Path(path_type=Path), help="A folder of tuning logs, for our back end.")
@click.option("--profile", is_flag=True, help="Also write each kernel's time in a call, as kernels.csv.")
@click.option("--out", type=click.Path(path_type=Path), default="tvmtc-runs/pytorch", show_default=True)
def main(
    inferred: tuple[str, ...],
    trained: tuple[str, ...],
    mode: str,
    freeze: bool,
    run: Path | None,
    profile: bool,
    out: Path,
) -> None:
    """Print the table as CSV. OUT gets it as pytorch.csv, and who runs each layer as decisions.csv.

    A NAME is one of scripts/networks.py. By default all of its ZOO is inferred, and three networks are trained. They
    compile side by side, and are timed in turn. A result that is unlike eager PyTorch's gets no time.
    """
    if not (inferred or trained):
        inferred, trained = tuple(networks.ZOO), TRAINED
    works = [_work(text, training) for training, texts in ((False, inferred), (True, trained)) for text in texts]
    out.mkdir(parents=True, exist_ok=True)
    with processes(len(works)) as (pool, _, group):
        bench = _Bench(mode, freeze, run, profile, out, group)
        failed = failures({pool.submit(bench.time, work): work for work in works})
        click.echo(bench.table("pytorch").to_csv(index=False), nl=False)
    raise SystemExit(bool(failed))


@dataclass(frozen=True)
class _Work:
    name: str
    work: str
    batch: int


def _work(text: str, training: bool) -> _Work:
    name, _, batch = text.partition(":")
    if name not in (known := networks.ZOO | networks.FURTHER) or not (batch or "1").isdecimal():
        raise click.BadParameter(f"{text!r} is no NAME[:BATCH] of {', '.join(known)}")
    return _Work(name, "training" if training else "inference", int(batch or known[name][1][0]))


class _Contender:
    """A copy of the network. Calling it is one inference, or one step of SGD."""

    def __init__(self, module: Any, x: Any, labels: Any, compiler: Callable[[Any], Any]) -> None:
        self._module, self._x, self._labels = copy.deepcopy(module), x, labels
        self._forward = compiler(self._module)
        self._optimizer = None if labels is None else torch.optim.SGD(self._module.parameters(), 1e-4, momentum=0.9)

    def __call__(self) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        if not self._optimizer:
            with torch.no_grad():
                return self._forward(self._x)
        self._optimizer.zero_grad()
        with torch.autocast(PLACE, torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(self._forward(self._x), self._labels)
        loss.backward()
        return self._optimizer.step()

    def result(self) -> Any:
        """Of one more call: the output, or all gradients."""
        output = self()
        tensors = [x.grad for x in self._module.parameters() if x.grad is not None] if self._optimizer else [output]
        return torch.cat([tensor.flatten().double() for tensor in tensors]).cpu()


@dataclass(frozen=True)
class _Bench:
    mode: str
    freeze: bool
    run: Path | None
    profile: bool
    out: Path
    group: Group

    def table(self, name: str) -> pd.DataFrame:
        rows = [row for tables in self.group.results.values() for row in tables[name]]
        return pd.DataFrame(rows, columns=COLUMNS if name == "pytorch" else None)

    def time(self, work: _Work) -> None:
        with self.group.together():  # both compilers use the GPU as they compile
            contenders = self._compile(work)
        with self.group.alone():
            times = _times_us(contenders)
            _say(work, str(times))
            kernels = [row for each in contenders.items() for row in _kernels(*each)] if self.profile else []
            row = {"card": torch.cuda.get_device_name(), "mode": self.mode + "+freezing" * config.freezing}
            decisions = [vars(decision) | {"workload": None} for decision in tvmtc.pytorch.decisions()]
            tables = {"pytorch": [row | times], "decisions": decisions} | ({"kernels": kernels} if kernels else {})
            common = vars(work) | {"format": FORMAT}
            self.group.results[str(work)] = {name: [common | x for x in rows] for name, rows in tables.items()}
            for name in tables:
                self.table(name).dropna(axis=1, how="all").to_csv(self.out / f"{name}.csv", index=False)
            contenders.clear()
            torch.compiler.reset()  # which frees the CUDA graphs' memory for the next network
            torch.cuda.empty_cache()

    def _compile(self, work: _Work) -> dict[str, _Contender]:
        torch.set_num_threads(self.group.jobs)
        torch.backends.cudnn.benchmark = True
        config.freezing, config.compile_threads = self.freeze and work.work == "inference", self.group.jobs
        tvmtc.pytorch.configure(run=self.run)
        compilers = {
            "eager": lambda module: module,
            "tvmtc": lambda module: torch.compile(module, backend=tvmtc.pytorch.backend, mode=self.mode, dynamic=False),
            "inductor": lambda module: torch.compile(module, mode=self.mode, dynamic=False),
        }
        given = _network(work)
        contenders = {name: _Contender(*given, compiler) for name, compiler in compilers.items()}
        results = {}
        for name, contender in contenders.items():
            start, results[name] = time.perf_counter(), contender.result()
            torch.cuda.empty_cache()
            _say(work, f"the first call under {name} took {time.perf_counter() - start:.0f} s")
        want = results.pop("eager")
        errors = {name: float((got - want).norm() / want.norm()) for name, got in results.items()}
        _say(work, f"the distances from eager are {errors}")
        if not errors["tvmtc"] <= max(_SLACK * errors["inductor"], _CLOSE):
            raise ArithmeticError(f"our result is further from eager's than Inductor's: {errors}")
        return contenders


def _network(work: _Work) -> tuple[Any, Any, Any]:
    """Channels-last, with an input, and for training random labels."""
    module, x = networks.build((networks.ZOO | networks.FURTHER)[work.name], PLACE)
    layout = torch.channels_last_3d if x.ndim == 5 else torch.channels_last
    x = torch.randn(work.batch, *x.shape[1:], device=PLACE).contiguous(memory_format=layout)
    module = module.to(memory_format=layout)
    if work.work == "inference":
        module.half()(x := x.half())  # YOLO makes its anchors in a first call, which neither compiler can trace
        return module, x, None
    _, classes, *image = module(x[:1]).shape
    return module.train().requires_grad_(), x, torch.randint(classes, (work.batch, *image), device=PLACE)


def _times_us(contenders: dict[str, _Contender]) -> dict[str, float]:
    """By the host's clock, over back-to-back calls. The contenders take turns."""

    def seconds(call: _Contender, count: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    counts = {}
    for name, call in contenders.items():
        seconds(call, _WARM_UPS)
        counts[name] = max(5, round(_ROUND_SECONDS / seconds(call, 2)))
    rounds = [{name: seconds(call, counts[name]) for name, call in contenders.items()} for _ in range(_ROUNDS)]
    return {f"{name}_us": round(1e6 * statistics.median(each[name] for each in rounds), 1) for name in contenders}


def _kernels(name: str, call: _Contender, count: int = 3) -> list[dict[str, Any]]:
    """What one call launches, the costliest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(count):
            call()
        torch.cuda.synchronize()
    events = sorted(profiler.key_averages(), key=lambda event: -event.self_device_time_total)
    return [
        {"compiler": name, "kernel": x.key, "launches": x.count / count, "time_us": x.self_device_time_total / count}
        for x in events
        if x.self_device_time_total
    ]


def _say(work: _Work, text: str) -> None:
    click.echo(f"{time.strftime('%X')} {work.name} {work.work} at {work.batch}: {text}", err=True)


if __name__ == "__main__":
    main()
