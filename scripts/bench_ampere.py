"""Time layers on the local card with the RTX 3090's means, beside the roof of those means.

That is with no wgmma, TMA, clusters or dependent launch, and with that card's shared memory for a block. The roof is a
loop of bare mma.sync, timed in the same run, or the least traffic at full bandwidth, whichever takes longer.

It takes the fp16 inference rows of WORKLOADS. By default those are the reference layers.
"""

import contextlib
import ctypes
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from bench_rows import Row, conv_of, read_rows, to_csv

from tvmtc import paths
from tvmtc.cli.arguments import Duration
from tvmtc.errors import UserError
from tvmtc.record.folder import RunFolder
from tvmtc.record.log import History, Log, ranked
from tvmtc.rewrite.variant import Variant
from tvmtc.tuning.builder.pool import Builders
from tvmtc.tuning.machine import resolve
from tvmtc.tuning.measure import device, timing
from tvmtc.tuning.measure.runner import Runner
from tvmtc.tuning.pipeline import Pipeline
from tvmtc.tuning.search.budget import Budget
from tvmtc.tuning.search.model import Learner
from tvmtc.tuning.search.prior import Prior
from tvmtc.tuning.search.ranking import Ranking
from tvmtc.workload.cards import CARDS
from tvmtc.workload.conv import Conv
from tvmtc.workload.gpu import Gpu

_LOGS, _SHARED_BYTES = paths.shipped("tuning_logs"), CARDS["rtx3090"].shared_bytes
_BATCH, _FINALISTS = 6, 2  # of each layer
_CHAINS, _WARPS_PER_SM = 8, 32  # independent sums of a warp: these hide the instruction's latency
_LOOP = f"""
extern "C" __global__ void loop(float* out, int steps) {{
  float sums[{_CHAINS}][4] = {{}};
  unsigned a = 0x3c003555u + threadIdx.x, b = 0x1c009555u + threadIdx.x;
  for (int step = 0; step < steps; ++step)
#pragma unroll
    for (auto& d : sums)
      asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                   "{{%0, %1, %2, %3}}, {{%4, %4, %4, %4}}, {{%5, %5}}, {{%0, %1, %2, %3}};"
                   : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a), "r"(b));
  float total = 0;
  for (auto& d : sums) total += d[0] + d[1] + d[2] + d[3];
  out[blockIdx.x * blockDim.x + threadIdx.x] = total;
}}
"""


@dataclass(frozen=True, kw_only=True)
class WithoutHopper(Gpu):
    """It only lists and ranks the settings. The `card` itself builds them, and says how many blocks fit an SM."""

    card: Gpu

    @property
    def hopper(self) -> bool:
        return False

    def resident_blocks(self, threads: int, shared_bytes: int, registers: int) -> int:
        return self.card.resident_blocks(threads, shared_bytes, registers)


def restricted(gpu: Gpu) -> WithoutHopper:
    return WithoutHopper(card=gpu, **vars(replace(gpu, shared_bytes=min(gpu.shared_bytes, _SHARED_BYTES))))


@click.command(help=__doc__)
@click.argument("workloads", type=click.Path(path_type=Path), required=False)
@click.option("--zoo", is_flag=True, help="The layers of the other whole networks instead, with their epilogues.")
@click.option("--only", default="", metavar="TEXT", help="Only the rows whose name holds this.")
@click.option("--batch", type=click.IntRange(1), help="Only the rows with this batch size.")
@click.option("--time", "seconds", type=Duration(), default="50s", show_default=True, help="For the search.")
@click.option("--steps", type=click.IntRange(1), default=4096, show_default=True, help="Of the bare loop.")
@click.option("--log", type=click.Path(path_type=Path), help="A folder that gets the trials.")
def main(
    workloads: Path | None, zoo: bool, only: str, batch: int | None, seconds: float, steps: int, log: Path | None
) -> None:
    try:
        if zoo and workloads:
            raise UserError("--zoo has its own layers", "drop it, or WORKLOADS")
        every = _zoo() if zoo else _rows(workloads or _LOGS / "bench.csv")
        pairs = [(row, x) for row, x in every if only in row["name"] and batch in (None, int(row["batch"]))]
        if not pairs:
            raise UserError("no fp16 inference row is left", "change --only or --batch")
        if (gpu := resolve("auto").gpu).sm < 80:
            raise UserError(f"the {gpu.title} lacks the RTX 3090's instructions", "use a card of sm_80 or later")
        tflops = _bare_tflops(gpu, steps)
        with TemporaryDirectory() as scratch:
            times = _best_us(list(dict.fromkeys(conv for _, conv in pairs)), gpu, seconds, Log(log or Path(scratch)))
    except UserError as error:
        raise click.ClickException(str(error)) from None
    results = [
        {"name": row["name"], "batch": row["batch"], "count": row.get("count") or "1"}
        | {"ours_us": f"{times[conv]:.2f}", "roof_us": f"{max(conv.flop / tflops / 1e6, gpu.memory_us(conv)):.3f}"}
        for row, conv in pairs
    ]
    click.echo(to_csv(results), nl=False)
    click.echo("\n".join([f"{gpu.title}: bare mma.sync runs at {tflops:.0f} TFLOP/s", *_totals(results)]), err=True)


