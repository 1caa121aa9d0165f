"""The part of a model file that a cut takes, or the model at other sizes, as a file that its own runtime can run."""

import importlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np


def of_onnx(data: bytes, inputs: Mapping[str, np.ndarray], outputs: Sequence[str]) -> bytes:
    from onnx import ModelProto, helper

    graph = (model := ModelProto.FromString(data)).graph
    for node in graph.node:
        node.output[:] = [f"{name} before the cut" if name in inputs else name for name in node.output]
    kept = _needed(graph.node, outputs, _read_by, lambda node: filter(None, node.output))
    for field in ("node", "input", "output", "value_info"):
        graph.ClearField(field)
    graph.node.extend(kept)
    for name, x in inputs.items():
        graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape))
    graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    return bytes(model.SerializeToString())


def resized_onnx(data: bytes, inputs: Mapping[str, np.ndarray]) -> bytes | None:
    """All of it, if it fixes other sizes than those of the inputs, which ONNX Runtime would then refuse."""
    from onnx import ModelProto

    graph = ModelProto.FromString(data).graph
    declared = ((x.type.tensor_type.shape.dim, inputs[x.name].shape) for x in graph.input if x.name in inputs)
    other = any(0 < axis.dim_value != size for axes, shape in declared for axis, size in zip(axes, shape, strict=False))
    return of_onnx(data, inputs, [y.name for y in graph.output]) if other else None


def _read_by(node: Any) -> Iterator[str]:
    """The bodies of control flow read tensors of the graph around them."""
    yield from node.input
    for attribute in node.attribute:
        yield from (name for inner in attribute.g.node for name in _read_by(inner))


def of_tflite(data: bytes, inputs: Collection[str], outputs: Sequence[str]) -> bytes:
    import flatbuffers

    schema = importlib.import_module("ai_edge_litert.schema_py_generated")
    model, builder = schema.ModelT.InitFromPackedBuf(data), flatbuffers.Builder()
    graph, model.signatureDefs = model.subgraphs[0], None
    for buffer in (x for x in model.buffers if x.offset > 1):  # kept after the flatbuffer
        buffer.data, buffer.offset, buffer.size = np.frombuffer(data, np.uint8, buffer.size, buffer.offset), 0, 0
    places = {(x.name or b"").decode(errors="replace"): at for at, x in enumerate(graph.tensors)}
    graph.inputs, graph.outputs = [places[name] for name in inputs], [places[name] for name in outputs]
    spares = {at: len(graph.tensors) + count for count, at in enumerate(graph.inputs)}
    graph.tensors += [graph.tensors[at] for at in spares]
    for op in graph.operators:
        op.outputs = [spares.get(at, at) for at in op.outputs]
    graph.operators = _needed(graph.operators, graph.outputs, lambda op: op.inputs, lambda op: op.outputs)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _needed(
    nodes: Sequence[Any],
    outputs: Iterable[Any],
    reads: Callable[[Any], Iterable[Any]],
    writes: Callable[[Any], Iterable[Any]],
) -> list[Any]:
    """The rest may have operators that the runtime lacks too."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(writes(node)):
            wanted.update(reads(node))
            kept.append(node)
    return kept[::-1]
