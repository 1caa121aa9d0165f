"""ONNX's branches, loops and sequences. None is left at run time: a loop is unrolled, and a sequence is a list."""

import itertools
from collections.abc import Callable, Sequence

from tvmtc.graph.ir import Node, Source, Unreadable, constant
from tvmtc.graph.ops import views
from tvmtc.graph.ops.composites import select
from tvmtc.graph.ops.sizes import leading
from tvmtc.graph.readers.onnx.call import Call
from tvmtc.graph.readers.spelling import listed, opaque
from tvmtc.workload.extent import larger


def _if(op: Call) -> list[Node]:
    """If the data decides, both branches run."""
    branches = [op.get("then_branch"), op.get("else_branch")]
    if op[0].foldable:
        taken, skipped = branches if listed(op[0])[0] else branches[::-1]
        op.context.skipped.append(skipped)
        return op.context.enter(taken)
    return [_either(op, *pair) for pair in zip(*map(op.context.enter, branches), strict=True)]


def _either(op: Call, a: Node, b: Node) -> Node:
    if a.rank != b.rank:
        raise Unreadable("its branches give tensors with different numbers of axes")
    condition, shape, zero = views.shaped(op[0]), tuple(map(larger, a.shape, b.shape)), constant(0, a.dtype)

    def widened(x: Node) -> Node:
        padding = tuple((0, most - size) for size, most in zip(x.shape, shape, strict=True))
        return x if x.shape == shape else views.pad(x, zero, padding=padding)

    y = select(condition, widened(a), widened(b))
    for axis in range(y.rank):
        if a.shape[axis] != b.shape[axis] or axis in op.lengths.of(a) or axis in op.lengths.of(b):
            y = leading(y, select(condition, op.lengths.along(a, axis), op.lengths.along(b, axis)), axis)
    return y


def _known(node: Node) -> int:
    if not node.foldable:
        raise Unreadable("the data decides how often it runs")
    return int(listed(node)[0])


def _loop(op: Call) -> list[Node]:
    going, states, rows = op.optional(1) or constant(True), [op[at] for at in range(2, len(op.inputs))], []
    for turn in range(_known(op[0])) if op.optional(0) else itertools.count():
        if op.optional(1) and not _known(going):
            break
        going, *results = op.context.enter(op.get("body"), [constant(turn, "int64"), going, *states])
        states = results[: len(states)]
        rows.append(results[len(states) :])
    op.ignore("body")
    return [*states, *(views.stack(column, 0) for column in zip(*rows, strict=True))]


def _scan(op: Call) -> list[Node]:
    if op.version < 9:
        raise Unreadable("it is of operator set 8")
    count, rows = len(op.inputs) - op.get("num_scan_inputs"), []

    def settings(side: str, at: int) -> tuple[int, int]:
        """An axis, and the step along it."""
        axis, backward = ((op.get(f"scan_{side}_{name}") or [0] * (at + 1))[at] for name in ("axes", "directions"))
        return axis, -1 if backward else 1

    states, scanned = [op[at] for at in range(count)], [op[at] for at in range(count, len(op.inputs))]
    ways = [settings("input", at) for at in range(len(scanned))]
    for parts in zip(*(views.unstack(x, axis)[::k] for x, (axis, k) in zip(scanned, ways, strict=True)), strict=True):
        results = op.context.enter(op.get("body"), [*states, *parts])
        states = results[:count]
        rows.append(results[count:])
    ways = [settings("output", at) for at in range(len(rows[0]))]
    return [*states, *(views.stack([row[at] for row in rows[::k]], axis) for at, (axis, k) in enumerate(ways))]


def _sequence(op: Call, items: Sequence[Node]) -> Node:
    op.ignore("dtype")
    return opaque(items, Source(op.code, op.proto.name), "its result is a sequence, not a tensor", sequence=True)


def _items(op: Call) -> list[Node]:
    if "sequence" not in op[0].attributes:
        raise Unreadable("its sequence comes at run time")
    return list(op[0].inputs)


def _inserted(op: Call) -> Node:
    items = _items(op)
    items.insert(*op.numbers(2, "position", [len(items)]), op[1])  # type: ignore[call-arg]
    return _sequence(op, items)


def _erased(op: Call) -> Node:
    items = _items(op)
    items.pop(*op.numbers(1, "position"))
    return _sequence(op, items)


def _joined(op: Call) -> Node:
    return (views.stack if op.get("new_axis") else views.concatenate)(_items(op), op.get("axis"))


def _split(op: Call) -> Node:
    x, axis, keep = op[0], op.get("axis", 0), op.get("keepdims", 1)
    op.lengths.fixed(x, axis)
    if not (op.optional(1) or keep):
        return _sequence(op, views.unstack(x, axis))
    sizes = op.numbers(1, "split", [1])
    each = op.optional(1) and op[1].rank
    return _sequence(op, views.split(x, axis, sizes) if each else views.chunks(x, axis, sizes[0]))


SPELLINGS: dict[str, Callable[[Call], Node | list[Node]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceEmpty SequenceConstruct": lambda op: _sequence(op, [op[at] for at in range(len(op.inputs))]),
    "SequenceInsert": _inserted,
    "SequenceErase": _erased,
    "SequenceAt": lambda op: _items(op)[listed(op[1])[0]],
    "SequenceLength": lambda op: constant(len(_items(op)), "int64"),
    "SplitToSequence": _split,
    "ConcatFromSequence": _joined,
}
