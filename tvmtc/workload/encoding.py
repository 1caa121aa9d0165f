"""A formula as JSON: a row for each node, after the rows of its operands. The last row is the result."""

import math
import re
from collections.abc import Sequence
from typing import Any

from tvmtc.workload import extent
from tvmtc.workload.expression import ARITHMETIC, COMPUTED_IN, FUNCTIONS, Expr, Scalar
from tvmtc.workload.index import Index

_CLASSES: dict[str, type[Expr]] = {
    **dict.fromkeys((*FUNCTIONS, "number", "symbol", "cast", "load", "reduce", "inside", "index"), Scalar),
    **dict.fromkeys(("variable", "quotient", "clamp", "confine", "position"), Expr),
    "sum": Index,
}
MOST_NODES = 2000


def encode(root: Expr) -> list[list[Any]]:
    """Each row is [op, type, the operands' rows, data]. Infinity and NaN are text."""
    rows: list[list[Any]] = []

    def add(node: Expr, *operands: int) -> int:
        data = [str(x) if isinstance(x, float) and not math.isfinite(x) else x for x in node.data]
        rows.append([node.op, node.dtype, list(operands), extent.encoded(data)])
        return len(rows) - 1

    root.fold(add)
    return rows


def decode(rows: Sequence[Sequence[Any]]) -> Any:
    """Raises ValueError, LookupError or TypeError on rows that `encode` cannot have written."""
    if len(rows) > MOST_NODES:
        raise ValueError(f"a formula has over {MOST_NODES} nodes")
    nodes: list[Expr] = []
    for op, dtype, operands, data in rows:
        if op == "number":
            data = [{"bool": bool, "int": int, "float": float}[re.sub(r"\d", "", dtype)](*data)]
        known = {"cast": COMPUTED_IN, "load": COMPUTED_IN, "reduce": FUNCTIONS}.get(op)
        if dtype not in ARITHMETIC or (known and data[-1] not in known):  # these names end up in CUDA source
            raise ValueError(f"a formula's {op} has an unknown type or function")
        nodes.append(_CLASSES[op](op, tuple(nodes[at] for at in operands), tuple(data), dtype))
    return nodes[-1]
