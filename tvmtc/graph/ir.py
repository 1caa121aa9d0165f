"""The graph that every reader spells a model in, and that every pass rewrites."""

import math
import struct
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tvmtc.errors import UserError
from tvmtc.graph import limits
from tvmtc.graph.value import Value
from tvmtc.text import printable
from tvmtc.workload import extent
from tvmtc.workload.expression import COMPUTED_IN, Scalar, number, where
from tvmtc.workload.index import Index, Shape, flatten, inside

Padding = tuple[tuple[int, int], ...]
#: How an operator takes its operands. One that reads an element many times wants it cheap to compute, or in memory.
INLINE, CHEAP, STORED = range(3)


class Unreadable(Exception):
    """One node makes no sense, or asks for what tvmtc lacks. The rest of the model may be fine."""


#: What NumPy, ONNX and our own arithmetic raise on a node whose operands or attributes are nonsense.
NONSENSE = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError, struct.error)
FAILURES = (Unreadable, UserError, *NONSENSE)


class RangeProblem(str):
    """Why a node takes no range of sizes. It might, if the `size` in question were constant."""

    size: extent.Size = 0


def explain(error: Exception) -> str:
    """Why a node could not be read."""
    if isinstance(error, extent.Varies):
        problem = RangeProblem(f"{error} depends on the input's size")
        problem.size = error.size
        return problem
    if isinstance(error, TypeError) and extent.Extent.__name__ in str(error):  # Python or NumPy wanted one number
        return RangeProblem("it takes only fixed sizes")
    if isinstance(error, UserError):
        return error.problem
    return error.args[0] if isinstance(error, Unreadable) else "its operands or attributes are not valid"


def require_size(elements: int, limit: int) -> None:
    if not elements or not 0 < extent.most(elements) <= limit:
        problem = f"a tensor has {extent.most(elements):,} elements, and the limit is {limit:,}"
        problem = RangeProblem(problem) if extent.varies(elements) else problem
        raise Unreadable(problem if elements else "it is empty")


class Source(NamedTuple):
    """The node of the model's file that one of ours comes from. All is the file's own text."""

    code: str
    name: str
    module: str = ""  # its path in the PyTorch model, if the file records that

    def __str__(self) -> str:
        return f"{printable(self.code, 60)} '{printable(self.name, 60)}'"


@dataclass(frozen=True, eq=False)
class Operator:
    """One rule gives a result's shape, type and formula, from its operands as Values and its attributes.

    Calling the operator on nodes makes a node. The rule then sees only their shapes and types.
    """

    rule: Callable[..., Value]
    operands: int = INLINE
    numpy: Callable[..., np.ndarray] | None = None  # the same on arrays, where the formula would be too slow

    def __call__(self, *inputs: "Node", **attributes: Any) -> "Node":
        result = self.rule(*inputs, **attributes)
        if result.rank > limits.RANK or not all(map(_is_possible, result.shape)):
            raise Unreadable("its output's shape is impossible")
        return Node(self, inputs, attributes, result.shape, result.dtype)

    def __repr__(self) -> str:
        return self.rule.__name__


def _is_possible(size: extent.Size) -> bool:
    """Whether a tensor is empty must not vary."""
    return (size > 0 or size == 0) and extent.most(size) <= limits.SIZE


def operator(operands: int = INLINE, numpy: Any = None) -> Callable[[Callable[..., Value]], Operator]:
    return lambda rule: Operator(rule, operands, numpy)


#: The nodes that no rule computes: an input has a `name`, a constant can be `read`, and an opaque one has a `problem`.
#: An input that is a `weight` is fused and packed as a constant is, but by kernels, since it has no values yet.
INPUT, CONSTANT, OPAQUE = "input", "constant", "opaque"


@dataclass(eq=False, repr=False)
class Node:
    """One tensor, and how it is computed. A float tensor may keep more bits than its type has, until a cast."""

    op: Operator | str
    inputs: tuple["Node", ...]
    attributes: Mapping[str, Any]
    known_shape: Shape | None  # of one sample; only an opaque node may lack it
    dtype: str
    source: Source | None = None

    def __post_init__(self) -> None:
        #: It does not depend on the values of the model's inputs, other than weights.
        self.constant: bool = self.op == CONSTANT or (bool(self.inputs) and all(x.constant for x in self.inputs))
        #: It is no constant only because sizes vary.
        self.of_sizes: bool = isinstance(self.op, Operator) and all(x.foldable or x.of_sizes for x in self.inputs)
        if (self.constant or self.of_sizes) and not any(x.of_sizes for x in self.inputs):
            varies = bool(extent.symbols((self.known_shape, self.attributes)))
            self.constant, self.of_sizes = self.constant and not varies, self.of_sizes and varies
        self.constant = self.constant or bool(self.attributes.get("weight"))
        #: It is a constant that can be worked out.
        self.foldable: bool = self.constant and self.op not in (INPUT, OPAQUE) and all(x.foldable for x in self.inputs)
        self.foldable = self.foldable and self.size <= limits.CONSTANT_ELEMENTS

    @property
    def shape(self) -> Shape:
        if self.known_shape is None:
            raise Unreadable(f"a shape that it needs is unknown: {self['cause']}")
        return self.known_shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def __repr__(self) -> str:
        return f"<{self.op} {self.known_shape} {self.dtype}>"

    def reading(self, inputs: Iterable["Node"]) -> "Node":
        """The same, on other operands of the same shapes."""
        return self if (inputs := tuple(inputs)) == self.inputs else replace(self, inputs=inputs)


