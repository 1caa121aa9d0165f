"""What the tuning loop and the builder need of the two baseline strategies."""

from typing import Any

from tvmtc.compat.cost_model import BoostedTrees, RememberedFeatures
from tvmtc.compat.intrinsics import restore_intrinsics, save_intrinsics
from tvmtc.compat.meta_schedule import Schedule, Trace, load_intrinsics, ms, trace_to_json
from tvmtc.kernels.default_rules.generator import RulesSpace
from tvmtc.kernels.default_rules.nest import fits_grid
from tvmtc.kernels.definition import definition
from tvmtc.workload.gpu import Gpu
from tvmtc.workload.op import Op

#: A tensor-core candidate costs over twice as much to replay, verify and describe, and its space is far smaller.
_POPULATION_PER_TRIAL = {"ansor": 2, "metaschedule": 1}
_GENERATIONS = 3


def space_generator(strategy: str, gpu: Gpu) -> Any:
    """For one task. Generating its design space raises NoScheduleError if the rules give no valid kernel."""
    return RulesSpace(strategy, gpu)


def search_strategy(strategy: str, batch: int = 64) -> Any:
    """A batch costs the same however few of its candidates are taken, so the population follows its size."""
    population = max(16, _POPULATION_PER_TRIAL[strategy] * batch)
    return ms.search_strategy.EvolutionarySearch(
        population_size=population, genetic_num_iters=_GENERATIONS, init_min_unmeasured=2, max_fail_count=50
    )


def cost_model(threads: int) -> Any:
    """A model that steers the search once one batch is timed."""
    # On a few thousand rows, more threads only wait for each other, above all while the builders fill the cores.
    return BoostedTrees(extractor=RememberedFeatures(), num_warmup_samples=32, num_tuning_cores=min(threads, 2))


def stored(trace: Any) -> list[Any]:
    """Its instructions and decisions; and then any intrinsics of the user's, so that it replays without their code."""
    instructions, decisions = trace_to_json(trace)
    own = save_intrinsics(_intrinsics(instructions))
    return [instructions, decisions, *[own] * bool(own)]


def _intrinsics(instructions: list[Any]) -> list[str]:
    return [attributes[0] for kind, _, attributes, _ in instructions if kind == "Tensorize"]


def replay(workload: Op, trace_json: Any) -> Any:
    """The module that a stored trace schedules. The trace holds its post-processing."""
    instructions, decisions, *own = trace_json
    if not instructions:
        return definition(workload)
    restore_intrinsics(dict(*own))
    load_intrinsics(_intrinsics(instructions))
    schedule = Schedule(definition(workload))
    Trace.apply_json_to_schedule([instructions, decisions], schedule)
    if not fits_grid(schedule.mod):
        raise ValueError("it has over 65,535 blocks along y or z")
    return schedule.mod
