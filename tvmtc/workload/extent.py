"""Sizes that are known only when a library is called, as arithmetic on a few symbols that each have a range.

An `Extent` stands where an int would. It has no `__index__`, so code that needs one number fails, and never takes one
value for all. Each function here also takes plain ints.
"""

import dataclasses
import functools
import math
import numbers
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

Size = int  # or an Extent, which the type checker is told is one
Values = Mapping[str, Size]  # of symbols, by name
Holder = TypeVar("Holder")
if TYPE_CHECKING:
    _Number = int
else:
    _Number = object

_MOST_POINTS = 2**21  # that are tried to find the exact ends of a size


def _remembered(function: Holder) -> Holder:
    return functools.lru_cache(maxsize=2**14)(function)  # type: ignore[return-value, arg-type]


class Varies(ArithmeticError):
    """The answer is not the same over the whole range. It would be if `size` were constant."""

    def __init__(self, question: str, size: Size = 0) -> None:
        super().__init__(question)
        self.size = size


@dataclass(frozen=True, order=True)
class Symbol:
    """It takes the multiples of `step` from `least` to `most`. As a factor of a term, it counts those steps."""

    name: str  # it goes into source code
    least: int
    most: int
    step: int = 1

    def __post_init__(self) -> None:
        fits = 0 < self.least < self.most and self.step > 0 and not self.least % self.step + self.most % self.step
        if not fits or not re.fullmatch("[a-z][a-z0-9_]*", self.name):
            raise ValueError(f"{self} is no range of sizes")

    @property
    def size(self) -> Size:
        return _sum({(self,): self.step})

    @property
    def typical(self) -> int:
        """The roundest value near the geometric middle."""
        low, high = self.least // self.step, self.most // self.step
        middle = math.sqrt(low * high)
        near = (round(middle / 2**power) * 2**power for power in range(high.bit_length(), 0, -1))
        return self.step * next((x for x in near if low <= x <= high and abs(x / middle - 1) < 0.15), round(middle))


@dataclass(frozen=True)
class _Call:
    function: str  # //, min or max
    first: Size
    second: Size


_Factors = tuple[Symbol | _Call, ...]


def _binary(compute: Callable[[Size, Size], Any]) -> Any:
    """As a method, which leaves operands of other types to their own."""

    def method(self: Size, other: Any) -> Any:
        return compute(self, plain(other)) if isinstance(other, Extent | numbers.Integral) else NotImplemented

    return method