def constant(values: Any, dtype: str | None = None) -> Node:
    """Or some sizes, of which any may vary."""
    if not isinstance(values, np.ndarray) and extent.symbols(values):
        sizes = np.array(values, object)
        return spelt_sizes(sizes=tuple(sizes.flat), shape=sizes.shape, dtype=dtype or "int64")
    array = np.asarray(values, dtype)
    return Node(CONSTANT, (), {"read": array.view}, array.shape, array.dtype.name)


@operator()
def spelt_sizes(*, sizes: Sequence[extent.Size], shape: Shape, dtype: str) -> Value:
    def element(index: Sequence[Index]) -> Scalar:
        chosen, *others = (number(size, COMPUTED_IN[dtype]) for size in sizes)
        for at, other in enumerate(others, 1):
            chosen = where(inside(flatten(index, shape) - at, 1), other, chosen)
        return chosen

    return Value(shape, dtype, element)


def ancestors(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """The roots and all that they are computed from, short of the `known` nodes. Each comes after its operands."""
    found: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            found[node] = None
        elif node not in found and node not in known:
            stack += [(node, True), *((x, False) for x in reversed(node.inputs))]
    return list(found)


@dataclass(frozen=True, kw_only=True)
class Graph:
    nodes: Sequence[Node]  # in the file's order
    inputs: Sequence[Node]
    outputs: Sequence[tuple[str, Node]]
    varying: Sequence[int] = ()  # the outputs whose sizes depend on the data. The last outputs are their shapes.
    unused: Sequence[Node] = ()  # layers that no output needs, which are listed all the same
    tensors: Mapping[Any, Node] = field(default_factory=dict)  # by the reader's own key, while they last
    copies: int = 1  # the shapes are those of one sample, and the batch is this many
    notes: Sequence[str] = ()
    cut_off: Sequence[Node] | None = None  # if it is a part of a model: the file's inputs that it does not read
    plain: "Graph | None" = None  # as it was before the passes that serve only float inference

    @cached_property
    def users(self) -> Mapping[Node, list[Node | None]]:
        """One entry for each use. None stands for a use as an output."""
        users: dict[Node, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for x in node.inputs:
                users[x].append(node)
        for y in (*(y for _, y in self.outputs), *self.unused):
            users[y].append(None)
        return users

    @cached_property
    def places(self) -> Mapping[Node, int]:
        return {node: at for at, node in enumerate(self.nodes)}

    def only_user(self, node: Node) -> Node | None:
        return self.users[node][0] if len(self.users[node]) == 1 else None

    def rewritten(self, visit: Callable[[Node, Mapping[Node, Node]], Node | None]) -> "Graph":
        """`visit` gets each node in order, and what the earlier ones became. It returns a replacement, or None."""
        new: dict[Node, Node] = {}
        order: dict[Node, None] = {}
        for node in self.nodes:
            new[node] = result = visit(node, new) or node.reading(new[x] for x in node.inputs)
            result.source = result.source or node.source
            for each in ancestors([result], order):  # what converts a layer's operand is named after that operand
                named = each.inputs[0] if each.inputs and "kind" in node.attributes else node
                each.source = each.source or named.source
                order[each] = None
        outputs, unused = [(name, new[y]) for name, y in self.outputs], [new[y] for y in self.unused]
        inputs = [new[x] for x in self.inputs]
        alive = set(ancestors([*inputs, *(y for _, y in outputs), *unused]))
        tensors = {key: new[x] for key, x in self.tensors.items() if new.get(x) in alive}
        nodes = [node for node in order if node in alive]
        return replace(self, nodes=nodes, inputs=inputs, outputs=outputs, unused=unused, tensors=tensors)

    def simplified(self, simplify: Callable[[Node], Node | None]) -> "Graph":
        """The same, for a rule that looks only at a node whose operands are already rewritten."""
        return self.rewritten(lambda node, new: simplify(node.reading(new[x] for x in node.inputs)))
