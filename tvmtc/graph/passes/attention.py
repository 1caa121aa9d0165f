"""Recognise attention: a product, a softmax and another product, with whatever exporters put between them."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tvmtc.graph.ir import FAILURES, Graph, Node, constant
from tvmtc.graph.ops import layers, views
from tvmtc.graph.ops.composites import is_nan, select
from tvmtc.graph.ops.elementwise import binary, pointwise, symbols_of
from tvmtc.graph.ops.reductions import matmul, reduce, softmax
from tvmtc.graph.reference import value_of
from tvmtc.workload.expression import cast, symbol
from tvmtc.workload.extent import most
from tvmtc.workload.index import Shape

_MASKING = -1e4  # a score that is replaced by this or less counts as masked
_ABSORBING = -1e30  # any score plus this is this, so that adding it replaces the score
_FLOATS = {"float32", "float16", "bfloat16"}
_VIEWS = (views.reshape, views.transpose, views.sliced, views.broadcast)


@dataclass(frozen=True)
class Scores:
    """scale * q @ k.T + bias, perhaps after a softmax. A node that holds them may have reshaped them."""

    q: Node
    k: Node
    shape: Shape
    scale: float
    bias: Node | None = None
    axis: int = 0  # of the softmax: -1 or -2
    guarded: bool = False  # where all are masked, the softmax gives zeros

    def transposed(self) -> "Scores":
        shape, axis = (*self.shape[:-2], self.shape[-1], self.shape[-2]), self.axis and -3 - self.axis
        return replace(self, q=self.k, k=self.q, shape=shape, bias=self.bias and swapped(self.bias), axis=axis)

    def meeting(self, x: Node, shape: Shape) -> tuple["Scores", Node]:
        """Both with the same axes, where x broadcasts over the scores as reshaped to `shape`."""
        if shape[-2:] != self.shape[-2:]:
            return self, views.shaped(views.broadcast(x, shape=shape), *self.shape)
        q, k, bias = (each and _restacked(each, self.shape[:-2], shape[:-2]) for each in (self.q, self.k, self.bias))
        assert q and k
        return replace(self, q=q, k=k, bias=bias, shape=shape), x


@dataclass(frozen=True)
class Match:
    """A product that is `weights @ v`, or else the transpose of that."""

    weights: Scores
    v: Node
    transposed: bool


def find_attention(graph: Graph) -> dict[Node, Match]:
    """By the second product."""
    known: dict[Node, Scores] = {}
    found = {}
    for node in (node for node in graph.nodes if not node.constant and "float" in node.dtype):
        if node.op is matmul and (match := next(_matches(node, known), None)):
            found[node] = match
        elif node.op is matmul:
            (q, first), (k, second) = map(_unscaled, node.inputs)
            known[node] = Scores(q, swapped(k), node.shape, first * second)
        elif scores := next(filter(None, (_after(node, x, known[x]) for x in node.inputs if x in known)), None):
            known[node] = scores
    return found


def swapped(x: Node) -> Node:
    """Each matrix transposed."""
    return views.move_axis(as_matrix(x), -1, -2)


def as_matrix(x: Node) -> Node:
    return views.unsqueeze(x, range(2 - x.rank))


def _matches(node: Node, known: Mapping[Node, Scores]) -> Iterator[Match]:
    a, b = node.inputs
    for p, v, axis in ((a, b, -1), (b, a, -2)):
        scores = known.get(p)
        if scores and (scores.axis, scores.shape[-2:]) == (axis, p.shape[-2:]) and p.shape[:-2] == node.shape[:-2]:
            v = _restacked(v, p.shape[:-2], scores.shape[:-2])
            yield Match(scores, v, False) if axis == -1 else Match(scores.transposed(), swapped(v), True)


def _restacked(x: Node, old: Shape, new: Shape) -> Node:
    """Matrices that broadcast over a stack, once that is reshaped. They are repeated only if they have to be."""
    own = tuple(itertools.dropwhile(lambda size: size == 1, x.shape[:-2]))
    if old == new or not own or old[-len(own) :] == new[-len(own) :]:
        return x if old == new else views.shaped(x, *own, *x.shape[-2:])
    return views.shaped(views.broadcast(x, shape=(*old, *x.shape[-2:])), *new, *x.shape[-2:])


def _after(node: Node, x: Node, scores: Scores) -> Scores | None:
    """What a node makes of the scores in its operand x."""
    whole = x.shape[-2:] == scores.shape[-2:]
    if node.op is views.reshape or _is_cast(node):
        return scores
    if node.op is views.transpose and whole:
        order = [axis % x.rank for axis in node["order"]]
        return scores.transposed() if order == [*range(x.rank - 2), x.rank - 1, x.rank - 2] else None
    if node.op is softmax and not scores.axis and not node.attributes.get("logarithm"):
        axis, *others = (axis % x.rank - x.rank for axis in node["axes"])
        along_one = not others and axis >= -2 and x.shape[axis:] == scores.shape[axis:]
        return replace(scores, axis=axis) if along_one else None
    if node.op is not pointwise or node.shape != x.shape or node.inputs.count(x) > 1:
        return None
    return _guarded(node, x, scores) if scores.axis else _adjusted(node, x, scores)


def _adjusted(node: Node, x: Node, scores: Scores) -> Scores | None:
    """Scaled, biased or masked."""
    if factor := _factor(node, x):
        return replace(
            scores, scale=scores.scale * factor, bias=scores.bias and binary("multiply", scores.bias, factor)
        )
    match (function := _function(node)), [None if each is x else each for each in node.inputs]:
        case ("multiply", [Node() as other, None]) | ("multiply" | "divide", [None, Node() as other]):
            if most(as_matrix(other).shape[-1]) > 1 or x.shape[-2:] != scores.shape[-2:]:
                return None
            scores, other = scores.meeting(other, x.shape)  # a factor for each head, say, which the queries can take
            bias = scores.bias and binary(function, scores.bias, other)
            return replace(scores, q=binary(function, scores.q, other), bias=bias)
        case ("add", [Node() as other, None]) | ("add" | "subtract", [None, Node() as other]):
            if _uniform(other) == 0:
                return scores
            scores, other = scores.meeting(other, x.shape)
            if scores.bias or function == "subtract":
                other = binary(function, scores.bias or constant(0, "float32"), other)
            return replace(scores, bias=other)
        case ("where", [Node() as mask, Node() as filler, None]) | ("where", [Node() as mask, None, Node() as filler]):
            if not (value := _uniform(filler)) <= _MASKING:
                return None
            scores, mask = scores.meeting(mask, x.shape)
            sides = [constant(min(value, _ABSORBING), "float32"), scores.bias or constant(0, "float32")]
            return replace(scores, bias=select(mask, *(sides[::-1] if node.inputs[1] is x else sides)))
    return None


def _guarded(node: Node, x: Node, scores: Scores) -> Scores | None:
    """PyTorch zeroes the weights that are NaN, and ONNX's Attention those of rows whose bias is all minus infinity.

    Both mean the same, except that a NaN from an overflow now stays one.
    """
    if _function(node) != "where" or node.inputs[2] is not x or _uniform(node.inputs[1]) != 0:
        return None
    test = node.inputs[0]
    if _uniform(test) == 0:
        return scores
    if _function(test) == "equal" and _uniform(test.inputs[1]) == -math.inf and (rows := test.inputs[0]).op is reduce:
        along = [axis % rows.rank - rows.rank for axis in rows["axes"]]
        of_bias = rows.inputs[0] is scores.bias and x.shape == scores.shape
        masked = of_bias and (rows["function"], along) == ("maximum", [scores.axis])
    else:
        masked = test.op is pointwise and test.inputs == (x,) and test["formula"] == is_nan(symbol("0"))
    return replace(scores, guarded=True) if masked else None


def _unscaled(x: Node) -> tuple[Node, float]:
    """A view of a layer's result without the factors on the way, so that it can be read in place; and their product."""
    path, factor, node = [], 1.0, x
    while node.op is not layers.layer:
        if node.op in _VIEWS or _is_cast(node) or (node.op is views.gather and node.inputs[1].constant):
            path.append(node)
            node = node.inputs[0]
        elif inner := next((each for each in node.inputs if _factor(node, each)), None):
            factor, node = factor * _factor(node, inner), inner
        else:
            return x, 1.0
    for view in reversed(path):
        node = view.reading([node, *view.inputs[1:]])
    return node, factor


def _factor(node: Node, x: Node) -> float:
    """The positive number that a node multiplies x by, or 0."""
    function = _function(node)
    if function not in ("multiply", "divide") or node.shape != x.shape or (function, node.inputs[1]) == ("divide", x):
        return 0
    value = _uniform(node.inputs[node.inputs[0] is x])
    return (value if function == "multiply" else 1 / value) if 0 < value < math.inf else 0


def _function(node: Node) -> str:
    """Its name, if a node only applies one to its operands in their order."""
    plain = node.op is pointwise and list(node["formula"].operands) == symbols_of(node.inputs)
    return str(node["formula"].op) if plain else ""


def _is_cast(node: Node) -> bool:
    """From one of the usual float types to another."""
    if node.op is not pointwise or len(node.inputs) > 1 or not {node.dtype, node.inputs[0].dtype} <= _FLOATS:
        return False
    return node["formula"] in (symbol("0"), cast(symbol("0"), node.dtype))


def _uniform(x: Node) -> float:
    """The number that fills a constant. NaN for anything else."""
    while x.op is views.broadcast:
        x = x.inputs[0]
    with contextlib.suppress(*FAILURES):
        if (values := value_of(x)).min() == values.max():
            return float(values.min())
    return math.nan
