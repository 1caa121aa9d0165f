"""Choose kernels without measuring: for a run that lacks the card, for an export, and for PyTorch."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tvmtc.kernels import catalogue
from tvmtc.kernels.candidate import GIVEN, TVMTC, USER, Candidate
from tvmtc.record.log import History, best, ranked
from tvmtc.record.measurement import CRASHED, WRONG_ANSWER
from tvmtc.record.report import FAILED, LOG, MODEL, PREDICTED, REUSED, SIMILAR, SKIPPED
from tvmtc.record.trial import Trial
from tvmtc.tuning.assignment import Assignment
from tvmtc.tuning.builder.pool import Builders
from tvmtc.tuning.choice import Choice
from tvmtc.tuning.probing import as_logged, from_logs, typical_values
from tvmtc.tuning.search.prior import Prior
from tvmtc.tuning.search.ranking import Ranking
from tvmtc.worker import WorkerError
from tvmtc.workload.cards import CARDS
from tvmtc.workload.extent import Values
from tvmtc.workload.gpu import Gpu
from tvmtc.workload.op import Op

if TYPE_CHECKING:
    from tvmtc.tuning.search.user import UserSearch

_SPARES = 6  # the next best, in case a kernel does not build or spills registers


def earlier(logs: Iterable[Path]) -> History:
    """What a run may take over from earlier ones. The user's own space or template may have changed since."""
    return History(logs, skip=catalogue.is_users)


def _twins(gpu: Gpu, shipped: History) -> list[Gpu]:
    """The other cards with logs whose kernels tile the same SMs, as the H100's do for an H200."""
    cards = (CARDS.get(name) for name in sorted({file.parts[-3] for file in shipped.files} - {gpu.name}))
    return [x for x in cards if x and (x.sm, x.sms, x.shared_bytes) == (gpu.sm, gpu.sms, gpu.shared_bytes)]


