"""Runs a plan with NumPy: the same rewrites, constants and stored types as the library has."""

from dataclasses import replace

import numpy as np

from tvmtc.rewrite import quantize
from tvmtc.workload import extent
from tvmtc.workload.arrays import whole_steps
from tvmtc.workload.border import Cuts
from tvmtc.workload.dtypes import QUANTIZED
from tvmtc.workload.evaluate import evaluate, evaluate_at
from tvmtc.workload.formula import Formula
from tvmtc.workload.reference import convolve


def run(plan, inputs):
    arrays = {port.buffer: inputs[port.name] for port in plan.inputs}
    axes = (pair for port in plan.inputs for pair in zip(port.shape, np.shape(inputs[port.name]), strict=False))
    values = {symbol.name: value for size, value in axes for symbol in extent.symbols(size)}
    for buffer in plan.buffers:
        if buffer.read:
            arrays[buffer] = buffer.read()
        elif buffer.beside:
            conv = extent.at(buffer.beside.step.variant.inner, values)
            arrays[buffer] = statistics(arrays[buffer.beside], conv, extent.at(buffer.size, values))
        elif step := buffer.step:
            size = extent.at(buffer.size, values)
            result = launch(step, [arrays[source] for source in step.sources], values).astype(buffer.dtype)
            if "y_pitch" in step.slices:
                whole = arrays[step.into] if step.into else np.full(size, np.nan, buffer.dtype)
                part_of(whole, step, "y", result.shape)[...], result = result, whole
            if step.starts:
                whole = arrays[step.into] if step.into else np.full(size, np.nan, buffer.dtype)
                part_of(whole, step, "y", result.shape)[...], result = result, whole
            arrays[buffer] = result
    outputs = {port.name: arrays[port.buffer].reshape(extent.at(port.shape, values)) for port in plan.outputs}
    for name, shape in ((name, outputs.pop(other)) for name, other in plan.shapes.items()):
        outputs[name] = outputs[name].ravel()[: shape.prod()].reshape(shape)
    return outputs


def statistics(y, conv, size):
    """Of made-up parts, which add up as a kernel's do: as if they had equally many pixels."""
    y, parts = y.reshape(conv.batch, -1, conv.out_channels).astype("f8"), size // (2 * conv.batch * conv.out_channels)
    drift = (np.arange(parts) - (parts - 1) / 2)[:, None] / parts
    means = y.mean(1, keepdims=True) + drift
    squares = (y.var(1, keepdims=True) - drift.var()) * y.shape[1] / parts
    return np.stack(np.broadcast_arrays(means, squares), -1).astype("f4")


def part_of(array, step, name, shape):
    if name in step.starts:
        return array.reshape(-1)[step.starts[name] :][: np.prod(shape)].reshape(shape)
    first = step.slices.get(f"{name}_first", 0)
    return array.reshape(*shape[:-1], step.slices.get(f"{name}_pitch", shape[-1]))[..., first : first + shape[-1]]


def launch(step, sources, values):
    whole = step.variant.inner
    if isinstance(op := whole.at(values), Formula):
        return evaluate(op.body, op.shape, sources.__getitem__)
    tensors = zip(extent.at(whole.tensors, values).items(), sources, strict=False)
    named = {name: part_of(x, step, name, shape) for (name, shape), x in tensors}
    return in_integers(op, named, extent.at(whole.borders, values)) if op.dtype in QUANTIZED else op.reference(named)


def cases_of(border, size):
    if not isinstance(border, Cuts):
        return border.case_of_each
    at = np.arange(size) * border.scale
    head, tail = (-(-np.maximum(x, 0) // border.gap) for x in (border.start - at, at - border.end))
    return border.case(at % border.period, head, tail)


def in_integers(conv, arrays, borders):
    """What a kernel makes of the constants that rewrite/quantize.py describes."""
    bare = replace(conv.bare, dtype="float64", pool=())
    w = arrays["w"] - np.reshape(arrays.get("w_zero", 0.0), (-1, *[1] * (conv.rank + 1))).astype("f8")
    cases = list(map(cases_of, borders, conv.out_image))
    offset = arrays["offset"]
    if len(offset) > 1:
        offset = offset.reshape(*(border.cases for border in borders), -1)[np.ix_(*cases)]
    total = convolve(bare, {**arrays, "w": w}) + offset
    if conv.sums:
        return total
    levels = dict(zip(quantize.LEVELS, arrays["levels"], strict=False))
    y = whole_steps(evaluate_at(quantize.in_steps(conv), {**arrays, **levels, "total": total}), conv.dtype)
    for axis, (pool, size) in enumerate(zip(conv.pool, conv.out_image, strict=False), 1):
        y = y.take(pool.sources(np.arange(pool.outputs(size)), size), axis).max(axis + 1)
    return y
