"""An ONNX file as a Graph."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tvmtc.graph.cut import WHOLE, Cut
from tvmtc.graph.ir import FAILURES, INPUT, Graph, Node, Source, explain
from tvmtc.graph.ops.layers import CONV, DENSE
from tvmtc.graph.readers.cutting import Cutter
from tvmtc.graph.readers.input_shapes import pin
from tvmtc.graph.readers.onnx import fallback, file, layers
from tvmtc.graph.readers.onnx.call import Call
from tvmtc.graph.readers.onnx.file import DTYPES, declared_shape, text
from tvmtc.graph.readers.onnx.scope import Scope, opsets_of, source_of
from tvmtc.graph.readers.spelling import Builder, missing, opaque
from tvmtc.workload.extent import Size, Values

_RANDOM = "It draws random numbers, which differ from ONNX Runtime's. `run --check` needs inputs that scale them by 0."


def read(
    data: bytes,
    input_shapes: Sequence[str],
    batch: int | None,
    folder: Path,
    cut: Cut = WHOLE,
    narrowed: Mapping[str, Size] = {},
) -> Graph:
    """`folder` holds the model, and any external data."""
    model = file.parse(data)
    own = {info.name for info in model.graph.input} - {proto.name for proto in model.graph.initializer}
    cutter = Cutter(cut, own, (name for proto in model.graph.node for name in proto.output))
    reader = _Reader(model, input_shapes, batch, folder, cutter.inputs, narrowed)
    for proto in model.graph.node:
        reader.read(proto)
        cutter.feed(reader, proto.output, reader.pinned)
    outputs = [(text(info.name), reader.tensor(info.name)) for info in model.graph.output]
    graph = cutter.graph(reader, reader.inputs, outputs, copies=reader.pinned.copies, notes=reader.pinned.notes)
    random = any(node.source and node.source.code.startswith("Random") for node in graph.nodes)
    return replace(graph, notes=[*graph.notes, _RANDOM]) if random else graph


class _Reader(Builder):
    def __init__(
        self,
        model: Any,
        input_shapes: Sequence[str],
        batch: int | None,
        folder: Path,
        inner: Sequence[str],
        narrowed: Values,
    ) -> None:
        super().__init__()
        graph = model.graph
        self.tensors |= file.initializers(graph, folder)
        given = [info for info in graph.input if info.name not in self.tensors]
        ranges = (text(name) for node in graph.node if node.op_type == "Range" for name in node.output)
        inner = list({*inner, *(name for name in ranges if any(f"{name}=" in each for each in input_shapes))})
        declared = {text(info.name): declared_shape(info.type) for info in given}
        self.pinned = pin(declared, input_shapes, batch, inner, narrowed)
        self.scope = Scope(self.tensors, opsets_of(model), folder, self.lengths, self.pinned.shapes)
        self.inputs = []
        for info in given:
            name, dtype = text(info.name), DTYPES.get(info.type.tensor_type.elem_type, "")
            self.tensors[info.name] = node = Node(INPUT, (), {"name": name}, self.pinned.shapes[name], dtype)
            self.add(Source("input", name), [node])
            self.inputs.append(node)
        self.declared = {} if self.pinned.resized else {info.name: info.type for info in graph.value_info}

    def tensor(self, name: str) -> Node:
        return self.tensors.get(name) or missing(text(name))

    def read(self, proto: Any) -> None:
        op = Call(proto, [self.tensor(name) if name else None for name in proto.input], self.scope)
        source, problem = source_of(proto), "only its first output is supported"
        self.scope.skipped.clear()
        try:
            results = self.lengths.follow(self.scope.spelt(op), source)
            nested = [x for graph in self.scope.skipped for node in graph.node for x in (node, *fallback.nested(node))]
            why = f"it is in a branch of an {op.code} node that never runs"
        except FAILURES as error:
            results, problem, nested = [], explain(error), list(fallback.nested(proto))
            why = f"it is inside an {op.code} node, which tvmtc cannot read"
        if any(proto.output[len(results) :]):
            captured = [self.tensors[name] for inner in nested for name in inner.input if name in self.tensors]
            results += self._unread(op, source, problem, captured, listed=not results)[len(results) :]
        self.add(source, results)
        self.tensors.update((name, y) for name, y in zip(proto.output, results, strict=False) if name)
        for inner in nested:
            if (code := file.code(inner)).endswith("Gemm") or layers.kind_of(code, []):
                self.add(source, [opaque([], source_of(inner), why, kind=CONV if layers.kind_of(code, []) else DENSE)])

    def _unread(self, op: Call, source: Source, problem: str, captured: list[Node], listed: bool) -> list[Node]:
        """Its outputs, with the shapes that ONNX infers, or else with those that the exporter wrote down."""
        kinds: list[fallback.Kind] = [(None, "")] * len(op.proto.output)
        with contextlib.suppress(*FAILURES):
            kinds = fallback.infer(op) if op.schema else kinds
            if constants := fallback.folded(op, kinds):
                return constants
        operands, results = [*filter(None, op.inputs), *captured], list[Node]()
        for name, (shape, dtype) in zip(op.proto.output, kinds, strict=True):
            if shape is None and name in self.declared:
                shape, dtype = fallback.kind_of(self.declared[name], self.pinned.symbols)
            kind = layers.kind_of(op.code, list(op.inputs)) if listed and not results else ""
            results.append(opaque(operands, source, problem, shape, dtype, **({"kind": kind} if kind else {})))
        return results
