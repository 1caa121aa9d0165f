"""Run a model file in its own runtime, LiteRT, ONNX Runtime or PyTorch, and compare outputs."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tvmtc.errors import UserError, brief
from tvmtc.exporting import excerpts, feeds
from tvmtc.exporting.manifest import TensorSpec
from tvmtc.graph.cut import WHOLE, Cut
from tvmtc.graph.ir import Graph
from tvmtc.graph.load import load_model
from tvmtc.graph.model import Origin
from tvmtc.graph.names import numbered
from tvmtc.graph.readers.source import locate, read
from tvmtc.precision.agreement import FLOAT_TOLERANCE, QUANTIZED_TOLERANCE, Agreement, Measure
from tvmtc.workload.conv import by

Arrays = Mapping[str, np.ndarray]
_RUNTIMES = {"tflite": ("LiteRT", "ai_edge_litert.interpreter"), "onnx": ("ONNX Runtime", "onnxruntime")}
_RUNTIMES["pt2"] = ("PyTorch", "tvmtc.graph.readers.fx.programs")


def cut_off(graph: Graph) -> list[TensorSpec] | None:
    """As a manifest has it."""
    specs = [TensorSpec(name=x["name"], shape=list(x.shape), dtype=x.dtype) for x in graph.cut_off or ()]
    return None if graph.cut_off is None else specs


def check(
    got: Arrays,
    model: Path | Origin,
    inputs: Arrays,
    *,
    copies: int,
    quantized: bool,
    cut_off: Sequence[TensorSpec] | None = None,
    tolerance: float | None = None,
) -> list[Agreement]:
    """`got` is what a library of `model` gave on these inputs. Its manifest has the next three arguments."""
    cut = WHOLE if cut_off is None else Cut(tuple(inputs), tuple(got))
    for name, x in feeds.noise(cut_off or ()).items():  # the part may still need the shapes that follow from them
        inputs = {**inputs, name: np.concatenate([x] * copies) if x.ndim > 1 else x}
    want = run(model, inputs, copies, cut.outputs)
    if tolerance is None:
        tolerance = QUANTIZED_TOLERANCE if quantized else FLOAT_TOLERANCE
    alike = {n: (y.ndim, y.dtype) for n, y in got.items()} == {n: (y.ndim, y.dtype) for n, y in want.items()}
    measures = dict.fromkeys(got, Measure())
    if alike and any(y.dtype.kind in "biu" or Measure()(got[name], y) > tolerance for name, y in want.items()):
        measures |= _measures(model, samples_of(inputs, copies)[0], cut)
    if not alike or any(y.shape != want[name].shape and measures[name].rows is None for name, y in got.items()):
        raise UserError("the reference has other outputs than the library", "check the model that was exported")
    return [Agreement(name, measures[name](got[name], want[name]), tolerance) for name in got]


def _measures(model: Path | Origin, sample: Arrays, cut: Cut) -> dict[str, Measure]:
    """An output's type does not tell: a uint8 one may hold classes or probabilities."""
    shapes = tuple(f"{name}={by(x.shape)}" for name, x in sample.items() if x.ndim)
    origin = model if isinstance(model, Origin) else Origin(model)
    outputs = load_model(replace(origin, input_shapes=shapes, cut=cut)).graph.outputs
    return dict(zip(numbered([name for name, _ in outputs]), (Measure.of(y) for _, y in outputs), strict=True))


def samples_of(inputs: Arrays, copies: int) -> list[dict[str, np.ndarray]]:
    return [{n: np.split(x, copies)[at] if x.ndim > 1 else x for n, x in inputs.items()} for at in range(copies)]


def run(model: Path | Origin, inputs: Arrays, copies: int = 1, outputs: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """A batch of `copies` runs one sample at a time, as the file may fix its batch at 1.

    With `outputs`, they and the inputs may be any of the model's tensors.
    """
    path = model.path if isinstance(model, Origin) else locate(model)
    kind, data = ("pt2", model.content) if isinstance(model, Origin) else read(path)
    if kind not in _RUNTIMES:
        raise UserError(f"{path} is a recipe, not a model", "give the model file that was exported")
    title, package = _RUNTIMES[kind]
    extra = "torch" if kind == "pt2" else "check"
    try:
        module = importlib.import_module(package)
    except ImportError:
        raise UserError(f"checking {path.name} needs {title}", f"pip install 'tvmtc[{extra}]'") from None
    samples = samples_of(inputs, copies)
    try:
        if kind == "pt2":
            results = [module.run(data, sample) for sample in samples]
        elif kind == "tflite":
            results = _litert(module, path, excerpts.of_tflite(data, inputs, outputs) if outputs else None, samples)
        else:
            part = excerpts.of_onnx(data, samples[0], outputs) if outputs else excerpts.resized_onnx(data, samples[0])
            results = _onnx_runtime(module, path, part, samples)
    except Exception as error:  # each runtime has exceptions of its own
        raise UserError(f"{title} cannot run {path}: {brief(error)}", "check the model that was exported") from None
    return (
        results[0] if copies == 1 else {n: np.concatenate([np.atleast_1d(r[n]) for r in results]) for n in results[0]}
    )


def _litert(module: Any, path: Path, part: bytes | None, samples: Sequence[Arrays]) -> list[dict[str, np.ndarray]]:
    interpreter = module.Interpreter(model_content=part) if part else module.Interpreter(model_path=str(path))
    for details in interpreter.get_input_details():
        interpreter.resize_tensor_input(details["index"], samples[0][details["name"]].shape)
    interpreter.allocate_tensors()
    results = []
    for sample in samples:
        interpreter.reset_all_variables()
        for details in interpreter.get_input_details():
            interpreter.set_tensor(details["index"], sample[details["name"]])
        interpreter.invoke()
        outputs = interpreter.get_output_details()
        names = numbered([y["name"] for y in outputs])
        results.append({name: interpreter.get_tensor(y["index"]) for name, y in zip(names, outputs, strict=True)})
    return results


def _onnx_runtime(
    module: Any, path: Path, part: bytes | None, samples: Sequence[Arrays]
) -> list[dict[str, np.ndarray]]:
    options = module.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = module.GraphOptimizationLevel.ORT_DISABLE_ALL  # the file as it is written
    if part:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    session = module.InferenceSession(part or str(path), options, providers=["CPUExecutionProvider"])
    names = [y.name for y in session.get_outputs()]
    return [dict(zip(numbered(names), session.run(names, sample), strict=True)) for sample in samples]
