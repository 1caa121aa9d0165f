"""Give the parts of a concatenation of channels their places in one buffer, so that it costs no kernel."""

import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tvmtc.graph.ir import Graph, Node, operator
from tvmtc.graph.ops import layers, reductions, views
from tvmtc.graph.value import Value
from tvmtc.rewrite.parts import LARGEST_SAMPLE
from tvmtc.workload.dtypes import QUANTIZED, storage
from tvmtc.workload.extent import most, symbols

_SECTOR = 32  # bytes: a narrower slice would waste the rest of what memory moves


@dataclass(frozen=True, eq=False)
class Area:
    """A channels-last buffer that several kernels fill."""

    pitch: int  # channels
    dtype: str
    axis: int  # of the channels, in the tensors that it holds


@operator()
def placed(x: Value, *, area: Area, first: int) -> Value:
    """x itself, stored from that channel on."""
    return Value(x.shape, x.dtype, x.__getitem__)


@operator()
def assembled(*parts: Value, area: Area, first: int) -> Value:
    """Parts that have been placed one after another."""
    return views.joined.rule(*parts, axis=area.axis)


def rejoin(graph: Graph) -> Graph:
    """Where all the parts of a split stand side by side again, take the tensor that was split."""

    def visit(node: Node) -> Node | None:
        if node.op is not views.joined:
            return None
        axis, parts = node["axis"], list[Node]()
        for whole, group in itertools.groupby(node.inputs, lambda x: x.inputs[0] if x.op is views.sliced else x):
            pieces = list(group)
            taken = [at for x in pieces for at in _positions(x, axis)]
            parts += [whole] if -1 not in taken and taken == list(range(whole.shape[axis])) else pieces
        return None if len(parts) == len(node.inputs) else views.concatenate(parts, axis)

    return graph.simplified(visit)


def _positions(x: Node, axis: int) -> Sequence[int]:
    """Those of a slice along this axis alone."""
    if (
        x.op is not views.sliced
        or [at % x.rank for at in x["slices"]] != [axis]
        or symbols((x.inputs[0].shape[axis], x["slices"]))
    ):
        return [-1]
    return range(x.inputs[0].shape[axis])[next(iter(x["slices"].values()))]  # type: ignore[no-any-return]


def areas(graph: Graph, types: Mapping[str, str]) -> dict[Node, str]:
    """The type of each concatenation that is stored as its layers' results are. `types` is by the layer's name."""
    inner, found = layers.before_layers(graph), dict[Node, str]()
    for node in (node for node in graph.nodes if node.op is views.joined and node in inner and not node.constant):
        parts, axis = list(_parts(node)), node["axis"]
        own = [x for x in parts if x.op is layers.layer]
        kinds = {(storage(types.get(x["name"], "")), x["kind"], x["axis"] % x.rank) for x in own}
        for dtype, kind, channels in (
            kinds if len(kinds) == 1 and most(graph.copies * node.size) < LARGEST_SAMPLE else ()
        ):
            floats = all("float" in x and x not in QUANTIZED for x in (dtype, node.dtype))
            if floats and (kind, channels) == (layers.CONV, axis):
                found |= (
                    {node: dtype} if all(x.shape[axis] * np.dtype(dtype).itemsize % _SECTOR == 0 for x in parts) else {}
                )
    return found


def assemble(graph: Graph, types: Mapping[str, str]) -> Graph:
    """The widest come first, as a narrower one may be a run of the same parts."""
    places, whole = dict[Node, tuple[Area, int]](), dict[Node, list[tuple[Area, int]]]()
    for node, dtype in sorted(areas(graph, types).items(), key=lambda pair: -most(pair[0].size)):
        parts, axis = list(_parts(node)), node["axis"]
        starts = list(itertools.accumulate((x.shape[axis] for x in parts[:-1]), initial=0))
        area, first = places.get(parts[0], (None, 0))
        if not area or area.axis != axis or [places.get(x) for x in parts] != [(area, first + at) for at in starts]:
            area, first = Area(node.shape[axis], dtype, axis), 0
        whole[node] = [(area, first + at) for at in starts]
        for part, place in zip(parts, whole[node], strict=True):
            if _may_move(graph, part, [name for name, each in types.items() if storage(each) == dtype]):
                places.setdefault(part, place)

    def visit(node: Node, new: Mapping[Node, Node]) -> Node | None:
        if node in places:
            return _placed(node.reading(new[x] for x in node.inputs), places[node])
        if node not in whole:
            return None
        pairs = zip(_parts(node), whole[node], strict=True)
        parts = [new[x] if places.get(x) == place else _placed(new[x], place) for x, place in pairs]
        return assembled(*parts, area=whole[node][0][0], first=whole[node][0][1])

    return graph.rewritten(visit)


def _may_move(graph: Graph, part: Node, alike: Container[str]) -> bool:
    """Whether its users see no more rounding if they read it there. Layers `alike` have the buffer's type."""
    users = graph.users[part]
    rounding = all(x and (x.op is views.joined or (x.op is layers.layer and x["name"] in alike)) for x in users)
    return not part.constant and bool(part.inputs) and (part.op in (layers.layer, reductions.pool) or rounding)


def _placed(x: Node, place: tuple[Area, int]) -> Node:
    return placed(x, area=place[0], first=place[1])


def _parts(node: Node) -> Iterator[Node]:
    for x in node.inputs:
        yield from _parts(x) if x.op is views.joined and x["axis"] == node["axis"] else [x]
