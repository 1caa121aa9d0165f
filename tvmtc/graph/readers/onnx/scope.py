"""The named tensors of a graph, a branch, a loop's body or a function, and how a node there becomes ours."""

import itertools
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tvmtc.graph import limits
from tvmtc.graph.ir import FAILURES, Node, Source, Unreadable, explain
from tvmtc.graph.readers.lengths import Lengths
from tvmtc.graph.readers.onnx import fallback, file
from tvmtc.graph.readers.onnx.call import Call
from tvmtc.graph.readers.onnx.operators import SPELLINGS
from tvmtc.graph.readers.spelling import UNSUPPORTED, missing
from tvmtc.workload.extent import Varies

_SCOPES, _RULES = "pkg.torch.onnx.name_scopes", "pkg.onnxscript.rewriter.rule_name"


def opsets_of(proto: Any) -> Mapping[str, int]:
    return {file.domain(entry): entry.version for entry in proto.opset_import}


def source_of(proto: Any) -> Source:
    return Source(file.code(proto), file.text(proto.name or next(iter(proto.output), "")), _module(proto))


def _module(proto: Any) -> str:
    """PyTorch's exporter notes the modules around a node. A layer with a batch norm folded in has the norm's."""
    notes = {entry.key: file.text(entry.value) for entry in proto.metadata_props if entry.key in (_SCOPES, _RULES)}
    scopes = re.findall(r"'([^']*)'", notes.get(_SCOPES, ""))[:-1]
    if "FuseBatchNorm" in notes.get(_RULES, "") and (w := file.text("".join(proto.input[1:2]))).endswith(".weight"):
        return w.removesuffix(".weight")
    return "".join(scopes[-1:])


@dataclass
class Scope:
    tensors: MutableMapping[str, Any]
    opsets: Mapping[str, int]
    folder: Path
    lengths: Lengths
    promised: Mapping[str, tuple[int, ...]]
    caller: Source | None = None  # if it lies in a function, whose nodes are named after that
    skipped: list[Any] = field(default_factory=list)
    unrolled: Iterator[int] = field(default_factory=itertools.count)  # counts the nodes in branches and bodies

    def spelt(self, op: Call) -> list[Node]:
        """The last outputs may be missing."""
        if op.code in SPELLINGS:
            found = SPELLINGS[op.code](op)
            op.require_all_read()
            return (found if isinstance(found, list) else [found])[: len(op.proto.output)]
        if not (function := fallback.function_of(op)):
            raise Unreadable(UNSUPPORTED)
        given = dict(itertools.zip_longest(function.input, op.inputs))
        inner = replace(self, tensors=given, opsets=opsets_of(function), caller=self.caller or source_of(op.proto))
        for proto in fallback.body_of(function, op):
            inner._read(proto)
        return [given.get(name) or missing(name) for name in function.output[: len(op.proto.output)]]

    def enter(self, graph: Any, inputs: Sequence[Node] = ()) -> list[Node]:
        given = file.initializers(graph, self.folder) | dict(zip((x.name for x in graph.input), inputs, strict=True))
        inner = replace(self, tensors=ChainMap(given, self.tensors))
        if max(itertools.islice(self.unrolled, len(graph.node) + 1)) > limits.UNROLLED_NODES:
            raise Unreadable(f"the model's loops unroll to over {limits.UNROLLED_NODES:,} nodes")
        for proto in graph.node:
            try:
                inner._read(proto)
            except Varies:
                raise
            except FAILURES as error:
                raise Unreadable(f"at {source_of(proto)}, {explain(error)}") from None
        return [inner.tensors[info.name] for info in graph.output]

    def _read(self, proto: Any) -> None:
        op = Call(proto, [self.tensors[name] if name else None for name in proto.input], self)
        try:
            results = self.spelt(op)
        except Unreadable:
            if not (results := op.schema and fallback.folded(op, fallback.infer(op))):  # type: ignore[assignment]
                raise
        results = self.lengths.follow(results, self.caller or source_of(proto))
        self.tensors.update(zip(proto.output, results, strict=False))
