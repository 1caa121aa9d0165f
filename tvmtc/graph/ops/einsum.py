"""Einstein sums, as transposes and products of matrices."""

import math
import re
from collections.abc import Collection, Sequence

from tvmtc.graph.ir import Node, Unreadable
from tvmtc.graph.ops import views
from tvmtc.graph.ops.composites import reduced
from tvmtc.graph.ops.elementwise import binary
from tvmtc.graph.ops.reductions import matmul
from tvmtc.workload.extent import larger
from tvmtc.workload.index import axes

Labels = list[str]  # one for each axis


def einsum(equation: str, operands: Sequence[Node]) -> Node:
    """The operands are taken from left to right."""
    terms, wanted = _labels(equation, [x.rank for x in operands])
    y, own = _summed(*_diagonal(operands[0], terms[0]), {*wanted}.union(*terms[1:]))
    for at in range(1, len(operands)):
        needed = {*wanted}.union(*terms[at + 1 :])
        y, own = _product(y, own, *_summed(*_diagonal(operands[at], terms[at]), {*needed, *own}), needed)
    return _arranged(y, own, wanted)


def _labels(equation: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    """The axes under an ellipsis are numbered from the last."""
    left, arrow, right = equation.replace(" ", "").replace("...", ".").partition("->")
    texts = left.split(",")
    if len(texts) != len(ranks) or not all(re.fullmatch(r"[A-Za-z]*\.?[A-Za-z]*", text) for text in (*texts, right)):
        raise Unreadable(f"its equation is {equation!r:.40}")
    spare = [rank - len(text) + 1 if "." in text else 0 for text, rank in zip(texts, ranks, strict=True)]
    right = right if arrow else "." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))

    def expanded(text: str, count: int) -> Labels:
        return [label for x in text for label in (map(str, range(count)[::-1]) if x == "." else x)]

    return list(map(expanded, texts, spare)), expanded(right, max(spare))


def _diagonal(x: Node, labels: Labels) -> tuple[Node, Labels]:
    sizes = dict(zip(labels, x.shape, strict=True))
    if tuple(map(sizes.get, labels)) != x.shape:
        raise Unreadable("it takes the diagonal of axes that differ in size")
    index = dict(zip(sizes, axes(shape := tuple(sizes.values())), strict=True))
    return views.indexed(x, shape, [index[label] for label in labels]), list(sizes)


def _summed(x: Node, labels: Labels, kept: Collection[str]) -> tuple[Node, Labels]:
    gone = [axis for axis, label in enumerate(labels) if label not in kept]
    return reduced("add", x, gone, False) if gone else x, [label for label in labels if label in kept]


def _arranged(x: Node, labels: Labels, wanted: Labels) -> Node:
    return x if labels == wanted else views.transpose(x, order=[labels.index(label) for label in wanted])


def _product(a: Node, left: Labels, b: Node, right: Labels, needed: Collection[str]) -> tuple[Node, Labels]:
    stack, inner = ([x for x in left if x in right and (x in needed) == kept] for kept in (True, False))
    rows, columns = [x for x in left if x not in right], [x for x in right if x not in left]
    a, b = _arranged(a, left, [*stack, *rows, *inner]), _arranged(b, right, [*stack, *inner, *columns])
    first, middle = len(stack), len(stack) + len(rows)
    outer = (*a.shape[first:middle], *b.shape[first + len(inner) :])
    depth = tuple(map(larger, a.shape[middle:], b.shape[first:]))
    a = views.shaped(_spread(a, middle, depth), *a.shape[:first], -1, math.prod(depth))
    b = views.shaped(_spread(b, first, depth), *b.shape[:first], math.prod(depth), -1)
    y = matmul(a, b) if inner else binary("multiply", a, b)
    return views.shaped(y, *y.shape[:first], *outer), [*stack, *rows, *columns]


def _spread(x: Node, first: int, sizes: Sequence[int]) -> Node:
    shape = (*x.shape[:first], *sizes, *x.shape[first + len(sizes) :])
    return x if shape == x.shape else views.broadcast(x, shape=shape)
