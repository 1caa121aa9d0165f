"""Options that several commands share."""

import contextlib
import json
import math
import re
import shlex
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])
STRATEGY_NAMES = ("tvmtc", "metaschedule", "ansor")
_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "tf32": "tf32", "fp32": "float32", "int8": "int8"}
_DTYPES |= {"fp8": "float8_e4m3fn"}
_DTYPES |= {name: name for name in _DTYPES.values()}
_SECONDS = {"h": 3600, "m": 60, "s": 1, "": 1}
_AMOUNT = r"(\d+\.?\d*|\.\d+)\s*(?:(h)(?:ours?|rs?)?|(m)(?:in(?:ute)?s?)?|(s)(?:ec(?:ond)?s?)?|$)\s*"


class Duration(click.ParamType):
    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        text = str(value).strip().lower()
        seconds = sum(float(number) * _SECONDS["".join(unit)] for number, *unit in re.findall(_AMOUNT, text))
        if re.sub(_AMOUNT, "", text) or not 0 < seconds < math.inf:
            self.fail(f"{value!r} is not a length of time; write it as 90s, 5m or 1h30m", param, ctx)
        return min(seconds, 1e6)  # longer waits overflow the system's timers


class Number(click.FloatRange):
    """A range alone lets NaN through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if not math.isfinite(number := float(super().convert(value, param, ctx))):
            self.fail(f"{value!r} is not a finite number", param, ctx)
        return number


class Batch(click.ParamType):
    """A range stays text."""

    name = "n|a..b"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value if ".." in str(value) else click.IntRange(1).convert(value, param, ctx)


class Group(click.Group):
    """Of an option that is given twice, click would take the second and say nothing."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        own, given = click.Context(command or self, ctx, name), list[click.Parameter]()
        with contextlib.suppress(click.UsageError):  # the command reports it
            given = own.command.make_parser(own).parse_args(list(rest))[2]
        single = [x for x in given if isinstance(x, click.Option) and not (x.multiple or x.is_bool_flag)]
        for key, count in Counter(option.name for option in single).items():
            if count > 1:
                flags = " and ".join(option.opts[-1] for option in single if option.name == key)
                raise click.UsageError(f"{flags} were given; give only one of them", own)
        return name, command, rest


class Padding(click.ParamType):
    name = "auto|none|N"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int | None:
        text = str(value).strip().lower()
        if text in ("auto", "none"):
            return None if text == "auto" else 0
        if not re.fullmatch(r"[0-9]{1,3}", text) or int(text) > 256:
            self.fail(f"{value!r} is not auto, none or a multiple up to 256, such as 4, 8 or 16", param, ctx)
        return int(text)


