"""Inputs: their layers, and a model to try."""

import os
from dataclasses import replace
from pathlib import Path

from typing_extensions import Unpack

from tvmtc.api.arguments import Code, File, Selection, as_typed, is_file_name, is_from_pytorch
from tvmtc.errors import UserError
from tvmtc.graph.cut import Cut
from tvmtc.graph.load import at_one_shape, load, load_model, selected, traced
from tvmtc.graph.readers.recipe import network_of
from tvmtc.workload.layer import Network
from tvmtc.workload.op import Op


def tasks(source: File | Op | Code = None, **selection: Unpack[Selection]) -> Network:
    """The distinct layers of a model, a recipe, one Conv or TVM's code. `conv` is the text of --conv instead.

    Those of a range of shapes are at a typical one.
    """
    return at_one_shape(layers_of(source, selection))


def layers_of(source: File | Op | Code, selection: Selection) -> Network:
    typed = as_typed(selection)
    if is_from_pytorch(source, examples := selection.get("example_inputs")) and not typed.get("conv"):
        origin = traced(source, examples, typed.get("batch"), typed["input_shapes"])
        origin = replace(origin, cut=Cut(tuple(typed["inputs"]), tuple(typed["outputs"])))
        network = selected(load_model(origin), typed["layers"])
    elif source is None or is_file_name(source):
        network = load(source, **typed)
    elif given := [name for name, value in typed.items() if value and name != "layers"]:
        raise UserError(f"{given[0]} has no effect on a Conv, TE, TIR or Relax", "drop it, and give the sizes there")
    else:
        network = selected(network_of(source), typed["layers"])
    if not is_file_name(source):
        return replace(network, identity="".join(x.workload.key for x in network.layers if x.workload))
    is_file = os.path.isfile(path := os.path.expanduser(source))  # noqa: PTH111, PTH113 (or else a shipped recipe)
    return replace(network, identity=os.path.relpath(os.path.realpath(path)) if is_file else network.name)


def sample(path: File = "resnet_fp16.tflite", *, seed: int = 0) -> Path:
    """Write a float16 ResNet-50 with random weights."""
    from tvmtc.graph.sample import write_resnet50  # with TFLite's schema, which is slow to import

    if Path(path).exists():
        raise UserError(f"{path} exists already", "remove it, or give another path")
    write_resnet50(Path(path), seed)
    return Path(path)
