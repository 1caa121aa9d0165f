"""The knobs of the formula template, and which are likely to be best."""

import functools
import itertools
import math
from collections.abc import Iterator

from tvmtc.kernels.common.sizes import cdiv
from tvmtc.kernels.formula.pieces import offsets, pieces_of
from tvmtc.kernels.formula.sharing import HELD, Sharing, reads_along, vector_of
from tvmtc.kernels.template import Knobs, Placement, Plan
from tvmtc.workload.extent import most, typical
from tvmtc.workload.formula import Formula, points
from tvmtc.workload.gpu import Gpu
from tvmtc.workload.index import Shape
from tvmtc.workload.op import MAX_ELEMENTS

_BLOCK, _LARGEST_BLOCK, _ENOUGH = 128, 512, 512  # threads; the last on each SM
_LANES, _TEAMS, _ACROSS = (1, 2, 4, 8, 16, 32), tuple(2**power for power in range(10)), (1, 2, 4, 8)


class FormulaPlan(Plan[Formula]):
    """A thread computes up to `lanes` elements at a time. A `team` of threads shares each reduction.

    The threads of `across` teams are interleaved, so that a warp reads whole sectors where rows are neighbours.
    """

    template = "formula"
    takes = Formula
    cuda_cores = True

    def __init__(self, formula: Formula, gpu: Gpu, knobs: Knobs) -> None:
        super().__init__(formula, gpu, knobs)
        self.lanes, self.team, self.across = knobs["lanes"], knobs["team"], knobs["across"]
        self.spread = self.team * self.across
        self.threads = self.spread if self.spread > 32 else _BLOCK  # teams of several warps have a block to themselves

    @functools.cached_property
    def sharings(self) -> list[Sharing]:
        """Each has blocks of its own."""
        pieces = pieces_of(self.given, self.knobs.get("y_pitch", 0), self.knobs.get("y_first", 0))
        return [Sharing(piece, self.given, self.lanes, self.team) for piece in pieces]

    @functools.cached_property
    def placements(self) -> dict[str, Placement]:
        """Its tensors are flat, so the pieces place the result themselves."""
        return {}

    @property
    def blocks(self) -> list[int]:
        return [cdiv(points(sharing.rows) * self.team, self.threads) for sharing in self.sharings]

    @property
    def arguments(self) -> dict[str, Shape]:
        formula, width = self.given, self.given.shape[-1]
        return {**formula.tensors, formula.output: (formula.size // width * (self.knobs.get("y_pitch") or width),)}

    @classmethod
    def settings(cls, formula: Formula, gpu: Gpu) -> Iterator[Knobs]:
        """First the longest runs and the smallest team that fill the card, and then the settings nearest to that."""
        formula = typical(formula)
        whole = cls(formula, gpu, {"lanes": 1, "team": 1, "across": 1}).sharings
        longest = max(whole[0].piece.reductions, key=lambda node: points(node.operands[:1]), default=None)
        length = points(longest.operands[:1]) if longest else 1
        best = _for_reductions(whole[0], length, gpu) if longest else (_for_elements(whole, gpu), 1, 1)
        lanes = {tuple(Sharing(whole[-1].piece, formula, x, 1).runs.values()): x for x in (*_LANES[::-1], best[0])}
        options = itertools.product(lanes.values(), (team for team in _TEAMS if team <= length), _ACROSS)
        options = (x for x in options if x[2] == 1 or (x[1] > 1 and longest and not reads_along(longest)))  # type: ignore[assignment]
        for option in sorted(options, key=lambda x: sum(abs(math.log2(a / b)) for a, b in zip(x, best, strict=True))):
            yield dict(zip(("lanes", "team", "across"), option, strict=True))

    def objection(self) -> str | None:
        if self.lanes not in _LANES or self.team not in _TEAMS or self.across not in _ACROSS:
            return f"lanes, team and across are powers of two, up to {_LANES[-1]}, {_TEAMS[-1]} and {_ACROSS[-1]}"
        if self.threads > _LARGEST_BLOCK:
            return f"a block has at most {_LARGEST_BLOCK} threads"
        large = (
            most(self.given.size) * self.team > MAX_ELEMENTS and most(sum(self.blocks)) * self.threads > MAX_ELEMENTS
        )
        return "its threads pass a 32-bit index" if large else None


def _widest(work: int, gpu: Gpu) -> int:
    """Long runs save instructions, but a small tensor needs its threads to fill the card."""
    return next((lanes for lanes in (8, 4) if work >= lanes * _BLOCK * gpu.sms), 2)


def _for_elements(sharings: list[Sharing], gpu: Gpu) -> int:
    """A second axis pays in a transpose, and where its elements share what else they load."""
    size, loads = sharings[0].formula.size, offsets(sharings[-1].piece.body)
    if any(sharing.transposed for sharing in sharings):
        return HELD
    shared = sum(points(offset.variables) < points(loads[0].variables) for offset in loads)
    return HELD if shared > 1 and size >= HELD * _ENOUGH * gpu.sms else _widest(size, gpu)


def _for_reductions(whole: Sharing, length: int, gpu: Gpu) -> tuple[int, int, int]:
    piece, formula = whole.piece, whole.formula
    longest = next(node for node in piece.reductions if points(node.operands[:1]) == length)
    along, vector = reads_along(longest), vector_of(longest)
    lanes = 8 if along else _widest(formula.size * length, gpu)
    rows, teams = points(Sharing(piece, formula, lanes, 1).rows), [x for x in _TEAMS if x <= max(1, length // vector)]
    if along:  # a row that its team holds in registers is read once
        return lanes, next((x for x in teams if x * HELD >= length and 2 * rows * x >= _ENOUGH * gpu.sms), teams[-1]), 1
    across = next((count for count in (8, 4) if rows >= count * gpu.sms), 1 + (rows >= gpu.sms))
    teams = [x for x in teams if x * across <= _LARGEST_BLOCK and (x == 1 or 4 * x <= length)]
    team = next((x for x in teams if rows * x >= _ENOUGH * gpu.sms), teams[-1])
    return lanes, team, across if team > 1 else 1
