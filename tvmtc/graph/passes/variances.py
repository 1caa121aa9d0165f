"""Find the variance in a norm that an exporter has spelt out, so that one pass gives it together with the mean."""

from tvmtc.graph.ir import Graph, Node
from tvmtc.graph.ops import layers, views
from tvmtc.graph.ops.elementwise import pointwise
from tvmtc.graph.ops.reductions import reduce
from tvmtc.graph.passes.formulas import formula_of
from tvmtc.workload.expression import symbol
from tvmtc.workload.extent import most

_X, _MEAN = symbol("x"), symbol("mean")


def find_variances(graph: Graph) -> Graph:
    return graph.simplified(_simpler)


def before_variances(graph: Graph) -> set[str]:
    """The names of the layers of whose results some variance is taken, over more than their channels."""
    names = set()
    for node in (node for node in graph.nodes if node.op is reduce and node["function"] == "variance"):
        x = node.inputs[0]
        while x.op in (views.reshape, views.transpose):
            x = x.inputs[0]
        if x.op is layers.layer and most(x.size - node.size * x["conv"].out_channels) > 0:
            names.add(x["name"])
    return names


def axes_of(node: Node) -> tuple[int, ...]:
    """Of a reduction."""
    return tuple(sorted({axis % node.rank for axis in node["axes"]}))


def _is_mean(node: Node) -> bool:
    return node.op is reduce and node["function"] == "mean"


def _simpler(node: Node) -> Node | None:
    if node.op is views.reshape and node.inputs[0].op is views.reshape:  # such as a mean that gets its axes back
        return views.shaped(node.inputs[0].inputs[0], *node.shape)
    if not _is_mean(node) or (squares := node.inputs[0]).op is not pointwise:
        return None
    for mean in filter(_is_mean, (x for y in squares.inputs for x in (y, *y.inputs))):
        if axes_of(mean) == axes_of(node) and (x := mean.inputs[0]).shape == squares.shape and x.dtype == node.dtype:
            formula = formula_of(squares, {x: _X, mean: _MEAN})
            if any(formula == away * away for away in (_X - _MEAN, _MEAN - _X)):
                return reduce(x, function="variance", axes=axes_of(node))
    return None
