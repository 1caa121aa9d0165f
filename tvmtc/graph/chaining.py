"""Chain the formulas between layers until a tensor has to be stored."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tvmtc.graph import reducing
from tvmtc.graph.ir import CHEAP, STORED, Graph, Node, Operator
from tvmtc.graph.ops import layers, views
from tvmtc.graph.ops.elementwise import pointwise, symbols_of
from tvmtc.graph.ops.reductions import reduce
from tvmtc.graph.passes.blocks import block
from tvmtc.graph.passes.formulas import functions_after
from tvmtc.graph.passes.joins import placed
from tvmtc.graph.passes.variances import axes_of
from tvmtc.graph.reference import held_as
from tvmtc.graph.steps import Buffer, loaded_by
from tvmtc.graph.storing import Store, is_costly, is_unwieldy, moved_type, reductions_in
from tvmtc.graph.value import Order, Value
from tvmtc.workload.extent import most
from tvmtc.workload.index import Shape, fixed

_MOST_LINKS = 24  # operators in one formula, each of which takes some of Python's stack
_MOST_NAMED = 3
_VIEWS = (views.reshape, views.transpose, views.broadcast, views.shared)


class _Rows(NamedTuple):
    shape: Shape  # of a tensor
    axes: Shape  # that its rows lie along


class Chains:
    """A norm of short rows stays in one formula, with its reductions, however many nodes spell it."""

    def __init__(self, graph: Graph, nodes: Sequence[Node]) -> None:
        self.graph, self.store, self.values = graph, Store(), dict[Node, Value]()
        self._uses = Counter([*(x for node in nodes for x in _operands(node)), *(y for _, y in graph.outputs)])
        self.statistics: dict[Buffer, Shape] = {}  # that the kernel of each can give
        self._links = Counter[Node]()
        self._rows: dict[Node, _Rows] = {}  # of each value within such a norm
        self._moments: dict[tuple[Node, Shape], Value] = {}
        self._covered: dict[Node, list[Node]] = {}  # the nodes that each formula computes, in order
        self._layers = {x.source for x in nodes if x.op is layers.layer}  # the transposes around one have its source

    def name(self, node: Node) -> str:
        """For the kernel that stores it: the file's nodes that it computes, or else the one whose result it moves."""
        covered = self._covered.get(node, [])
        named = [x for x in covered if x.op not in _VIEWS] or [x for x in covered if x.source not in self._layers]
        named = named or [covered[0].inputs[0] if covered else node]
        names = list(dict.fromkeys(f"{x.source.code} {x.source.name}" for x in named if x.source))
        return " + ".join(names if len(names) <= _MOST_NAMED else [names[0], f"{len(names) - 2} more", names[-1]])

    def value(self, node: Node) -> Value:
        """Its operands are stored first where they have to be."""
        assert isinstance(node.op, Operator)
        rows = self._rows_of(node)
        for x in node.inputs:
            if rows and self._rows.get(x) == rows:
                self._rows[node] = rows
            elif x.size and self._needs_stored(node, x):
                self._keep(x)
        self._links[node] = 1 + max((self._links[x] for x in node.inputs), default=0)
        before = (each for x in node.inputs if not x.constant for each in self._covered.get(x, ()))
        self._covered[node] = [*dict.fromkeys(before), node]
        if node.op is not reduce or not rows:
            return node.op.rule(*(self.values[x] for x in node.inputs), **node.attributes)
        value = reducing.in_memory_order(self.values[node.inputs[0]], rows.axes, node["function"])
        if reducing.is_rowwise(value):
            self._rows[node] = rows
            return value
        self._rows.pop(node, None)
        return self._long_reduction(node, value)

    def settle(self, node: Node) -> None:
        """A result that several nodes read is stored once, and as a layer wants it if one does."""
        value, user, reused = self.values[node], self.graph.only_user(node), self._uses[node] > 1
        if not node.size or not node.inputs or (user and user.op in (views.shared, placed)):
            return
        unwieldy = self._links[node] > _MOST_LINKS or is_unwieldy(value)
        if node.op is views.shared and (unwieldy or (reused and value.formula.op != "load")):
            self._keep(node, node["dtype"], node["order"])
        elif (
            unwieldy
            or (reused and is_costly(value) and not self._stays_in_one_kernel(node))
            or (node.constant and value.formula.op != "load" and self._is_folded_by_a_kernel(node))
        ):
            self._keep(node)

    def _is_folded_by_a_kernel(self, node: Node) -> bool:
        """A function of weights that a formula of the data reads. A layer stores its operands itself."""
        readers = (x for x in self.graph.users[node] if x and not x.constant and "variant" not in x.attributes)
        return any(buffer.weight for buffer in loaded_by(self.values[node].formula)) and any(readers)

    def _needs_stored(self, node: Node, x: Node) -> bool:
        assert isinstance(node.op, Operator)
        value = self.values[x]
        if node.op is views.reshape:
            return reducing.mixes_rows(views.reshape.rule(value, shape=node.shape))
        spreads = most(node.size - x.size) > 0
        if own := reductions_in(value):  # one kernel takes the rows of only one operand
            others = (reductions_in(self.values[other]) for other in node.inputs)
            return bool(node.op.operands) or spreads or any(each and own.isdisjoint(each) for each in others)
        reread = node.op.operands == CHEAP or (spreads and node.op is not views.joined)
        return node.op.operands == STORED or (reread and is_costly(value))

    def _rows_of(self, node: Node) -> _Rows | None:
        """Those of a reduction, or those of an element-wise node's operand."""
        if node.op is reduce:
            return _Rows(node.inputs[0].shape, axes_of(node)) if node.inputs[0].size else None
        within = (x for x in node.inputs if x in self._rows and node.op is pointwise)
        return next((self._rows[x] for x in within if node.shape in (x.shape, self._rows[x].shape)), None)

    def _stays_in_one_kernel(self, node: Node) -> bool:
        """Its uses meet again, as in x * sigmoid(x), or it lies within a norm of one tensor."""
        if any(functions_after(self.graph, node, *symbols_of([node]))):
            return True
        tensors = sum(not buffer.is_ready for buffer in loaded_by(self.values[node].formula))
        within = all(x and x.op in (pointwise, reduce) for x in self.graph.users[node])
        return node in self._rows and tensors == 1 and within

    def _long_reduction(self, node: Node, value: Value) -> Value:
        """A mean and a variance of the same terms share their kernels."""
        (x,), axes, function, copies = node.inputs, axes_of(node), node["function"], self.graph.copies
        siblings = (user for user in self.graph.users[x] if user and user.op is reduce and axes_of(user) == axes)
        paired = function in ("mean", "variance") and any(user["function"] == "variance" for user in siblings)
        if x.constant or x in self._rows or not reducing.wants_two_stages(self.values[x], value, copies, paired):
            return value

        name, self._covered[node] = self.name(node), [node] * (not paired)

        def keep(value: Value) -> Value:
            return self.store(value, name, held_as(node), range(value.rank))[1]

        if not paired:
            return reducing.in_two_stages(self.values[x], axes, function, copies, keep)
        if (x, axes) not in self._moments:
            self._moments[x, axes] = reducing.in_two_stages(
                self.values[x], axes, reducing.MOMENTS, copies, keep, self.statistics
            )
        return Value(node.shape, node.dtype, lambda at: self._moments[x, axes][[*at, fixed(function == "variance")]])

    def _keep(self, node: Node, dtype: str | None = None, order: Order | None = None) -> None:
        """Store it. Later formulas read it from there."""
        dtype = dtype or moved_type(self.values[node]) or held_as(node)
        _, self.values[node] = self.store(self.values[node], self.name(node), dtype, order)
        self._links[node], self._covered[node] = 0, []
        self._rows.pop(node, None)


def _operands(node: Node) -> Sequence[Node]:
    """A layer that adds its own input reads that twice. A formula reads it once."""
    return node.inputs if node.op in (layers.layer, block) else list(dict.fromkeys(node.inputs))
