"""Several element-wise nodes as one formula, for the passes that look for a function however it is spelt."""

from collections.abc import Iterator, Mapping

from tvmtc.graph.ir import Graph, Node
from tvmtc.graph.ops.elementwise import pointwise, symbols_of
from tvmtc.graph.reference import small_value
from tvmtc.workload.expression import COMPUTED_IN, Scalar, number
from tvmtc.workload.index import substitute

_LONGEST = 12  # nodes


def formula_of(node: Node, known: Mapping[Node, Scalar], depth: int = 3) -> Scalar | None:
    """In the `known` nodes and numbers. None if anything else lies within so many nodes before it."""
    if node in known:
        return known[node]
    if node.foldable and node.size == 1 and (value := small_value(node)) is not None:
        return number(value.item(), COMPUTED_IN[node.dtype])
    if node.op is not pointwise or not depth or node["formula"].extents:
        return None
    operands = [formula_of(x, known, depth - 1) for x in node.inputs]
    return (
        None
        if None in operands
        else substitute(node["formula"], dict(zip(symbols_of(node.inputs), operands, strict=True)))
    )


def functions_after(
    graph: Graph, start: Node, value: Scalar, other: Scalar | None = None
) -> Iterator[tuple[Node, Scalar, list[Node], Node | None]]:
    """Each node that is a function of `start`, with nothing else looking into the nodes between. The nearest is first.

    `value` stands for `start`, and `other` for one more tensor of the same shape, if the function may read one.
    It gives the node, its formula, the nodes that this covers, and that tensor.
    """
    formulas, second = {start: value}, dict[Node, Scalar]()
    while len(formulas) <= _LONGEST:
        users = [user for node in formulas for user in graph.users[node] if user not in formulas]
        user = min(filter(None, users), key=graph.places.__getitem__, default=None)
        if None in users or not user or user.op is not pointwise or user.shape != start.shape:
            return
        strangers = (x for x in user.inputs if x not in formulas and not x.constant)
        if other and not second:
            second = {x: other for x in strangers if (x.shape, x.dtype) == (start.shape, start.dtype)}
        if len(second) > 1 or not (formula := formula_of(user, formulas | second, 1)):
            return
        formulas[user] = formula
        if set(users) == {user} and user.dtype == start.dtype:
            yield user, formula, list(formulas)[1:], next(iter(second), None)
