"""Follow the sizes that depend on the data through a graph, while it is read. `ops.sizes` says how they start.

What lies past a length is arbitrary. So an operator that looks along such an axis gets it masked, or is refused.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from tvmtc.graph.ir import FAILURES, OPAQUE, Node, Operator, Source, Unreadable, ancestors, constant
from tvmtc.graph.ops import indexing, layers, reductions, routines, views
from tvmtc.graph.ops.composites import select
from tvmtc.graph.ops.elementwise import binary, cast, compute
from tvmtc.graph.ops.sizes import counted, marked, settled
from tvmtc.graph.value import Value
from tvmtc.workload.expression import COMPUTED_IN, Scalar, apply, clip, number, where
from tvmtc.workload.extent import varies
from tvmtc.workload.index import Index, axes, fixed

Axes = dict[int, Node]  # the length of each axis that has one
Followed = tuple[Node, Axes]
_REFUSAL = "it works along an axis whose size depends on the data"


class Lengths:
    def __init__(self) -> None:
        self._axes: dict[Node, Axes] = {}  # of each node that has been followed
        self._replaced: dict[Node, Node] = {}
        self._promised: set[Node] = set()

    def of(self, node: Node) -> Mapping[int, Node]:
        return self._axes.get(node, {})

    def along(self, node: Node, axis: int) -> Node:
        """The size of an axis, as an int64 scalar."""
        return self.of(node).get(axis % node.rank) or constant(node.shape[axis], "int64")

    def fixed(self, node: Node, axis: int) -> int:
        """The size of an axis that must not depend on the data."""
        if axis % node.rank in self.of(node):
            raise Unreadable(_REFUSAL)
        return node.shape[axis]

    def reported_shape(self, output: Node) -> Node | None:
        """Unless it is always the same. It is negative if a count has passed what was promised."""
        counts = self._promised and output.known_shape and [x for x in ancestors([output]) if x in self._promised]
        shape = self.shape_of(output) if counts or self.of(output) else None
        for count in counts or ():
            assert shape
            shape = select(binary("equal", count, count.inputs[0]), shape, constant(-1, "int64"))
        return shape

    def shape_of(self, node: Node) -> Node:
        if not self.of(node):
            return constant(node.shape, "int64")
        return views.stack([self.along(node, axis) for axis in range(node.rank)], 0)

    def follow(self, results: Iterable[Node], source: Source | None = None) -> list[Node]:
        """The nodes to use in their place. Those that are new get the `source`."""
        for node in ancestors(results := list(results), self._axes):
            node.source = node.source or source
            y, found = node.reading(self._replaced.get(x, x) for x in node.inputs), Axes()
            if isinstance(y.op, Operator) and y.size and (y.op is marked or any(map(self.of, y.inputs))):
                y, found = self._followed(y)
                for each in ancestors([y], self._axes):
                    each.source = each.source or node.source
            self._axes[node], self._axes[y] = {}, found
            self._promised.update([y] if y.op is counted and y.attributes.get("promised") else [])
            self._replaced |= {node: y} if y is not node else {}
        return [settled(self._replaced.get(y, y)) for y in results]

    def packed(self, node: Node) -> Node:
        """For an output: its elements come first in memory, as in a tensor of its true shape, and then zeros."""
        lengths = [self.along(node, axis) for axis in range(node.rank)]
        if math.prod(node.shape[: max(self.of(node), default=0)]) == 1:
            return self._masked(node, self.of(node), 0)

        def source(offset: Scalar, *sizes: Scalar) -> Scalar:
            found = number(0, "int64")
            for axis in reversed(range(node.rank)):
                size = apply("maximum", sizes[axis], 1)
                found, offset = found + apply("fmod", offset, size) * math.prod(node.shape[axis + 1 :]), offset / size
            return where(apply("less", offset, apply("minimum", math.prod(sizes[1:], start=sizes[0]), 1)), found, -1)

        offsets = compute(source, views.counting(node.size), *lengths)
        elements = views.gather(views.shaped(node, -1), offsets, axis=0)
        return views.shaped(select(binary("less", offsets, 0), constant(0, node.dtype), elements), *node.shape)

    def _followed(self, node: Node) -> Followed:
        with contextlib.suppress(*FAILURES):
            rule = _RULES.get(node.op)
            return (rule and rule(self, node)) or (node, self._carried(node))
        listing = {name: node[name] for name in ("kind", "conv") if name in node.attributes}
        return replace(node, op=OPAQUE, attributes={"problem": _REFUSAL, **listing}), {}

    def _carried(self, node: Node, *done: tuple[int, int]) -> Axes:
        """Each length goes to the axis of the result that reads its own position by position, as the formula shows.

        That fails for an axis of at most one position. Those that are `done`, each after its operand, are left out.
        """
        reads: list[tuple[int, Sequence[Index]]] = []

        def watched(at: int, x: Node) -> Value:
            def element(index: Sequence[Index]) -> Scalar:
                reads.append((at, index))
                return Scalar("load", tuple(index), (at, x.dtype), COMPUTED_IN[x.dtype])

            return Value(x.shape, x.dtype, element)

        assert isinstance(node.op, Operator)
        node.op.rule(*map(watched, range(len(node.inputs)), node.inputs), **node.attributes).formula  # noqa: B018
        found, own = Axes(), axes(node.shape)
        for at, x in enumerate(node.inputs):
            for axis, length in (pair for pair in self.of(x).items() if (at, pair[0]) not in done):
                places = {index[axis] for operand, index in reads if operand == at}
                factors = ((to, size // x.shape[axis]) for to, size in enumerate(node.shape) if not varies(size))
                (target, factor), *_ = ((to, k) for to, k in factors if k and places == {own[to] // k} != {fixed(0)})
                found.setdefault(target, binary("multiply", length, factor) if factor > 1 else length)
        return found

    def _masked(self, x: Node, chosen: Iterable[int], filler: float | Node) -> Node:
        y, filler = x, filler if isinstance(filler, Node) else constant(filler, x.dtype)
        for axis in chosen:
            y = select(binary("less", views.counting(x.shape[axis], axis, x.rank), self.of(x)[axis]), y, filler)
        self._axes[y] = dict(self.of(x))
        return y

    def _marked(self, node: Node) -> Followed:
        x, length = node.inputs
        others = {axis: each for axis, each in self.of(x).items() if axis != node["axis"]}
        return node, others | ({} if length.foldable else {node["axis"]: length})

    def _reshape(self, node: Node) -> Followed | None:
        """A size of -1 takes the length, if the axes before it hold as much as those before the old one."""
        (x,), wanted = node.inputs, list(node["shape"])
        (axis, length), *others = self.of(x).items()
        if others or -1 not in wanted or math.prod(x.shape[:axis]) != math.prod(node.shape[: (at := wanted.index(-1))]):
            return None
        old, new = math.prod(x.shape[axis + 1 :]), math.prod(node.shape[at + 1 :])
        return node, {at: length if old == new else compute(lambda n: n * old / new, length)}

    def _sliced(self, node: Node) -> Followed:
        (x,), found = node.inputs, dict(self.of(node.inputs[0]))
        for axis, part in ((axis % x.rank, part) for axis, part in node["slices"].items() if axis % x.rank in found):
            start, step = part.start or 0, part.step or 1
            if min(start, step, part.stop or 0) < 0:
                raise Unreadable(_REFUSAL)
            size = node.shape[axis]
            found[axis] = compute(lambda n, a=start, k=step, m=size: clip((n - a + (k - 1)) / k, 0, m), found[axis])
        return node, found

    def _pad(self, node: Node) -> Followed:
        x, filler = node.inputs
        found = {axis: binary("add", n, sum(node["padding"][axis])) for axis, n in self.of(x).items()}
        return node.reading([self._masked(x, self.of(x), filler), filler]), found

    def _joined(self, node: Node) -> Followed:
        """Along an axis with lengths, the gaps between the parts close."""
        axis, found = node["axis"], {at: n for x in node.inputs for at, n in self.of(x).items()}
        if axis not in found:
            return node, found
        positions = counting = cast(views.counting(node.shape[axis]), "int64")
        total = constant(0, "int64")
        for x in node.inputs:
            total = binary("add", total, length := self.along(x, axis))
            gap = binary("subtract", constant(x.shape[axis], "int64"), length)
            positions = select(binary("less", counting, total), positions, binary("add", positions, gap))
        return views.gather(node, positions, axis=axis), found | {axis: total}

    def _gather(self, node: Node) -> Followed | None:
        """A negative position counts from the true end."""
        x, positions = node.inputs
        if node.op is indexing.gather_nd:
            read = range(node["batch"], node["batch"] + positions.shape[-1])
        else:
            read = range(first := node["axis"] % x.rank, first + 1)
        if self.of(x).keys().isdisjoint(read):
            return None
        ends = views.stack([self.along(x, axis) for axis in read], 0) if len(read) > 1 else self.along(x, read[0])
        turned = compute(lambda at, end: where(apply("less", at, 0), at + end, at), positions, ends)
        return node.reading([x, turned]), self._carried(node, *((0, axis) for axis in read))

    def _reduce(self, node: Node) -> Followed | None:
        x, function = node.inputs[0], node.attributes.get("function", "maximum")
        chosen = {axis % x.rank for axis in node.attributes.get("axes", [node.attributes.get("axis")])}
        if not (ragged := chosen & self.of(x).keys()):
            return None
        masked = self._masked(x, ragged, reductions.identity(function.replace("mean", "add"), x.dtype))
        y = node.reading([masked])
        if function == "mean":
            y = reductions.reduce(masked, function="add", axes=node["axes"])
            for axis in chosen:
                y = binary("divide", y, self.along(x, axis))
        kept = self.of(x).items()
        return y, {axis: n for axis, n in kept if axis not in chosen or node.op is reductions.softmax}

    def _layer(self, node: Node) -> Followed | None:
        """Zeros past the length are what padding would put there. With a stride, the padding may rest on the size."""
        (x, *others), conv, found = node.inputs, node["conv"], dict(self.of(node.inputs[0]))
        image = views.replaced(range(x.rank), node["axis"] % x.rank)[1:]
        if node["kind"] != layers.CONV or found.keys().isdisjoint(image):
            return None
        if node["axis"] % x.rank in found or any(map(self.of, others)):
            raise Unreadable(_REFUSAL)
        for axis, step in ((axis, step) for axis, step in zip(image, conv.stride, strict=True) if axis in found):
            if step > 1 and not conv.transposed:
                raise Unreadable(_REFUSAL)
            more = node.shape[axis] - step * x.shape[axis]
            found[axis] = compute(lambda n, k=step, m=more: apply("maximum", n * k + m, 0), found[axis])
        return node.reading([self._masked(x, found.keys() & set(image), 0), *others]), found

    def _argsort(self, node: Node) -> Followed:
        (x,), function = node.inputs, "maximum" if node["descending"] else "minimum"
        keys = self._masked(x, {x.rank - 1} & self.of(x).keys(), reductions.identity(function, x.dtype))
        return node.reading([keys]), dict(self.of(x))

    def _suppress(self, node: Node) -> Followed:
        """Its counts already leave out the boxes past the end."""
        return node, dict(self.of(node.inputs[2]))

    def _scatter(self, node: Node) -> Followed:
        x, places, updates = node.inputs
        if 1 in self.of(updates):
            raise Unreadable(_REFUSAL)
        return node.reading([x, self._masked(places, self.of(places), -1), updates]), dict(self.of(x))


#: For the operators that may look along an axis with a length. None leaves the node to `_carried`.
_RULES: dict[object, Callable[[Lengths, Node], Followed | None]] = {
    marked: Lengths._marked,
    views.reshape: Lengths._reshape,
    views.sliced: Lengths._sliced,
    views.pad: Lengths._pad,
    views.joined: Lengths._joined,
    **dict.fromkeys((views.gather, indexing.gather_elements, indexing.gather_nd), Lengths._gather),
    **dict.fromkeys((reductions.reduce, reductions.softmax, reductions.extreme_at), Lengths._reduce),
    layers.layer: Lengths._layer,
    routines.argsort: Lengths._argsort,
    routines.suppress: Lengths._suppress,
    routines.scatter: Lengths._scatter,
}
