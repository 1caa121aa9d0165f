"""TVM alone, with nothing of ours loaded, opens our databases and applies their records."""

import importlib.metadata
import json
import subprocess
import sys
from dataclasses import replace

from tests.manual.pages import block_with
from tvmtc.compat.importing import NO_FILES
from tvmtc.compat.meta_schedule import Schedule, Trace, ms
from tvmtc.kernels.default_rules.rules import replay
from tvmtc.kernels.definition import definition
from tvmtc.record.database import Database
from tvmtc.record.log import History, Log
from tvmtc.workload.cards import CARDS
from tvmtc.workload.conv import CHANNELS_FIRST, Conv

GPU = CARDS["h100"]
STEM = Conv(in_channels=3, out_channels=64, image=(224, 224), window=7, padding=3, layout=CHANNELS_FIRST)
PLAIN = f"""
import inspect, json, os, sys

inspect.modulesbyfile.update(dict.fromkeys({NO_FILES}, ""))  # for speed alone
sys.modules["torch"] = None
os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"  # stop at the CUDA source
{block_with("tvm", "JSONDatabase").replace("te/log/h100", "databases")}
assert "mma_sync" in library.imports[0].inspect_source("cuda")
results = []
for folder in sys.argv[1:]:
    database = ms.database.JSONDatabase(work_dir=folder)
    for record in database.get_all_tuning_records():
        schedule = ms.tir_integration.compile_tir(database, record.workload.mod, record.target)
        with tvm.transform.PassContext(config={{"tirx.merge_static_smem": True}}):
            source = tvm.tirx.build(schedule.mod, record.target).imports[0].inspect_source("cuda")
        results.append([schedule.mod.script(), "mma_sync" in source])
assert "tvmtc" not in sys.modules
print(json.dumps(results))
"""


def record(folder, trials):
    """As a search does."""
    log = Log(folder / "log")
    database = Database(log.folder("h100", "ansor"), GPU)
    for trial in trials:
        schedule = Schedule(module := definition(trial.candidate.variant.inner))
        Trace.apply_json_to_schedule(trial.candidate.schedule, schedule)
        arguments = ms.arg_info.ArgInfo.from_prim_func(module["main"])
        database.commit(module, ms.MeasureCandidate(schedule, arguments), trial.time_us)
        log.append(replace(trial, setting=replace(trial.setting, tvm=importlib.metadata.version("apache-tvm"))))


def test_stored_merged_and_pruned_databases_give_our_own_schedules(run, stored_run, stored_databases, tmp_path):
    trials = [trial for trial in History([stored_run / "log/h100/ansor"]) if not trial.final]
    record(tmp_path / "one", trials[1:3])
    record(tmp_path / "two", trials[::-1])  # with its workloads in the other order
    run("log", "merge", "one", "two", "-o", "both")
    run("log", "prune", "both", "--keep", 1)

    quickest = {trial.candidate.variant.outer: trial for trial in sorted(trials, key=lambda trial: -trial.time_us)}
    expected = [[replay(conv, trial.candidate.schedule).script(), False] for conv, trial in quickest.items()]
    for strategy in ("ansor", "metaschedule"):
        first, _ = (stored_databases / strategy / "database_tuning_record.json").read_text().splitlines()
        expected += 2 * [[replay(STEM, json.loads(first)[1][0]).script(), strategy == "metaschedule"]]

    folders = ["both/log/h100/ansor", stored_databases / "ansor", stored_databases / "metaschedule"]
    done = subprocess.run([sys.executable, "-c", PLAIN, *folders], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert sorted(json.loads(done.stdout)) == sorted(expected)


def test_the_stored_databases_still_serve_a_search(stored_databases):
    for strategy in ("tvmtc", "metaschedule", "ansor"):
        native = Database(stored_databases / strategy, GPU).native
        assert len(native.get_top_k(native.commit_workload(definition(STEM)), 9)) == 2
