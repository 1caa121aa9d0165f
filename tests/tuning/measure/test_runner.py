"""The runner outlives each kind of bad kernel. The emulator's faults hit only the kernel that pads channels."""

import contextlib
from dataclasses import replace

import numpy as np
import psutil
import pytest

from tests.processes import has_loaded, until
from tests.runs import CONV
from tvmtc.errors import UserError
from tvmtc.kernels.candidate import Candidate
from tvmtc.kernels.catalogue import plans
from tvmtc.rewrite.variant import Variant
from tvmtc.tuning.builder.pool import Builders
from tvmtc.tuning.measure.runner import Runner
from tvmtc.worker import Worker
from tvmtc.workload.cards import CARDS

GPU = CARDS["h100"]
PATIENT = 300


@contextlib.contextmanager
def within(environment):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="module")
def programs(emulated):
    def program(variant):
        plan = plans(variant.inner, GPU)[0]
        return builders.program(Candidate.of(variant, "tvmtc", plan.template, plan.knobs)).result()

    with within(emulated), Builders(GPU, jobs=1) as builders:
        return [program(Variant(replace(CONV, in_channels=12), pad)) for pad in (0, 16)]


@contextlib.contextmanager
def runner_with(emulated, fault, timeout=PATIENT):
    faults = {"TVMTC_EMULATOR_FAULTS": f"{fault}=1", "TVMTC_EMULATOR_FAULTS_IN": "adapt_kernel"}
    with within(emulated | faults), contextlib.closing(Runner(timeout)) as runner:
        yield runner


@pytest.mark.parametrize(("fault", "detail"), [("abort", "aborting on request"), ("error", "ILLEGAL_ADDRESS")])
def test_a_crash_costs_one_trial(emulated, programs, fault, detail):
    good, bad = programs
    with runner_with(emulated, fault) as runner:
        crashed, after = runner.measure(bad).result(), runner.measure(good).result()
    assert (crashed.outcome, crashed.time_us, after.outcome) == ("crashed", None, "valid")
    assert detail in crashed.detail


def test_a_hang_costs_one_trial(emulated, programs, monkeypatch):
    good, bad = programs
    with runner_with(emulated, "hang", timeout=0.5) as runner:
        hung = runner.measure(bad).result()
        monkeypatch.setattr(runner, "_timeout", PATIENT)
        assert (hung.outcome, hung.time_us, runner.measure(good).result().outcome) == ("timed_out", None, "valid")


def test_a_worker_that_is_killed_mid_kernel_costs_no_trial(emulated, programs, ordinary_workers):
    with runner_with(emulated, "hang") as runner:
        measuring = runner.measure(programs[1])
        (worker,) = until(lambda: [child for child in psutil.Process().children() if has_loaded(child, "kernel.so")])
        with within({"TVMTC_EMULATOR_FAULTS": "hang=0"}):
            worker.kill()
            assert measuring.result().outcome == "valid"


def test_a_card_that_takes_no_work_ends_the_run(emulated, programs):
    with (
        within(emulated | {"LD_PRELOAD": "", "CUDA_VISIBLE_DEVICES": ""}),
        contextlib.closing(Runner(PATIENT)) as runner,
        pytest.raises(UserError, match=r"lost the GPU .*\nfix: check the card"),
    ):
        runner.measure(programs[0]).result()


def test_an_output_that_overflows_fails_the_check(emulated):
    plan = plans(CONV, GPU)[0]
    candidate = Candidate.of(Variant(CONV), "tvmtc", plan.template, plan.knobs)
    arrays = {name: np.full(CONV.tensors[name], 255, "float16") for name in ("x", "w")}
    with within(emulated), contextlib.closing(Worker("tests.harness")) as worker:
        verdict, _, _ = worker.call("run", candidate, GPU, arrays, timeout=PATIENT)
    assert (verdict.outcome, verdict.time_us) == ("wrong_answer", None)
    assert "NaN or Inf" in verdict.detail


def test_a_crash_in_the_final_benchmark_spares_the_others(emulated, programs):
    with runner_with(emulated, "abort") as runner:
        assert [result.outcome for result in runner.benchmark(programs)] == ["valid", "crashed"]
