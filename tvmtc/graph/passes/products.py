"""Put attention and other products of activations on tensor cores, in a type that suits the layers around them."""

import math
from collections.abc import Callable, Iterable, Mapping

from tvmtc.graph.ir import Graph, Node, ancestors, constant
from tvmtc.graph.ops import layers, products, views
from tvmtc.graph.ops.composites import select
from tvmtc.graph.ops.elementwise import binary
from tvmtc.graph.ops.reductions import matmul, reduce, softmax
from tvmtc.graph.passes.attention import Match, as_matrix, find_attention, swapped
from tvmtc.workload import attention
from tvmtc.workload.dtypes import QUANTIZED
from tvmtc.workload.extent import typical, varies

_WIDEST_FIRST = ("float32", "tf32", "bfloat16", "float16")
_LEAST = 8  # rows, columns and depth; a product with fewer would fill the tensor cores with zeros


def to_tensor_cores(graph: Graph, types: Mapping[str, str]) -> Graph:
    """`types` is by the layer's name. A layer that it lacks has no say."""
    if all(node.op is not matmul for node in graph.nodes):
        return graph
    before = _nearest_types(graph.nodes, lambda node: node.inputs, types)
    after = _nearest_types(graph.nodes[::-1], lambda node: graph.users[node], types)
    matches = find_attention(graph)

    def visit(node: Node, new: Mapping[Node, Node]) -> Node | None:
        if node.op is not matmul or node.constant or not node.size or node.dtype not in (*attention.TYPES, "float32"):
            return None
        if (precision := min(before[node] | after[node], key=_WIDEST_FIRST.index, default="float32")) == "float32":
            return None
        if node in matches:
            y = _attention(matches[node], precision)
            return _on(views.shaped(y, *node.shape), new)
        # Nothing bounds these sums, which run over all pixels in linear attention or a Gram matrix.
        a, b = (new[x] for x in node.inputs)
        return _product(a, swapped(b), "tf32" if precision == "float16" else precision)

    return graph.rewritten(visit)


def _nearest_types(
    nodes: Iterable[Node], neighbours: Callable[[Node], Iterable[Node | None]], types: Mapping[str, str]
) -> dict[Node, set[str]]:
    """For each node, those of the first layers in one direction. What lies between integer layers runs in fp16."""
    found: dict[Node, set[str]] = {}
    for node in nodes:
        if node.op is layers.layer:
            own = [types[node["name"]]] if node["name"] in types else []
            found[node] = {"float16" if dtype in QUANTIZED else dtype for dtype in own}
        else:
            found[node] = set().union(*(found[x] for x in neighbours(node) if x))
    return found


def _on(root: Node, new: Mapping[Node, Node]) -> Node:
    """Nodes that were made from those of the old graph, reading what those have become."""
    made: dict[Node, Node] = {}
    for node in ancestors([root], new):
        made[node] = node.reading(new.get(x) or made[x] for x in node.inputs)
    return made[root]


def _attention(match: Match, precision: str) -> Node:
    """Where no one kernel takes it, two products do, with the scores scaled before they are rounded."""
    weights, v = match.weights, match.v
    q, k, bias = weights.q, weights.k, [as_matrix(weights.bias)] if weights.bias else []
    guarded, heads = weights.guarded and bool(bias), (q.shape[-1], v.shape[-1])
    if precision in attention.TYPES and not varies(*heads) and attention.fits(*heads):
        y = products.attention(q, k, v, *bias, scale=weights.scale, guarded=guarded, precision=precision)
    else:
        scores = _product(q, k, precision, weights.scale)
        p = softmax(binary("add", scores, *bias) if bias else scores, axes=[-1])
        if guarded:
            masked = binary("equal", reduce(*bias, function="maximum", axes=[-1]), -math.inf)
            p = select(masked, constant(0, p.dtype), p)
        y = _product(p, swapped(v), precision)
    return swapped(y) if match.transposed else y


def _product(x: Node, w: Node, precision: str, scale: float = 1.0) -> Node:
    if min(typical((*x.shape[-2:], w.shape[-2]))) >= _LEAST:
        return products.product(x, w, scale=scale, precision=precision)
    y = matmul(x, swapped(w))
    return y if scale == 1 else binary("multiply", y, scale)
