"""A model's own arithmetic on sizes, as an Extent. It may pass through floats, as in floor(height * 0.5)."""

import functools
from fractions import Fraction

import numpy as np

from tvmtc.workload import extent
from tvmtc.workload.evaluate import evaluate_at
from tvmtc.workload.expression import Expr
from tvmtc.workload.extent import Size, Varies, larger, smaller

Quotient = tuple[Size, Size]  # the second is positive
_FINEST = 10_000  # of the denominators that a float is taken to stand for


@functools.lru_cache(maxsize=1024)
def as_size(formula: Expr) -> Size:
    """It is worked out in fractions, and then compared with what floats give, at every size."""
    top, bottom = formula.fold(_exact)
    size = top // bottom
    if any("float" in node.dtype for node in formula.walk()):
        values = extent.grid(extent.symbols(formula))
        if np.any(evaluate_at(formula, values) != extent.fold(size, lambda x: values[x.name], np.minimum, np.maximum)):
            raise Varies("how a float is rounded")
    return size


def _exact(node: Expr, *x: Quotient) -> Quotient:
    match node.op, x:
        case "number" | "size", _ if "float" not in node.dtype or node.op == "size":
            return extent.plain(node.data[0]), 1
        case "number", _:
            return Fraction(node.data[0]).limit_denominator(_FINEST).as_integer_ratio()
        case "cast", [(a, b)]:
            return (a, b) if "float" in node.dtype else (_sign(abs(a)) if node.dtype == "bool" else _truncated(a, b), 1)
        case "floor" | "ceil" | "trunc", [(a, b)]:
            return a // b if node.op == "floor" else -(-a // b) if node.op == "ceil" else _truncated(a, b), 1
        case "abs", [(a, b)]:
            return abs(a), b
        case "where", [(chosen, _), (a, b), (c, d)]:
            return chosen * a * d + (1 - chosen) * c * b, b * d
        case "multiply", [(a, b), (c, d)]:
            return a * c, b * d
        case _, [(a, b), (c, d)]:
            return _of_two(node, a * d, c * b, b * d)
    raise Varies(f"what its {node.op} gives")


def _of_two(node: Expr, a: Size, b: Size, bottom: Size) -> Quotient:
    """Both are over the same `bottom`."""
    match node.op:
        case "add" | "subtract":
            return a + b if node.op == "add" else a - b, bottom
        case "minimum" | "maximum":
            return smaller(a, b) if node.op == "minimum" else larger(a, b), bottom
        case "divide":
            a, b = (a, b) if b > 0 else (-a, -b)
            return (a, b) if "float" in node.dtype else (_truncated(a, b), 1)
        case "fmod":
            return a - _truncated(a, abs(b)) * abs(b), bottom
        case "less" | "less_equal":
            return _sign(b - a + (node.op == "less_equal")), 1
        case "equal":
            return 1 - _sign(abs(a - b)), 1
    raise Varies(f"what its {node.op} gives")


def _sign(x: Size) -> Size:
    """1 where it is positive, and otherwise 0."""
    return smaller(larger(x, 0), 1)


def _truncated(a: Size, b: Size) -> Size:
    return larger(a, 0) // b - larger(-a, 0) // b
