"""`tvmtc export`."""

import shlex
import warnings
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import tvmtc
from tvmtc.cli import arguments
from tvmtc.errors import UserNotice

if TYPE_CHECKING:
    from tvmtc.exporting.manifest import Manifest


@click.command()
@click.argument("source", metavar="DIR|MODEL|LIBRARY", type=click.Path(path_type=Path))
@click.option(
    "-o", "--out", type=click.Path(path_type=Path), default="model.so", show_default=True, help="The library."
)
@click.option(
    "--bundle",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Also write a C interface, its runtime and an example there. Without -o, the library goes only there.",
)
@click.option(
    "--triton",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Also add the library to this model repository for Triton Inference Server.",
)
@click.option("--model", type=click.Path(path_type=Path), help="The model file, if it has moved or has new weights.")
@click.option(
    "--input-format",
    "input_formats",
    multiple=True,
    metavar="[NAME=]uint8,nhwc",
    help="Take an input as uint8, fp16 or fp32, and with nhwc channels-last. The library applies --mean and --std.",
)
@click.option("--keep-fp32", multiple=True, metavar="LAYERS", help="Run these in fp32: names, globs or positions.")
@click.option(
    "--calibrate", type=click.Path(path_type=Path), metavar="DATA", help="Inputs or images on which to check fp16."
)
@arguments.image_options
@click.option("--tolerance", type=float, help="Widen layers until the error is below this.  [default: 0.02]")
@click.option(
    "--accumulate",
    type=arguments.SUM_TYPES,
    help="With fp16, layers whose error allows it sum in fp16.  [default: the run's, or else fp32]",
)
@click.option("--target", multiple=True, help="A card, such as rtx3090. May be repeated.  [default: the run's]")
@click.option(
    "--host",
    metavar="x86_64|aarch64",
    help="The processor that will load it.  [default: aarch64 for an Orin or a GH200, and else this machine's]",
)
@click.option("--batch", type=arguments.Batch(), help="The batch size, or a range: 1..32.  [default: the run's]")
@arguments.shape_and_cut_options
@click.option(
    "--dependent-launch/--no-dependent-launch",
    default=True,
    show_default=True,
    help="Let each kernel overlap the one before it (sm_90 and later).",
)
@click.option("--jobs", type=click.IntRange(1, 256), help="Builder processes.  [default: one for each core]")
@arguments.json_option
def export(source: Path, out: Path, bundle: Path | None, triton: Path | None, as_json: bool, **values: Any) -> None:
    """Compile a whole model, with its tuned kernels, into one library.

    DIR is the folder of a finished `tvmtc tune`. A MODEL file gets logged or predicted kernels. A LIBRARY gets the
    weights of --model, and nothing is compiled. No GPU is needed.
    """
    warnings.simplefilter("ignore", UserNotice)  # the output lists what was not applied
    if bundle and click.get_current_context().get_parameter_source("out") is click.core.ParameterSource.DEFAULT:
        out = bundle / out
    manifest = tvmtc.export(source, out, progress=lambda stage: click.echo(stage, err=True), **values)
    if bundle:
        click.echo(f"wrote the bundle {tvmtc.bundle(out, bundle)}", err=True)
    if triton:
        click.echo(f"wrote Triton's model {tvmtc.triton_repository(out, triton)}", err=True)
    if as_json:
        arguments.print_json({**manifest.to_json(), "library": str(out)})
    else:
        _show(manifest, out)


def _show(manifest: "Manifest", path: Path) -> None:
    from tvmtc.exporting.shapes import Shapes, spelt
    from tvmtc.report.terminal import Terminal
    from tvmtc.text import counted
    from tvmtc.workload.hosts import NATIVE

    out, size = Terminal(), path.stat().st_size / 1e6
    cards = ", and ".join(dict.fromkeys(f"the {x.card} ({x.arch})" for x in manifest.variants))
    elsewhere = f", on {manifest.host}" * (manifest.host != NATIVE)
    out.say(f"Wrote {path} ({size:.1f} MB): {manifest.model} for {cards}{elsewhere}.")
    shapes = Shapes(manifest)
    for role, specs in (("input", shapes.inputs), ("output", manifest.results_among(shapes.outputs))):
        for spec in specs:
            out.say(
                f"  {role} {spec.name}: {'up to ' * (spec.name in manifest.shapes)}{spelt(spec.shape)} {spec.dtype}"
            )
    launches = [launch for variant in manifest.variants for launch in variant.launches]
    sources = Counter(launch.source for launch in launches)
    parts = ", ".join(f"{count} {source}" for source, count in sources.most_common())
    overlapping = sum(launch.dependent for launch in launches)
    among = f" in {len(manifest.variants)} variants" * bool(manifest.more_variants)
    out.say(f"{counted(len(launches), 'kernel')}{among}, {overlapping} with dependent launch: {parts}.")
    for line in (*(f"Not applied: {line}." for line in manifest.unapplied_in_brief()), *manifest.notes):
        out.say(line)
    out.verbatim(f"Next: {shlex.join(['tvmtc', 'run', str(path), '--bench'])}")
