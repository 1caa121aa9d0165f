"""The tensor cores' instructions, by type and architecture."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tvmtc.workload.dtypes import FP8
from tvmtc.workload.gpu import Gpu


class Multiply(NamedTuple):
    """How a warp adds the product of 16 rows by 8 columns over 32 bytes of the reduction.

    Its fragments lie alike on every card. The 4 words of A are two octets of rows in the first 16 bytes, and then in
    the second; the 2 of B are those two halves; the sums are the upper octet's, and then the lower one's. So a smaller
    instruction takes some of the same words. Sums in fp16 lie in pairs, a word for each octet.
    """

    depth: int  # elements in 32 bytes
    operand: str
    total: str
    halves: int = 1  # instructions along the reduction
    octets: int = 1  # and down the rows
    coarse: bool = False  # it adds with only about 14 bits, so long sums are kept apart from it, in fp32
    widened: bool = False  # the card lacks this `mma`, so it is done twice in fp16. ptxas's stand-in is slower.

    @property
    def mma(self) -> str:
        shape = f"m{16 // self.octets}n8k{self.depth // self.halves}"
        return f"mma.sync.aligned.{shape}.row.col.{self.total}.{self.operand}.{self.operand}.{self.total}"

    def operands(self, d: Sequence[Any], a: Sequence[Any], b: Sequence[Any], c: Sequence[Any]) -> Iterator[list[Any]]:
        """Of each `mma` that d = a * b + c takes."""
        for half, octet in itertools.product(range(self.halves), range(self.octets)):
            rows, columns = _share(a, half, self.halves)[octet :: self.octets], _share(b, half, self.halves)
            yield [*_share(d, octet, self.octets), *rows, *columns, *_share(d if half else c, octet, self.octets)]

    def wgmma(self, columns: int) -> str:
        return f"wgmma.mma_async.sync.aligned.m64n{columns}k{self.depth}.{self.total}.{self.operand}.{self.operand}"

    @property
    def signs(self) -> tuple[int, ...]:
        """What ends a plain `wgmma`: the signs of A and B, and whether each is transposed, where the type has those."""
        return () if self.total == "s32" else (1, 1, 0, 0) if self.depth == 16 else (1, 1)

    @property
    def issues(self) -> int:
        """The machine's instructions for one product of `mma`."""
        return 6 if self.widened else self.halves * self.octets + 4 * self.coarse

    @property
    def sum_type(self) -> str:
        """Of the accumulator registers. TVM's instruction table wants integer ones unsigned."""
        return "float32" if self.total == "f32" else "uint32"


MULTIPLIES = {
    "float16": Multiply(16, "f16", "f32"),
    "bfloat16": Multiply(16, "bf16", "f32"),
    "tf32": Multiply(8, "tf32", "f32"),
    "int8": Multiply(32, "s8", "s32"),
    "uint8": Multiply(32, "u8", "s32"),
    FP8: Multiply(32, "e4m3", "f32", coarse=True),
}
_DATA_CENTRE = MULTIPLIES | {FP8: Multiply(32, "e4m3", "f32", widened=True)}  # mma.sync on Hopper and the B200
_TURING = {
    "float16": Multiply(16, "f16", "f32", halves=2),
    "int8": Multiply(32, "s8", "s32", halves=2, octets=2),
    "uint8": Multiply(32, "u8", "s32", halves=2, octets=2),
}


def is_turing(gpu: Gpu) -> bool:
    """It has smaller products, no cp.async, and no instruction that rounds, rectifies or compares a pair of halves."""
    return gpu.sm < 80


def multiplies_of(gpu: Gpu) -> dict[str, Multiply]:
    """For `mma.sync`."""
    return _TURING if is_turing(gpu) else _DATA_CENTRE if 90 <= gpu.sm < 120 else MULTIPLIES


def _share(words: Sequence[Any], index: int, shares: int) -> Sequence[Any]:
    size = len(words) // shares
    return words[index * size : (index + 1) * size]
