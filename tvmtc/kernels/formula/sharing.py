"""How threads share one piece of a formula. All of it is said in indices, so that a value is loaded only once."""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from tvmtc.kernels.common.sizes import cdiv
from tvmtc.kernels.formula.pieces import Piece, offsets
from tvmtc.workload import extent
from tvmtc.workload.expression import Expr, Scalar, apply, neutral, where
from tvmtc.workload.formula import Formula, extents, points
from tvmtc.workload.index import Index, confine, inside, limit_of, substitute, unravel, variable

HELD = 32  # values of a tensor that a thread loads at once
_WINDOW = 27
_MOST_NODES = 1600  # in all of a thread's elements


class Loop(NamedTuple):
    """A team takes `size` points. In each `turn`, a member takes those at `places`; some may lie past the end."""

    turn: Index
    places: list[Index]
    size: int
    turns: Scalar | None = None  # if data says that the later ones add nothing


class Sharing:
    """A team takes one point of `rows`. It shares the row's reductions, and then its points of `sweep`.

    At each point a thread computes `elements`: runs of neighbours, whose loads and stores merge into vectors.
    """

    def __init__(self, piece: Piece, formula: Formula, lanes: int, team: int) -> None:
        self.piece, self.formula, self.team, self.member = piece, formula, team, variable("member", team)
        self.runs = self._runs(lanes)
        coarse = {atom: variable(f"t{atom.data[-1]}", points([atom]) // run) for atom, run in self.runs.items()}
        if (read := self.transposed) and (together := extent.divisor(4, points([read]) // self.runs[read])) > 1:
            # Neighbouring threads first fill the sectors that they read, and then those that they write.
            near = variable("near", together)
            coarse[read] = variable("far", points([read]) // self.runs[read] // together) * together + near
        self._coarse = coarse
        reduced = frozenset().union(*(node.variables for node in piece.reductions))
        counters = [(x, atom) for atom, index in coarse.items() for x in index.operands]
        counters.sort(key=lambda pair: pair[0].data[-1] == "near")
        self.rows = [x for x, atom in counters if atom in reduced or not piece.reductions]
        self.sweep = [x for x, _ in counters if x not in self.rows]

    @functools.cached_property
    def transposed(self) -> Expr | None:
        """The variable along which it reads, if it writes along another."""
        variables, (widest, *_) = self.piece.variables, offsets(self.piece.body) or [self.piece.offset]
        read = next((atom for atom in variables[:-1] if widest.terms.get(atom) == 1), None)
        return None if self.piece.reductions or not read or _is_short(variables[-1:], 4) else read

    def _runs(self, lanes: int) -> dict[Expr, int]:
        """A run spans a short last axis, such as three colours, and goes on in the next.

        Lanes past 8 go to a second axis: the one that is read along, or else the next. Rows are taken together only
        where they are neighbours in memory.
        """
        runs, left = dict.fromkeys(self.piece.variables, 1), self.piece.variables
        while lanes > 1 and left and _is_short(left[-1:], 4 // math.prod(runs.values())):
            runs[left[-1]] = points(left[-1:])
            left.pop()
        nodes = math.prod(runs.values()) * sum(1 for _ in self.piece.body.walk())
        while lanes > 1 and (lanes * nodes > _MOST_NODES or lanes * math.prod(runs.values()) > HELD):
            lanes //= 2
        if read := self.transposed:
            runs[read] = extent.divisor(
                points([read]), lanes, 16 // min(np.dtype(x).itemsize for _, x in self.formula.sources)
            )
            lanes, left = lanes // runs[read], left[-1:]
        reduced = [offset.terms for offset in offsets(*self.piece.reductions)]
        for atom, most in zip(left[::-1], (8, lanes // 8), strict=False):
            if all(atom not in x.variables for x in self.piece.reductions) or any(x.get(atom) == 1 for x in reduced):
                runs[atom] = extent.divisor(points([atom]), lanes, max(1, most))
        return runs

    @functools.cached_property
    def elements(self) -> list[Piece]:
        runs = self.runs.items()
        return [
            self.piece.at(
                {atom: self._coarse[atom] * run + step for (atom, run), step in zip(runs, steps, strict=True)}
            )
            for steps in itertools.product(*map(range, self.runs.values()))
        ]

    @functools.cached_property
    def stores(self) -> tuple[Loop, list[list[Piece]]]:
        """The loop over `sweep`, and the elements at each of its places."""
        loop = self._loop(points(self.sweep), len(self.elements))
        digits = (unravel(confine(place, loop.size), tuple(extents(self.sweep))) for place in loop.places)
        places = [dict(zip(self.sweep, each, strict=True)) for each in digits]
        return loop, [[element.at(place) for element in self.elements] for place in places]

    @functools.cached_property
    def reductions(self) -> list[tuple[Loop, dict[Expr, Scalar]]]:
        """Those over one variable share a loop. Each has what a member adds to it in one turn."""
        pending = list(dict.fromkeys(node for element in self.elements for node in element.reductions))
        found = []
        while pending:
            ready = [node for node in pending if not any(x in pending for x in node.operands[1].walk())]
            counter = ready[0].operands[0]
            nodes = [node for node in ready if node.operands[0] == counter]
            vector, loads = vector_of(nodes[0]), offsets(*(node.operands[1] for node in nodes))
            window = self.team == 1 and _is_short([counter], _WINDOW)  # unrolled, its taps need no divisions
            width = 0 if window else vector * sum(counter in x.variables for x in loads)
            loop = self._loop(points([counter]) // vector, width)
            places = [place * vector + lane for place in loop.places for lane in range(vector)]
            if len(limits := list(filter(None, map(limit_of, nodes)))) == len(nodes):
                most, each = functools.reduce(functools.partial(apply, "maximum"), limits), len(places) * self.team
                loop = loop._replace(turns=(apply("minimum", most, points([counter])) + (each - 1)) / each)
            found.append((loop, {node: _part(node, places) for node in nodes}))
            pending = [node for node in pending if node not in nodes]
        return found

    def _loop(self, count: int, width: int) -> Loop:
        """`width` is the number of values at each point, or 0 to unroll it all."""
        each, most = cdiv(count, self.team), max(1, HELD // max(4, width)) if width else _WINDOW
        if (unrolled := extent.most(each)) > most:
            usual = max(extent.typical(each), cdiv(most, 2))
            unrolled = min(range(most, min(most // 2, usual - 1), -1), key=lambda size: cdiv(usual, size) * size)
        turn = variable("turn", cdiv(each, unrolled))
        return Loop(turn, [(turn * unrolled + at) * self.team + self.member for at in range(unrolled)], count)


def _is_short(variables: list[Expr], limit: int) -> bool:
    """Whether they take a fixed number of values, and at most so many."""
    return not extent.varies(count := points(variables)) and count <= limit


def reads_along(reduction: Expr) -> bool:
    """Whether its terms are neighbours in memory."""
    counter, term = reduction.operands
    return any(offset.terms.get(counter) == 1 for offset in offsets(term))


def vector_of(reduction: Expr) -> int:
    """The terms that a thread loads together."""
    return extent.divisor(8, points(reduction.operands[:1])) if reads_along(reduction) else 1


def _part(reduction: Expr, places: list[Index]) -> Scalar:
    (counter, term), function = reduction.operands, reduction.data[0]
    size, nothing = points([counter]), neutral(function, reduction.dtype)
    terms = (where(inside(at, size), substitute(term, {counter: confine(at, size)}), nothing) for at in places)
    return functools.reduce(functools.partial(apply, function), terms)
