"""Integer arithmetic that plans and kernels share."""

import math
from collections.abc import Sequence

from tvmtc.workload.extent import Size, divides, most


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return cdiv(a, b) * b


def ragged(size: Size, tile: Size) -> bool:
    """Whether the last tile can reach past the end."""
    return not divides(tile, size)


def exceeds(size: Size, limit: Size) -> bool:
    """Anywhere in the range."""
    return most(size - limit) > 0


def strides(extents: Sequence[int], unit: int = 1) -> list[int]:
    """Row-major."""
    return [unit * math.prod(extents[i + 1 :]) for i in range(len(extents))]
