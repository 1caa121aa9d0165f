"""Find the model that an export is of."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tvmtc.compat.custom import Custom
from tvmtc.errors import UserError
from tvmtc.graph.bands import Band
from tvmtc.graph.batches import Batch, of_one_sample, settle
from tvmtc.graph.cut import WHOLE, Cut
from tvmtc.graph.load import load_model
from tvmtc.graph.model import Model, Origin
from tvmtc.graph.readers.layer_list import as_model
from tvmtc.record.folder import RunFolder
from tvmtc.record.origin import recall
from tvmtc.workload.layer import Network


def model_of(
    folder: Path | None, given: Path | Network | None, batch: Batch, shapes: Sequence[str], cut: Cut = WHOLE
) -> Model:
    """What is `given`, or else what the run was tuned from. Its layers have the names that the run knows them by."""
    model = _read(folder, given, batch, shapes, cut)
    return model.named_as({x for winner in RunFolder(folder).read_winners() for x in winner.nodes}) if folder else model


def _read(folder: Path | None, given: Path | Network | None, batch: Batch, shapes: Sequence[str], cut: Cut) -> Model:
    origin = as_tuned(folder) if folder and not isinstance(given, Network) else None
    if isinstance(given, Path):
        origin = replace(origin, path=given) if isinstance(origin, Origin) else Origin(given)
    elif given:
        origin = given.origin if isinstance(given, Model) and given.origin.content and (batch or shapes) else given
    elif origin is None:
        raise UserError(f"{folder} does not name a model file", "pass --model with a model file or a recipe")
    elif isinstance(origin, Origin) and not origin.path.is_file():
        raise UserError(f"{folder} was tuned from {origin.path}, which is gone", "pass --model with its path")
    if isinstance(origin, Origin):
        kept = of_one_sample(origin.input_shapes) if batch else origin.input_shapes  # a new batch replaces a range
        batch = batch or (None if settle(None, shapes).span else origin.batch)
        shapes = tuple(shapes) or kept
        return load_model(Origin(origin.path, batch, shapes, cut.over(origin.cut), origin.content), digested=True)
    if cut:
        raise UserError(f"--inputs and --outputs are for model files, not for {origin.name}", "drop them")
    if batch or shapes:
        raise UserError(f"the shapes of {origin.name} are fixed", "drop --batch and --input-shape, or give a recipe")
    return as_model(origin)


def folder_at(folder: Path, batch: int) -> Path:
    """The run that has the kernels of that batch: one within a run over a range, or else that itself."""
    inner = RunFolder(folder).of_batch(batch)
    span = origin.span if inner.finished and isinstance(origin := recall(folder), Origin) else None
    return inner.path if span and batch in span.buckets[1:] else folder


def folder_for(folder: Path, band: Band) -> Path:
    """Likewise for a band of shapes."""
    inner = RunFolder(folder).of_band(band.name)
    return inner.path if inner.finished and isinstance(origin := recall(folder), Origin) and origin.ranged else folder


def as_tuned(folder: Path) -> Origin | Network | None:
    """A user's own TIR comes with any cast that the run gave it."""
    if not isinstance(origin := recall(folder), Network):
        return origin
    tuned = (winner.candidate.variant.outer for winner in RunFolder(folder).read_winners())
    casts = {op.digest: op.cast for op in tuned if isinstance(op, Custom)}
    layers = [
        replace(x, workload=replace(op, cast=casts.get(op.digest, ""))) if isinstance(op := x.workload, Custom) else x
        for x in origin.layers
    ]
    return replace(origin, layers=tuple(layers))
