"""`tvmtc run`."""

from pathlib import Path
from typing import Any

import click

import tvmtc
from tvmtc.cli import arguments
from tvmtc.errors import UserError


@click.command()
@click.argument("library", type=click.Path(path_type=Path))
@click.option(
    "--input",
    "inputs",
    multiple=True,
    metavar="[NAME=]FILE",
    help="A .npy or .npz file, an image or a folder of images.  [default: noise]",
)
@click.option(
    "--input-shape",
    "input_shapes",
    multiple=True,
    metavar="[NAME=]1x3x224x224",
    help="The shape of noise or images, within the library's range.",
)
@arguments.image_options
@click.option("-o", "--output", type=click.Path(path_type=Path), help="Save the outputs, as .npz or .npy.")
@click.option("--check", type=click.Path(path_type=Path), help="Compare with this model file in its own runtime.")
@click.option(
    "--tolerance", type=arguments.Number(0), help="The error that --check allows.  [default: 0.02; quantized: 0.2]"
)
@click.option("--bench", is_flag=True, help="Print latency, throughput and each kernel's time.")
@click.option("--runs", type=click.IntRange(1, 10_000), default=500, show_default=True, help="Replays for --bench.")
@arguments.json_option
def run(library: Path, as_json: bool, **values: Any) -> None:
    """Run an exported model, check it against LiteRT, ONNX Runtime or PyTorch, and time it.

    LIBRARY is native code: run only ones that you trust.
    """
    from tvmtc.report import outputs

    outcome = tvmtc.run(library, **values)
    (arguments.print_json if as_json else outputs.show)(outcome)
    if outcome["failure"]:
        raise UserError(**outcome["failure"])
