"""Whole models, compiled with tuned kernels."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tvmtc.api.arguments import (
    Batches,
    Code,
    File,
    Shapes,
    batch_text,
    full_dtype,
    is_file_name,
    is_from_pytorch,
    require_numbers,
    shape_texts,
    texts,
    warn,
)
from tvmtc.api.runs import folder_of
from tvmtc.exporting.building import run as exporting
from tvmtc.exporting.manifest import Manifest
from tvmtc.graph.batches import has_other_ranges
from tvmtc.graph.cut import Cut
from tvmtc.graph.load import load_model, traced
from tvmtc.graph.readers.recipe import network_of
from tvmtc.precision.images import Numbers, Preprocessing
from tvmtc.record.report import Report
from tvmtc.workload.layer import Network


def export(
    source: File | Report | Code,
    out: File,
    *,
    model: File | Code = None,
    example_inputs: Any = None,
    target: str | Sequence[str] | None = None,
    host: str | None = None,
    batch: Batches = None,
    input_shapes: Shapes | None = None,
    inputs: str | Sequence[str] = (),
    outputs: str | Sequence[str] = (),
    input_formats: str | Sequence[str] | Mapping[str, str] = (),
    keep_fp32: str | Sequence[str] = (),
    calibrate: File | None = None,
    image_size: Numbers = None,
    mean: Numbers = None,
    std: Numbers = None,
    tolerance: float | None = None,
    accumulate: str | None = None,
    dependent_launch: bool = True,
    jobs: int | None = None,
    progress: Callable[[str], None] | None = None,
) -> Manifest:
    """Compile a whole model with a run's kernels, or a model with predicted ones. Unapplied records warn.

    With a range of batches or shapes, or several targets, the one library serves them all. A library as `source`,
    with a `model`, gets that model's weights, and nothing is compiled.
    """
    require_numbers({"jobs": jobs})
    if isinstance(input_formats, Mapping):
        input_formats = [f"{name}={text}" for name, text in input_formats.items()]
    options = exporting.Options(
        model=None if model is None else _given(model, example_inputs, shape_texts(input_shapes)),
        targets=texts(target or ()),
        host=host,
        batch=batch_text(batch),
        input_shapes=shape_texts(input_shapes),
        cut=Cut(tuple(texts(inputs)), tuple(texts(outputs))),
        input_formats=texts(input_formats),
        keep_fp32=texts(keep_fp32),
        calibrate=None if calibrate is None else Path(calibrate),
        preprocessing=Preprocessing.of(image_size, mean, std),
        tolerance=tolerance,
        accumulate=accumulate,
        dependent_launch=dependent_launch,
        jobs=jobs,
    )
    given = _given(source, example_inputs if model is None else None, options.input_shapes)
    manifest = exporting.export(given, Path(out), options, progress or (lambda stage: None))
    warn(f"not applied: {line}" for line in manifest.unapplied_in_brief())
    return manifest


def _given(source: File | Report | Code, example_inputs: Any, input_shapes: Sequence[str]) -> Path | Network:
    if is_from_pytorch(source, example_inputs):  # for a range, a module must be traced with dynamic axes
        return load_model(traced(source, example_inputs, None, input_shapes if has_other_ranges(input_shapes) else ()))
    return folder_of(source) if is_file_name(source) or isinstance(source, Report) else network_of(source)


def relax_pass(run: File | Report | None = None, *, target: str | None = None, dtype: str | None = None) -> Any:
    """A TVM module pass that puts a run's kernels, or logged or predicted ones, into Relax functions."""
    from tvmtc.exporting.building.relax_pass import use_tuned_kernels  # this loads TVM

    folder = None if run is None else folder_of(run)
    return use_tuned_kernels(exporting.target_of(folder, target), folder, full_dtype(dtype))
