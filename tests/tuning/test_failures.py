"""Runs in which candidates or layers go wrong, or the budget is short."""

import json

import pytest

from tests.runs import SMALL, logged_rows

MIXED = """
from tvmtc.compat.core import te, tvm
from tvmtc.workload.conv import Conv

def layers():
    print("this is not JSON")
    a = te.placeholder((64,), name="a")
    call = te.extern((64,), [a], lambda i, o: tvm.tirx.call_packed("sort", i[0], o[0]), dtype="float32")
    return {
        "opaque": [a, call],
        "=[bold]../a\\nb": Conv(in_channels=3, out_channels=8, image=(6, 6), window=3),
        "huge": Conv(batch=8192, in_channels=64, out_channels=64, image=(224, 224), window=3),
        "double": [a, te.compute((64,), lambda i: 2 * a[i])],
    }
"""
MANY = """
from tvmtc.workload.conv import Conv

def layers():
    return [Conv(in_channels=16, out_channels=8, image=(size,), window=1) for size in range(2, 22)]
"""


@pytest.fixture(scope="module")
def mixed(tvmtc, emulated, tmp_path_factory):
    """The kernels that pad channels give wrong answers. Six trials reach every variant."""
    folder = tmp_path_factory.mktemp("mixed")
    (folder / "mixed.py").write_text(MIXED)
    env = {**emulated, "TVMTC_EMULATOR_FAULTS": "wrong=1", "TVMTC_EMULATOR_FAULTS_IN": "adapt_kernel"}
    arguments = ("mixed.py", "--trials", 6, "--timeout", "5m", "--fresh", "--out", "run", "--json")
    return folder / "run", json.loads(tvmtc("tune", *arguments, cwd=folder, env=env).stdout)


def test_the_promised_keys(mixed):
    report = mixed[1]
    assert report["target"] == "h100"
    assert [
        (x["kind"], x["count"], x["strategy"], x["time_us"] is None, x["measured"], x["tensor_cores"])
        for x in report["layers"]
    ] == [
        ("custom", 1, "metaschedule", True, False, "unknown"),
        ("conv", 1, "tvmtc", False, True, "yes"),
        ("conv", 1, "tvmtc", True, False, "unknown"),
        ("custom", 1, "metaschedule", False, True, "no"),
    ]


def test_wrong_candidates_are_dropped_and_counted(mixed):
    folder, report = mixed
    layer, rows = report["layers"][1], logged_rows(folder, strategy="tvmtc")
    padded = [row for row in rows if "pad" in row]
    assert {row["pad"] for row in padded} == {4, 8, 16}
    assert {(row["outcome"], "time_us" in row) for row in padded} == {("wrong_answer", False)}
    assert layer["trials"]["wrong_answer"] == len(padded)
    assert list(layer["padding"]) == ["none"]
    assert layer["error"] < 2e-3
    records = (folder / "log/h100/tvmtc/database_tuning_record.json").read_text().splitlines()
    assert len(records) == layer["trials"]["valid"]


def test_layers_that_cannot_be_tuned_are_listed_with_the_reason(mixed):
    opaque, _, huge, _ = mixed[1]["layers"]
    assert (opaque["status"], huge["status"]) == ("failed", "skipped")
    assert "cannot schedule this workload" in opaque["reason"]
    assert "97.1 GiB of memory, and the H100 has" in huge["reason"]


def test_an_odd_name_stays_text(mixed):
    folder, report = mixed
    assert report["layers"][1]["name"] == "=[bold]../a_b"
    assert "\n'=[bold]../a_b,conv," in (folder / "report.csv").read_text()
    assert (folder / "kernels/h100/tvmtc/02-bold_.._a_b.cu").is_file()


def test_every_trial_times_out_and_gets_another_try(tvmtc, emulated, tmp_path):
    env = {**emulated, "TVMTC_EMULATOR_GPU": "rtx3090"}
    tune = ("tune", "--conv", SMALL, "--trials", 1, "--out", tmp_path)
    done = tvmtc(*tune, "--timeout", "0.01s", cwd=tmp_path, env={**env, "TVMTC_EMULATOR_FAULTS": "hang=1"}, status=1)
    late = len(logged_rows(tmp_path))  # a guess follows a trial that timed out before it was built
    assert f"0 valid, {late} timed out" in done.stderr
    assert done.stderr.endswith("fix: raise --timeout\n")
    assert " us" not in done.stdout
    assert json.loads((tmp_path / "report.json").read_text())["layers"][0]["time_us"] is None

    tvmtc(*tune, "--timeout", "5m", cwd=tmp_path, env=env)
    first, second, _ = logged_rows(tmp_path)[0], *logged_rows(tmp_path)[late:]
    assert (first["outcome"], second["outcome"]) == ("timed_out", "valid")
    assert first["schedule"] == second["schedule"]


def test_a_layer_whose_only_trial_is_wrong_gets_another_kernel(tvmtc, emulated, tmp_path):
    env = {**emulated, "TVMTC_EMULATOR_GPU": "rtx3090", "TVMTC_EMULATOR_FAULTS": "wrong=1"}
    tune = ("tune", "--conv", SMALL, "--timeout", "5m", "--out", tmp_path, "--target", "rtx3090", "--json")
    assert "0 valid, 2 wrong answer" in tvmtc(*tune, "--trials", 1, cwd=tmp_path, env=env, status=1).stderr
    searched, predicted = (row["schedule"] for row in logged_rows(tmp_path))
    assert searched != predicted

    (layer,) = json.loads(tvmtc(*tune, cwd=tmp_path).stdout)["layers"]
    assert layer["status"] == "predicted"
    assert layer["knobs"] not in (searched, predicted)


def test_twenty_layers_and_ten_trials(tvmtc, emulated, tmp_path):
    (tmp_path / "many.py").write_text(MANY)
    arguments = ("many.py", "--trials", 10, "--timeout", "5m", "--fresh", "--out", "run", "--json")
    done = tvmtc("tune", *arguments, cwd=tmp_path, env={**emulated, "TVMTC_EMULATOR_GPU": "rtx3090"})
    layers = json.loads(done.stdout)["layers"]
    assert [layer["status"] for layer in layers] == ["predicted"] * 10 + ["tuned"] * 10  # the heaviest come first
    assert sum(sum(layer["trials"].values()) for layer in layers) == 10
    assert all(layer["measured"] and (tmp_path / "run" / f"{layer['kernel']}.cu").is_file() for layer in layers)
