"""Candidates in, logged trials out. Building on all cores overlaps with measuring on the GPU."""

import functools
import importlib.metadata
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from tvmtc.kernels.candidate import CUDNN, Candidate
from tvmtc.record.log import History, Log
from tvmtc.record.measurement import BUILD_FAILED, TIMED_OUT, WHILE_BUILDING, Measurement
from tvmtc.record.trial import Setting, Trial
from tvmtc.rewrite.variant import Variant
from tvmtc.tuning.builder.pool import Builders
from tvmtc.tuning.builder.types import Program
from tvmtc.tuning.measure.runner import Runner
from tvmtc.tuning.search.budget import Budget
from tvmtc.worker import TimedOut, WorkerError
from tvmtc.workload.conv import Conv
from tvmtc.workload.op import Op

LAYER, BARE = "layer", "bare"  # cuDNN's two timings, in a candidate's `template`


class Pipeline:
    def __init__(self, builders: Builders, runner: Runner, log: Log, history: History, timeout: float) -> None:
        self.builders, self.runner, self.log, self.history, self._timeout = builders, runner, log, history, timeout
        self._setting = Setting(builders.gpu.name, runner.driver, importlib.metadata.version("apache-tvm"))
        self.scores: dict[Candidate, float] = {}  # to be logged with their trials

    def submit(self, candidate: Candidate, budget: Budget, done: Callable[[], None]) -> Future[Trial | None]:
        """Build, check and time. The result is None if the budget closed before the candidate's turn."""
        result: Future[Trial | None] = Future()

        def finish(measurement: Measurement | None) -> None:
            if measurement is None:
                return result.set_result(None)
            trial = self._record(
                Trial(candidate, measurement, self._setting, budget.elapsed, score=self.scores.get(candidate))
            )
            budget.note(trial)
            done()
            result.set_result(trial)

        def run(building: Future[Program | None]) -> None:
            try:
                program = building.result()
            except WorkerError as error:
                return finish(_build_failure(error))
            if not program:
                return finish(None)
            measuring = self.runner.measure(program, budget.open)
            measuring.add_done_callback(functools.partial(_forward, result, lambda f: finish(f.result())))

        building = self.builders.try_program(candidate, 2 * self._timeout, budget.open)
        building.add_done_callback(functools.partial(_forward, result, run))
        return result

    def benchmark(self, candidates: Sequence[Candidate], *, cudnn: bool) -> list[Trial]:
        """Time candidates of one workload again, at length and in turns, perhaps beside cuDNN."""
        programs, results = {}, {}
        for candidate, building in [(candidate, self.builders.program(candidate)) for candidate in candidates]:
            try:
                programs[candidate] = building.result()
            except WorkerError as error:
                results[candidate] = _build_failure(error)
        if programs:
            plain = Variant(candidates[0].variant.outer)
            cudnn = cudnn and cudnn_takes(plain.outer)
            peers = [Candidate.of(plain, CUDNN, kind, None) for kind in (LAYER, BARE) if cudnn]
            results |= zip(
                [*programs, *peers], self.runner.benchmark(list(programs.values()), cudnn=cudnn), strict=True
            )
        return [self._record(Trial(c, measured, self._setting, final=True)) for c, measured in results.items()]

    def _record(self, trial: Trial) -> Trial:
        trial = replace(trial, setting=replace(trial.setting, driver=trial.measurement.driver or trial.setting.driver))
        self.log.append(trial)
        self.history.add(trial)
        return trial


def cudnn_takes(op: Op) -> bool:
    return isinstance(op, Conv) and not (op.quantized or op.neighbour)


def _build_failure(error: Exception) -> Measurement:
    if isinstance(error, TimedOut):
        return Measurement(TIMED_OUT, detail=f"{WHILE_BUILDING} {error}")
    return Measurement(BUILD_FAILED, detail=str(error))


def _forward(result: Future[Any], step: Callable[[Future[Any]], None], finished: Future[Any]) -> None:
    """An exception in a callback would be swallowed, and leave whoever waits for `result` waiting for ever."""
    try:
        step(finished)
    except BaseException as error:
        result.set_exception(error)