class Picker:
    """It takes what the logs of that very card have for a layer; or else what they have for the same layer with
    another epilogue; or else what ships for another card with the same chip; or else what the cost model predicts.

    Where a layer's sizes vary, it is judged at the `probes`.
    """

    def __init__(
        self,
        builders: Builders,
        own: History,
        shipped: History,
        user: "UserSearch | None" = None,
        probes: Sequence[Values] = (),
    ) -> None:
        self.builders, self.gpu, self.own, self.shipped = builders, builders.gpu, own, shipped
        self.prior = Prior(self.gpu.sm) if shipped.files else Prior()  # it was trained on those logs
        self.twins = _twins(self.gpu, shipped)
        self._ranking = threading.Lock()  # the user's objects need not be safe among threads
        self.user, self.probes = user, probes
        self.favourites = functools.cache(functools.partial(builders.favourites, probes=probes))

    def pick(
        self,
        assignments: Sequence[Assignment],
        preferred: Sequence[Choice] = (),
        trusted: Callable[[Candidate], bool] = lambda candidate: False,
    ) -> list[Choice]:
        """Each kernel has been compiled, unless it is `trusted`. One that is `preferred` is taken if it builds."""

        def pick_one(assignment: Assignment) -> Choice:
            if not assignment.variants:
                return Choice(assignment=assignment, status=SKIPPED, problem=assignment.reason, fix=assignment.fix)
            found = self._first_that_builds(assignment, [x for x in preferred if x.assignment is assignment], trusted)
            op = assignment.variants[0].outer
            return replace(found, typical=typical_values(op, self.probes)) if op.symbols else found

        with ThreadPoolExecutor(self.builders.jobs + 1) as threads:
            return list(threads.map(pick_one, assignments))

    def options(self, assignment: Assignment, preferred: Iterable[Choice] = ()) -> Iterator[Choice]:
        """Best first, each worked out only at need. None crashed or gave a wrong answer when it last ran."""
        trials = self.trials(assignment.strategy, assignment.variants[0].outer)
        outcomes = {trial.candidate: trial.measurement.outcome for trial in trials}
        for choice in itertools.chain(preferred, self.logged(assignment), self._predicted(assignment)):
            if choice.candidate and outcomes.get(self.pinned(choice.candidate)) not in (CRASHED, WRONG_ANSWER):
                yield choice

    def typical(self, op: Op) -> Op:
        """As logs know it."""
        return as_logged(op, typical_values(op, self.probes)) if op.symbols else op

    def pinned(self, candidate: Candidate) -> Candidate:
        return candidate.varied(outer=self.typical(candidate.variant.outer))

    def trials(self, strategy: str, op: Op, card: Gpu | None = None) -> list[Trial]:
        op = self.typical(op)
        return [trial for log in (self.shipped, self.own) for trial in log.of((card or self.gpu).name, strategy, op)]

    def logged(self, assignment: Assignment) -> Iterator[Choice]:
        """The best of each variant. Then those of the same layer with other epilogues, the nearest in traffic first."""
        op, strategy = assignment.variants[0].outer, assignment.strategy
        if op.symbols:
            yield from self._logged_for_range(assignment, op)
            return
        guess = Choice(assignment=assignment, status=PREDICTED, basis=SIMILAR)
        yield from self._best_of(op, self.gpu, Choice(assignment=assignment, status=REUSED, basis=LOG))
        for card in (self.gpu, *self.twins):
            similar = (other for log in (self.own, self.shipped) for other in log.similar(card.name, strategy, op))
            others = sorted(dict.fromkeys(similar), key=lambda other: abs(other.bytes - op.bytes))
            for other in others if card is self.gpu else [op, *others]:
                remark = f"it takes the schedule logged for {other}" + f" on the {card.title}" * (card is not self.gpu)
                yield from self._best_of(other, card, replace(guess, remark=remark))

    def _logged_for_range(self, assignment: Assignment, op: Op) -> Iterator[Choice]:
        """These very kernels have not run, so they count as similar ones."""
        fixed = replace(assignment, variants=tuple(replace(x, outer=self.typical(op)) for x in assignment.variants))
        if found := next(self.logged(fixed), None):
            rivals = from_logs(found.rivals, op, self.prior, self.gpu, self.probes)
            found = replace(found, assignment=assignment, basis=SIMILAR, rivals=rivals)
            yield from (replace(found, candidate=kernel, time_us=time_us) for kernel, time_us in rivals[:_SPARES])

    def _best_of(self, logged: Op, card: Gpu, blank: Choice) -> Iterator[Choice]:
        assignment, op = blank.assignment, blank.assignment.variants[0].outer
        variants = [replace(variant, outer=logged) for variant in assignment.variants]
        trials = self.trials(assignment.strategy, logged, card)
        trials = [trial for trial in trials if trial.candidate.variant in variants and trial.candidate.schedule]
        trials = [x for x in trials if not assignment.allowed or assignment.admits(x.candidate.varied(outer=op))]
        bests = ranked(filter(None, (best(x for x in trials if x.candidate.variant == v) for v in variants)))
        rivals = [(trial.candidate.varied(outer=op), trial.time_us) for trial in (*bests, *ranked(trials))]
        for trial in bests:
            candidate, own = trial.candidate.varied(outer=op), self.own.has(self.gpu.name, trial.candidate)
            yield replace(blank, candidate=candidate, time_us=trial.time_us, rivals=rivals, own=own)

    def _predicted(self, assignment: Assignment) -> Iterator[Choice]:
        guess, variant = Choice(assignment=assignment, status=PREDICTED), assignment.variants[0]
        if assignment.strategy == GIVEN:
            yield replace(guess, candidate=Candidate.of(variant, GIVEN, "", [[], []]))  # an empty trace
            return
        if assignment.strategy == USER and self.user:
            with self._ranking:
                candidates = self.user.guesses(variant, self.gpu)
            yield from (replace(guess, candidate=candidate) for candidate in candidates)
            return
        if assignment.strategy != TVMTC:
            traces = self.builders.predict_traces(variant, assignment.strategy).result()
            yield from (replace(guess, candidate=Candidate.of(variant, assignment.strategy, "", x)) for x in traces)
            return
        plain = [each for each in assignment.variants if not each.dependent]  # overlap is only ever measured
        rankings: list[Ranking] = []
        if variant.outer.symbols or (assignment.allowed is None and catalogue.TEMPLATES.keys() == catalogue.BUILT_IN):
            futures = [self.favourites(each, self.prior, _SPARES) for each in plain]
            found = [future.result() for future in futures]
        else:  # the workers know nothing of the user's wishes
            rankings = [Ranking(each, self.gpu, self.prior, allows=assignment.allows) for each in plain]
            found = [ranking.favourites(_SPARES) for ranking in rankings]
        rivals = sorted(itertools.chain(*found), key=lambda pair: pair[1])
        for candidate, time_us in rivals[:_SPARES]:
            yield replace(guess, candidate=candidate, time_us=time_us, basis=MODEL, rivals=rivals)
        for ranking in () if rivals else rankings:  # only outside templates take it, and they have no estimate
            yield from (replace(guess, candidate=candidate) for candidate in ranking.outsiders())

    def _first_that_builds(
        self, assignment: Assignment, preferred: Sequence[Choice], trusted: Callable[[Candidate], bool]
    ) -> Choice:
        """A guess that spills registers is taken only if all others do too."""
        spilling, problems = [], []
        try:
            for choice in self.options(assignment, preferred):
                assert choice.candidate
                if trusted(choice.candidate):
                    return choice
                try:
                    spilled = self.builders.build(choice.candidate).result().spilled_bytes
                except WorkerError as error:
                    problems.append(f"no kernel builds: {error}")
                    continue
                if not spilled or choice.checked or choice in preferred:
                    return choice
                spilling.append(choice)
        except WorkerError as error:
            problems.append(f"TVM found no schedule: {error}")
        ours = assignment.strategy == TVMTC
        if ours and not (spilling or problems or any(catalogue.takes(x.inner, self.gpu) for x in assignment.variants)):
            problem, fix = "no kernel takes it at this size", "use a smaller batch"
            return Choice(assignment=assignment, status=FAILED, problem=problem, fix=fix)
        problems.append("each likely kernel crashed or gave a wrong answer on this card")
        return spilling[0] if spilling else Choice(assignment=assignment, status=FAILED, problem=problems[0])
