"""Time all of ResNet-50 as tvmtc exports it: in fp16 beside PyTorch, or in int8. See docs/benchmarks.md."""

import csv
import functools
import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import int8_resnet50
import numpy as np
import torch_resnet50

import tvmtc
from tvmtc import paths
from tvmtc.cli.arguments import Duration
from tvmtc.errors import UserError, brief
from tvmtc.tuning.measure.turns import Turns

FORMAT = 1
OURS, SERIAL, CALLED = "tvmtc", "tvmtc without dependent launch", "tvmtc called with any tensors"
CUDNN, COMPILED = "PyTorch with fused cuDNN", "torch.compile"
_ROUNDS, _TOLERANCE = 15, 0.02
Tables = Iterator[list[dict[str, Any]]]  # the rows of each batch
Contender = tuple[Callable[[], object], list[np.ndarray]]  # what to time, and the outputs that it gave


@click.command()
@click.option("--batch", "batches", type=click.IntRange(1), multiple=True, default=(1, 32), show_default=True)
@click.option("--dtype", type=click.Choice(["fp16", "int8", "qdq"]), default="fp16", help="int8 is calibrated here.")
@click.option("--trials", type=click.IntRange(0), default=0, show_default=True, help="To search first, for each batch.")
@click.option("--time", "seconds", type=Duration(), help="The same, as a length of time.")
@click.option("--out", type=click.Path(path_type=Path), default="tvmtc-runs/bench-model", show_default=True)
@click.option("--compile/--no-compile", "compiling", default=True, show_default=True, help="Time torch.compile too.")
@click.option("--torch/--no-torch", "peers", default=True, show_default=True, help="Without, ONNX Runtime checks.")
def main(
    batches: tuple[int, ...], dtype: str, trials: int, seconds: float | None, out: Path, compiling: bool, peers: bool
) -> None:
    """Print the table as CSV. OUT gets it as model.csv, with each kernel's time, the runs and the libraries."""
    budget, rows = {"trials": trials or None, "seconds": seconds}, list[dict[str, Any]]()
    tables = (
        _in_fp16(batches, out, budget, compiling, peers) if dtype == "fp16" else _in_int8(dtype, batches, out, budget)
    )
    try:
        for table in tables:
            rows += table
            paths.write_atomically(out / "model.csv", _csv(rows))
    except UserError as error:
        raise click.ClickException(str(error)) from None
    click.echo(_csv(rows), nl=False)


def _in_fp16(batches: Sequence[int], out: Path, budget: dict[str, Any], compiling: bool, peers: bool) -> Tables:
    weights, model = torch_resnet50.draw(), out / "resnet50.onnx"
    paths.write_atomically(model, torch_resnet50.to_onnx(weights))
    for batch in batches:
        folder = out / f"batch{batch}"
        if any(budget.values()):
            tvmtc.tune(model, batch=batch, out=folder, dependent_launch=True, **budget)
        image = np.random.default_rng(0).standard_normal((batch, 224, 224, 3), np.float32).astype("f2")
        contenders = _ours(folder if (folder / "report.json").exists() else model, image, out)
        want = _theirs(contenders, weights, image, compiling) if peers else _on_cpu(model, image)
        yield _timed(contenders, want)


def _in_int8(kind: str, batches: Sequence[int], out: Path, budget: dict[str, Any]) -> Tables:
    for batch, library in int8_resnet50.libraries(kind, batches, out, **budget).items():
        with Turns(None).take():
            rows, kernels = int8_resnet50.measure(library, batch)
        paths.write_atomically(library.with_suffix(".csv"), _csv(kernels))
        yield [{"model": kind, **row, "format": FORMAT} for row in rows]


