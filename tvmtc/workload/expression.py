"""Typed formulas for one element of a tensor."""

import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

from tvmtc.workload import extent
from tvmtc.workload.extent import Extent, Size

Result = TypeVar("Result")

#: The types that arithmetic is done in. Operands of two types meet in the later one.
ARITHMETIC = ("bool", "int32", "int64", "float32", "float64")
_FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
#: For each type of a tensor, the type that its elements are computed in.
COMPUTED_IN = {
    **{dtype: dtype for dtype in ARITHMETIC},
    **dict.fromkeys(("int8", "uint8", "int16", "uint16"), "int32"),
    **dict.fromkeys(("float16", "bfloat16", *_FLOAT8), "float32"),
    "uint32": "int64",
}


class Expr:
    """An immutable node. Equal formulas have equal keys, so that comparing them never walks them."""

    def __init__(
        self, op: str, operands: tuple["Expr", ...] = (), data: tuple[Any, ...] = (), dtype: str = "int32"
    ) -> None:
        self.op, self.operands, self.data, self.dtype = op, operands, data, dtype
        text = b"".join([f"{op}{data!r}{dtype}".encode(), *(operand.key for operand in operands)])
        self.key: bytes = hashlib.blake2b(text, digest_size=16).digest()
        free = frozenset[Expr]([self] if op == "variable" else []).union(*(x.variables for x in operands))
        self.variables: frozenset[Expr] = free - {operands[0]} if op == "reduce" else free

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"<{self.op} {self.key.hex()}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.op, self.operands, self.data, self.dtype)

    @property
    def extents(self) -> set[Size]:
        """The sizes in it that vary."""
        return {x for node in self.walk() for x in node.data if isinstance(x, Extent)}

    def mapped(self, change: Callable[[Size], Size]) -> "Expr":
        """For `extent.mapped`. It simplifies nothing, which `index.substitute` would."""

        def rebuild(node: Expr, *operands: Expr) -> Expr:
            data = extent.mapped(node.data, change)
            return number(data[0], node.dtype) if node.op == "size" else type(node)(node.op, operands, data, node.dtype)

        return self.fold(rebuild) if any(change(x) != x for x in self.extents) else self

    def walk(self) -> Iterator["Expr"]:
        """Each distinct node once."""
        seen, stack = {self}, [self]
        while stack:
            yield (node := stack.pop())
            fresh = [x for x in dict.fromkeys(node.operands) if x not in seen]
            seen.update(fresh)
            stack += reversed(fresh)

    def fold(self, compute: Callable[..., Result]) -> Result:
        """`compute` gets each distinct node once, followed by what it gave for that node's operands."""
        done: dict[Expr, Result] = {}

        def result(node: Expr) -> Result:
            if node not in done:
                done[node] = compute(node, *map(result, node.operands))  # noqa: F821
            return done[node]

        try:
            return result(self)
        finally:
            del result  # it refers to itself, which would keep large arrays until the next collection


class Scalar(Expr):
    """A value. A Python number beside it takes its type, if that can hold it."""

    def __add__(self, other: "Number") -> "Scalar":
        return self if _is(other, 0) else apply("add", self, other)

    def __sub__(self, other: "Number") -> "Scalar":
        return self if _is(other, 0) else apply("subtract", self, other)

    def __mul__(self, other: "Number") -> "Scalar":
        return self if _is(other, 1) else apply("multiply", self, other)

    def __truediv__(self, other: "Number") -> "Scalar":
        """Integers round toward zero."""
        return self if _is(other, 1) else apply("divide", self, other)

    def __radd__(self, other: float) -> "Scalar":
        return apply("add", other, self)

    def __rtruediv__(self, other: float) -> "Scalar":
        return apply("divide", other, self)

    def __neg__(self) -> "Scalar":
        return self * -1


Number = Scalar | float


def _erf(x: np.ndarray) -> np.ndarray:
    from scipy.special import erf  # slow to import

    return np.asarray(erf(x))


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _binade(x: np.ndarray) -> np.ndarray:
    """The largest power of two in a normal fp32 number's magnitude."""
    return (x.view(np.uint32) & np.uint32(0x7F800000)).view(np.float32)


RARE = ("log1p", "expm1", "tan", "sinh", "cosh", "asin", "acos", "atan", "asinh", "acosh", "atanh")  # by CUDA's names
_REAL = ("exp", "log", "sqrt", "tanh", "sin", "cos", "floor", "ceil", "trunc", "rint", "power", *RARE)
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor")
COMPARISONS = ("less", "less_equal", "equal")
#: The hardware's approximations, which approximation.py brings in just before a formula becomes a kernel.
FAST: dict[str, Any] = {"fast_exp": np.exp, "fast_tanh": np.tanh, "fast_divide": np.divide}
FAST |= {"fast_rsqrt": lambda x: 1 / np.sqrt(x), "fast_saturate": lambda x: np.clip(np.nan_to_num(x), 0, 1)}
#: What each function means. A NaN in an operand of `maximum` or `minimum` is the result.
FUNCTIONS: dict[str, Any] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "fmod", "abs", "maximum", "minimum")},
    **{name: getattr(np, name) for name in (*_REAL, *COMPARISONS, *BITWISE, "where")},
    **{"divide": _divide, "erf": _erf, "binade": _binade, **FAST},
}


