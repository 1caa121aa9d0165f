"""Apply a run's winners to the layers of a model. The picker finds a kernel for each of the others."""

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tvmtc.kernels.candidate import METASCHEDULE, TVMTC, USER, Candidate
from tvmtc.kernels.catalogue import TEMPLATES, has_plan, is_outside
from tvmtc.kernels.template import addressable
from tvmtc.paths import anonymous
from tvmtc.record import log
from tvmtc.record.folder import RunFolder
from tvmtc.record.report import LOG, MEASURED, PREDICTED, REUSED, SIMILAR
from tvmtc.record.winners import Winner
from tvmtc.rewrite.parts import parts_of
from tvmtc.tuning.accumulating import HalfSums
from tvmtc.tuning.arrangement import Offer, between_layers
from tvmtc.tuning.assignment import Assignment, assign, can_overlap
from tvmtc.tuning.builder.pool import Builders
from tvmtc.tuning.choice import Choice
from tvmtc.tuning.picker import Picker, earlier
from tvmtc.workload.block import Block
from tvmtc.workload.conv import CHANNELS_LAST, Conv
from tvmtc.workload.dtypes import QUANTIZED
from tvmtc.workload.extent import Values
from tvmtc.workload.layer import Layer
from tvmtc.workload.op import Op

_NOISE, _COLD_US = 1.03, 0.5  # a dependent kernel gains more in a model, where its weights are not in L2
#: The type that a layer is to run in, and why, should the run have tuned it in another.
Wanted = tuple[str, str]
_IN_FP32 = HalfSums()


