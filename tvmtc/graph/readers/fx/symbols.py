"""PyTorch's symbolic sizes beside our Extents. Its expressions come as text, which is parsed and never run."""

import ast
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from tvmtc.graph.ir import Unreadable, constant
from tvmtc.graph.ops.composites import FUNCTIONS, remainder
from tvmtc.graph.ops.elementwise import compute
from tvmtc.graph.readers.spelling import by_code
from tvmtc.workload import extent
from tvmtc.workload.expression import Scalar, apply, cast, number
from tvmtc.workload.extent import Size, Symbol
from tvmtc.workload.rounding import as_size


def _real(x: Scalar) -> Scalar:
    return cast(x, "float64")


def _whole(function: str) -> Callable[[Scalar], Scalar]:
    return lambda x: cast(apply(function, _real(x)), "int64")


#: By the names of Python's operators, and of the functions that SymPy and PyTorch print.
_TABLE: dict[str, Callable[..., Scalar]] = {
    **{name: FUNCTIONS[name] for name in ("Add", "Sub", "Not")},
    **{f"{name} {name.lower()}": FUNCTIONS[name] for name in ("Max", "Min", "Abs")},
    **{f"{name} Bit{name}": FUNCTIONS[name] for name in ("And", "Or")},
    **{"Mult": FUNCTIONS["Mul"], "USub": FUNCTIONS["Neg"], "Eq": FUNCTIONS["Equal"], "Lt": FUNCTIONS["Less"]},
    **{"LtE": FUNCTIONS["LessOrEqual"], "Gt": FUNCTIONS["Greater"], "GtE": FUNCTIONS["GreaterOrEqual"]},
    "NotEq Ne": FUNCTIONS["NOT_EQUAL"],
    "Mod PythonMod": remainder,
    "FloorDiv CleanDiv": FUNCTIONS["FLOOR_DIV"],
    "Div IntTrueDiv FloatTrueDiv": lambda a, b: _real(a) / _real(b),
    "Pow PowByNatural FloatPow": functools.partial(apply, "power"),
    "ToFloat float sym_float": _real,
    "TruncToInt trunc int": _whole("trunc"),
    "FloorToInt floor": _whole("floor"),
    "CeilToInt ceil ceiling": _whole("ceil"),
    "OpaqueUnaryFn_sqrt": lambda x: apply("sqrt", _real(x)),
}
_SPELLINGS = by_code(_TABLE)


def formula_of(text: str, sizes: Mapping[str, Size]) -> Scalar:
    """`sizes` has a value for each name, or for each longer piece of text that stands for a size."""

    def read(node: ast.AST) -> Scalar:
        match node:
            case ast.Name() | ast.Subscript() if (name := ast.unparse(node)) in sizes:
                return number(sizes[name], "int64")
            case ast.Constant(int() | float() as value):
                return number(value, "float64" if isinstance(value, float) else "int64")
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]):
                name, operands = type(op).__name__, [a, b]
            case ast.UnaryOp(unary, a):
                name, operands = type(unary).__name__, [a]
            case ast.BoolOp(logical, operands):
                name = type(logical).__name__
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), operands):
                pass
            case _:
                name = ""
        if name not in _SPELLINGS:
            raise Unreadable(f"tvmtc cannot follow its size {ast.unparse(node):.60}")
        first, *others = map(read, operands)
        return functools.reduce(_SPELLINGS[name], others, first) if others else _SPELLINGS[name](first)

    return read(ast.parse(text, mode="eval").body)


def require(condition: Scalar) -> None:
    """It must hold over the whole range. One that no range enters is left to the reading of fixed shapes."""
    if condition.extents and not extent.same(truth := as_size(condition), 1):
        raise extent.Varies("whether PyTorch would trace it the same way", truth)


class _Env(ShapeEnv):
    """It notes each size that PyTorch takes as one number, even while it makes no guards."""

    def __init__(self) -> None:
        super().__init__(duck_shape=False)
        self.pinned: list[str] = []

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        value = super().evaluate_sym_node(sym_node, *args, **kwargs)
        self.pinned += [f"({sym_node.expr}) == {value}"] * (sym_node.pytype is not bool)
        return value


class Symbols:
    """PyTorch follows each symbol's typical value, and notes what else it assumes as guards."""

    def __init__(self) -> None:
        self.env, self._theirs, self._ours = _Env(), dict[Symbol, Any](), dict[str, Size]()
        self._sizes = functools.cache(lambda text: as_size(formula_of(text, self._ours)))
        self._guards = 0

    def theirs(self, size: Size) -> Any:
        return extent.fold(size, self._symbol, torch.sym_min, torch.sym_max)

    def _symbol(self, symbol: Symbol) -> Any:
        if symbol not in self._theirs:
            steps = max(2, symbol.typical // symbol.step)  # it would take a 1 as fixed
            made = self.env.create_symbol(steps, ConstantSource(symbol.name), DimDynamic.DYNAMIC)
            self._ours[str(made)] = symbol.size // symbol.step
            self._theirs[symbol] = self.env.create_symintnode(made, hint=steps) * symbol.step
        return self._theirs[symbol]

    def ours(self, value: Any) -> Any:
        """A size, or a node for a float. Anything else stays."""
        if isinstance(value, torch.SymFloat):
            return compute(lambda _: self.formula(value), constant(0), dtype="float32")
        return self._sizes(str(value.node.expr)) if isinstance(value, torch.SymInt) else value

    def formula(self, value: Any) -> Scalar:
        return formula_of(str(value.node.expr), self._ours)

    def new_guards(self) -> Iterator[Scalar]:
        fresh = [*(str(guard.expr) for guard in self.env.guards[self._guards :]), *self.env.pinned]
        self._guards, self.env.pinned = len(self.env.guards), []
        return (formula_of(text, self._ours) for text in fresh)

    @contextlib.contextmanager
    def giving_a_shape(self) -> Iterator[None]:
        """Which way PyTorch goes to a call's shape does no harm, as its spelling works that out again."""
        with self.env.suppress_guards(), enable_python_dispatcher():
            yield
