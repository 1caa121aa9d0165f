"""What searching, checking, logging, reporting and exporting need to know of any operator."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tvmtc.workload import extent
from tvmtc.workload.arrays import Arrays, random_array
from tvmtc.workload.dtypes import item_bytes
from tvmtc.workload.index import Shape

#: Rounding the result costs up to 4.9e-4 in fp16 and 3.9e-3 in bf16. The tensor cores round long sums toward zero.
TOLERANCES = {"float16": 2e-3, "bfloat16": 6e-3, "tf32": 5e-4, "float32": 1e-4}
HALF_SUMS_TOLERANCE = 1e-2  # where short runs of products are summed in fp16: the worst of millions of outputs
MAX_ELEMENTS = 2**31 - 2**24  # kernels use 32-bit offsets, and ragged tiles reach a little past the end
Own = TypeVar("Own", bound="Op")


class Op(ABC):
    """What one kernel computes. Each kind is a frozen dataclass, so that equal operators share their kernels."""

    training: bool = False  # its constants change between calls
    half_sums: bool = False  # a kernel may sum in fp16

    if TYPE_CHECKING:  # these are fields of some kinds, which a real property would shadow

        @property
        def dtype(self) -> str:
            """The type that it is tuned in."""

        @property
        def flop(self) -> int: ...

    @property
    @abstractmethod
    def kind(self) -> str:
        """One word, as in reports."""

    @property
    @abstractmethod
    def tensors(self) -> dict[str, Shape]:
        """A kernel's arguments, in order. The last is the result."""

    @property
    @abstractmethod
    def types(self) -> dict[str, str]:
        """What each of `tensors` holds."""

    @property
    @abstractmethod
    def tolerance(self) -> float:
        """For a kernel's largest |y - reference| / (|reference| + its root mean square)."""

    @abstractmethod
    def reference(self, arrays: Arrays) -> np.ndarray:
        """The right result for such arrays as `inputs` gives."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]:
        """What names it in logs. A field that is added later must be left out while it has its default."""

    @abstractmethod
    def __str__(self) -> str: ...

    def inputs(self, seed: int = 0) -> dict[str, np.ndarray]:
        """Seeded random values, by name."""
        rng, (*operands, _) = np.random.default_rng(seed), self.tensors.items()
        return {name: random_array(shape, self.types[name], rng) for name, shape in operands}

    @property
    def output(self) -> str:
        """The name of the result."""
        return list(self.tensors)[-1]

    @cached_property
    def bytes(self) -> int:
        """The size of all tensors."""
        types = self.types
        return sum(math.prod(shape) * item_bytes(types[name]) for name, shape in self.tensors.items())

    @cached_property
    def bytes_touched(self) -> int:
        """The least traffic."""
        return self.bytes

    @cached_property
    def bare(self) -> "Op":
        """Without its epilogue. Operators that differ in no more than that can share their schedules."""
        return self

    @property
    def neighbour(self) -> str:
        """Which other node of a model it stands for, if any. Only some of our own templates take those."""
        return ""

    @property
    def most_elements(self) -> int:
        """What each of its tensors must stay under."""
        return MAX_ELEMENTS + 1

    @cached_property
    def symbols(self) -> list[extent.Symbol]:
        """What its sizes depend on, in the order of their names."""
        return extent.symbols(self)

    def at(self: Own, values: extent.Values) -> Own:
        """With those values for its symbols."""
        return extent.at(self, values)

    @property
    def key(self) -> str:
        return json.dumps(self.to_json(), sort_keys=True)


def by(values: Sequence[int]) -> str:
    """(3, 3) as "3x3". A size that varies is given by its ends."""
    return "x".join(map(extent.ends_of, values))
