"""Tune a range of batches or shapes: one run for each part of it that an export compiles."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvmtc.errors import UserError
from tvmtc.graph.bands import bands_of
from tvmtc.graph.batches import Span, of_one_sample
from tvmtc.graph.load import sized
from tvmtc.graph.model import Model
from tvmtc.precision.data import open_data
from tvmtc.precision.sizing import example_of
from tvmtc.record.folder import RunFolder
from tvmtc.record.report import Report
from tvmtc.tuning.machine import Target
from tvmtc.tuning.options import Options
from tvmtc.tuning.sharing import Sharing
from tvmtc.tuning.stages import Progress, Run
from tvmtc.workload import extent
from tvmtc.workload.op import by


def tune_batches(model: Model, span: Span, options: Options, progress: Progress, target: Target) -> Report:
    largest, *smaller = buckets = span.buckets
    share, shapes = _share(options, len(buckets)), of_one_sample(model.origin.input_shapes)
    first = Run(model, share, _told(progress, f"batch {largest}"), target)
    others = f" The folder batches/ has a run for each of {', '.join(map(str, reversed(smaller)))}." * bool(smaller)
    first.notes.append(f"This is batch {largest} of the range {span}.{others}")
    parts = [
        _Part(f"batch {x}", model.at(x), first.folder.of_batch(x), {"batch": x, "input_shapes": shapes})
        for x in smaller
    ]
    return _execute(first, parts, options, progress)


def tune_shapes(model: Model, options: Options, progress: Progress, target: Target) -> Report:
    """Each band at its typical shape. Types and scales come from the shape of the calibration data."""
    largest, *smaller = bands = bands_of(model.input_shapes)
    share, shapes = _share(options, len(bands)), [extent.at(model.input_shapes, x.typical) for x in bands]
    first_label, *labels = (" and ".join(map(by, each)) for each in shapes)
    data = open_data(options.calibrate, options.wishes.preprocessing) if options.calibrate else None
    example = Run(sized(model, example_of(model, data)), share, progress, target)
    network = replace(sized(model, largest.typical), origin=model.origin)  # the run folder names the whole range
    first = Run(network, share, _told(progress, first_label), target, (example.precision, example.half_sums))
    others = f" The folder shapes/ has a run for each of {', '.join(reversed(labels))}." * bool(smaller)
    first.notes.append(f"This is the shape {first_label} of the range.{others}")
    parts = []
    for band, label in zip(smaller, labels, strict=True):
        origin = (own := sized(model, band.typical)).origin
        selection = {"batch": origin.batch, "input_shapes": origin.input_shapes}
        parts.append(_Part(label, own, first.folder.of_band(band.name), selection))
    return _execute(first, parts, options, progress)


@dataclass(frozen=True)
class _Part:
    label: str
    model: Model
    folder: RunFolder
    selection: Mapping[str, Any]  # that would give it


def _share(options: Options, runs: int) -> Options:
    if options.passes not in (None, "fwd"):
        raise UserError("a range is for inference", "drop --pass, or give --batch and --input-shape plain numbers")
    trials, seconds = options.trials and -(-options.trials // runs), options.seconds and options.seconds / runs
    return replace(options, trials=trials, seconds=seconds)


def _told(progress: Progress, label: str) -> Progress:
    return lambda status: progress(replace(status, stage=f"{label}: {status.stage}"))


def _execute(first: Run, smaller: Sequence[_Part], options: Options, progress: Progress) -> Report:
    """The largest comes first, and gives the others their types, their scales and the form of their weights."""
    first.request = options.to_json((1 + len(smaller)) * first.distinct)
    report, target = first.execute(), first.target
    assert isinstance(first.network, Model)
    sharing = Sharing(first.network, ((x.nodes, x.candidate) for x in first.folder.read_winners()), target.gpu)
    for part in smaller:
        selection = {**options.selection, **part.selection}
        own = replace(first.options, out=part.folder.path, baselines=(), selection=selection)
        Run(part.model, own, _told(progress, part.label), target, (first.precision, first.half_sums), sharing).execute()
    return replace(report, seconds=round(time.monotonic() - first.start, 1))
