"""Find a pixel shuffle between two layers, which the first can do as it stores its result."""

from tvmtc.graph.ir import Graph, Node
from tvmtc.graph.ops import layers, views
from tvmtc.workload.extent import varies
from tvmtc.workload.index import Shape


def shuffle_of(graph: Graph, layer: Node) -> tuple[Shape, Node, dict[str, Node]] | None:
    """`Conv.shuffle`, the node that ends it, and the layer's constants with their channels in the order for it."""
    chain = [layer]
    for op in (views.reshape, views.transpose, views.reshape):
        if not (user := graph.only_user(chain[-1])) or user.op is not op:
            return None
        chain.append(user)
    _, split, turned, last = chain
    conv, axis = layer["conv"], layer["axis"] % layer.rank
    pieces = range(axis, axis + conv.rank + 1)  # of the channels
    others = [at for at in range(split.rank) if at not in pieces]
    if [split.shape[at] for at in others] != views.replaced(layer.shape, axis):
        return None
    order = [at % split.rank for at in turned["order"]]
    channel = order.pop(1 if axis == 1 else -1)
    if [order[0], *order[1::2]] != others:
        return None
    factors = tuple(split.shape[at] for at in order[2::2])
    if varies(*factors) or not conv.takes_shuffle(factors) or last.shape != conv.shuffled(factors).y_shape:
        return None
    if not any(user and user.op is layers.layer for user in graph.users[last]):  # a kernel would read it anyway
        return None
    sizes, wanted = [split.shape[at] for at in pieces], [at - axis for at in (*order[2::2], channel)]
    constants = {name: x for name, x in layers.operands_of(layer).items() if name != "x"}
    ordered = {name: views.shuffle(x, (*sizes, -1), (*wanted, len(sizes)), x.shape) for name, x in constants.items()}
    return factors, last, ordered
