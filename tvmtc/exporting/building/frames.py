"""--input-format: inputs in the type and the layout in which they arrive, which the library itself normalizes.

That joins the kernel that brings an input into the first layer's type and layout. So the layer sees what it would have
seen of the model's own input, and its zero padding surrounds normalized pixels.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tvmtc.errors import UserError
from tvmtc.exporting.manifest import Frame
from tvmtc.graph.ir import INPUT, Graph, Node, constant
from tvmtc.graph.model import Model
from tvmtc.graph.ops import views
from tvmtc.graph.ops.elementwise import binary, compute
from tvmtc.graph.readers.input_shapes import without_signature
from tvmtc.precision.data import listed
from tvmtc.precision.images import Preprocessing, channel_axis
from tvmtc.text import printable
from tvmtc.workload.arrays import Arrays
from tvmtc.workload.conv import by

_TYPES = {"uint8": "uint8", "fp16": "float16", "float16": "float16", "fp32": "float32", "float32": "float32"}
_LAST = ("nhwc", "hwc", "channels-last", "channels_last")
_SPELLING = "give a type (uint8, fp16 or fp32), nhwc, or both, as in image=uint8,nhwc"


def declared(texts: Sequence[str], model: Model, how: Preprocessing) -> list[Frame]:
    """`how` has the mean and the deviation of those that hold images."""
    frames: dict[str, Frame] = {}
    for text in texts:
        label, _, words = text.rpartition("=")
        if (x := _input(label.strip(), model))["name"] in frames:
            raise UserError(f"--input-format gives '{printable(x['name'])}' twice", "give each input once")
        frames[x["name"]] = _frame(x, re.split(r"[\s,:]+", words.strip().lower()), _channels(x, model), how)
    if frames and (how.mean or how.std) and not any(x.mean or x.std for x in frames.values()):
        raise UserError("--mean and --std are for an image of floats, and --input-format names none", "drop them")
    return list(frames.values())


def _input(label: str, model: Model) -> Node:
    inputs = {x["name"]: x for x in model.graph.inputs}
    if label:
        found = [x for name, x in inputs.items() if label in (name, without_signature(name))]
    else:
        found = [x for x in inputs.values() if len(inputs) == 1 or channel_axis(x.shape) is not None]
    if len(found) != 1:
        problem = f"there is no input '{printable(label)}'" if label else "--input-format does not name its input"
        raise UserError(problem, f"write --input-format NAME=FORMAT, where NAME is one of: {listed(inputs, 20)}")
    return found[0]


def _channels(x: Node, model: Model) -> int | None:
    """The axis, if it holds images or volumes. Where its sizes do not tell, the file's format does."""
    if (axis := channel_axis(x.shape)) is not None and (x.rank == 4 or x.shape[axis] == 3):
        return axis % x.rank
    return None if x.rank < 4 else x.rank - 1 if model.origin.format == "tflite" else 1


def _frame(x: Node, words: Sequence[str], axis: int | None, how: Preprocessing) -> Frame:
    types, last = [_TYPES[word] for word in words if word in _TYPES], sum(word in _LAST for word in words)
    if len(types) + last < len(words) or len(types) > 1:
        raise UserError(f"cannot read --input-format '{printable(','.join(words))}'", _SPELLING)
    dtype, floats = (types or [x.dtype])[0], "float" in x.dtype
    subject = f"the input '{printable(x['name'])}' is {by(x.shape) or 'a scalar'} {x.dtype}"
    if not floats and dtype != x.dtype:
        raise UserError(f"{subject}, and only floats take another type", "drop the type from --input-format")
    if axis is None and (last or dtype == "uint8" != x.dtype):
        raise UserError(f"{subject}, which holds no image", "give --input-format only fp16 or fp32 for it")
    frame = Frame(name=x["name"], dtype=dtype, model_dtype=x.dtype, model_axis=axis, last=bool(last))
    if axis is None or not floats:
        return frame
    if {len(how.mean), len(how.std)} - {0, 1, x.shape[axis]}:
        raise UserError(
            f"{subject}, of {x.shape[axis]} channel(s)", "give --mean and --std one number, or one for each"
        )
    return replace(frame, mean=list(how.mean), std=list(how.std))


def _affine(frame: Frame) -> tuple[np.ndarray, np.ndarray]:
    """What is subtracted from its values, and what they are then multiplied by. uint8 has 255 for a pixel of 1."""
    full = 255 if frame.dtype == "uint8" != frame.model_dtype else 1
    return np.array(frame.mean or [0], np.float64) * full, 1 / (np.array(frame.std or [1], np.float64) * full)


def taking(graph: Graph, frames: Sequence[Frame]) -> Graph:
    """With those inputs as they arrive."""
    named, arrived = {x.name: x for x in frames}, dict[str, Node]()

    def visit(node: Node, _: Mapping[Node, Node]) -> Node | None:
        if node.op != INPUT or not (frame := named.get(node["name"])):
            return None
        axis = frame.model_axis or 0
        if frame.model_axis is not None and (axis >= node.rank or node.shape[axis] % max(len(frame.mean), 1)):
            raise UserError(f"the input '{printable(frame.name)}' is {by(node.shape)}", "export the model afresh")
        shape = (*views.replaced(node.shape, axis), node.shape[axis]) if frame.last else node.shape
        x = arrived[frame.name] = replace(node, known_shape=shape, dtype=frame.dtype)
        x = views.move_axis(x, -1, axis) if frame.last else x
        x = x if x.dtype == node.dtype else compute(lambda value: value, x, dtype=node.dtype)
        for function, numbers, idle in zip(("subtract", "multiply"), _affine(frame), (0, 1), strict=True):
            if (numbers != idle).any():
                x = binary(function, x, views.along(constant(numbers, "float32"), axis, x.rank))
        return x

    return replace(graph.rewritten(visit), inputs=[arrived.get(x["name"], x) for x in graph.inputs])


def require_raw_pixels(frames: Sequence[Frame], how: Preprocessing) -> None:
    if (how.mean or how.std) and any(x.mean or x.std for x in frames):
        raise UserError("the library applies its own mean and deviation", "drop --mean and --std")


def for_the_model(inputs: Arrays, frames: Sequence[Frame]) -> dict[str, np.ndarray]:
    """A library's inputs, as the model's file takes them."""
    converted = dict(inputs)
    for frame in frames:
        x, axis, (mean, scale) = np.asarray(inputs[frame.name]), frame.model_axis, _affine(frame)
        if axis is not None:
            x = np.moveaxis(((x if frame.last else np.moveaxis(x, axis, -1)) - mean) * scale, -1, axis)
        converted[frame.name] = x.astype(frame.model_dtype, order="C")
    return converted
