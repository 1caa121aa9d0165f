"""Work out a formula with NumPy. This folds constants at build time, and is the meaning that kernels must match."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tvmtc.workload import extent
from tvmtc.workload.expression import FUNCTIONS, Expr, Scalar, converted
from tvmtc.workload.index import axes, limit_of, substitute, variable

_MOST_TERMS = 2**22  # that are computed at once, where the data says how many there are or where they lie
_MANY_READS = 8


def evaluate_at(root: Expr, symbols: Mapping[str, Any], floats: str | None = None) -> np.ndarray:
    """An element-wise formula, given its symbols by name. `floats` is a type to compute in, in place of fp32."""

    def compute(node: Expr, *operands: Any) -> np.ndarray:
        dtype = floats if floats and node.dtype == "float32" else node.dtype
        if node.op == "size":
            return np.asarray(extent.fold(node.data[0], lambda x: symbols[x.name], np.minimum, np.maximum), dtype)
        return np.asarray(symbols[node.data[0]] if node.op == "symbol" else _arithmetic(node, *operands), dtype)

    with np.errstate(all="ignore"):
        return root.fold(compute)


def _arithmetic(node: Expr, *operands: np.ndarray) -> Any:
    if node.op == "cast":
        return converted(operands[0], node.data[0])
    return node.data[0] if node.op == "number" else FUNCTIONS[node.op](*operands)


def evaluate(root: Expr, shape: tuple[int, ...], contents: Callable[[Any], np.ndarray]) -> np.ndarray:
    """`root` is written in `axes(shape)`. `contents` gives the array of each buffer that it loads from."""
    limits = {x: limit for x in root.walk() if x.op == "reduce" and (limit := limit_of(x))}
    terms = sum(x.op == "position" for x in root.walk()) // _MANY_READS * _MANY_READS
    for node, limit in ((x, limit) for x, limit in limits.items() if limit.variables <= root.variables):
        counter, term = node.operands
        count = min(max(2, int(evaluate(limit, shape, contents).max())), counter.data[1] + 1)
        shorter, terms = variable(f"{counter.data[-1]} of {count}", count), max(terms, count)
        reduction = Scalar("reduce", (*shorter.operands, substitute(term, {counter: shorter})), node.data, node.dtype)
        root = substitute(root, {node: reduction})
    if terms and math.prod(shape) > max(1, _MOST_TERMS // terms):
        return _in_halves(root, shape, functools.cache(contents))
    return _at_once(root, shape, contents)


def _in_halves(root: Expr, shape: tuple[int, ...], contents: Callable[[Any], np.ndarray]) -> np.ndarray:
    axis, size = next(pair for pair in enumerate(shape) if pair[1] > 1)
    halves = []
    for start, end in ((0, size // 2), (size // 2, size)):
        half = (*shape[:axis], end - start, *shape[axis + 1 :])
        moved = substitute(root, {axes(shape)[axis].operands[0]: axes(half)[axis] + start})
        halves.append(evaluate(moved, half, contents))
    return np.concatenate(halves, axis)


def _at_once(root: Expr, shape: tuple[int, ...], contents: Callable[[Any], np.ndarray]) -> np.ndarray:
    places = {atom: axis for axis, index in enumerate(axes(shape)) for atom in index.operands}
    reduced = dict.fromkeys(node.operands[0] for node in root.walk() if node.op == "reduce")
    places |= {atom: len(shape) + axis for axis, atom in enumerate(reduced)}
    rank = len(shape) + len(reduced)

    def view(flat: np.ndarray, offset: Expr) -> np.ndarray:
        """Where an offset is a plain sum of variables, no array of offsets is needed."""
        sizes, strides = [1] * rank, [0] * rank
        for atom, factor in zip(offset.operands, offset.data[1:], strict=True):
            sizes[places[atom]], strides[places[atom]] = atom.data[1] + 1, factor * flat.itemsize
        return np.ndarray(sizes, flat.dtype, flat.view(np.uint8), offset.data[0] * flat.itemsize, strides)

    def compute(node: Expr, *operands: Any) -> Any:
        """An index comes back as a function, which only those who need its values call."""
        match node.op, node.data:
            case "variable", (_, high, _):
                along = [-1 if axis == places[node] else 1 for axis in range(rank)]
                return lambda: np.arange(high + 1).reshape(along)
            case "sum", (constant, *factors):
                pairs = list(zip(operands, factors, strict=True))
                return lambda: sum(sorted((x() * k for x, k in pairs), key=np.size), constant)
            case "quotient", (_, _, by):
                return _known(operands[0]() // by)
            case "clamp" | "confine", (low, high, *_):
                return _known(np.clip(operands[0](), low, high))
            case "position", (low, high):
                return _known(np.clip(np.nan_to_num(operands[0]), low, high).astype(np.int64))
            case "inside", (size,):
                return np.asarray(((at := operands[0]()) >= 0) & (at < size))
            case "index", _:
                return np.asarray(operands[0](), node.dtype)
            case "load", (buffer, _):
                flat, (offset,) = np.ascontiguousarray(contents(buffer)).reshape(-1), node.operands
                plain = all(atom.op == "variable" for atom in offset.operands)
                return np.asarray(view(flat, offset) if plain else flat.take(operands[0]()), node.dtype)
            case "reduce", (function,):
                terms = np.broadcast_arrays(operands[0](), operands[1])[1]
                wide = "float64" if node.dtype == "float32" and function == "add" else node.dtype  # sums can be long
                return (
                    FUNCTIONS[function].reduce(terms, places[node.operands[0]], wide, keepdims=True).astype(node.dtype)
                )
        return np.asarray(_arithmetic(node, *operands), node.dtype)

    with np.errstate(all="ignore"):
        return np.broadcast_to(root.fold(compute), (*shape, *[1] * len(reduced))).reshape(shape)


def _known(values: np.ndarray) -> Callable[[], np.ndarray]:
    return lambda: values
