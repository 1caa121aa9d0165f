"""All strategies on an emulated RTX 3090, and then other runs into copies of that folder."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.runs import SMALL, contents, logged_rows
from tvmtc.record.folder import RunFolder

STRATEGIES = ("tvmtc", "metaschedule", "ansor")
PLAIN_READER = """
import json, sys
sys.modules["torch"] = None  # which TVM would take seconds to import
from tvm.s_tir import meta_schedule as ms
database = ms.database.JSONDatabase(work_dir=sys.argv[1])
workload = database.get_all_tuning_records()[0].workload
print(json.dumps([[1e6 * float(r.run_secs[0]), str(r.trace)] for r in database.get_top_k(workload, 9)]))
"""


@pytest.fixture(scope="module")
def rtx3090(emulated):
    return {**emulated, "TVMTC_EMULATOR_GPU": "rtx3090"}


@pytest.fixture(scope="module")
def compared(tvmtc, rtx3090, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    arguments = ("--conv", SMALL, "--trials", 2, "--timeout", "5m", "--fresh", "--out", folder, "--json")
    return folder, json.loads(tvmtc("compare", *arguments, cwd=folder, env=rtx3090).stdout)


@pytest.fixture
def folder(compared, tmp_path):
    return shutil.copytree(compared[0], tmp_path / "run")


@pytest.fixture
def again(tvmtc, folder):
    def tune(*arguments, **others):
        done = tvmtc(
            "tune", "--conv", SMALL, "--timeout", "5m", "--out", folder, "--json", *arguments, cwd=folder, **others
        )
        assert json.loads(done.stdout) == json.loads((folder / "report.json").read_text()) | {"folder": str(folder)}
        return json.loads(done.stdout)

    return tune


def test_the_strategies_get_equal_budgets(compared):
    folder, comparison = compared
    results = comparison["layers"][0]["results"]
    ours = results["tvmtc"]["time_us"]
    for name, verdict in {"tvmtc": "yes", "MetaSchedule": "yes", "Ansor-style": "no"}.items():
        assert (results[name]["tensor_cores"], results[name]["measured"]) == (verdict, True)
        assert results[name]["speedup"] == (None if name == "tvmtc" else pytest.approx(results[name]["time_us"] / ours))
    for strategy in STRATEGIES:
        assert sum("final" not in row for row in logged_rows(folder, "rtx3090", strategy)) == 2


def test_the_winner_is_checked_timed_again_and_proven(folder):
    report = RunFolder(folder).read_report()
    (layer,) = report.layers
    final_rows = [row for row in logged_rows(folder, strategy="tvmtc") if "final" in row]
    assert layer.time_us == pytest.approx(min(row["time_us"] for row in final_rows), abs=1e-3)
    assert 0 < layer.error < 2e-3
    assert layer.tflops == pytest.approx(2 * 64 * 64 * 32 / layer.time_us / 1e6)
    assert all([layer.evidence.cuda, layer.evidence.ptx, layer.evidence.sass])
    assert "cuDNN was not timed" in " ".join(report.notes) or "cudnn" in report.versions


@pytest.mark.parametrize(("level", "word"), [("cuda", "mma"), ("ptx", "mma.sync"), ("sass", "HMMA"), ("tir", "mma")])
def test_inspect_marks_each_level(tvmtc, folder, level, word):
    lines = tvmtc("inspect", folder, f"--{level}", cwd=folder).stdout.splitlines()
    assert any(line.startswith(">>") and word in line for line in lines)


@pytest.mark.parametrize(("strategy", "word"), [("tvmtc", "tvmtc.template"), ("ansor", "sample_perfect_tile")])
def test_plain_metaschedule_opens_the_database(folder, strategy, word):
    command = [sys.executable, "-c", PLAIN_READER, folder / "log/rtx3090" / strategy]
    records = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    rows = [row for row in logged_rows(folder, strategy=strategy) if "final" not in row and "time_us" in row]
    assert [time for time, _ in records] == pytest.approx(sorted(row["time_us"] for row in rows), abs=1e-3)
    assert all(word in trace for _, trace in records)


def test_beside_another_card_the_log_gives_estimates(again, emulated):
    report = again("--target", "RTX 3090", "--strategy", "ansor", env=emulated)
    (layer,) = report["layers"]
    assert (report["target"], report["measured"]) == ("rtx3090", False)
    assert (layer["status"], layer["basis"], layer["measured"], layer["tensor_cores"]) == ("reused", "log", False, "no")
    assert {name: (b["logged"], b["speedup"]) for name, b in layer["baselines"].items() if name in STRATEGIES} == {
        "tvmtc": (True, None),
        "metaschedule": (True, None),
    }
    assert "another card, the H100" in report["notes"][-1]


def test_no_record_crosses_to_a_card_of_the_same_architecture(again, folder):
    before = contents(folder / "log")
    (layer,) = again("--target", "a10")["layers"]
    assert (layer["status"], layer["basis"], layer["baselines"]) == ("predicted", "model", {})
    assert contents(folder / "log") == before


def test_a_rerun_goes_on_from_the_log(again, folder, rtx3090):
    report = again("--trials", 1, env=rtx3090)
    searched = [json.dumps(row["schedule"]) for row in logged_rows(folder, strategy="tvmtc") if "final" not in row]
    assert len(set(searched)) == len(searched) == 3
    assert report["layers"][0]["trials"] == {"valid": 1}
    assert "tvmtc went on from 2 earlier trials" in " ".join(report["notes"])
