"""A search by the default rules that is started again, with the same seed, on the trials of the first."""

from concurrent.futures import Future
from dataclasses import replace
from unittest import mock

import pytest

from tests.runs import trial
from tvmtc.kernels.candidate import Candidate
from tvmtc.kernels.catalogue import plans
from tvmtc.kernels.default_rules import rules
from tvmtc.record.database import Database
from tvmtc.record.database_files import DatabaseFiles
from tvmtc.rewrite.variant import Variant
from tvmtc.tuning import restoring
from tvmtc.tuning.restoring import ResumedProposer, restore
from tvmtc.tuning.search.budget import Budget
from tvmtc.tuning.search.scheduler import run_tasks
from tvmtc.tuning.search.task import Task
from tvmtc.workload.cards import CARDS
from tvmtc.workload.conv import Conv

GPU = CARDS["rtx3090"]
VARIANT = Variant(Conv(in_channels=32, out_channels=32, image=(64,), window=1))


def submit(candidate):
    future = Future()
    future.set_result(replace(trial(), candidate=candidate))
    return future


@pytest.mark.parametrize("strategy", ["ansor", "metaschedule"])
def test_nothing_is_tried_or_recorded_twice(strategy, tmp_path, monkeypatch):
    def search(folder, done):
        database, model = Database(folder, GPU), rules.cost_model(1)
        proposer = ResumedProposer(VARIANT, strategy, GPU, model, 3, database=database, done=done)
        budget = Budget(3, None, {VARIANT.outer: 1})
        task = Task(variant=VARIANT, weight=1, proposer=proposer, database=database, budget=budget, submit=submit)
        run_tasks([task], GPU, threads=1, seed=0)
        return task.trials, model

    monkeypatch.setattr(rules, "_GENERATIONS", 1)
    first, _ = search(tmp_path / "first", [])
    failed = [replace(each, measurement=trial(outcome="crashed").measurement) for each in first]
    assert not {each.candidate for each in search(tmp_path / "failed", failed)[0]} & {each.candidate for each in first}

    second, model = search(tmp_path / "second", first)
    assert len({each.candidate for each in first + second}) == 6
    assert 3 <= model.data_size < 6  # the first search's trials, and any of the second's but its last batch
    restore(Database(tmp_path / "second", GPU), first + second)
    assert len(Database(tmp_path / "second", GPU, fresh=True).native) == 0
    assert len(Database(tmp_path / "second", GPU).native) == 6

    monkeypatch.setattr(restoring, "_RELEARNED", 2)
    monkeypatch.setattr(restoring, "_schedule", replays := mock.Mock(wraps=restoring._schedule))
    search(tmp_path / "second", first + second)
    assert replays.call_count == 2


def test_only_what_the_database_lacks_is_replayed(tmp_path, monkeypatch):
    def trials(variant):
        space = plans(variant.inner, GPU)
        picks = [*{plan.template: plan for plan in space}.values(), *space[:2]]
        candidates = dict.fromkeys(Candidate.of(variant, "tvmtc", plan.template, plan.knobs) for plan in picks)
        return [replace(trial(), candidate=candidate) for candidate in candidates], space

    (ours, space), (others, _) = trials(VARIANT), trials(Variant(replace(VARIANT.outer, activation="relu")))
    monkeypatch.setattr("tvmtc.record.database.OPENED", 1)
    monkeypatch.setattr(restoring, "_schedule", replays := mock.Mock(wraps=restoring._schedule))
    for done in (others, ours[1:], ours + ours, ours):
        restore(Database(tmp_path, GPU), done, space)
    assert replays.call_count == len(DatabaseFiles(tmp_path).records) == len(ours + others) > 4
