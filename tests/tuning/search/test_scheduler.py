"""MetaSchedule's scheduler, our tasks and their proposers, with made-up timings in place of building and running."""

import zlib
from concurrent.futures import Future
from dataclasses import replace

import pytest

from tests.runs import CONV, trial
from tvmtc.errors import UserError
from tvmtc.kernels.default_rules import rules
from tvmtc.record.database import Database
from tvmtc.rewrite.variant import Variant
from tvmtc.tuning.search.budget import Budget
from tvmtc.tuning.search.model import Learner
from tvmtc.tuning.search.prior import Prior
from tvmtc.tuning.search.proposers import RulesProposer, TemplateProposer
from tvmtc.tuning.search.ranking import Ranking
from tvmtc.tuning.search.scheduler import run_tasks
from tvmtc.tuning.search.task import Task
from tvmtc.workload.cards import CARDS
from tvmtc.workload.conv import Conv

GPU = CARDS["rtx3090"]
LAYER = replace(CONV, in_channels=124, out_channels=128, image=(28, 28))


def ours(variant):
    return TemplateProposer(Ranking(variant, GPU, Prior()), Learner(), [], share=32)


@pytest.fixture
def search(tmp_path):
    def run(proposers, trials, **fields):
        budget, database = Budget(trials, None, {variant.outer: 1 for variant in proposers}), Database(tmp_path, GPU)

        def submit(candidate):
            time_us = (3 if candidate.variant.pad else 1) + zlib.crc32(candidate.schedule_json.encode()) / 2**32
            future = Future()
            future.set_result(replace(trial(time_us=time_us), candidate=candidate))
            budget.note(future.result())
            return future

        common = {"weight": 1, "database": database, "budget": budget, "submit": submit, **fields}
        tasks = [Task(variant=variant, proposer=proposer, **common) for variant, proposer in proposers.items()]
        run_tasks(tasks, GPU, threads=2, seed=0)
        assert len(database.native) == sum(len(task.trials) for task in tasks)
        return tasks

    return run


def test_the_budget_is_kept_and_no_candidate_is_tried_twice(search):
    tasks = search({variant: ours(variant) for variant in (Variant(LAYER), Variant(LAYER, 16))}, 45)
    assert len({each.candidate for task in tasks for each in task.trials}) == 45
    assert all(task.trials for task in tasks)


def test_a_losing_padding_is_given_up(search):
    plain, padded = search({variant: ours(variant) for variant in (Variant(LAYER), Variant(LAYER, 16))}, 140)
    assert len(padded.trials) == 5
    assert len(plain.trials) == 135


def test_a_task_that_has_converged_takes_no_more(search):
    (task,) = search({Variant(LAYER): ours(Variant(LAYER))}, 400, may_converge=True)
    assert task.converged and 64 < len(task.trials) < 400


@pytest.mark.parametrize("step", ["start", "propose"])
def test_a_task_that_raises_leaves_the_budget_to_the_others(search, step, monkeypatch):
    def fail(*_):
        raise RuntimeError("a rule failed")

    proposers = {variant: ours(variant) for variant in (Variant(CONV), Variant(LAYER))}
    monkeypatch.setattr(proposers[Variant(CONV)], step, fail)
    broken, sound = search(proposers, 20)
    assert (broken.problem, broken.trials, len(sound.trials)) == ("RuntimeError: a rule failed", [], 20)


def test_an_error_comes_through_the_scheduler_as_itself(search, monkeypatch):
    def fail(*_):
        raise UserError("the disk is full", "free some space")

    monkeypatch.setattr(Database, "commit", fail)
    with pytest.raises(UserError, match="the disk is full"):
        search({Variant(CONV): ours(Variant(CONV))}, 4)


def test_a_baseline_search_gets_past_the_warm_up(search):
    model, variant = rules.cost_model(2), Variant(Conv(in_channels=64, out_channels=64, image=(256,), window=1))
    trials = model.num_warmup_samples + 17  # one batch is under way when the model is first trained
    (task,) = search({variant: RulesProposer(variant, "ansor", GPU, model, share=16)}, trials)
    assert (task.problem, len(task.trials)) == ("", trials)
    assert model.data_size >= model.num_warmup_samples
    assert model.booster is not None


def test_batches_after_the_first_keep_the_builders_busy():
    proposer = TemplateProposer(Ranking(Variant(LAYER), GPU, Prior()), Learner(), [], share=12, least=12)
    assert [len(proposer.propose(proposer.batch, [])) for _ in range(2)] == [3, 12]
