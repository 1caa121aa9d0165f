"""A log spares the cost model, also for another epilogue, unless its kernels no longer build."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.runs import instant_builders
from tests.workload.formulas import row_sums
from tvmtc.kernels.catalogue import plans
from tvmtc.record.folder import RunFolder
from tvmtc.record.log import History
from tvmtc.record.measurement import TIMED_OUT, WHILE_BUILDING, Measurement
from tvmtc.record.trial import Setting, Trial
from tvmtc.tuning.assignment import assign
from tvmtc.tuning.deciding import _entries
from tvmtc.tuning.picker import Picker
from tvmtc.tuning.searching import _hints
from tvmtc.workload.cards import CARDS, find_card
from tvmtc.workload.layer import Layer

GPU = CARDS["h100"]


@pytest.fixture
def body(stored_run):
    return RunFolder(stored_run).read_report().layers[1]


@pytest.fixture
def pick(stored_run):
    """The choice for an operator, the first hints of its search, and whether its plans were ranked."""

    def run(op, stale=False):
        builders = instant_builders(GPU, lambda _: stale and not builders.favourites.called)
        picker = Picker(builders, History([stored_run]), History())
        assignment = assign(Layer(name="a", workload=op), GPU, "tvmtc", dtype=None, pad=None, connected=False)
        return (
            *picker.pick([assignment]),
            _hints(assignment, assignment.variants[0], picker),
            builders.favourites.called,
        )

    return run


@pytest.mark.parametrize(("stale", "status", "basis"), [(False, "reused", "log"), (True, "predicted", "model")])
def test_a_layer_is_ranked_only_at_need(pick, body, stale, status, basis):
    choice, _, ranked = pick(body.op, stale)
    assert (choice.status, choice.basis, ranked) == (status, basis, stale)


@pytest.mark.parametrize("change", [{"activation": "mish"}, {"bias": False, "residual": False}], ids=str)
def test_an_unlogged_epilogue_starts_from_the_same_layers_schedule(pick, body, change):
    choice, hints, ranked = pick(op := replace(body.op, **change))
    assert (choice.candidate.variant.outer, choice.candidate.schedule, hints) == (op, body.knobs, [choice.candidate])
    assert (choice.status, choice.basis, choice.checked, ranked) == ("predicted", "similar", False, False)
    assert choice.remark == f"it takes the schedule logged for {body.shape}"


@pytest.mark.parametrize("change", [{"batch": 2}, {"dtype": "bfloat16"}], ids=str)
def test_nothing_else_is_borrowed(pick, body, change):
    choice, hints, _ = pick(replace(body.op, **change))
    assert (choice.basis, hints) == ("model", [])


@pytest.mark.parametrize("rows", [8, 4096, 1 << 17])
def test_a_formula_takes_its_first_setting(pick, rows):
    choice, *_ = pick(op := row_sums(rows, 1000))
    assert (choice.candidate.template, choice.candidate.schedule) == ("formula", plans(op, GPU)[0].knobs)


@pytest.mark.parametrize(("card", "basis"), [("h100", "log"), ("h200", "similar"), ("H100 PCIe", "model")])
def test_the_shipped_schedules_serve_a_card_with_the_same_chip(stored_run, body, card, basis):
    gpu = find_card(card)
    assignment = assign(Layer(name="a", workload=body.op), gpu, "tvmtc", dtype=None, pad=None, connected=False)
    (choice,) = Picker(instant_builders(gpu), History(), History([stored_run])).pick([assignment])
    assert (choice.basis, choice.checked) == (basis, card == "h100")
    assert basis == "model" or choice.candidate.schedule == body.knobs
    assert choice.remark.endswith("on the H100") == (card == "h200")


@pytest.mark.parametrize(("detail", "status"), [(WHILE_BUILDING, "predicted"), ("running it gave", "failed")])
def test_a_layer_whose_only_trial_a_busy_host_did_not_build_gets_a_guess(body, detail, status):
    assignment = assign(Layer(name="a", workload=body.op), GPU, "tvmtc", dtype=None, pad=None, connected=False)
    picker = Picker(instant_builders(GPU), history := History(), History())
    (tried,) = picker.pick([assignment])
    history.add(Trial(tried.candidate, Measurement(TIMED_OUT, detail=detail), Setting("h100", "13.0", "0.27")))
    searched = SimpleNamespace(outcomes={body.op: Counter([TIMED_OUT])}, problems={})
    ((choice, finalists),) = _entries([assignment], searched, SimpleNamespace(history=history, builders=picker), picker)
    assert (choice.status, len(finalists)) == (status, status == "predicted")
