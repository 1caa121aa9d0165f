"""A model, a recipe or one layer against a card."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tvmtc.errors import UserError
from tvmtc.explain.chips import Chip
from tvmtc.explain.layers import LayerFinding, examine
from tvmtc.explain.types import Answer, overall
from tvmtc.paths import shipped
from tvmtc.workload.conv import DIRECTIONS, Conv
from tvmtc.workload.layer import Layer, Network


@dataclass(frozen=True)
class ModelFindings:
    source: str
    chip: Chip
    layers: tuple[LayerFinding, ...]
    notes: tuple[str, ...]
    tune: str | None = None  # the command for all of its layers
    export: str | None = None  # the command for a model's file
    export_problem: str = ""  # why that would be refused

    @property
    def tensor_cores(self) -> Answer:
        return overall("unknown" if it.eligible is None else "yes" if it.eligible else "no" for it in self.layers)

    def share(self, layers: Sequence[LayerFinding]) -> float:
        """Of the model's arithmetic."""
        return sum(layer.flop for layer in layers) / (sum(layer.flop for layer in self.layers) or 1)

    @property
    def eligible_share(self) -> float:
        return self.share([layer for layer in self.layers if layer.eligible])

    @property
    def tuned_on_tensor_cores(self) -> list[LayerFinding]:
        """The layers for which `tvmtc tune` has such kernels."""
        return [layer for layer in self.layers if layer.tuned and not layer.cuda_cores]


def is_model(source: str) -> bool:
    """A model's file, or a recipe by its file or its name."""
    path = Path(source)
    if path.suffix.lower() in (".onnx", ".tflite", ".pt2", ".py"):
        return True
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on an overlong name)
        recipes = {recipe.stem for recipe in shipped("recipes").glob("[!_]*.py")}
        return source.lower().replace("-", "_") in recipes
    with path.open("rb") as file:
        head = file.read(8)
    return head[4:] == b"TFL3" or (head[:1] == b"\x08" and head[2:3] in (b"\x12", b"\x1a", b"\x28", b"\x3a"))


def read(
    source: str | None,
    chip: Chip,
    *,
    conv: str | None = None,
    batch: int | None = None,
    input_shapes: Sequence[str] = (),
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    layers: Sequence[str] = (),
    passes: str | None = None,
    network: Network | None = None,
) -> ModelFindings:
    """`network` is what the other arguments give, if that has been read."""
    from tvmtc.graph.load import at_one_shape, load  # these are slow to import, and profiles do without them
    from tvmtc.graph.model import Model
    from tvmtc.tuning.passes import with_passes

    if passes not in (None, "all", *DIRECTIONS):
        raise UserError(f"there is no pass called {passes!r}", f"use one of {', '.join(DIRECTIONS)} or all")
    network = network or load(
        source, conv=conv, batch=batch, input_shapes=input_shapes, inputs=inputs, outputs=outputs, layers=layers
    )
    words = ["--conv", conv or ""] if source is None else [f"./{source}" if source.startswith("-") else source]
    words += ["--batch", str(batch)] * (batch is not None)
    for option, texts in {"--input-shape": input_shapes, "--inputs": inputs, "--outputs": outputs}.items():
        words += [word for text in texts for word in (option, text)]
    training = passes not in (None, "fwd")
    shown = at_one_shape(network)
    if training and isinstance(shown, Model):
        shown = shown.plainly()
    findings = tuple(
        examine(it, chip, words + _selecting(it, passes, source is not None), network.connected)
        for it in with_passes(shown, passes).layers
    )
    found = ModelFindings(source or network.name, chip, findings, shown.notes)
    if not any(finding.tuned for finding in findings):
        return found
    words += ["--target", chip.target]
    chosen = [word for text in layers for word in ("--layers", text)] + ["--pass", passes or ""] * bool(passes)
    found = replace(found, tune=shlex.join(["tvmtc", "tune", *words, *chosen]))
    if training or not isinstance(network, Model):
        return found
    from tvmtc.graph.advice import plan_or_advise

    try:
        plan_or_advise(network)
    except UserError as error:
        return replace(found, export_problem=f"{error.problem}. To export it, {error.fix}")
    return replace(found, export=shlex.join(["tvmtc", "export", *words]))


def _selecting(layer: Layer, passes: str | None, by_name: bool) -> list[str]:
    """A pass is selected by its forward layer's name. Only `all` gives the forward pass of a training step."""
    name = layer.nodes[0] if passes and layer.nodes else layer.name
    direction = layer.workload.direction if isinstance(layer.workload, Conv) else "fwd"
    return ["--layers", name] * by_name + (["--pass", passes if direction == "fwd" else direction] if passes else [])
