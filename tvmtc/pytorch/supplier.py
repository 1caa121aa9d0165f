"""Find kernels for convolutions in the logs, or tune or predict them, and build them."""

import contextlib
import functools
import hashlib
import itertools
import os
import warnings
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from tvmtc.errors import UserError, brief
from tvmtc.kernels.candidate import TVMTC, Candidate
from tvmtc.kernels.template import Knobs
from tvmtc.pytorch.settings import TUNED_INTO, Settings
from tvmtc.record.log import History, shipped
from tvmtc.toolchain import driver
from tvmtc.toolchain.linker import find_linker
from tvmtc.tuning.assignment import Assignment, assign
from tvmtc.tuning.builder.pool import Builders
from tvmtc.tuning.builder.types import Program
from tvmtc.tuning.choice import Choice
from tvmtc.tuning.options import Options
from tvmtc.tuning.picker import Picker, earlier
from tvmtc.tuning.run import tune
from tvmtc.worker import WorkerError
from tvmtc.workload.conv import Conv
from tvmtc.workload.gpu import Gpu
from tvmtc.workload.layer import Layer, Network

RUN, SHIPPED, TUNED, PREDICTED = "run", "shipped", "tuned", "predicted"
Request = tuple[Conv, tuple[str, ...]]  # with any knobs that ask for a norm's sums
GUESSES = 3  # that the benchmark chooses from, for a shape that no log has


@dataclass(frozen=True)
class Supply:
    candidate: Candidate
    program: Program
    source: str


Supplies = list[Supply] | str  # or why there are none


@functools.cache
def _lasting_builder(gpu: Gpu, process: int) -> Builders:
    """It stays warm for the next shape. A fork needs its own."""
    return Builders(gpu, jobs=1)


class Supplier:
    def __init__(self, settings: Settings) -> None:
        self._settings, self.logs = settings, earlier([settings.run] if settings.run else [])
        for warning in self.logs.warnings:
            warnings.warn(warning, stacklevel=1)

    @contextlib.contextmanager
    def supply(self, wanted: Collection[Request], ordinal: int, jobs: int) -> Iterator[dict[Request, Future[Supplies]]]:
        """The builders work on while the caller times. No kernel overlaps the one before, which may write weights."""
        find_linker()
        gpu, jobs = driver.local_gpu(ordinal), min(jobs, len(wanted))
        pool = Builders(gpu, jobs) if jobs > 1 else contextlib.nullcontext(_lasting_builder(gpu, os.getpid()))
        with ThreadPoolExecutor(2 * jobs) as threads, pool as builders:
            builders.warm_up()
            picker, tasks = Picker(builders, self.logs, shipped()), [_assignment(conv, gpu) for conv, _ in wanted]
            tuned = [self.tune(picker, task, ordinal) for task in tasks]
            orders = zip(wanted, tasks, tuned, strict=True)
            yield {request: threads.submit(self._built, picker, task, new, request[1]) for request, task, new in orders}

    def _built(self, picker: Picker, task: Assignment, tuned: bool, asked: tuple[str, ...]) -> Supplies:
        if not _has_template(task):
            return task.reason
        if asked:
            return self._summing(picker, task, dict.fromkeys(asked, 1))
        (first,) = picker.pick([task])
        if not first.candidate:
            return first.problem
        program = picker.builders.program(first.candidate)
        if first.checked:
            return [Supply(first.candidate, program.result(), TUNED if tuned else RUN if first.own else SHIPPED)]
        others = {x: picker.builders.program(x) for x in self._runners_up(picker, first)}
        supplies = [Supply(first.candidate, program.result(), PREDICTED)]
        for candidate, other in others.items():
            with contextlib.suppress(WorkerError):
                supplies.append(Supply(candidate, other.result(), PREDICTED))
        return supplies

    def _summing(self, picker: Picker, task: Assignment, asked: Knobs) -> Supplies:
        """No log has kernels that give a norm's sums, so these are always predicted."""
        count, supplies = GUESSES if self._settings.race else 1, []
        likeliest = picker.builders.favourites(task.variants[0], picker.prior, count, asked).result()
        for candidate, program in [(x, picker.builders.program(x)) for x, _ in likeliest[:count]]:
            with contextlib.suppress(WorkerError):
                supplies.append(Supply(candidate, program.result(), PREDICTED))
        return supplies or "no kernel gives the sums of its batch norm"

    def _runners_up(self, picker: Picker, first: Choice) -> list[Candidate]:
        others = (x.candidate for x in picker.options(first.assignment) if x.candidate != first.candidate)
        return list(itertools.islice(filter(None, others), (GUESSES - 1) * self._settings.race))

    def tune(self, picker: Picker, task: Assignment, ordinal: int) -> bool:
        """If that is wanted, as a run of its own inside the user's folder, whose report stays as it is."""
        run, trials, conv = self._settings.run, self._settings.trials, task.workload
        if not (run and trials and conv and _has_template(task)) or any(x.checked for x in picker.logged(task)):
            return False
        out = run / TUNED_INTO / hashlib.sha256(conv.key.encode()).hexdigest()[:16]
        options = Options(trials=trials, dtype=conv.dtype, out=out, devices=str(ordinal) if ordinal else None)
        try:
            tune(Network(name="conv", layers=(task.layer,)), options)
        except UserError as error:
            warnings.warn(f"{conv} was not tuned: {brief(error)}", stacklevel=1)
            return False
        for trial in History([out]):
            self.logs.add(trial)
        return True


def _assignment(conv: Conv, gpu: Gpu) -> Assignment:
    layer = Layer(name="conv", workload=conv, nodes=("conv",))
    return assign(layer, gpu, TVMTC, dtype=conv.dtype, pad=None, connected=False)


def _has_template(task: Assignment) -> bool:
    return bool(task.variants) and task.strategy == TVMTC
