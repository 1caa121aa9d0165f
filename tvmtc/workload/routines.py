"""Operators that no one formula can give: mostly because each part of their work depends on the one before."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from tvmtc.workload import encoding, extent
from tvmtc.workload.arrays import Arrays
from tvmtc.workload.dtypes import short
from tvmtc.workload.evaluate import evaluate_at
from tvmtc.workload.expression import COMPUTED_IN, FUNCTIONS, Expr, Scalar, apply, load, symbol, where
from tvmtc.workload.formula import Formula
from tvmtc.workload.index import Index, Shape, axes, fixed, flatten, inside, substitute, variable
from tvmtc.workload.op import TOLERANCES, Op, by


class Routine(Op):
    """It has one way to run, which may take several launches. No search tunes it."""

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    @property
    def tolerance(self) -> float:
        return TOLERANCES["float32"] if "float" in self.types[self.output] else 0.0

    @property
    def launches(self) -> int:
        return 1

    @property
    def scratch(self) -> dict[str, tuple[Shape, str]]:
        """The shape and type of each further tensor that its kernel works in."""
        return {}

    def to_json(self) -> dict[str, Any]:
        own = {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]
        return {"routine": self.kind, **extent.encoded(own)}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Op:
        kind: Any = next(x for x in Routine.__subclasses__() if x.__name__.lower() == data["routine"])
        given = {name: x for name, x in data.items() if name != "routine"}
        if "cell" in given:
            given |= {"cell": tuple(map(encoding.decode, given["cell"])), "sources": tuple(given["sources"])}
        op: Op = kind(**given)
        if op.dtype not in COMPUTED_IN:
            raise ValueError("a routine has an unknown type")
        return op


@dataclass(frozen=True)
class Seed(Routine):
    """Numbers that differ between samples and between calls. So no reference can match them."""

    samples: int
    dtype: ClassVar[str] = "int64"  # type: ignore[misc]
    flop: ClassVar[int] = 0  # type: ignore[misc]

    @property
    def tensors(self) -> dict[str, Shape]:
        return {"y": (self.samples,)}

    @property
    def types(self) -> dict[str, str]:
        return {"y": self.dtype}

    def reference(self, arrays: Arrays) -> np.ndarray:
        return np.arange(self.samples, dtype=self.dtype)

    def __str__(self) -> str:
        return f"{self.samples} from the clock"


@dataclass(frozen=True)
class Sort(Routine):
    """The positions of each row's elements, in the order of their values. Ties keep their order. There is no NaN."""

    rows: int
    length: int
    dtype: str
    descending: bool
    run: ClassVar[int] = 128

    @property
    def tensors(self) -> dict[str, Shape]:
        return dict.fromkeys(("x", "y"), (self.rows, self.length))

    @property
    def types(self) -> dict[str, str]:
        return {"x": self.dtype, "y": "int32"}

    @property
    def scratch(self) -> dict[str, tuple[Shape, str]]:
        types = {"keys": self.dtype, "other_keys": self.dtype, "other_positions": "int32"}
        return {name: (self.tensors["x"], dtype) for name, dtype in types.items()}

    @property
    def flop(self) -> int:
        return self.rows * self.length * extent.most(self.length).bit_length()

    @property
    def launches(self) -> int:
        """About: a copy, a sort of short runs, and a merge for each doubling of those."""
        return 2 + ((extent.most(self.length) - 1) // self.run).bit_length()

    def reference(self, arrays: Arrays) -> np.ndarray:
        x = arrays["x"]
        keys = x if not self.descending else -x if x.dtype.kind == "f" else ~x
        return np.argsort(keys, kind="stable").astype(np.int32)

    def __str__(self) -> str:
        return f"{self.rows} of {self.length} {short(self.dtype)}"


def _overlap() -> Scalar:
    """Whether the intersection of the boxes a and b, over their union, passes the threshold."""
    a, b = ([symbol(f"{box}{at}") for at in range(4)] for box in "ab")
    sides = (apply("minimum", a[at + 2], b[at + 2]) - apply("maximum", a[at], b[at]) for at in (0, 1))
    height, width = (apply("maximum", side, 0) for side in sides)
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - height * width
    return apply("less", symbol("threshold"), height * width / union)


@dataclass(frozen=True)
class Suppression(Routine):
    """Non-maximum suppression. A box is its least corner and then its greatest.

    For each class it takes the first `counts` boxes in `order`, and keeps each that overlaps none of those that it
    has kept. The result has the numbers of up to `most` of them, and then -1.
    """

    images: int
    classes: int
    boxes: int
    most: int
    dtype: ClassVar[str] = "float32"  # type: ignore[misc]
    overlap: ClassVar[Scalar] = _overlap()

    @property
    def tensors(self) -> dict[str, Shape]:
        rows = (self.images, self.classes)
        operands = {"boxes": (self.images, self.boxes, 4), "order": (*rows, self.boxes), "counts": rows}
        return {**operands, "threshold": (self.images,), "y": (*rows, self.most)}

    @property
    def types(self) -> dict[str, str]:
        return {name: self.dtype if name in ("boxes", "threshold") else "int32" for name in self.tensors}

    @property
    def scratch(self) -> dict[str, tuple[Shape, str]]:
        return {"kept": ((*self.tensors["y"], 4), self.dtype)}

    @property
    def flop(self) -> int:
        """At the least."""
        return self.images * self.classes

    def reference(self, arrays: Arrays) -> np.ndarray:
        y = np.full(self.tensors["y"], -1, np.int32)
        for row in np.ndindex(self.images, self.classes):
            left, boxes = arrays["order"][row][: arrays["counts"][row]], arrays["boxes"][row[0]]
            for at in range(self.most):
                if not left.size:
                    break
                y[row][at], left = left[0], left[1:]
                pair = {"a": boxes[y[row][at]], "b": boxes[left].T}
                corners = {f"{name}{side}": box[side] for name, box in pair.items() for side in range(4)}
                left = left[~evaluate_at(self.overlap, {**corners, "threshold": arrays["threshold"][row[0]]})]
        return y

    def __str__(self) -> str:
        return f"{self.images * self.classes} of {self.boxes} boxes, to at most {self.most}"


@dataclass(frozen=True)
class Scatter(Routine):
    """x, with each of the updates combined into the row that `places` gives it, if there is such a row."""

    samples: int
    rows: int
    updates: int
    width: int
    function: str  # add, multiply, maximum or minimum
    dtype: str

    @property
    def tensors(self) -> dict[str, Shape]:
        x, places = (self.samples, self.rows, self.width), (self.samples, self.updates)
        return {"x": x, "places": places, "updates": (*places, self.width), "y": x}

    @property
    def types(self) -> dict[str, str]:
        return {**dict.fromkeys(self.tensors, self.dtype), "places": "int32"}

    @property
    def flop(self) -> int:
        return math.prod(self.tensors["updates"])

    @property
    def launches(self) -> int:
        return 2

    def reference(self, arrays: Arrays) -> np.ndarray:
        y, places = np.array(arrays["x"]), arrays["places"]
        chosen = np.nonzero((places >= 0) & (places < self.rows))
        FUNCTIONS[self.function].at(y, (chosen[0], places[chosen]), arrays["updates"][chosen])
        return y

    def __str__(self) -> str:
        return f"{self.function} of {by(self.tensors['updates'])} {short(self.dtype)} into {self.rows} rows"


def _chosen(index: Index, values: Sequence[Scalar]) -> Scalar:
    chosen = values[0]
    for at, value in enumerate(values[1:], 1):
        chosen = where(inside(index - at, 1), value, chosen)
    return chosen


@dataclass(frozen=True)
class Recurrence(Routine):
    """The states of a recurrent layer after each step. Each of the `groups` has weights of its own.

    `cell` gives a unit's new states from the symbols x0, x1..., state0, state1... and product0, product1...
    Each product is of one matrix in w with the state that `sources` names.
    """

    steps: int
    batch: int
    groups: int
    units: int  # a multiple of 4, so that each step's tensors are aligned
    slots: int  # of x
    sources: tuple[int, ...]
    cell: tuple[Expr, ...]
    dtype: str

    @property
    def tensors(self) -> dict[str, Shape]:
        rows, states = (self.batch, self.groups), (len(self.cell), self.units)
        w = (self.groups, len(self.sources), self.units, self.units)
        x, y = (self.steps, *rows, self.slots, self.units), (self.steps, *rows, *states)
        return {"x": x, "first": (1, *y[1:]), "w": w, "y": y}

    @property
    def types(self) -> dict[str, str]:
        return dict.fromkeys(self.tensors, self.dtype)

    @property
    def flop(self) -> int:
        return 2 * self.steps * self.batch * math.prod(self.tensors["w"])

    @property
    def launches(self) -> int:
        return self.steps

    @cached_property
    def step(self) -> Formula:
        """From one step's x, the states before it, and w. Some samples of a large batch share each load of w."""
        shapes = self.tensors["x"][1:], self.tensors["y"][1:], self.tensors["w"]
        together = extent.divisor(self.batch, 4) if extent.least(self.batch) >= 8 else 1
        shape, other = (self.batch // together, together, *shapes[1][1:]), variable("r0", self.units)
        first, sample, group, state, unit = axes(shape)

        def read(source: int, sample: Index, *index: Index) -> Scalar:
            return load(source, flatten([first * together + sample, group, *index], shapes[source]), self.dtype)

        known = {f"x{at}": read(0, sample, fixed(at), unit) for at in range(self.slots)}
        known |= {f"state{at}": read(1, sample, fixed(at), unit) for at in range(len(self.cell))}
        for at, source in enumerate(self.sources):
            w = load(2, flatten([group, fixed(at), unit, other], shapes[2]), self.dtype)
            terms = (w * read(1, fixed(each), fixed(source), other) for each in range(together))
            sums = [Scalar("reduce", (*other.operands, term), ("add",), self.dtype) for term in terms]
            known[f"product{at}"] = _chosen(sample, sums)
        symbols = {symbol(name, self.dtype): x for name, x in known.items()}
        body = _chosen(state, [substitute(formula, symbols) for formula in self.cell])  # type: ignore[arg-type]
        return Formula(shape, self.dtype, body, tuple((math.prod(each), self.dtype) for each in shapes))

    def reference(self, arrays: Arrays) -> np.ndarray:
        found, w = [arrays["first"][0]], arrays["w"]
        for x in arrays["x"]:
            known = {f"x{at}": x[:, :, at] for at in range(self.slots)}
            known |= {f"state{at}": found[-1][:, :, at] for at in range(len(self.cell))}
            for at, source in enumerate(self.sources):
                known[f"product{at}"] = (w[:, at] @ found[-1][:, :, source].transpose(1, 2, 0)).transpose(2, 0, 1)
            found.append(np.stack([evaluate_at(formula, known) for formula in self.cell], 2))
        return np.stack(found[1:])

    def to_json(self) -> dict[str, Any]:
        return {**super().to_json(), "sources": list(self.sources), "cell": list(map(encoding.encode, self.cell))}

    def __str__(self) -> str:
        return f"{self.steps} steps of {by((self.batch, self.groups, self.units))} {short(self.dtype)}"
