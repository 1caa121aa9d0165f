"""Every kind of operator, read back from its JSON."""

from collections.abc import Mapping
from typing import Any

from tvmtc.compat.custom import Custom
from tvmtc.workload.attention import Attention
from tvmtc.workload.block import Block
from tvmtc.workload.conv import Conv
from tvmtc.workload.extent import most
from tvmtc.workload.formula import Formula
from tvmtc.workload.op import Op
from tvmtc.workload.product import Product
from tvmtc.workload.routines import Routine

#: By a key of its own.
_KINDS: dict[str, Any] = {
    "image": Conv,
    "digest": Custom,
    "formula": Formula,
    "queries": Attention,
    "product": Product,
    "block": Block,
    "routine": Routine,
}


def op_from_json(data: Mapping[str, Any]) -> Op:
    for key, kind in _KINDS.items():
        if key in data:
            op: Op = kind.from_json(data)
            hash((op, str(op), float(most(op.flop)), op.dtype))  # what cannot be a key, or be shown, fails here
            return op
    raise ValueError("its workload is of no known kind")
