"""The parts of a formula's result, each with the simplest formula that gives it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tvmtc.workload.approximation import approximated
from tvmtc.workload.expression import Expr
from tvmtc.workload.extent import always, divides, most
from tvmtc.workload.formula import Formula, about, points
from tvmtc.workload.index import Index, axes, flatten, substitute, variable

_MOST_PIECES = 8


@dataclass(frozen=True)
class Piece:
    """It stores `body` at `offset`, for every value of the variables in that."""

    body: Expr
    offset: Index

    @property
    def variables(self) -> list[Expr]:
        """From the slowest in the result to the fastest."""
        return sorted(terms := self.offset.terms, key=lambda atom: most(terms[atom]), reverse=True)

    @property
    def reductions(self) -> list[Expr]:
        return [node for node in self.body.walk() if node.op == "reduce"]

    def at(self, places: Mapping[Expr, Index]) -> "Piece":
        return Piece(substitute(self.body, places), substitute(self.offset, places))


def offsets(*roots: Expr) -> list[Index]:
    """Of the distinct loads, with those of the most elements first."""
    loads = dict.fromkeys(node for root in roots for node in root.walk() if node.op == "load")
    found = [offset for node in loads if isinstance(offset := node.operands[0], Index)]
    return sorted(found, key=lambda offset: -about(offset.variables))


def pieces_of(formula: Formula, pitch: int, first: int) -> list[Piece]:
    """With a `pitch`, the last axis goes to a slice of a wider one, from `first` on."""
    shape = (*formula.shape[:-1], pitch or formula.shape[-1])
    whole = Piece(approximated(formula.body, formula.dtype), flatten(axes(formula.shape), shape) + first)
    if whole.reductions:
        return [_refined(whole)]
    if 1 < len(parts := list(itertools.islice(_branches(whole), _MOST_PIECES + 1))) <= _MOST_PIECES:
        return parts
    if pitch or any(node.op == "quotient" for node in formula.flat.body.walk()):
        return [whole]
    return [Piece(approximated(formula.flat.body, formula.dtype), axes((formula.size,))[0])]  # one long axis


def _branches(piece: Piece) -> Iterator[Piece]:
    """Cut it wherever it chooses between tensors by position, so that no thread reads the parts of others."""
    for node in piece.body.walk():
        if node.op == "where" and node.operands[0].op == "inside" and all(map(offsets, node.operands[1:])):
            (place,), (size,) = node.operands[0].operands, node.operands[0].data
            plain = place.data[1:] == (1,) and (atom := place.operands[0]) in piece.offset.terms
            if cuts := [at for at in (-place.data[0], size - place.data[0]) if plain and _divides_axis(at, atom)]:
                yield from _cut(piece, atom, cuts)
                return
    yield piece


def _divides_axis(at: int, atom: Expr) -> bool:
    return always(lambda: 0 < at < points([atom]))


def _cut(piece: Piece, atom: Expr, cuts: Sequence[int]) -> Iterator[Piece]:
    for start, end in itertools.pairwise([0, *cuts, points([atom])]):
        yield from _branches(piece.at({atom: variable(atom.data[-1], end - start) + start}))


def _refined(piece: Piece) -> Piece:
    """Where an axis holds several rows, split it, or each of a row's elements would reduce that row again."""
    for node in (x for reduction in piece.reductions for x in reduction.walk() if x.op == "quotient"):
        (place,), by = node.operands, node.data[-1]
        if place.data == (0, 1) and (atom := place.operands[0]) in piece.offset.terms and divides(by, points([atom])):
            name = atom.data[-1]
            return _refined(
                piece.at({atom: variable(f"{name}a", points([atom]) // by) * by + variable(f"{name}b", by)})
            )
    return piece