class Chooser:
    def __init__(
        self,
        builders: Builders,
        folder: Path | None,
        any_layout: bool = False,
        divide: bool = False,
        logs: log.History | None = None,
        probes: Sequence[Values] = (),
    ) -> None:
        """With `any_layout`, a channels-first layer keeps the channels-first kernel that the run has for it.

        `divide` is that of `assign`. `logs` are the user's own, in place of the run's. `probes` are the picker's.
        """
        self._any_layout, self._divide = any_layout, divide
        self.gpu, run = builders.gpu, folder and RunFolder(folder)
        own = earlier([run.logs] if run else []) if logs is None else logs
        self.picker = Picker(builders, own, log.shipped(), probes=probes)
        self.warnings = [anonymous(warning, folder) for warning in self.picker.own.warnings if folder]
        self._winners = run.read_winners() if run else []
        report = run and run.read_report()
        self._foreign = f"it is for the {report.card}" if report and report.target != self.gpu.name else ""
        self._verdicts: dict[Winner, str] = {}  # why each was not applied, or nothing if it was
        self.doubted: set[Op] = set()  # for these, each kernel is compiled before it is chosen

    @property
    def unapplied(self) -> dict[str, list[str]]:
        """The run's kernels that were not used, by the reason."""
        groups: dict[str, list[str]] = {}
        for winner in self._winners:
            op, absent = winner.candidate.variant.outer, self._foreign or "the exported model has no such layer"
            absent = "an export is for inference, and takes no training pass" if op.training else absent
            if winner.listed and (why := self._verdicts.get(winner, absent)):
                groups.setdefault(why, []).append(f"{winner.name} ({op})")
        return groups

    def tuned_type(self, layer: Layer) -> str:
        """Empty if it was not tuned, or in integers that this card lacks.

        The type outlives the kernel: bf16 was chosen for its range, which fp16 at another batch would lack.
        """
        named = (x for x in self._winners if _names(x, layer))
        winner = self._winner(layer) or next(named, None)
        dtype = winner.candidate.variant.outer.dtype if winner else ""
        if dtype in ("bfloat16", "tf32", *QUANTIZED) and not self.gpu.multiplies(dtype):
            return "" if dtype in QUANTIZED else "float32"
        return dtype

    def choose(
        self, layers: Mapping[Layer, Wanted], connected: bool = True, half_sums: HalfSums = _IN_FP32
    ) -> list[Choice]:
        winners = [self._applicable(layer, *wanted, half_sums.allows(layer)) for layer, wanted in layers.items()]
        assignments = [
            self._assign(layer, winner.candidate.strategy, dtype, not _channels_first(winner.candidate.variant.outer))
            if winner
            else self._assign(layer, TVMTC, dtype, connected)
            for (layer, (dtype, _)), winner in zip(layers.items(), winners, strict=True)
        ]
        assignments = list(map(half_sums.applied, assignments))
        preferred = list(map(self._as_choice, winners, assignments))
        choices = self.picker.pick(assignments, list(filter(None, preferred)), self.trusts)
        self._verdicts = {x: why for x, why in self._verdicts.items() if x not in winners}  # of an earlier choice
        for winner, own, choice in zip(winners, preferred, choices, strict=True):
            if winner and choice.typical:  # it has competed with the rest of its log
                served = choice.own or winner.basis != MEASURED
                self._verdicts[winner] = "" if served else "its quickest kernels do not take the range of shapes"
            elif winner and (choice is own or not (own or winner.basis)):  # an old run's guess is simply made again
                self._verdicts[winner] = ""
            elif winner:
                self._verdicts.setdefault(winner, "its kernel is lost, no longer builds, or has since failed")
        return choices

    def fuse(self, offers: Collection[Offer], forced: Collection[Offer] = ()) -> dict[Offer, Choice]:
        """A kernel for each layer with its neighbour, where that beats the layers apart or is `forced`."""
        assignments, preferred = {}, []
        for offer in offers:
            if offer.dtype and (assignment := self._assign(offer.wider, TVMTC, offer.dtype)).variants:
                own = self._as_choice(self._applicable(offer.wider, offer.dtype, "its parts differ"), assignment)
                if offer in forced or offer.may_take(own or next(self.picker.logged(assignment), None)):
                    assignments[offer] = assignment
                    preferred += [own] if own else []
        choices = zip(assignments, self.picker.pick(list(assignments.values()), preferred, self.trusts), strict=True)
        return {offer: x for offer, x in choices if offer.pays(x, self.gpu) or (offer in forced and x.candidate)}

    def between(self, ops: Collection[Op]) -> dict[Op, Choice]:
        """For what lies between the layers."""
        assignments = {op: between_layers(op) for op in ops}
        own = (self._as_choice(self._applicable(x.layer, op.dtype, ""), x) for op, x in assignments.items())
        choices = self.picker.pick(list(assignments.values()), list(filter(None, own)), self.trusts)
        return dict(zip(assignments, choices, strict=True))

    def overlapping(self, candidate: Candidate) -> Candidate:
        """With dependent launch, where it can have that and no log shows that it loses by it."""
        op, (plain, twin) = candidate.variant.outer, (candidate.varied(dependent=each) for each in (False, True))
        for card, history in itertools.product((self.gpu, *self.picker.twins), (self.picker.own, self.picker.shipped)):
            times = {x.candidate: x.time_us for x in log.ranked(history.of(card.name, TVMTC, op))}
            if twin in times and plain in times:
                return plain if times[twin] > max(_NOISE * times[plain], times[plain] + _COLD_US) else twin
        return twin if can_overlap(op, candidate.strategy, self.gpu) and not is_outside(candidate) else plain

    def trusts(self, candidate: Candidate) -> bool:
        """A template's kernel seldom fails, and a library takes it in another form than the one that would be tried."""
        return candidate.variant.outer not in self.doubted and has_plan(candidate, self.gpu)

    def _assign(self, layer: Layer, strategy: str, dtype: str, connected: bool = True) -> Assignment:
        strategy = METASCHEDULE if strategy == USER else strategy  # should the user's trace no longer build
        cast = dtype if isinstance(layer.workload, Conv | Block) else None  # anything else comes as it was tuned
        found = assign(layer, self.gpu, strategy, dtype=cast, pad=None, connected=connected, divide=self._divide)
        return found.with_dependent_launch(self.gpu)

    def _winner(self, layer: Layer) -> Winner | None:
        """One for the same operator. Or else one for the same node, which is now read with another epilogue."""
        if self._foreign or not layer.workload:
            return None
        whole, matches = _plain(self.picker.typical(layer.workload)), {}
        parts = isinstance(whole, Conv) and not addressable(replace(whole, dtype="float32")) and parts_of(whole)
        for winner in self._winners:
            tuned, named = _plain(winner.candidate.variant.outer), _names(winner, layer)
            op = parts.conv if parts and tuned.bare != whole.bare else whole
            if tuned.bare == op.bare and (tuned == op or named or winner.more_nodes or not layer.nodes):
                matches[winner] = (tuned != op, not named, abs(tuned.bytes - op.bytes))
        return min(matches, key=matches.__getitem__, default=None)

    def _applicable(self, layer: Layer, dtype: str, why: str, half_sums: bool = False) -> Winner | None:
        if not (winner := self._winner(layer)):
            return None
        op = winner.candidate.variant.outer
        if why_not := _outside_refusal(winner.candidate, layer):
            self._verdicts.setdefault(winner, why_not)
            return None
        if op.dtype == dtype and op.half_sums != half_sums:
            self._verdicts.setdefault(winner, f"it was tuned for sums in {'fp16' if op.half_sums else 'fp32'}")
            return None
        if op.dtype == dtype and (not _channels_first(op) or (self._any_layout and _channels_first(layer.workload))):
            return winner
        first = "it is channels-first, and an export is channels-last throughout"
        self._verdicts.setdefault(winner, why if op.dtype != dtype else first)
        return None

    def _as_choice(self, winner: Winner | None, assignment: Assignment) -> Choice | None:
        if not (winner and winner.candidate.schedule and assignment.workload) or assignment.workload.symbols:
            return None
        candidate, logged = winner.candidate.varied(outer=assignment.workload), winner.basis in (MEASURED, LOG)
        return Choice(
            assignment=assignment,
            status=REUSED if logged else PREDICTED,
            candidate=candidate,
            time_us=winner.time_us,
            basis=SIMILAR if logged and candidate != winner.candidate else winner.basis,
            own=winner.basis == MEASURED or self.picker.own.has(self.gpu.name, winner.candidate),
        )


def _channels_first(op: Op | None) -> bool:
    return isinstance(op, Conv) and op.channels_first


def _outside_refusal(candidate: Candidate, layer: Layer) -> str:
    if not is_outside(candidate):
        return ""
    if candidate.template not in TEMPLATES:
        return f"its template, {candidate.template}, is not registered in this process"
    same = _plain(candidate.variant.outer) == _plain(layer.workload)
    return "" if same else f"its template, {candidate.template}, was tuned with another epilogue"


def _names(winner: Winner, layer: Layer) -> bool:
    return not {layer.name, *layer.nodes}.isdisjoint(winner.nodes)


@functools.lru_cache(maxsize=4096)
def _plain(op: Op) -> Op:
    """Whatever its type and layout."""
    if isinstance(op, Block):
        return op.varied(dtype="float16", layout=CHANNELS_LAST)
    if not isinstance(op, Conv):
        return op
    return replace(op, dtype="float16", layout=CHANNELS_LAST, rounded=False, sums=False, half_sums=False)
