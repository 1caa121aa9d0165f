"""The launches of attention and of other products. Operands are read where they lie, if the kernel can do that."""

import functools
import math
from collections.abc import Callable, Sequence

from tvmtc.graph.ir import Node, require_size
from tvmtc.graph.ops import products, views
from tvmtc.graph.ops.elementwise import broadcast_shape, spread
from tvmtc.graph.steps import Buffer, Step
from tvmtc.graph.storing import Store
from tvmtc.graph.value import SAMPLE, Value, held_in, stacked
from tvmtc.rewrite.variant import Variant
from tvmtc.workload.attention import Attention, Strided
from tvmtc.workload.dtypes import storage
from tvmtc.workload.expression import number
from tvmtc.workload.extent import least, most, varies
from tvmtc.workload.index import Index, axes, variable
from tvmtc.workload.op import MAX_ELEMENTS, Op
from tvmtc.workload.product import ALIGNMENT, Product

_WHOLE_TILES = 128  # columns and depth that vary are filled up to a multiple of this, which all templates then take
Placed = tuple[Buffer, Strided]


def launch(node: Node, operands: Sequence[Value], store: Store, name: str, copies: int) -> Value:
    """Of a node whose operator is in LAUNCHES. The copies of a batch are one more axis of the stack."""
    whole = (views.broadcast.rule(x, shape=(*[1] * (node.rank - x.rank), *x.shape)) for x in operands)
    y = LAUNCHES[node.op](store, name, *(_compact(stacked(x, copies), -2) for x in whole), **node.attributes)
    sample = variable(SAMPLE, copies)
    return Value(node.shape, node.dtype, lambda index: spread(y, [sample, *index]))


def _compact(x: Value, stop: int) -> Value:
    """Without repeating itself along any axis before `stop`."""
    sizes = [size if at.variables & x.formula.variables else 1 for size, at in zip(x.shape, axes(x.shape), strict=True)]
    return Value((*sizes[:stop], *x.shape[stop:]), x.dtype, x.__getitem__)


def _padded(x: Value, multiple: int, axis: int = -1) -> Value:
    """With zeros after each row, or along another axis."""
    padding = tuple(views.replaced([(0, 0)] * x.rank, axis % x.rank, (0, -x.shape[axis] % multiple)))
    return views.pad.rule(x, Value((), x.dtype, lambda index: number(0)), padding=padding)


def _product(store: Store, name: str, x: Value, w: Value, *, scale: float, precision: str) -> Value:
    """An axis of the stack along which only one side changes gives that side more rows."""
    stack, last, dtype = range(x.rank - 2), x.rank - 1, storage(precision)
    pairs = [axis for axis in stack if 1 not in (x.shape[axis], w.shape[axis])]
    rows = [*(axis for axis in stack if w.shape[axis] == 1), last - 1]
    columns = [axis for axis in stack if axis not in (*pairs, *rows)]
    wanted, multiple = w.shape[-2], _WHOLE_TILES if varies(x.shape[-1]) else ALIGNMENT
    x, w = _padded(x, multiple), _padded(_padded(w, _WHOLE_TILES, -2) if varies(wanted) else w, multiple)
    shape = (*broadcast_shape(x.shape[:-2], w.shape[:-2]), x.shape[-2], w.shape[-2])
    order = [*rows, *pairs, *columns, last]
    count, m, n = (math.prod(shape[axis] for axis in each) for each in (pairs, rows, [*columns, last]))
    op = Product.of(count, m, n, x.shape[-1], precision, scale)
    _require_addressable(op)
    sources = store(x, name, dtype, order)[0], store(w, name, dtype, [*pairs, *columns, *rows, last])[0]
    y = Buffer(math.prod(op.y_shape), dtype, step=Step(name, Variant(op), sources))
    return Value((*shape[:-1], wanted), x.dtype, held_in(y, dtype, shape, x.dtype, order).__getitem__)


def _require_addressable(op: Op) -> None:
    require_size(max(most(math.prod(shape)) for shape in op.tensors.values()), op.most_elements - 1)


def _attention(
    store: Store, name: str, q: Value, k: Value, v: Value, *bias: Value, scale: float, guarded: bool, precision: str
) -> Value:
    """The result's axes lie in the order of the queries', which is how the next layer usually wants them."""
    keep, keys = functools.partial(store, name=name, dtype=precision), k.shape[-2]
    placed = {key: _operand(x, precision, keep) for key, x in {"q": q, "k": k, "v": v}.items()}
    for x in bias:  # the kernel reads it in pairs of keys
        x = _padded(_compact(views.broadcast.rule(x, shape=(*x.shape[:-1], keys)), -1), 2)
        placed["bias"] = store(x, name, "float32", range(x.rank))[0], Strided.dense(x.shape, tuple(range(x.rank)))
    stack = broadcast_shape(*(x.shape[:-2] for x in (q, k, v, *bias)))
    shape, strides = (*stack, q.shape[-2], v.shape[-1]), placed["q"][1].strides
    order = (*sorted(range(q.rank - 1), key=lambda axis: -(most(strides[axis]) or math.inf)), q.rank - 1)
    places = {key: place for key, (_, place) in placed.items()} | {"y": Strided.dense(shape, order)}
    # Without the stack's axes of size 1, equal attention has one kernel however it is spelt.
    kept = [axis for axis, size in enumerate(stack) if size != 1]
    places = {key: x._replace(strides=tuple(x.strides[at] for at in (*kept, -2, -1))) for key, x in places.items()}
    op = Attention(
        stack=tuple(stack[axis] for axis in kept),
        queries=q.shape[-2],
        keys=keys,
        depth=q.shape[-1],
        width=v.shape[-1],
        scale=scale,
        guarded=guarded,
        dtype=precision,
        **places,
    )
    _require_addressable(op)
    y = Buffer(op.y.size, precision, step=Step(name, Variant(op), tuple(buffer for buffer, _ in placed.values())))
    return held_in(y, precision, shape, q.dtype, order)


def _operand(x: Value, dtype: str, keep: Callable[..., tuple[Buffer, Value]]) -> Placed:
    """Where it lies; or else stored with its axes as they come; or else stored row by row."""
    if placed := _in_place(x, dtype) or _in_place(keep(x)[1], dtype):
        return placed
    return keep(x, order=range(x.rank))[0], Strided.dense(x.shape, tuple(range(x.rank)))


def _in_place(x: Value, dtype: str) -> Placed | None:
    if x.formula.op != "load" or x.formula.data[1] != dtype:
        return None
    (buffer, _), (offset,) = x.formula.data, x.formula.operands
    assert isinstance(offset, Index)
    strided = all(atom.op == "variable" and least(stride) >= 0 for atom, stride in offset.terms.items())
    if most(buffer.size) > MAX_ELEMENTS or not strided:
        return None
    strides = tuple(sum(offset.terms.get(atom, 0) for atom in at.operands) for at in axes(x.shape))
    place = Strided(buffer.size, offset.constant, strides)
    return (buffer, place) if max(place.vector(x.shape, axis) for axis in (-1, -2)) > 1 else None


LAUNCHES: dict[object, Callable[..., Value]] = {products.product: _product, products.attention: _attention}