def _ours(source: Path, image: np.ndarray, out: Path) -> dict[str, Contender]:
    from tvmtc.tuning.measure import device

    contenders: dict[str, Contender] = {}
    for name, stem in ((OURS, f"batch{len(image)}"), (SERIAL, f"batch{len(image)}-serial")):
        manifest = tvmtc.export(source, out / f"{stem}.so", batch=len(image), dependent_launch=name == OURS)
        model, stream = tvmtc.load(out / f"{stem}.so"), device.stream()
        bound = model.bind(image)
        times = zip(manifest.launches, bound.bench(1).kernel_us, strict=True)
        paths.write_atomically(out / f"{stem}.csv", _csv([{**vars(x), "time_us": round(time, 2)} for x, time in times]))
        contenders[name] = (functools.partial(bound, stream), [bound.outputs["fc"].numpy()])
        if name == OURS:
            model(bound.inputs, stream=stream)  # the first call captures its graph
            logits = model(bound.inputs, stream=stream)["fc"]
            device.synchronize()
            contenders[CALLED] = (functools.partial(model, bound.inputs, stream=stream), [logits.numpy()])
    return contenders


def _theirs(contenders: dict[str, Contender], weights: Any, image: np.ndarray, compiling: bool) -> np.ndarray:
    """Add PyTorch's contenders, each as a CUDA graph. Return the logits in fp32."""
    import torch

    from tvmtc.tuning.measure import cudnn

    click.echo(f"cuDNN {cudnn.prepare()}", err=True)
    x = torch.from_numpy(image).cuda().permute(0, 3, 1, 2)
    build = functools.partial(torch_resnet50.in_torch, weights, "cuda")
    functions = {CUDNN: build(torch.float16, fused=True)}
    if compiling:
        functions[COMPILED] = torch.compile(build(torch.float16, fused=False), dynamic=False)
    with torch.no_grad():
        for name, function in functions.items():
            try:
                contenders[name] = captured(function, x)
            except Exception as error:  # torch.compile needs Triton and a C compiler
                click.echo(f"{name} was not timed: {brief(error)}", err=True)
        return np.asarray(build(torch.float32, fused=False)(x.float()).cpu())


def arrays_of(result: Any) -> list[np.ndarray]:
    """Of one tensor, or of a sequence of them."""
    return [y.cpu().numpy() for y in (result if isinstance(result, tuple | list) else [result])]


def captured(function: Callable[..., Any], *inputs: Any) -> Contender:
    import torch

    for _ in range(3):  # cuDNN's search, and any compiling
        function(*inputs)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
        result = function(*inputs)

    def replay(kept: object = (function, inputs, result)) -> None:  # the graph holds only their addresses
        graph.replay()

    replay()
    return replay, arrays_of(result)


def _on_cpu(model: Path, image: np.ndarray) -> np.ndarray:
    from tvmtc.exporting import reference

    return reference.run(model, {"image": image}, len(image))["fc"].astype(np.float32)


def _timed(contenders: dict[str, Contender], want: np.ndarray) -> list[dict[str, Any]]:
    """The contenders take turns. One whose logits are wrong gets no time."""
    from tvmtc.toolchain import driver
    from tvmtc.tuning.measure import timing

    errors = {name: float(np.abs(y - want).max() / np.abs(want).max()) for name, (_, [y]) in contenders.items()}
    right = {name: call for name, (call, _) in contenders.items() if errors[name] <= _TOLERANCE}
    graphs = [timing.Graph(call, 1, 0.0, call, lambda body: body) for call in right.values()]
    times = dict(zip(right, timing.time_us(graphs, _ROUNDS), strict=True))
    return [
        {
            **{"card": driver.local_gpu().name, "batch": len(want), "runtime": name},
            "time_us": round(times[name], 1) if name in times else "",
            "speedup": round(times[CUDNN] / times[name], 2) if {name, CUDNN} <= set(times) else "",
            **{"error": f"{error:.2g}", "format": FORMAT},
        }
        for name, error in errors.items()
    ]


def _csv(rows: list[dict[str, Any]]) -> str:
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


if __name__ == "__main__":
    main()