def neutral(function: str, dtype: str) -> Scalar:
    """What a reduction by add, multiply, maximum or minimum starts from."""
    low, high = (-np.inf, np.inf) if "float" in dtype else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return number({"add": 0, "multiply": 1, "maximum": low, "minimum": high}[function], dtype)


def number(value: Any, dtype: str = "float32") -> Scalar:
    """Or a size that varies, which a kernel is given."""
    if isinstance(value, Extent):
        return cast(number(value, "int64"), dtype) if dtype == "bool" else Scalar("size", data=(value,), dtype=dtype)
    with np.errstate(all="ignore"):
        return Scalar("number", data=(np.asarray(value).astype(dtype).item(),), dtype=dtype)


def ratio(a: Size, b: Size, dtype: str = "float32") -> Scalar:
    """a / b, in a type of floats."""
    a, b = a // (shared := extent.common(a, b) or 1), b // shared
    return number(a, dtype) / number(b, dtype) if extent.varies(a, b) else number(a / b, dtype)


@functools.cache
def symbol(name: str, dtype: str = "float32") -> Scalar:
    """A value that whoever evaluates or lowers the formula supplies."""
    return Scalar("symbol", data=(name,), dtype=dtype)


def _is(value: Number, constant: float) -> bool:
    return value.op == "number" and value.data[0] == constant if isinstance(value, Scalar) else value == constant


def _alike(operands: tuple[Number, ...], least: str) -> list[Scalar]:
    types = [x.dtype if isinstance(x, Scalar) else "float32" if isinstance(x, float) else "bool" for x in operands]
    dtype = max([least, *types], key=ARITHMETIC.index)
    return [cast(x, dtype) if isinstance(x, Scalar) else number(x, dtype) for x in operands]


def apply(function: str, *operands: Number) -> Scalar:
    """One of FUNCTIONS."""
    if function == "power" and _is(operands[1], 2):
        return apply("multiply", operands[0], operands[0])
    if function == "where":
        condition, scalars = _alike(operands[:1], "bool")[0], _alike(operands[1:], "bool")
        if condition.op == "number":
            return scalars[0] if condition.data[0] else scalars[1]
        return Scalar(function, (cast(condition, "bool"), *scalars), dtype=scalars[0].dtype)
    scalars = _alike(operands, "float32" if function in (*_REAL, "erf", "binade") else "int32")
    dtype = "bool" if function in COMPARISONS else scalars[0].dtype
    if function in BITWISE and "float" in dtype:
        raise TypeError(f"{function} takes integers")
    if any(x.op != "number" for x in scalars):
        return Scalar(function, tuple(scalars), dtype=dtype)
    with np.errstate(all="ignore"):
        return number(FUNCTIONS[function](*(np.array(x.data[0], x.dtype) for x in scalars)), dtype)


def where(condition: Number, chosen: Number, otherwise: Number) -> Scalar:
    return apply("where", condition, chosen, otherwise)


def clip(x: Scalar, low: Number, high: Number) -> Scalar:
    x = x if _is(low, -np.inf) else apply("maximum", x, low)
    return x if _is(high, np.inf) else apply("minimum", x, high)


def converted(values: Any, dtype: str) -> np.ndarray:
    """What `cast` means. Floats round to the nearest; as integers they drop their fraction; integers wrap."""
    values, wide = np.asarray(values), COMPUTED_IN[dtype]
    if values.dtype.kind == "f" and "int" in dtype:  # past the wide type's range they saturate, as on the GPU
        ends = np.iinfo(wide)
        inside = np.where(np.abs(values) < -float(ends.min), values, 0).astype(wide)
        values = np.where(values >= -float(ends.min), ends.max, np.where(values <= ends.min, ends.min, inside))
    return np.asarray(values.astype(dtype).astype(wide, copy=False))


def cast(x: Scalar, dtype: str) -> Scalar:
    """The value that a tensor of that type would hold, in the type that it is computed in."""
    if dtype == x.dtype or (x.op in ("load", "cast") and x.data[-1] == dtype):
        return x
    if dtype in _FLOAT8:
        return _to_float8(cast(x, "float32"), dtype)
    if x.op == "number":
        with np.errstate(all="ignore"):
            return number(converted(np.array(x.data[0], x.dtype), dtype), COMPUTED_IN[dtype])
    return Scalar("cast", (x,), (dtype,), COMPUTED_IN[dtype])


def _to_float8(x: Scalar, dtype: str) -> Scalar:
    """It saturates."""
    kind = ml_dtypes.finfo(dtype)
    x = clip(x, -float(kind.max), float(kind.max))
    step = apply("maximum", apply("binade", x), float(kind.smallest_normal)) * float(kind.eps)
    return apply("rint", x / step) * step


def load(source: Any, offset: Expr, dtype: str) -> Scalar:
    """An element of flat memory that holds that type."""
    return Scalar("load", (offset,), (source, dtype), COMPUTED_IN[dtype])
