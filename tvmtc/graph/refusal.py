"""Why a model cannot be exported, in one message."""

from collections.abc import Sequence
from typing import NamedTuple

from tvmtc.errors import UserError
from tvmtc.graph.ir import RangeProblem, Source
from tvmtc.graph.readers.spelling import UNSUPPORTED

_MOST_KINDS, _MOST_REASONS = 100, 3
CUT_IT = "cut it with --outputs or --inputs, and run the rest in its own runtime; docs/inputs.md lists the operators"
ONE_SIZE = "give --input-shape a narrower range there, or one size"
_GIVE_A_PART = 'give a module that stops short of that, or use torch.compile(model, backend="tvmtc")'


class Obstacle(NamedTuple):
    source: Source | None  # None if it is of the model as a whole
    problem: str

    def __str__(self) -> str:
        return _described([self])


class Unsupported(UserError):
    """The model has nodes that cannot be exported."""

    obstacles: Sequence[Obstacle] = ()

    @classmethod
    def of(cls, model: str, obstacles: Sequence[Obstacle]) -> "Unsupported":
        """Each kind of operator is named once for each reason, with its first node."""
        kinds: dict[str, dict[str, list[Obstacle]]] = {}
        for each in dict.fromkeys(obstacles):
            kinds.setdefault(each.source.code if each.source else "", {}).setdefault(each.problem, []).append(each)
        shown = [
            group for reasons in list(kinds.values())[:_MOST_KINDS] for group in [*reasons.values()][:_MOST_REASONS]
        ]
        rest = len(set(obstacles)) - sum(map(len, shown))
        listed = "; ".join([*map(_described, shown), *[f"and {rest} more"] * bool(rest)])
        fix = _GIVE_A_PART if model.endswith(".pt2") else CUT_IT
        ranged = any(isinstance(each.problem, RangeProblem) for each in obstacles[:1])
        error = cls(f"{model} cannot be exported: {listed}", ONE_SIZE if ranged else fix)
        error.obstacles = obstacles
        return error


def _described(alike: Sequence[Obstacle]) -> str:
    (source, problem), others = alike[0], len(alike) - 1
    nodes = f"{source}" + f" and {others} more" * bool(others)
    if problem == UNSUPPORTED:
        return f"{nodes} {'are' if others else 'is'} not supported"
    return f"{nodes}: {problem}" if source else problem
