"""After the search: time each layer's finalists again, all strategies and cuDNN in turns, and pick the winners."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tvmtc.kernels.candidate import CUDNN, Candidate
from tvmtc.record.log import ranked
from tvmtc.record.measurement import TIMED_OUT, WHILE_BUILDING, failures
from tvmtc.record.report import FAILED, MEASURED, REUSED, SKIPPED, TUNED
from tvmtc.record.trial import Trial
from tvmtc.tuning.assignment import Assignment
from tvmtc.tuning.choice import Choice
from tvmtc.tuning.contest import cores_of
from tvmtc.tuning.picker import Picker
from tvmtc.tuning.pipeline import Pipeline
from tvmtc.tuning.search.budget import Status
from tvmtc.tuning.searching import Searched
from tvmtc.workload.op import Op

_FINALISTS = 5
Entry = tuple[Choice, list[Candidate]]  # what is known of a layer before the final benchmark, and its finalists


def decide(
    plans: Mapping[str, Sequence[Assignment]],
    searches: Mapping[str, Searched],
    pipeline: Pipeline,
    picker: Picker,
    cudnn: bool,
    progress: Callable[[Status], None],
) -> tuple[dict[str, list[Choice]], list[Trial]]:
    """Each strategy's choice for each layer, and cuDNN's timings."""
    entries = {name: _entries(plan, searches[name], pipeline, picker) for name, plan in plans.items()}
    fields: dict[Op, dict[Candidate, None]] = defaultdict(dict)
    for candidate in (c for each in entries.values() for _, finalists in each for c in finalists):
        fields[candidate.variant.outer][candidate] = None
    results: dict[Candidate, Trial] = {}
    for done, field in enumerate(fields.values()):
        progress(Status("timing the finalists", done / len(fields)))
        results |= {t.candidate: t for t in pipeline.benchmark(list(field), cudnn=cudnn)}
    choices = {name: [_winner(entry, results) for entry in each] for name, each in entries.items()}
    return choices, [trial for trial in results.values() if trial.candidate.strategy == CUDNN]


def _entries(plan: Sequence[Assignment], searched: Searched, pipeline: Pipeline, picker: Picker) -> list[Entry]:
    """A layer that the budget did not reach, or whose few trials were bad kernels, gets a predicted one."""
    entries = [_entry(assignment, searched, pipeline) for assignment in plan]
    lacking = [index for index, (choice, finalists) in enumerate(entries) if choice.status == TUNED and not finalists]
    for index, guess in zip(lacking, picker.pick([plan[index] for index in lacking]), strict=True):
        tried = entries[index][0]
        if guess.candidate:
            entries[index] = (replace(guess, outcomes=tried.outcomes), [guess.candidate])
        else:
            entries[index] = (replace(tried, status=FAILED, problem=tried.problem or guess.problem), [])
    return entries


def _entry(assignment: Assignment, searched: Searched, pipeline: Pipeline) -> Entry:
    if not (workload := assignment.workload):
        return Choice(assignment=assignment, status=SKIPPED, problem=assignment.reason, fix=assignment.fix), []
    trials = pipeline.history.of(pipeline.builders.gpu.name, assignment.strategy, workload)
    valid = [trial.candidate for trial in ranked(trials) if assignment.admits(trial.candidate)]
    choice = Choice(assignment=assignment, status=TUNED, outcomes=searched.outcomes[workload])
    if not valid and choice.outcomes:
        late = [x.measurement.detail for x in trials if x.measurement.outcome == TIMED_OUT]
        hopeless = TIMED_OUT in choice.outcomes and not all(x.startswith(WHILE_BUILDING) for x in late)
        status = FAILED if hopeless else TUNED  # another would run as long, but a busy host may yet build one
        return replace(_failed(choice, choice.outcomes, trials), status=status), []
    if not valid and workload in searched.problems:
        return replace(choice, status=FAILED, problem=f"TVM could not search it: {searched.problems[workload]}"), []
    if workload in searched.problems:
        choice = replace(choice, remark=f"its search stopped early: {searched.problems[workload]}")
    if valid and not choice.outcomes:
        choice = replace(choice, status=REUSED)
    best = {(c.variant, cores_of(c)): c for c in reversed(valid)}  # so that each padding and kind of core is timed
    return choice, list(dict.fromkeys([*valid[:_FINALISTS], *best.values()]))


def _winner(entry: Entry, results: Mapping[Candidate, Trial]) -> Choice:
    choice, finalists = entry
    trials = [results[candidate] for candidate in finalists]
    if not trials:
        return choice
    if not (valid := ranked(trials)):
        return _failed(choice, choice.outcomes + Counter(trial.measurement.outcome for trial in trials), trials)
    first, rivals = valid[0], [(trial.candidate, trial.time_us) for trial in valid]
    choice = replace(choice, candidate=first.candidate, rivals=rivals, own=True)
    return replace(choice, basis=MEASURED, time_us=first.time_us, error=first.measurement.error)


def _failed(choice: Choice, outcomes: Counter[str], trials: Sequence[Trial]) -> Choice:
    last = next((trial.measurement.detail for trial in reversed(trials) if not trial.valid), "")
    problem, fix = f"0 valid, {failures(outcomes)} (last: {last})", "raise --timeout" * (TIMED_OUT in outcomes)
    return Choice(assignment=choice.assignment, status=FAILED, outcomes=choice.outcomes, problem=problem, fix=fix)
