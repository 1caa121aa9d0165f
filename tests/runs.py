"""For tests that make and read run folders."""

import json
from concurrent.futures import Future
from types import SimpleNamespace
from unittest import mock

from tvmtc.kernels.candidate import Candidate
from tvmtc.kernels.catalogue import plan_of
from tvmtc.record.measurement import VALID, Measurement
from tvmtc.record.trial import Setting, Trial
from tvmtc.rewrite.variant import Variant
from tvmtc.tuning.search.ranking import Ranking
from tvmtc.worker import WorkerError
from tvmtc.workload.conv import Conv

SMALL = "n=1,c=64,h=8,w=8,k=32,r=1,s=1"
CONV = Conv(in_channels=16, out_channels=16, image=(6, 6), window=(1, 1))


def trial(knob=1, time_us=2.0, outcome=VALID, *, final=False, gpu="h100", strategy="tvmtc", conv=CONV):
    candidate = Candidate.of(Variant(conv), strategy, "mma", {"bm": knob})
    measurement = Measurement(outcome, time_us if outcome == VALID else None)
    return Trial(candidate, measurement, Setting(gpu, "13.0", "0.27"), final=final)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def logged_rows(folder, gpu="*", strategy="*"):
    files = sorted(folder.glob(f"log/{gpu}/{strategy}/trials.jsonl"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def edit_report(folder, change):
    report = json.loads((folder / "report.json").read_text())
    change(report)
    (folder / "report.json").write_text(json.dumps(report))


def instant_builders(gpu, refuses=lambda candidate: False):
    """Stands in for the compiler."""

    def build(candidate):
        built = Future()
        if refuses(candidate):
            built.set_exception(WorkerError("no such knob"))
        else:
            built.set_result(SimpleNamespace(spilled_bytes=0, plan=plan_of(candidate, gpu)))
        return built

    def favourites(variant, prior, count, probes):
        (ranked := Future()).set_result(Ranking(variant, gpu, prior).favourites(count))
        return ranked

    return SimpleNamespace(gpu=gpu, jobs=1, build=build, favourites=mock.Mock(wraps=favourites))
