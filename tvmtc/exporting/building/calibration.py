"""The stored 8-bit scales of a float model's layers, if they were chosen for the weights that are being exported."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from tvmtc.errors import UserError
from tvmtc.graph.model import Model
from tvmtc.graph.passes.casts import shorten_epilogues
from tvmtc.precision import scales
from tvmtc.precision.data import listed
from tvmtc.precision.graph import Parts
from tvmtc.precision.widening import Types, parted
from tvmtc.text import counted
from tvmtc.workload.arrays import Arrays
from tvmtc.workload.conv import Conv
from tvmtc.workload.dtypes import FP8, short
from tvmtc.workload.layer import Layer

_AGAIN = "tune this model with --dtype {} --calibrate data.npz, or in another type"


@dataclass(frozen=True)
class Calibration:
    nodes: Mapping[str, Arrays] = field(default_factory=dict)
    notes: Sequence[str] = ()


def as_calibrated(folder: Path | None, model: Model) -> tuple[Model, Types]:
    """The model with the layers that were calibrated, and the types of those that were kept in floats.

    Scales belong to the tensors where the layers ended when they were made. A later release may fuse more.
    """
    if not (folder and scales.is_ours(folder)):
        return model, {}
    stored = scales.load(folder)
    convs, kept = {name: x.conv for name, x in stored.items()}, {name: x.kept for name, x in stored.items() if x.kept}
    model = Model.of(shorten_epilogues(model.plainly().graph, convs), model.origin)
    return replace(model, layers=tuple(part for layer in model.layers for part, _ in parted(layer, kept))), kept


def recall(folder: Path | None, model: Model, layers: Sequence[Layer], dtype: str = "int8") -> Calibration:
    """`layers` are the float ones that were tuned in `dtype`. Weights set all later ranges, so one change voids all."""
    if not layers:
        return Calibration()
    stored, parts = scales.load(folder) if folder and scales.is_ours(folder) else {}, Parts(model)
    nodes = [node for layer in layers for node in layer.nodes]
    name, again = short(dtype), _AGAIN.format(short(dtype))
    if bare := [node for node in nodes if node not in stored or stored[node].conv.dtype != dtype]:
        raise UserError(f"{listed(bare)} was tuned in {name}, and the run has no scales for these weights", again)
    if changed := [node for node in stored if node in model.nodes and not _belongs(stored[node], node, parts)]:
        raise UserError(f"the run has no scales for these weights: those of {listed(changed, 3)} differ", again)
    note = f"Kernels in {name}, with the scales in {scales.NAME}, serve {counted(len(nodes), 'float layer')}."
    return Calibration({node: stored[node].arrays for node in nodes}, [note])


def _belongs(stored: scales.Calibrated, node: str, parts: Parts) -> bool:
    conv, arrays = parts.layers[node].attributes.get("conv"), stored.arrays
    if not conv or _essence(conv) != _essence(stored.conv) or not (real := parts.weights(node)):
        return False
    step = arrays["w_scale"].astype(np.float64)
    steps = {"w": step, "bias": step * arrays["x_scale"]}
    return all(_rounds_to(values, steps[name], arrays[name]) for name, values in real.items())


def _essence(conv: Conv) -> tuple[object, ...]:
    """What the stored arrays depend on, besides the data."""
    return conv.w_shape, conv.groups, conv.transposed, conv.fused_text, conv.slope


def _rounds_to(values: np.ndarray, step: np.ndarray, integers: np.ndarray) -> bool:
    """With a step for each row. The slack is for fp32, in which weights were divided."""
    exact = values.reshape(len(step), -1) / step[:, None]
    apart = np.maximum(np.abs(exact), 2.0**-6) / 8 if integers.dtype == FP8 else 1  # at most, between neighbours
    apart = np.abs(exact) * 2.0**-20 + 2.0**-100 if integers.dtype == np.float32 else apart
    return bool((np.abs(exact - integers.reshape(exact.shape).astype(np.float64)) <= 0.501 * apart).all())
