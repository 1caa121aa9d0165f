"""Find which sizes of a range a model takes: perhaps only multiples of some step, or the same on two axes."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from tvmtc.errors import UserError
from tvmtc.graph.ir import Graph, Node, RangeProblem, Source, ancestors
from tvmtc.text import printable
from tvmtc.workload import extent
from tvmtc.workload.extent import Size, Symbol, Values

_LONGEST_STEP = 4096


def read_ranged(read: Callable[[Values], Graph]) -> Graph:
    """`read` takes other sizes for some symbols. It is called again for as long as that gets it past a node."""
    narrowed, cause, first = dict[str, Size](), None, read({})
    graph = first
    while (node := _first_problem(graph)) and (change := next(_remedies(node["problem"].size), None)):
        narrowed = {**change, **extent.at(narrowed, change)}
        graph, cause = read(narrowed), node.source
    axes = _axes(first)
    if unseen := {x.name for node in graph.inputs for x in extent.symbols(node.shape)} - _axes(graph).keys():
        problem = f"the range of {axes.get(min(unseen), 'an input')} lies before the cut"
        raise UserError(problem, "give --input-shape the ranges of the tensors that --inputs names")
    return replace(graph, notes=[*graph.notes, *_notes(narrowed, axes, cause)])


def _first_problem(graph: Graph) -> Node | None:
    needed = set(ancestors(y for _, y in graph.outputs))
    return next((x for x in graph.nodes if x in needed and isinstance(x.attributes.get("problem"), RangeProblem)), None)


def _remedies(size: Size) -> Iterator[dict[str, Size]]:
    """The changes to its symbols that make it constant and leave each a range, the mildest first."""
    symbols = extent.symbols(size)
    for a, b in itertools.combinations(symbols, 2):
        if max(a.least, b.least) < min(a.most, b.most):
            tied = _stepped(replace(a, least=max(a.least, b.least), most=min(a.most, b.most), step=1), a.step, b.step)
            change = {b.name: tied} | ({a.name: tied} if tied != a.size else {})
            if extent.varies(tied) and _is_constant(size, change):
                yield change
    exact = extent.denominator(size) * math.lcm(*(x.step for x in symbols))
    for step in (step for step in range(2, _LONGEST_STEP + 1) if exact % step == 0):
        change = {x.name: each for x in symbols if (each := _stepped(x, x.step, step)) != x.size}
        if all(map(extent.varies, change.values())) and change and _is_constant(size, change):
            for name in list(change):  # one axis may have needed it, and not the other
                others = {key: each for key, each in change.items() if key != name}
                change = others if others and _is_constant(size, others) else change
            yield change


def _stepped(symbol: Symbol, *steps: int) -> Size:
    """An int if that leaves no range."""
    step = math.lcm(*steps)
    return (
        extent.ranged(symbol.name, symbol.least, symbol.most, step) if symbol.most // step * step > symbol.least else 0
    )


def _is_constant(size: Size, change: Values) -> bool:
    return extent.least(changed := extent.at(size, change)) == extent.most(changed)


def _axes(graph: Graph) -> dict[str, str]:
    """For each symbol, the first axis that it stands on."""
    axes = ((x, axis, size) for x in reversed(graph.inputs) for axis, size in reversed(list(enumerate(x.shape))))
    return {
        symbol.name: f"axis {axis} of '{printable(x['name'])}'"
        for x, axis, size in axes
        for symbol in extent.symbols(size)
        if size == symbol.size
    }


def _notes(narrowed: Values, axes: Mapping[str, str], cause: Source | None) -> list[str]:
    rules: dict[str, list[str]] = defaultdict(list)
    for name, size in sorted(narrowed.items()):
        (symbol,) = extent.symbols(size)
        kind = f"the multiples of {symbol.step}" if symbol.step > 1 else "the sizes"
        own = f"be among {kind} from {symbol.least} to {symbol.most}"
        rules[own if symbol.name == name else f"equal {axes[symbol.name]}"].append(axes[name])
    return [f"For {cause}, {' and '.join(each)} must {rule}." for rule, each in rules.items()]