def _stack(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


SUM_TYPES = click.Choice(["fp32", "fp16"], case_sensitive=False)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else, on standard output.")

shape_and_cut_options: Any = _stack(
    click.option(
        "--input-shape",
        "input_shapes",
        multiple=True,
        metavar="[NAME=]1x3x224x224",
        help="The shape of an input. Repeat it for several. Any size may be a range: 256..1024.",
    ),
    click.option("--inputs", multiple=True, metavar="TENSORS", help="Start the model at these tensors."),
    click.option("--outputs", multiple=True, metavar="TENSORS", help="End the model at these tensors."),
)

input_options: Any = _stack(
    click.option("--conv", metavar="TEXT", help='One convolution: "n=1,c=3,h=224,w=224,k=64,r=7,s=7,stride=1,pad=3".'),
    click.option("--batch", type=Batch(), help="Replace a dynamic batch, or one of 1. 1..32 is a range.  [default: 1]"),
    shape_and_cut_options,
    click.option(
        "--layers",
        multiple=True,
        metavar="LIST",
        help="Only these layers: names, globs, or positions in `tasks`, such as conv1,conv5*,20-24.",
    ),
)

image_options: Any = _stack(
    click.option(
        "--image-size",
        metavar="N|HxW",
        help="Scale an image's shorter side to N, or both sides, before cropping.",
    ),
    click.option("--mean", metavar="R,G,B", help="Subtract this from pixels, which run from 0 to 1.  [default: 0]"),
    click.option("--std", metavar="R,G,B", help="Then divide them by this.  [default: 1]"),
)

tuning_options: Any = _stack(
    click.option("--target", default="auto", help="A card, such as rtx3090 or sm_86.  [default: this machine's]"),
    click.option(
        "--trials",
        type=click.IntRange(0),
        help="Candidates for all kernels together.  [default: up to 48 a kernel, or 256 if that is more]",
    ),
    click.option("--time", "seconds", type=Duration(), help="How long each strategy may search, such as 90s or 5m."),
    click.option(
        "--pad-channels",
        type=Padding(),
        default="auto",
        help="Pad input channels to a multiple.  [default: auto, which tries none, 4, 8 and 16]",
    ),
    click.option(
        "--dtype",
        type=click.Choice(list(_DTYPES), case_sensitive=False),
        metavar="fp16|bf16|tf32|fp32|int8|fp8",
        callback=lambda ctx, param, value: _DTYPES.get(value),
        help="The type to tune in.  [default: each layer's own, but fp16 for fp32]",
    ),
    click.option(
        "--accumulate",
        type=SUM_TYPES,
        default="fp32",
        show_default=True,
        help="With fp16, layers whose error allows it sum in fp16, which is twice as fast on GeForce cards.",
    ),
    click.option(
        "--calibrate",
        type=click.Path(path_type=Path),
        metavar="DATA.npz|DIR",
        help="Sample inputs, or a folder of images: they give int8 and fp8 their scales, and each cast its error.",
    ),
    image_options,
    click.option(
        "--clipping",
        type=click.Choice(["auto", "minmax", "percentile", "entropy", "mse"], case_sensitive=False),
        help="How int8's ranges are chosen.  [default: auto, the best for the model's outputs]",
    ),
    click.option(
        "--tolerance", type=float, help="Keep layers out of 8 bits until the error is below this.  [default: 0.1]"
    ),
    click.option(
        "--pass",
        "passes",
        type=click.Choice(["fwd", "dgrad", "wgrad", "all"], case_sensitive=False),
        help="Tune a gradient, or all three passes of a training step.  [default: fwd]",
    ),
    click.option("--template", metavar="NAME", help="Search only this template, such as mma or wgmma."),
    click.option("--knobs", metavar="NAME=N,...", help="Fix knobs of that template. All of them name one kernel."),
    click.option(
        "--dependent-launch",
        is_flag=True,
        help="Also try kernels that overlap the one before them (sm_90 and later).",
    ),
    click.option("--out", type=click.Path(path_type=Path), help="The run folder.  [default: tvmtc-runs/INPUT-TARGET]"),
    click.option("--fresh", is_flag=True, help="Use no earlier logs, neither shipped ones nor the run folder's."),
    click.option(
        "--timeout", type=Duration(), default="10s", show_default=True, help="How long one candidate may run."
    ),
    click.option("--jobs", type=click.IntRange(1, 256), help="Builder processes.  [default: one for each core]"),
    click.option("--seed", type=click.IntRange(0, 2**30), default=0, help="The search's seed.  [default: 0]"),
    click.option("--devices", metavar="all|0,2-3", help="The local GPUs to measure on.  [default: the first]"),
    click.option("--rpc", metavar="HOST:PORT", help="Measure on the servers of this tracker."),
    click.option(
        "--rpc-key", metavar="KEY", help="Use the servers with this key.  [default: the only key, or the target]"
    ),
    click.option(
        "--rpc-wait", type=Duration(), default="2m", show_default=True, help="How long to wait for a free server."
    ),
)


def print_json(data: object) -> None:
    click.echo(json.dumps(data, indent=1))


def command_line() -> str:
    """This command, quoted so that it can be pasted into a shell."""
    return shlex.join(["tvmtc", *sys.argv[1:]])
