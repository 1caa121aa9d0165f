"""Exported models on the GPU."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from tvmtc.api.arguments import Code, File, is_from_pytorch, require_numbers, shape_texts, texts
from tvmtc.api.arguments import Shapes as Sizes
from tvmtc.errors import UserError
from tvmtc.exporting import feeds, manifest
from tvmtc.exporting import reference as references
from tvmtc.exporting.building import frames
from tvmtc.exporting.running import overflow
from tvmtc.exporting.running.runtime import Model
from tvmtc.exporting.shapes import Fit, Shapes
from tvmtc.graph.load import traced
from tvmtc.graph.readers.input_shapes import parse_all
from tvmtc.precision.agreement import Agreement
from tvmtc.precision.images import Numbers, Preprocessing
from tvmtc.workload import extent
from tvmtc.workload.arrays import Arrays
from tvmtc.workload.op import by


def load(library: File) -> Model:
    """Put an exported model on the GPU."""
    return Model(library)


def check(
    model: Model,
    reference: File | Code,
    inputs: Mapping[str, np.ndarray] | None = None,
    *,
    tolerance: float | None = None,
) -> list[Agreement]:
    """Compare each output with the original file's or nn.Module's, in its own runtime, by default on seeded noise."""
    require_numbers({"tolerance": tolerance})
    arrays = feeds.noise(model.shapes.usual.inputs) if inputs is None else inputs
    return _check(model, model(arrays), arrays, reference, tolerance)


def run(
    library: File,
    inputs: str | Sequence[str] = (),
    *,
    input_shapes: Sizes | None = None,
    image_size: Numbers = None,
    mean: Numbers = None,
    std: Numbers = None,
    output: File | None = None,
    check: File | None = None,
    tolerance: float | None = None,
    bench: bool = False,
    runs: int = 500,
) -> dict[str, Any]:
    """Run a library on files, images or noise, and perhaps check and time it. Return what `tvmtc run --json` prints.

    Its `failure` has a `problem` and a `fix` if an output is not finite or fails the check.
    """
    require_numbers({"tolerance": tolerance})
    if tolerance is not None and not check:
        raise UserError("--tolerance has no effect without --check", "give --check the model file")
    described, kept = manifest.read(Path(library)), [Path(x) for x in (library, check) if x]
    how = Preprocessing.of(image_size, mean, std)
    frames.require_raw_pixels(described.frames, how)
    shapes, asked = Shapes(described), shape_texts(input_shapes)
    specs = (_asked_for(shapes, asked) if asked else shapes.usual).inputs
    feed = feeds.batches(texts(inputs) if inputs else (), specs, how, any_shape=bool(shapes.symbols and not asked))
    if output:
        kept += [feeds.named_file(text, described.inputs)[1] for text in texts(inputs)]
        feeds.require_output_name(Path(output), len(described.results), kept)
    model = Model(library)
    got = feed.gathered(results := [model(arrays) for arrays in feed.runs])
    if output:
        feeds.write(Path(output), got)
    outputs, failure = {name: _describe(name, parts) for name, parts in got.items()}, None
    checks = [_check(model, *run, check, tolerance) for run in zip(results, feed.runs, strict=True)] if check else []
    for found in (max(each, key=lambda x: x.error) for each in zip(*checks, strict=True)):
        verdict = {"error": _finite(found.error), "tolerance": found.tolerance, "passed": found.passed}
        outputs[found.output]["check"] = verdict
        if not (found.passed or failure):
            fix = "if it is the file that was exported, export it with --calibrate and inputs like these"
            failure = UserError(f"{found.output!r:.80} differs from what {check} gives", fix)
    try:
        for arrays, result in zip(feed.runs, results, strict=True):
            overflow.require_finite(model, arrays, result)
    except UserError as error:
        failure = error
    card = model.variants[0].card
    outcome = {"model": described.model, "card": card, "noise": not inputs, "outputs": list(outputs.values())}
    if feed.images:
        first, *more = next(iter(got.values()))
        rows = first if not more and first.shape[:1] == (len(feed.images),) else [None] * len(feed.images)
        pairs = zip(feed.images, rows, strict=True)
        outcome["images"] = [{"file": str(file), "argmax": None if y is None else int(y.argmax())} for file, y in pairs]
    if bench:
        timing = asdict((bound := model.bind(feed.runs[0])).bench(runs))
        times = zip(bound.launches, timing.pop("kernel_us"), strict=True)
        outcome |= timing | {"kernels": [{**asdict(launch), "time_us": time} for launch, time in times]}
    return outcome | {"failure": failure and vars(failure)}


def _asked_for(shapes: Shapes, asked: Sequence[str]) -> Fit:
    """An input that is not named follows the others, where they share a size."""
    if any(".." in text.rpartition("=")[2] for text in asked):
        raise UserError("--input-shape has a range, and a run has one shape", "give a number for each size")
    given = parse_all(asked, {x.name: tuple(by([size]) for size in x.shape) for x in shapes.inputs})
    pairs = (pair for x in shapes.inputs for pair in zip(x.shape, given.get(x.name, ()), strict=False))
    stated = {size: value for size, value in pairs if extent.varies(size)}
    others = zip(shapes.inputs, shapes.usual.inputs, strict=True)
    return shapes.of([given.get(x.name) or list(map(stated.get, x.shape, usual.shape)) for x, usual in others])


def _check(
    model: Model, got: Arrays, inputs: Arrays, reference: File | Code, tolerance: float | None
) -> list[Agreement]:
    described, ordered = model.manifest, {spec.name: inputs[spec.name] for spec in model.manifest.inputs}
    copies = model.shapes.of([x.shape for x in ordered.values()]).copies
    inputs = frames.for_the_model(ordered, described.frames)
    if is_from_pytorch(reference):
        from tvmtc.graph.readers.fx.modules import as_examples

        reference = traced(reference, as_examples(reference, references.samples_of(inputs, copies)[0]))
    else:
        reference = Path(reference)
    return references.check(
        got,
        reference,
        inputs,
        copies=copies,
        quantized=described.quantized,
        cut_off=described.cut_off,
        tolerance=tolerance,
    )


def _describe(name: str, parts: Sequence[np.ndarray]) -> dict[str, Any]:
    array = parts[0] if len(parts) == 1 else np.concatenate([x.ravel() for x in parts])
    values = array.astype(np.float64)
    described = {"name": name, "shape": list(array.shape), "dtype": str(array.dtype)}
    if not array.size:
        return described | dict.fromkeys(("min", "max", "argmax"))
    return described | {"min": _finite(values.min()), "max": _finite(values.max()), "argmax": int(values.argmax())}


def _finite(number: float) -> float | None:
    """JSON has no infinity."""
    return float(number) if math.isfinite(number) else None
