"""Attention, on operands that lie anywhere in flat tensors."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from tvmtc.workload import extent
from tvmtc.workload.arrays import Arrays, rounded
from tvmtc.workload.dtypes import item_bytes, short
from tvmtc.workload.index import Shape
from tvmtc.workload.op import TOLERANCES, Op, by

TYPES = ("float16", "bfloat16")
_WIDEST = 256  # a warp keeps 16 queries and their results in registers


def fits(depth: int, width: int) -> bool:
    """Whether one kernel takes heads of these sizes. It copies at least two elements at a time."""
    return all(size % 2 == 0 and size <= _WIDEST for size in (depth, width))


class Strided(NamedTuple):
    """Where a stack of matrices lies in a flat tensor of `size` elements. A stride of 0 repeats it."""

    size: int
    offset: int
    strides: Shape

    @classmethod
    def dense(cls, shape: Shape, order: Shape) -> "Strided":
        """`order` has the axes from the slowest to the fastest."""
        strides = {axis: math.prod(shape[x] for x in order[at + 1 :]) for at, axis in enumerate(order)}
        return cls(math.prod(shape), 0, tuple(strides[axis] * (size != 1) for axis, size in enumerate(shape)))

    def vector(self, shape: Shape, axis: int) -> int:
        """How many neighbours along an axis each aligned access can take, up to 8."""
        others = [stride for at, stride in enumerate(self.strides) if at != axis % len(shape)]
        return extent.divisor(8, shape[axis], self.offset, *others) if self.strides[axis] == 1 else 1

    def view(self, flat: np.ndarray, shape: Shape) -> np.ndarray:
        item = flat.itemsize
        return np.ndarray(shape, flat.dtype, flat.view(np.uint8), self.offset * item, [x * item for x in self.strides])


@dataclass(frozen=True, kw_only=True)
class Attention(Op):
    """y = softmax(scale * q @ k.T + bias) @ v for each head of a `stack`, accumulated in fp32.

    A row of q or k has `depth` elements, and one of v or y has `width`. The bias is fp32, and minus infinity masks a
    key. A query whose keys are all masked gives NaN, as a softmax does, unless it is `guarded`: then it gives zeros.
    """

    stack: Shape
    queries: int
    keys: int
    depth: int
    width: int
    scale: float
    q: Strided
    k: Strided
    v: Strided
    bias: Strided | None = None
    y: Strided  # it leaves no gaps
    guarded: bool = False
    dtype: str = "float16"

    def __post_init__(self) -> None:
        if self.dtype not in TYPES or not 0 < self.scale < math.inf:
            raise ValueError("attention takes fp16 or bf16, and a positive scale")
        for name, (size, offset, strides) in self.places.items():
            last = offset + sum(stride * (n - 1) for stride, n in zip(strides, self.shapes[name], strict=True))
            if min(map(extent.least, (offset, *strides, *(n - 1 for n in self.shapes[name]), size - 1 - last))) < 0:
                raise ValueError(f"the {name} of an attention lies outside its tensor")

    @property
    def places(self) -> dict[str, Strided]:
        return {name: place for name in self.shapes if (place := getattr(self, name))}

    @property
    def shapes(self) -> dict[str, Shape]:
        queries, keys = (*self.stack, self.queries), (*self.stack, self.keys)
        operands = {"q": (*queries, self.depth), "k": (*keys, self.depth), "v": (*keys, self.width)}
        return {**operands, "bias": (*queries, self.keys), "y": (*queries, self.width)}

    @property
    def heads(self) -> int:
        return math.prod(self.stack)

    @property
    def kind(self) -> str:
        return "attention"

    @property
    def tensors(self) -> dict[str, Shape]:
        """They are flat, and q, k and v may be the same one."""
        return {name: (place.size,) for name, place in self.places.items()}

    @property
    def types(self) -> dict[str, str]:
        return {name: "float32" if name == "bias" else self.dtype for name in self.places}

    @property
    def flop(self) -> int:
        return 2 * self.heads * self.queries * self.keys * (self.depth + self.width)

    @property
    def bytes_touched(self) -> int:
        """Each element that is read or written, once."""
        axes = {name: zip(self.shapes[name], place.strides, strict=True) for name, place in self.places.items()}
        return sum(math.prod(n for n, stride in axes[name] if stride) * item_bytes(self.types[name]) for name in axes)

    @property
    def tolerance(self) -> float:
        """The weights of the values are rounded as well as the result."""
        return 2 * TOLERANCES[self.dtype]

    def reference(self, arrays: Arrays) -> np.ndarray:
        operands = (x.view(arrays[name], self.shapes[name]) for name, x in self.places.items() if name != "y")
        y = np.empty(self.y.size, np.float32)
        self.y.view(y, self.shapes["y"])[...] = attend(*operands, scale=self.scale, guarded=self.guarded)
        return y

    def __str__(self) -> str:
        sizes = f"{by(self.stack or (1,))} heads {self.queries}x{self.keys} of {self.depth}->{self.width}"
        return f"{sizes} {short(self.dtype)}" + " bias" * bool(self.bias)

    def to_json(self) -> dict[str, Any]:
        places = {name: [size, offset, list(strides)] for name, (size, offset, strides) in self.places.items()}
        return extent.encoded({**asdict(self), "stack": list(self.stack), **places})

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Attention":
        given = {name: data[name] for name in ("q", "k", "v", "bias", "y") if data[name]}
        places = {name: Strided(size, offset, tuple(strides)) for name, (size, offset, strides) in given.items()}
        return cls(**{**data, "stack": tuple(data["stack"]), **places})


def attend(*operands: np.ndarray, scale: float, guarded: bool, dtype: str = "float32") -> np.ndarray:
    """Of q, k, v and perhaps a bias, whose stacks broadcast. The weights of the values are rounded to `dtype`."""
    stack = np.broadcast_shapes(*(x.shape[:-2] for x in operands))
    q, k, v, *bias = (np.broadcast_to(x.astype(np.float32), (*stack, *x.shape[-2:])) for x in operands)
    y = np.empty((*q.shape[:-1], v.shape[-1]), np.float32)
    with np.errstate(all="ignore"):
        for head in np.ndindex(stack):  # all scores at once could take gigabytes
            scores = q[head] @ k[head].T * np.float32(scale) + (bias[0][head] if bias else 0)
            greatest = scores.max(-1, keepdims=True)
            weights = np.exp(scores - greatest)
            y[head] = rounded(weights, dtype).astype(np.float32) @ v[head] / weights.sum(-1, keepdims=True)
            y[head][guarded & np.isneginf(greatest[:, 0])] = 0
    return y