class Extent(_Number):
    """A polynomial in symbols, floor quotients, minima and maxima. What would be constant is an int instead.

    `==` compares the form. `<` and `bool` answer for the whole range, or raise `Varies`.
    """

    def __init__(self, terms: Mapping[_Factors, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: _rank(term[0]), reverse=True))
        self.key = f"Extent({self.terms!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Extent) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return self.key

    def __str__(self) -> str:
        """As Python, in the symbols' names."""
        return _text(encode(self))

    def __format__(self, spec: str) -> str:
        return str(self)

    def __bool__(self) -> bool:
        if least(self) <= 0 <= most(self) and not same(self, 0):
            raise Varies(f"whether {ends_of(self)} is 0", self)
        return not same(self, 0)

    def __neg__(self) -> Size:
        return self * -1

    def __abs__(self) -> Size:
        return larger(self, -self)

    __add__ = __radd__ = _binary(lambda a, b: _add(a, b))
    __mul__ = __rmul__ = _binary(lambda a, b: _multiply(a, b))
    __sub__, __rsub__ = _binary(lambda a, b: a + -b), _binary(lambda a, b: -a + b)
    __floordiv__, __rfloordiv__ = _binary(lambda a, b: _divide(a, b)), _binary(lambda a, b: _divide(b, a))
    __mod__, __rmod__ = _binary(lambda a, b: a - a // b * b), _binary(lambda a, b: b - b // a * a)
    __divmod__, __rdivmod__ = _binary(lambda a, b: (a // b, a % b)), _binary(lambda a, b: (b // a, b % a))
    __lt__, __gt__ = _binary(lambda a, b: _less(a, b)), _binary(lambda a, b: _less(b, a))
    __le__, __ge__ = _binary(lambda a, b: not _less(b, a)), _binary(lambda a, b: not _less(a, b))


def ranged(name: str, least: int, most: int, step: int = 1) -> Size:
    """A size that takes the multiples of `step` in a range, which must hold one."""
    least, most = -(-least // step) * step, most // step * step
    return least if least == most else Symbol(name, least, most, step).size


def plain(x: Any) -> Size:
    """What `int` does, except that an Extent stays."""
    return x if isinstance(x, Extent) else int(x)


def varies(*sizes: Any) -> bool:
    return any(isinstance(x, Extent) for x in sizes)


def least(x: Size) -> int:
    return _ends(x)[0] if isinstance(x, Extent) else x


def most(x: Size) -> int:
    return _ends(x)[1] if isinstance(x, Extent) else x


def ends_of(x: Size) -> str:
    """As users write it."""
    return f"{least(x)}..{most(x)}" if isinstance(x, Extent) else str(x)


def same(a: Size, b: Size) -> bool:
    """Whether they are equal over the whole range, in whatever form."""
    return a == b or least(a - b) == most(a - b) == 0


def always(test: Callable[[], Any]) -> bool:
    """Whether some comparisons hold over the whole range."""
    try:
        return bool(test())
    except Varies:
        return False


def divisor(*sizes: Size) -> int:
    """What `math.gcd` does: an int that divides all of them at every value."""
    return math.gcd(*(factor for x in sizes for factor in _terms(x).values()))


def common(*sizes: Size) -> Size:
    """The same, but it may vary: it holds one size's polynomial, if all are multiples of that."""
    if not varies(*sizes):
        return math.gcd(*sizes)
    bare = (x // divisor(x) for x in sizes if isinstance(x, Extent) and not least(x) <= 0 <= most(x))
    shared = (abs(each) for each in bare if all(divides(each, x) for x in sizes))
    return divisor(*sizes) * next(shared, 1)


def denominator(x: Size) -> int:
    """With each symbol's step multiplied by this, none of its divisions by an int would round."""
    calls = [each for factors in _terms(x) for each in factors if isinstance(each, _Call)]
    by = [each.second if each.function == "//" and not varies(each.second) else 1 for each in calls]
    return math.lcm(
        *(math.lcm(denominator(y.first), denominator(y.second)) * n for y, n in zip(calls, by, strict=True))
    )


def constant_of(x: Size) -> int:
    """Its term that does not vary."""
    return _terms(x).get((), 0)


def require_same(a: Size, b: Size) -> bool:
    """Whether they are equal, for a rule that needs that. It raises `Varies` if a difference is not constant."""
    if least(a - b) != most(a - b):
        raise Varies(f"whether sizes of {ends_of(a)} and {ends_of(b)} are equal", a - b)
    return most(a - b) == 0


def divides(by: Size, x: Size) -> bool:
    """Whether x is a multiple at every value, as far as its form shows."""
    return (_long_division(x, by)[1] if varies(by, x) else x % by) == 0


def smaller(a: Size, b: Size) -> Size:
    return a if most(a - b) <= 0 else b if least(a - b) >= 0 else _sum({(_Call("min", *sorted((a, b), key=repr)),): 1})


def larger(a: Size, b: Size) -> Size:
    return b if most(a - b) <= 0 else a if least(a - b) >= 0 else _sum({(_Call("max", *sorted((a, b), key=repr)),): 1})


def fold(
    x: Size, value: Callable[[Symbol], Any], minimum: Callable[..., Any] = min, maximum: Callable[..., Any] = max
) -> Any:
    """Work it out in any arithmetic that has +, * and a // that rounds down, and that mixes with ints."""
    functions = {"//": operator.floordiv, "min": minimum, "max": maximum}
    total: list[Any] = []
    for factors, times in _terms(x).items():
        parts = []
        for each in factors:
            if isinstance(each, _Call):
                operands = (fold(y, value, minimum, maximum) for y in (each.first, each.second))
                parts.append(functions[each.function](*operands))
            elif times % each.step:
                parts.append(value(each) // each.step)
            else:
                parts, times = [*parts, value(each)], times // each.step
        total.append(functools.reduce(operator.mul, parts if parts and times == 1 else [*parts, times]))
    return functools.reduce(operator.add, total) if total else 0


def mapped(holder: Holder, change: Callable[[Size], Size]) -> Holder:
    """With each Extent changed: in tuples, lists, dicts, slices, dataclasses, and whatever has a method `mapped`."""
    x: Any = holder
    if isinstance(x, Extent):
        x = change(x)
    elif hasattr(type(x), "mapped"):
        x = x.mapped(change)
    elif isinstance(x, tuple | list):
        items = [mapped(each, change) for each in x]
        x = x if all(map(operator.is_, items, x)) else getattr(type(x), "_make", type(x))(items)
    elif isinstance(x, dict | slice):
        parts = list(x.values()) if isinstance(x, dict) else [x.start, x.stop, x.step]
        if (items := mapped(parts, change)) is not parts:
            x = dict(zip(x, items, strict=True)) if isinstance(x, dict) else slice(*items)
    elif dataclasses.is_dataclass(type(x)):
        old = {field.name: getattr(x, field.name) for field in dataclasses.fields(x) if field.init}
        changed = {name: new for name, each in old.items() if (new := mapped(each, change)) is not each}
        x = dataclasses.replace(x, **changed) if changed else x
    return x  # type: ignore[no-any-return]


def at(holder: Holder, values: Values) -> Holder:
    """A size or whatever holds sizes, with ints or other sizes for some symbols."""
    return mapped(holder, lambda x: fold(x, lambda each: values.get(each.name, each.size), smaller, larger))


def typical(holder: Holder) -> Holder:
    """At each symbol's typical value: for choices that change the speed, and never the result."""
    return mapped(holder, _typical)


def symbols(holder: Any) -> list[Symbol]:
    """Those of a size or of whatever holds sizes, in the order of their names."""
    found: set[Symbol] = set()

    def note(x: Size) -> Size:
        found.update(_symbols(x))
        return x

    mapped(holder, note)
    return sorted(found)


def grid(among: Iterable[Symbol]) -> dict[str, np.ndarray]:
    """All values of some symbols, each along an axis of its own."""
    spans = {each.name: range(each.least, each.most + 1, each.step) for each in among}
    if math.prod(map(len, spans.values())) > _MOST_POINTS:
        raise Varies("how it is rounded")
    return dict(zip(spans, np.ix_(*map(np.array, spans.values())), strict=True))


def encode(x: Size) -> Any:
    """As JSON: an int, [name, least, most, step], or [function, a, b] for one of +, *, //, min and max."""
    calls = (functools.partial(_Tree.of, name) for name in ("min", "max"))
    return _Tree.bare(fold(x, lambda each: _Tree(list(dataclasses.astuple(each))), *calls))


def decode(data: Any) -> Size:
    """Raises ValueError, LookupError or TypeError on what `encode` cannot have written."""
    if not isinstance(data, list | tuple):
        return plain(data)
    if len(data) == 4:
        return Symbol(data[0], *map(int, data[1:])).size
    function: Any = {"+": operator.add, "*": operator.mul, "//": operator.floordiv, "min": smaller, "max": larger}
    return plain(function[data[0]](*map(decode, data[1:])))


def encoded(data: Holder) -> Holder:
    """JSON data, with {"extent": ...} for each Extent in it. That makes a key, which no log holds."""
    marked: Any = lambda x: {"extent": encode(x)}  # noqa: E731
    return mapped(data, marked)


def decoded(data: Any) -> Any:
    if isinstance(data, Mapping):
        return decode(data["extent"]) if "extent" in data else {name: decoded(x) for name, x in data.items()}
    return list(map(decoded, data)) if isinstance(data, list) else data


@dataclass
class _Tree:
    """The arithmetic that writes itself down."""

    data: list[Any]

    @staticmethod
    def bare(x: Any) -> Any:
        return x.data if isinstance(x, _Tree) else x

    @staticmethod
    def of(function: str, a: Any, b: Any) -> "_Tree":
        return _Tree([function, _Tree.bare(a), _Tree.bare(b)])

    def __add__(self, other: Any) -> "_Tree":
        return self.of("+", self, other)

    def __mul__(self, other: Any) -> "_Tree":
        return self.of("*", self, other)

    def __floordiv__(self, other: Any) -> "_Tree":
        return self.of("//", self, other)

    def __rfloordiv__(self, other: Any) -> "_Tree":
        return self.of("//", other, self)


def _text(data: Any, bare: Iterable[str] = ("+", "*", "//")) -> str:
    if not isinstance(data, list) or len(data) == 4:
        return str(data[0] if isinstance(data, list) else data)
    function, a, b = data
    if function in ("min", "max"):
        return f"{function}({_text(a)},{_text(b)})"
    operands = (_text(a), _text(b)) if function == "+" else (_text(a, "*"), _text(b, ()))
    text = function.join(operands).replace("+-", "-")
    return text if function in bare else f"({text})"


def _terms(x: Size) -> Mapping[_Factors, int]:
    return x.terms if isinstance(x, Extent) else {(): x} if x else {}


@_remembered
def _rank(factors: _Factors) -> tuple[int, list[str]]:
    """An order of terms that multiplying them all by one factor keeps, as long division needs."""
    return len(factors), list(map(repr, factors))


def _product(factors: Iterable[Symbol | _Call]) -> _Factors:
    return tuple(sorted(factors, key=lambda each: _rank((each,)), reverse=True))


def _sum(terms: Mapping[_Factors, int]) -> Size:
    kept = {factors: times for factors, times in terms.items() if times}
    return Extent(kept) if any(kept) else kept.get((), 0)


@_remembered
def _add(a: Size, b: Size) -> Size:
    terms = defaultdict(int, _terms(a))
    for factors, times in _terms(b).items():
        terms[factors] += times
    return _sum(terms)


@_remembered
def _multiply(a: Size, b: Size) -> Size:
    terms: dict[_Factors, int] = defaultdict(int)
    for first, times in _terms(a).items():
        for second, more in _terms(b).items():
            terms[_product(first + second)] += times * more
    return _sum(terms)


@_remembered
def _long_division(x: Size, by: Size) -> tuple[Size, Size]:
    """x is the first times `by`, plus the second."""
    (lead, count), whole, rest = next(iter(_terms(by).items())), 0, 0
    while terms := _terms(x):
        factors, times = next(iter(terms.items()))
        if times % count or any(factors.count(each) < lead.count(each) for each in lead):
            part = _sum({factors: times})
            x, rest = x - part, rest + part
        else:
            left = (each for each in set(factors) for _ in range(factors.count(each) - lead.count(each)))
            part = _sum({_product(left): times // count})
            x, whole = x - part * by, whole + part
    return whole, rest


@_remembered
def _divide(x: Size, by: Size) -> Size:
    if by == 0:
        raise ZeroDivisionError("a size is divided by 0")
    if by < 0:
        return -x // -by
    if least(by) == 0:
        raise Varies(f"whether {ends_of(by)} is 0", by)
    whole, rest = _long_division(x, by)
    if rest == 0:
        return whole
    if not isinstance(by, Extent):
        constant = constant_of(rest)
        whole, rest, constant = whole + constant // by, rest - constant, constant % by
        if not isinstance(rest, Extent):
            return whole
        if next(iter(rest.terms.values())) < 0:
            return whole - (by - 1 - constant - rest) // by
        if (shared := divisor(rest, by)) > 1:
            return whole + (rest // shared + constant // shared) // (by // shared)
        rest += constant
        for factors, times in _terms(rest).items():  # nested quotients collapse
            inner = factors[0] if times == len(factors) == 1 else None
            if isinstance(inner, _Call) and inner.function == "//" and not varies(inner.second):
                return whole + (inner.first + (rest - _sum({factors: 1})) * inner.second) // (inner.second * by)
    low, high = _ends(quotient := _sum({(_Call("//", rest, by),): 1}))
    return whole + (low if low == high else quotient)


def _less(a: Size, b: Size) -> bool:
    if least(a - b) < 0 <= most(a - b):
        raise Varies(f"whether {ends_of(a)} is less than {ends_of(b)}", a - b)
    return most(a - b) < 0


@_remembered
def _typical(x: Size) -> int:
    return int(fold(x, lambda each: each.typical))


@_remembered
def _symbols(x: Size) -> frozenset[Symbol]:
    factors = (each for term in _terms(x) for each in term)
    return frozenset().union(
        *({y} if isinstance(y, Symbol) else _symbols(y.first) | _symbols(y.second) for y in factors)
    )


@_remembered
def _ends(x: Size) -> tuple[int, int]:
    """The least and the most. They are exact, unless a range is so wide that they only enclose the values."""
    low, high = _enclosing(x)
    counts = {each: (each.most - each.least) // each.step + 1 for each in _symbols(x)}
    reaches = {each: 1 if _monotonic(x) else min(_period(x, each) or count, count) for each, count in counts.items()}
    points = math.prod(min(2 * reaches[each], count) for each, count in counts.items())
    if points > _MOST_POINTS:
        return low, high
    steps = (np.union1d(np.arange(n), np.arange(counts[each] - n, counts[each])) for each, n in reaches.items())
    kind = object if math.prod(each.most for each in counts) + max(-low, high) > 2**44 else np.int64
    grids = {each: own.astype(kind) * each.step + each.least for each, own in zip(counts, np.ix_(*steps), strict=True)}
    values = fold(x, grids.__getitem__, np.minimum, np.maximum)
    return int(np.min(values)), int(np.max(values))


def _enclosing(x: Size) -> tuple[int, int]:
    low = high = 0
    for factors, times in _terms(x).items():
        ends = [times]
        for each in factors:
            if isinstance(each, Symbol):
                own = [each.least // each.step, each.most // each.step]
            else:
                function: Any = {"//": operator.floordiv, "min": min, "max": max}[each.function]
                own = [function(a, b) for a in _ends(each.first) for b in _ends(each.second)]
            ends = [a * b for a in (min(ends), max(ends)) for b in own]
        low, high = low + min(ends), high + max(ends)
    return low, high


def _monotonic(x: Size) -> bool:
    return _grows(x - constant_of(x)) or _grows(constant_of(x) - x)


@_remembered
def _grows(x: Size) -> bool:
    """Whether its form shows that it is never negative, and never falls as a symbol rises."""

    def grows(each: Symbol | _Call) -> bool:
        if isinstance(each, Symbol):
            return True
        return _grows(each.first) and _grows(each.second) and not (each.function == "//" and varies(each.second))

    return all(times > 0 and all(map(grows, factors)) for factors, times in _terms(x).items())


def _period(x: Size, symbol: Symbol) -> int:
    """So many steps apart, its values lie on a line, and so the ends are among the first and the last. 0 if unknown."""
    period = 1
    for factors in _terms(x):
        own = [each for each in factors if symbol in _symbols(_sum({(each,): 1}))]
        if len(own) > 1:
            return 0
        if own and isinstance(call := own[0], _Call):
            linear = call.function == "//" and not varies(call.second)
            period = math.lcm(period, _period(call.first, symbol) * call.second if linear else 0)
    return period
