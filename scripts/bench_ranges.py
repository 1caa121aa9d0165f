"""Check and time kernels that take their extents at run time, beside kernels that are compiled for one shape.

Each layer's kernel for the whole range is checked at three shapes, and timed at two. `same` is the kernel with the same
knobs for that shape alone, and `own` is the one that the cost model picks for that shape.

Usage: python scripts/bench_ranges.py [--small] [NAME ...]
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from bench_kernels import attention, excite, expansion, pair

from tvmtc.kernels.candidate import Candidate
from tvmtc.record.measurement import VALID
from tvmtc.rewrite.variant import Variant
from tvmtc.toolchain import driver
from tvmtc.tuning.builder.pool import Builders
from tvmtc.tuning.builder.types import Program
from tvmtc.tuning.measure import timing
from tvmtc.tuning.measure.problem import problem_of
from tvmtc.tuning.measure.program import Loaded
from tvmtc.tuning.search.prior import Prior
from tvmtc.workload.conv import Conv
from tvmtc.workload.extent import Values, ranged
from tvmtc.workload.op import Op
from tvmtc.workload.product import Product

BATCH, HEIGHT, WIDTH = ranged("n", 1, 8), ranged("h", 32, 1024), ranged("w", 32, 1024)
SHAPES = [{"n": 4, "h": 512, "w": 512}, {"n": 3, "h": 601, "w": 453}, {"n": 1, "h": 33, "w": 47}]
PROBES = [*SHAPES[:2], {"n": 2, "h": 640, "w": 800}, {"n": 6, "h": 389, "w": 384}]
SMALL = [{"n": 1, "h": 32, "w": 32}, {"n": 2, "h": 35, "w": 33}]


def image(shrunk: int) -> tuple[int, int]:
    return -(-HEIGHT // shrunk), -(-WIDTH // shrunk)


def layer(shrunk: int, channels: int, outputs: int, window: int, **rest: Any) -> Conv:
    """On the image after strides that make it so many times smaller."""
    rest = {"window": window, "padding": window // 2, "bias": True, "activation": "relu", **rest}
    return Conv(batch=BATCH, image=image(shrunk), in_channels=channels, out_channels=outputs, **rest)


def tokens(shrunk: int) -> int:
    return image(shrunk)[0] * image(shrunk)[1]


OPS: dict[str, Op] = {
    "stem": layer(1, 3, 64, 7, stride=2, pool=[(3, 2, 1, 1)] * 2),
    "3x3_64": layer(4, 64, 64, 3),
    "1x1_64": layer(4, 64, 256, 1, residual=True),
    "3x3_strided": layer(4, 128, 128, 3, stride=2),
    "3x3_512": layer(32, 512, 512, 3),
    "1x1_2048": layer(32, 2048, 512, 1),
    "3x3_int8": layer(8, 128, 128, 3, dtype="int8"),
    "depthwise": layer(8, 240, 240, 3, groups=240),
    "transposed": layer(8, 128, 64, 4, stride=2, padding=1, transposed=True),
    "attention": attention(BATCH, 4, tokens(32), tokens(32), 32, 64),
    "scores": Product.of(BATCH, tokens(16), -(-tokens(16) // 128) * 128, 512, "float16"),
    "pair": pair(BATCH * tokens(8), 96, 384, "gelu"),
    "expansion": expansion(BATCH, 8, 24, 144, 3, 1, "silu").varied(image=image(4)),
    "excite": replace(excite(BATCH, 1, 672, 168), mean=tokens(16)),
}


def built(op: Op, shapes: list[Values], builders: Builders) -> tuple[Candidate, Program, list[dict[str, Program]]]:
    """The range's kernel, and its rivals at each shape."""

    def favourite(op: Op) -> Candidate:
        return builders.favourites(Variant(op), Prior(builders.gpu.sm), 1, probes=PROBES).result()[0][0]

    kernel = favourite(op)
    rivals = [{"same": kernel.varied(outer=op.at(x)), "own": favourite(op.at(x))} for x in shapes]
    futures = [{name: builders.program(x) for name, x in each.items()} for each in rivals]
    return kernel, builders.program(kernel).result(), [{x: y.result() for x, y in each.items()} for each in futures]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(OPS)}; by default all")
    parser.add_argument("--small", action="store_true", help="at shapes that suit the emulator")
    arguments = parser.parse_args()
    if not set(names := arguments.names or list(OPS)) <= set(OPS):
        parser.error(f"give names from {', '.join(OPS)}")
    shapes: list[Values] = [*(SMALL if arguments.small else SHAPES)]
    failures = 0
    with Builders(driver.local_gpu()) as builders, ThreadPoolExecutor(len(names)) as threads:
        every = threads.map(lambda name: built(OPS[name], shapes[:-1], builders), names)
        for name, (kernel, program, rivals) in zip(names, every, strict=True):
            knobs = " ".join(f"{knob}={value}" for knob, value in kernel.schedule.items() if value)
            usage = f"{program.kernel.registers} registers, {program.kernel.spilled_bytes} B spilled"
            print(f"{name}: {kernel.template} {knobs}; {usage}")
            for values, others in zip(shapes, [*rivals, {}], strict=True):
                problem = problem_of(OPS[name].at(values))
                loaded = {
                    "range": Loaded(program, problem, values),
                    **{x: Loaded(y, problem) for x, y in others.items()},
                }
                wrong = [f"{x}: {found.detail}" for x, y in loaded.items() if (found := y.check(y)).outcome != VALID]
                times = timing.time_us(list(map(timing.capture, loaded.values())), 3) if others else []
                shown = [f"{x} {time_us:.1f} us" for x, time_us in zip(loaded, times, strict=False)]
                print(f"  {'x'.join(map(str, values.values()))}: {', '.join(shown + (wrong or ['right']))}", flush=True)
                failures += len(wrong)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
