"""--accumulate fp16."""

import json
import re

import numpy as np
import pytest

from tests.exporting.models import weights, write_onnx
from tests.graph.builders import node
from tests.runs import trial
from tvmtc.api.libraries import export
from tvmtc.errors import UserError
from tvmtc.exporting import manifest
from tvmtc.exporting.building.accuracy import Accuracy
from tvmtc.exporting.building.source import Source
from tvmtc.graph.load import load
from tvmtc.kernels.candidate import TVMTC
from tvmtc.kernels.definition import definition
from tvmtc.precision.data import open_data
from tvmtc.precision.images import Preprocessing
from tvmtc.precision.widening import HEADROOM
from tvmtc.record.log import History
from tvmtc.record.trial import Trial
from tvmtc.rewrite.cast import cast
from tvmtc.tuning.accumulating import HalfSums, gain_notes, wants_fp16
from tvmtc.tuning.assignment import assign
from tvmtc.tuning.choice import Choice
from tvmtc.tuning.search.prior import Prior
from tvmtc.tuning.search.ranking import Ranking
from tvmtc.workload.cards import CARDS
from tvmtc.workload.conv import Conv
from tvmtc.workload.layer import Layer

RTX = CARDS["rtx3090"]
WIDE = {"batch": 32, "in_channels": 256, "out_channels": 256, "image": (14, 14), "window": 3, "padding": 1}


def examined(folder, w, bias=0.0, x=None):
    path = write_onnx(folder / "m.onnx", [node("Conv", "x,w,b", "y")], {"x": (1, 64, 6, 6)}, w=w, b=np.full(8, bias))
    model, data = load(path), None
    if x is not None:
        np.savez(folder / "data.npz", x=x.astype("f4"))
        data = open_data(folder / "data.npz", Preprocessing())
    return HalfSums.of(model, {layer: cast(layer.workload, "float16") for layer in model.layers}, RTX, data)


def test_a_layer_keeps_fp32_where_its_sums_could_overflow_or_their_error_is_large(tmp_path):
    w, rng = weights(8, 64, 3, 3), np.random.default_rng(0)
    usual = examined(tmp_path, w)
    assert usual.allowed and 2e-4 < max(usual.errors.values()) < 2e-3

    large = examined(tmp_path, w, x=rng.normal(0, 5000, (2, 64, 6, 6)))
    assert not large.allowed and "could overflow" in large.notes[0]

    cancelled = examined(tmp_path, np.full(w.shape, 1 / 64), -900.0, rng.normal(100, 1, (2, 64, 6, 6)))
    assert not cancelled.allowed and "error is over 0.005" in cancelled.notes[0]


def test_an_export_counts_them_in_the_whole_models_error(tmp_path):
    model = load(write_onnx(tmp_path / "m.onnx", [node("Conv", "x,w", "y")], {"x": (1, 64, 6, 6)}, w=(8, 64, 3, 3)))

    def found(tolerance):
        source = Source(model, None, (), Accuracy(tolerance=tolerance, accumulate="fp16"))
        assert [dtype for dtype, _ in source.types(lambda layer: "", RTX).values()] == ["float16"]
        return source.half_sums, source.verdicts[RTX.name]

    sums, verdict = found(None)
    plain, summed = (
        float(re.search(r"error [a-z0-9 ]*? (0\.\d+)", x)[1])
        for x in (verdict.note, verdict.sums.partition("model's")[2])
    )
    assert sums.allowed and plain < summed
    sums, verdict = found((plain + summed) / 2 / HEADROOM)
    assert not (sums.allowed or verdict.sums) and "would pass its tolerance" in sums.notes[0]


def test_only_fp32_and_fp16_are_taken():
    with pytest.raises(UserError, match="use fp32 or fp16"):
        wants_fp16("bf16")


def test_a_default_run_finds_no_such_kernel_in_a_log():
    logged, history = trial(0).to_json(), History()
    history.add(Trial.from_json(logged | {"workload": logged["workload"] | {"half_sums": True}}))
    key = logged["gpu"], TVMTC, Conv.from_json(logged["workload"])
    assert list(history) and not history.of(*key) and not history.similar(*key)


def test_the_default_rules_get_fp16_sums_too():
    scripts = [definition(Conv(**WIDE, half_sums=each)).script() for each in (False, True)]
    assert ["T.float16(0.0)" in script.partition("T.init()")[2][:200] for script in scripts] == [False, True]


@pytest.mark.parametrize(("card", "notes"), [("rtx3090", 1), ("a10", 0)])
def test_a_geforce_card_is_told_what_it_would_gain(card, notes):
    gpu, layer = CARDS[card], Layer(name="wide", workload=Conv(**WIDE))
    assignment = assign(layer, gpu, TVMTC, dtype=None, pad=None, connected=True)
    (kernel, time_us), *_ = Ranking(assignment.variants[0], gpu, Prior()).favourites(1)
    found = list(
        gain_notes([Choice(assignment=assignment, status="predicted", candidate=kernel, time_us=time_us)], gpu)
    )
    assert len(found) == notes and all("an estimate" in note for note in found)


def test_a_run_is_exported_with_its_sums_and_its_spread_reduction(tmp_path, tvmtc, emulated):
    shapes = {"w": (32, 768, 3, 3), "b": (32,)}
    nodes = [node("Conv", "x,w,b", "c", pads=[1] * 4), node("Relu", "c", "y")]
    path = write_onnx(tmp_path / "m.onnx", nodes, {"x": (1, 768, 4, 4)}, **shapes)
    tuned = tvmtc("tune", path, "--target", "rtx3090", "--accumulate", "fp16", "--out", "run", "--json", cwd=tmp_path)
    (layer,) = json.loads(tuned.stdout)["layers"]
    assert list(layer["evidence"]["sass"]) == ["HMMA.16816.F16"] and layer["knobs"]["spread"] > 1
    assert 0 < layer["accumulate_error"] < 5e-3

    where = {"cwd": tmp_path, "env": {**emulated, "TVMTC_EMULATOR_GPU": "rtx3090"}}
    tvmtc("export", "run", **where)
    described = manifest.read(tmp_path / "model.so")
    assert sum("accumulate=fp16" in x.shape for x in described.launches) == 1 and not described.unapplied
    tvmtc("run", "model.so", "--check", path, "--tolerance", 5e-3, **where)

    export(library := tmp_path / "model.so", tmp_path / "same.so", model=path)
    assert (tmp_path / "same.so").read_bytes() == library.read_bytes()
    large = write_onnx(tmp_path / "large.onnx", nodes, {"x": (1, 768, 4, 4)}, w=2000 * weights(*shapes["w"]), b=(32,))
    with pytest.raises(UserError, match="can no longer sum in fp16"):
        export(library, tmp_path / "large.so", model=large)
