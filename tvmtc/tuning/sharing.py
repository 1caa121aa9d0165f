"""Keep one copy of the weights for all batches of a library: each takes them in the form that the largest does."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tvmtc.graph.model import Model
from tvmtc.kernels import catalogue
from tvmtc.kernels.candidate import TVMTC, Candidate
from tvmtc.kernels.forms import form_of
from tvmtc.kernels.template import setting_key
from tvmtc.record.report import MODEL, PREDICTED
from tvmtc.tuning.assignment import Assignment
from tvmtc.tuning.choice import Choice
from tvmtc.tuning.picker import Picker
from tvmtc.workload.block import Block
from tvmtc.workload.gpu import Gpu
from tvmtc.workload.op import Op

_FREE = 0.02  # the smallest layers, with this share of all weights, take any kernel: a form saves nothing there
_SPARES = 6


class Sharing:
    """Made from the kernels of the largest batch, each with the nodes that it is for."""

    def __init__(self, model: Model, kernels: Iterable[tuple[Sequence[str], Candidate | None]], gpu: Gpu) -> None:
        sizes = {name: x.inputs[1].size for name, x in model.nodes.items() if "conv" in x.attributes}
        self._heavy, spare = set(sizes), _FREE * sum(sizes.values())
        for name in sorted(sizes, key=sizes.__getitem__):
            if (spare := spare - sizes[name]) >= 0:
                self._heavy.remove(name)
        self._gpu = gpu
        self._kernels = {
            (x, kernel.variant.outer.neighbour): kernel for nodes, kernel in kernels if kernel for x in nodes
        }

    def binds(self, nodes: Sequence[str], op: Op | None) -> bool:
        """Whether all batches must agree on a fusion of these nodes, as it joins their weights."""
        return _joins(op) and not self._heavy.isdisjoint(nodes)

    def narrowed(self, assignment: Assignment) -> Assignment:
        """For a search: only the settings with that form, if there are any."""
        if not (form := self._form(assignment)):
            return assignment
        plans = ((x, plan) for x in assignment.variants for plan in catalogue.plans(x.inner, self._gpu))
        kept = [(x, y) for x, y in plans if assignment.allows(x, y.template, y.knobs) and form_of(y) == form]
        allowed = frozenset((x.inner, setting_key(plan.template, plan.knobs)) for x, plan in kept)
        return replace(assignment, variants=tuple(dict(kept)), allowed=allowed) if kept else assignment

    def agreeing(self, choices: Sequence[Choice], picker: Picker, trusted: Callable[[Candidate], bool]) -> list[Choice]:
        """Each as it is, or the best kernel with that form in its place."""

        def agree(choice: Choice) -> Choice:
            if not (choice.candidate and (form := self._form(choice.assignment))):
                return choice
            for other in self._options(choice, picker, form):
                if not (kernel := other.candidate) or not self._has(kernel, form):
                    continue
                if other is choice or trusted(kernel) or _builds_well(kernel, picker):
                    rivals = [x for x in other.rivals if self._has(x[0], form)]
                    return replace(other, rivals=rivals, typical=choice.typical)
            return choice

        with ThreadPoolExecutor(picker.builders.jobs + 1) as threads:
            return list(threads.map(agree, choices))

    def _form(self, assignment: Assignment) -> bytes | None:
        if assignment.strategy != TVMTC or not (op := assignment.workload):
            return None
        nodes = (x for x in assignment.layer.nodes if x in self._heavy or _joins(op))
        kernel = next(filter(None, (self._kernels.get((x, op.neighbour)) for x in nodes)), None)
        return form_of(catalogue.plan_of(kernel, self._gpu)) if kernel else None

    def _has(self, kernel: Candidate, form: bytes) -> bool:
        return catalogue.has_plan(kernel, self._gpu) and form_of(catalogue.plan_of(kernel, self._gpu)) == form

    def _options(self, choice: Choice, picker: Picker, form: bytes) -> Iterator[Choice]:
        """Best first: the choice itself, all that the logs have, and then predictions with that form."""
        yield choice
        for logged in picker.logged(assignment := choice.assignment):
            for kernel, time_us in sorted(logged.rivals, key=lambda rival: rival[1]):
                yield replace(
                    logged, candidate=kernel, time_us=time_us, own=picker.own.has(self._gpu.name, picker.pinned(kernel))
                )
        plain = (x for x in assignment.variants if not x.dependent)
        futures = [picker.favourites(x, picker.prior, _SPARES, form=form) for x in plain]
        rivals = sorted((rival for future in futures for rival in future.result()), key=lambda rival: rival[1])
        failed = {x.candidate for x in picker.trials(TVMTC, assignment.variants[0].outer) if not x.valid}
        guess = Choice(assignment=assignment, status=PREDICTED, basis=MODEL, rivals=rivals)
        yield from (
            replace(guess, candidate=x, time_us=time_us) for x, time_us in rivals if picker.pinned(x) not in failed
        )


def _joins(op: Op | None) -> bool:
    return isinstance(op, Block) or bool(op and op.neighbour == "shortcut")


def _builds_well(kernel: Candidate, picker: Picker) -> bool:
    built = picker.builders.build(kernel)
    return not built.exception() and not built.result().spilled_bytes
