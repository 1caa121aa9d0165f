"""A run's winners are applied, or named with the reason."""

from dataclasses import replace

import pytest

from tests.cases import candidate_of
from tests.runs import instant_builders
from tvmtc.errors import UserError
from tvmtc.exporting.building.choose import Chooser
from tvmtc.kernels.catalogue import plans
from tvmtc.record import log, winners
from tvmtc.record.folder import RunFolder
from tvmtc.record.measurement import VALID, WRONG_ANSWER, Measurement
from tvmtc.record.trial import Setting, Trial
from tvmtc.rewrite.variant import Variant
from tvmtc.tuning.arrangement import Offer
from tvmtc.tuning.assignment import Assignment
from tvmtc.tuning.choice import Choice
from tvmtc.workload.cards import CARDS
from tvmtc.workload.conv import Conv
from tvmtc.workload.layer import Layer

HALF = ("float16", "")


@pytest.fixture(autouse=True)
def no_shipped_logs(monkeypatch):
    monkeypatch.setattr(log, "shipped", log.History)


def chooser_of(folder, card="h100"):
    return Chooser(instant_builders(CARDS[card]), folder)


def layers_of(folder, **changes):
    rows = [row for row in RunFolder(folder).read_report().layers if row.kernel]
    return rows, [Layer(name=x.name, nodes=(x.name,), workload=replace(x.op, dtype="float32", **changes)) for x in rows]


def store(folder, *kept):
    (folder / "winners.json").write_text(winners.encode(kept))


def measured(chooser, candidate, time_us, outcome=VALID):
    chooser.picker.own.add(Trial(candidate, Measurement(outcome, time_us), Setting("h100", "13.0", "0.27"), final=True))


@pytest.mark.parametrize("logs", [True, False])
def test_the_reported_kernel_is_taken_with_its_dependent_twin(stored_run, logs):
    rows, layers = layers_of(stored_run)
    if not logs:
        (stored_run / "log/h100/tvmtc/trials.jsonl").unlink()
    choices = (chooser := chooser_of(stored_run)).choose(dict.fromkeys(layers, HALF))
    assert [(x.own, x.checked, x.candidate.template, x.candidate.schedule) for x in choices] == [
        (True, True, x.template, x.knobs) for x in rows
    ]
    assert all(chooser.overlapping(x.candidate) == x.candidate.varied(dependent=True) for x in choices)
    assert chooser.unapplied == {}


def test_the_stored_winner_is_taken_whatever_the_report_and_the_logs_say(stored_run):
    stem, _ = RunFolder(stored_run).read_winners()
    variant = replace(stem.candidate.variant, pad=8)
    store(stored_run, other := replace(stem, candidate=candidate_of(variant, plans(variant.inner, CARDS["h100"])[-1])))
    assert RunFolder(stored_run).read_winners() == [other]
    assert chooser_of(stored_run).choose({layers_of(stored_run)[1][0]: HALF})[0].candidate == other.candidate


@pytest.mark.parametrize(("text", "message"), [('{"format": 1', "not a whole list"), ('{"format": 2}', "upgrade")])
def test_unreadable_winners_are_refused(stored_run, text, message):
    (stored_run / "winners.json").write_text(text)
    with pytest.raises(UserError, match=message):
        chooser_of(stored_run)


def test_an_old_winner_follows_its_node_to_another_epilogue(stored_run):
    rows, layers = layers_of(stored_run, activation="gelu")
    choices = (chooser := chooser_of(stored_run)).choose(dict.fromkeys(layers, HALF))
    assert [(x.status, x.checked, x.candidate.variant.outer.activation, x.candidate.schedule) for x in choices] == [
        ("reused", False, "gelu", row.knobs) for row in rows
    ]
    assert chooser.unapplied == {}


def test_a_quantized_winner_serves_the_same_node_once_that_rounds_its_sum(stored_run):
    conv = Conv(in_channels=32, out_channels=32, image=(6, 6), window=1, dtype="int8", residual=True)
    candidate = candidate_of(Variant(conv), plans(conv, CARDS["h100"])[-1])
    store(stored_run, winners.Winner(name="a", nodes=("a",), candidate=candidate, time_us=2.0, basis="measured"))
    now = replace(conv, rounded=True, activation="gelu")
    ours, other = (Layer(name=name, nodes=(name,), workload=now) for name in "ab")
    chooser = chooser_of(stored_run)
    assert (chooser.tuned_type(ours), chooser.tuned_type(other)) == ("int8", "")
    assert chooser.choose({ours: ("int8", "")})[0].candidate == candidate.varied(outer=ours.workload)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("card", "it is for the H100"),
        ("batch", "the exported model has no such layer"),
        ("fp32", "--keep-fp32 names it"),
        ("wrong", "its kernel is lost, no longer builds, or has since failed"),
    ],
)
def test_a_winner_that_is_not_applied_is_named(stored_run, change, reason):
    rows, layers = layers_of(stored_run, **{"batch": 7} if change == "batch" else {})
    chooser, kept = chooser_of(stored_run, "a100" if change == "card" else "h100"), RunFolder(stored_run).read_winners()
    for winner in kept if change == "wrong" else ():
        measured(chooser, winner.candidate, None, WRONG_ANSWER)
    choices = chooser.choose(dict.fromkeys(layers, ("bfloat16", reason) if change == "fp32" else HALF))
    assert all(choice.candidate for choice in choices)
    assert change == "card" or not {x.candidate for x in choices} & {x.candidate for x in kept}
    assert chooser.unapplied == {reason: [f"{row.name} ({row.shape})" for row in rows]}


@pytest.mark.parametrize(("alone", "dependent", "kept"), [(12, 17, False), (40, 41, True), (2, 2.3, True)])
def test_a_twin_that_was_clearly_slower_is_dropped(stored_run, alone, dependent, kept):
    chooser, candidate = chooser_of(stored_run), RunFolder(stored_run).read_winners()[0].candidate
    measured(chooser, candidate, alone)
    measured(chooser, candidate.varied(dependent=True), dependent)
    assert chooser.overlapping(candidate) == candidate.varied(dependent=kept)


@pytest.mark.parametrize(
    ("time_us", "change", "fused"),
    [(8.5, {}, True), (9.5, {}, False), (None, {}, False), (1, {"dtype": "bfloat16"}, False)],
    ids=["quicker", "hardly quicker", "never measured", "another type"],
)
def test_a_shortcut_is_fused_only_where_that_was_measured_to_pay(time_us, change, fused):
    plain, chooser = Conv(in_channels=32, out_channels=48, image=(6, 6), window=1), chooser_of(None)
    joined = replace(plain, in_channels=64, shortcut=(32, (6, 6), (1, 1)))

    def tuned(conv, time_us):
        assignment = Assignment(layer=Layer(name="a", workload=conv), strategy="tvmtc", variants=(Variant(conv),))
        candidate = candidate_of(Variant(conv), plans(conv, chooser.gpu)[0])
        return Choice(assignment=assignment, status="reused", basis="measured", candidate=candidate, time_us=time_us)

    both = tuned(joined, time_us)
    if time_us:
        measured(chooser, both.candidate, time_us)
    offer = Offer(both.assignment.layer, (tuned(replace(plain, residual=True), 6), tuned(replace(plain, **change), 4)))
    choice = chooser.fuse([offer]).get(offer)
    assert (choice and (choice.own, choice.candidate)) == ((True, both.candidate) if fused else None)
