"""What all readers share: the graph so far, a node's settings, and a stand-in for a node that cannot be read."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tvmtc.graph import limits
from tvmtc.graph.ir import OPAQUE, Graph, Node, Source, Unreadable, ancestors
from tvmtc.graph.ops.sizes import AT_RUN_TIME, sizes_in
from tvmtc.graph.readers.lengths import Lengths
from tvmtc.graph.reference import value_of
from tvmtc.rewrite.variant import Variant
from tvmtc.text import printable
from tvmtc.workload.conv import Shape
from tvmtc.workload.op import Op

Spelling = TypeVar("Spelling", bound=Callable[..., Any])
UNSUPPORTED = "tvmtc does not know this operator"


class Settings:
    """A node's attributes. Whichever of them its spelling did not ask for must have its default."""

    def __init__(self, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self._given, self._defaults, self._unread = given, defaults, set(given)

    def get(self, name: str, default: Any = None) -> Any:
        self._unread.discard(name)
        return self._given.get(name, default)

    def ignore(self, *names: str) -> None:
        """For those that cannot change the result."""
        self._unread.difference_update(names)

    def require_all_read(self) -> None:
        for name in sorted(self._unread):
            if (value := self._given[name]) != self._defaults.get(name):
                raise Unreadable(
                    f"its {printable(name, 40)} is {printable(str(value), 40)}, which tvmtc does not handle"
                )


def by_code(spellings: Mapping[str, Spelling]) -> dict[str, Spelling]:
    """From keys that list several codes."""
    return {code: spelling for codes, spelling in spellings.items() for code in codes.split()}


def is_convolution(code: str) -> bool:
    """By its name alone, so that one which we cannot read is still listed: DeformConv, FlexConv2D, a plug-in's."""
    return bool(re.search(r"conv(?!er|ex)|dcn", code.rpartition(".")[2], re.IGNORECASE))


def listed(node: Node) -> list[Any]:
    """The numbers of an operand that sets sizes or axes."""
    if node.of_sizes and "int" in node.dtype:
        return [size.most for size in sizes_in(node)]
    if not node.foldable or node.size > limits.SMALL_ELEMENTS:
        raise Unreadable(AT_RUN_TIME)
    return list(np.ravel(value_of(node)).tolist())


def opaque(
    inputs: Sequence[Node], source: Source, problem: str, shape: Shape | None = None, dtype: str = "", **more: Any
) -> Node:
    """A result that we cannot compute. With a `kind`, it is listed as a layer; with a `conv` too, that can be tuned.

    A node without a shape carries the first cause, so that every layer downstream can name it.
    """
    cause = next((x["cause"] for x in inputs if x.known_shape is None), f"at {source}, {problem}")
    return Node(OPAQUE, tuple(inputs), {"problem": problem, "cause": cause, **more}, shape, dtype, source)


def launched(workload: Op, inputs: Sequence[Node]) -> Node:
    """The result of a user's own TIR, which only its kernel can compute."""
    attributes = {"kind": workload.kind, "workload": workload, "variant": Variant(workload)}
    return Node(OPAQUE, tuple(inputs), attributes, workload.tensors[workload.output], workload.types[workload.output])


def missing(name: str) -> Node:
    return opaque([], Source("the tensor", name), "no earlier node computes it")


class Builder:
    def __init__(self) -> None:
        self.nodes: dict[Node, None] = {}
        self.tensors: dict[Any, Node] = {}
        self.lengths = Lengths()  # a reader that asks for sizes has this follow each node that it makes

    def add(self, source: Source, results: Iterable[Node]) -> None:
        for node in ancestors(results, self.nodes):
            node.source, self.nodes[node] = node.source or source, None

    def graph(self, inputs: Sequence[Node], outputs: Sequence[tuple[str, Node]], **more: Any) -> Graph:
        """After the outputs comes the shape of each whose size depends on the data."""
        outputs = list(zip((name for name, _ in outputs), self.lengths.follow(y for _, y in outputs), strict=True))
        varying = []
        for at, (name, y) in enumerate(list(outputs)):
            if shape := self.lengths.reported_shape(y):
                varying.append(at)
                outputs[at] = name, self.lengths.packed(y)
                outputs.append((f"{name}.shape", shape))
                self.add(Source("output", name), [outputs[at][1], shape])
        self.add(Source("output", ""), (y for _, y in outputs))
        needed = set(ancestors(y for _, y in outputs))
        unused = [node for node in self.nodes if "kind" in node.attributes and node not in needed]
        parts: dict[str, Any] = {"outputs": outputs, "varying": varying, "unused": unused, "tensors": self.tensors}
        graph = Graph(nodes=list(self.nodes), inputs=inputs, **parts, **more)
        return graph.rewritten(lambda node, new: None)  # which drops what nothing needs