def _rows(file: Path) -> Iterator[tuple[Row, Conv]]:
    pairs = ((row, conv_of(row)) for row in read_rows(file))
    return ((row | {"batch": str(x.batch)}, x) for row, x in pairs if x.dtype == "float16" and not x.training)


def _zoo() -> Iterator[tuple[Row, Conv]]:
    """From the shipped runs. ResNet-50 is among the reference layers."""
    for folder in sorted(set(_LOGS.glob("h100/network-*")) - {_LOGS / "h100/network-resnet50"}):
        layers = [(x, Conv.from_json(x.workload)) for x in RunFolder(folder).read_report().layers if x.workload]
        name, batch = folder.name.removeprefix("network-"), str(layers[0][1].batch)  # a dense layer's counts pixels
        yield from (({"name": f"{name}.{x.name}", "batch": batch, "count": str(x.count)}, conv) for x, conv in layers)


def _bare_tflops(gpu: Gpu, steps: int) -> float:
    warps = _WARPS_PER_SM * gpu.sms
    out = device.Buffer((32 * warps,), "float32")
    loop = device.Launch(_LOOP, "loop", 32 * warps, ctypes.c_uint64(out.address), ctypes.c_int(steps))
    loop(device.stream())
    (time_us,) = timing.time_us([timing.capture(lambda: loop(device.stream()))], rounds=5)
    return warps * steps * _CHAINS * 2 * 16 * 8 * 16 / time_us / 1e6


def _best_us(convs: list[Conv], gpu: Gpu, seconds: float, log: Log) -> dict[Conv, float]:
    """Of checked kernels. All layers get their first batch of trials, however short the time is."""
    with Builders(gpu) as builders, contextlib.closing(Runner(30)) as runner:
        builders.warm_up()
        pipeline, learner = Pipeline(builders, runner, log, History(), 30), Learner()
        rankings = {x: Ranking(Variant(x), restricted(gpu), Prior()) for x in convs}
        if lacking := [conv for conv, ranking in rankings.items() if not ranking.plans]:
            raise UserError(f"no template takes {lacking[0]} as it is", "leave its row out")
        limited, budget = Budget(None, seconds, {}), Budget(None, None, {})
        while True:
            proposals = (x for ranking in rankings.values() for x in ranking.propose(_BATCH, learner))
            futures = [pipeline.submit(candidate, budget, lambda: None) for candidate in proposals]
            trials, budget = [trial for future in futures if (trial := future.result())], limited
            if not (trials and budget.open()):
                break
            for ranking in rankings.values():
                ranking.learn(trials, learner)
        times = {}
        for conv in convs:
            finalists = [x.candidate for x in ranked(x for x in pipeline.history if x.candidate.variant.outer == conv)]
            if not (timed := ranked(pipeline.benchmark(finalists[:_FINALISTS], cudnn=False))):
                raise UserError(f"no kernel of {conv} was right", "run `tvmtc doctor`")
            times[conv] = timed[0].time_us
        return times


def _totals(rows: list[Row]) -> Iterator[str]:
    """Rows named NETWORK.LAYER are summed for each batch size."""
    networks = defaultdict(list)
    for row in rows:
        networks[f"{row['name'].partition('.')[0]}, batch {row['batch']}"].append(row)
    for name, members in networks.items():
        ours, roof = (sum(int(row["count"]) * float(row[key]) for row in members) for key in ("ours_us", "roof_us"))
        yield f"{name}: {ours:.1f} us, {roof / ours:.0%} of the roof ({roof:.1f} us)"


if __name__ == "__main__":
    main()
