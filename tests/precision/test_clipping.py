"""Ranges that clip, chosen by the model's outputs, and the layers that stay in floats."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tests.exporting.models import tiny_resnet, write_onnx
from tests.graph import on_cpu
from tests.graph.builders import node
from tests.precision.assessing import CONV, X, assessed, normal
from tvmtc.errors import UserError
from tvmtc.exporting import reference
from tvmtc.exporting.building.accuracy import Accuracy
from tvmtc.exporting.building.source import Source
from tvmtc.graph.load import load
from tvmtc.graph.plan import plan
from tvmtc.precision.agreement import error_of
from tvmtc.precision.choosing import Wishes
from tvmtc.precision.clipping import METHODS, Histogram
from tvmtc.rewrite.variant import Variant
from tvmtc.workload.cards import CARDS
from tvmtc.workload.conv import CHANNELS_LAST


def clipped(values, method):
    histogram = Histogram()
    for part in np.array_split(values, 3):
        histogram.add(part)
    return histogram.clipped((min(0, values.min()), max(0, values.max())), method)


def squared_error(values, low, high):
    step = (high - low) / 255
    return np.mean((np.clip(np.rint(values / step) * step, low, high) - values) ** 2)


LAPLACE = np.random.default_rng(0).laplace(size=1_000_000).astype("f4")


def test_the_percentile_is_numpys():
    assert clipped(LAPLACE, "percentile") == pytest.approx(np.percentile(LAPLACE, [0.01, 99.99]), rel=0.01)
    assert clipped(np.maximum(LAPLACE, 0), "percentile") == pytest.approx((0, np.log(1e4)), rel=0.03)


def test_no_range_has_a_much_lower_squared_error():
    best = min(squared_error(LAPLACE, -end, end) for end in np.linspace(6, 14, 17))
    assert squared_error(LAPLACE, *clipped(LAPLACE, "mse")) < 1.03 * best


def test_entropy_drops_an_outlier_and_keeps_an_even_spread():
    low, high = clipped(np.append(np.abs(LAPLACE), 60), "entropy")
    assert low == 0 and 7 < high < 20
    assert clipped(np.random.default_rng(0).uniform(-1, 3, 200_000), "entropy") == pytest.approx((-1, 3), abs=0.02)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("values", [[0.0, 0.0], [5.0, 5.0], [-2.0, 0.0], [1e-42, 0.0], [-3e38, 3e38]])
def test_few_distinct_values_keep_their_range(method, values):
    values = np.array(values * 50, "f4")
    assert clipped(values, method) == pytest.approx((min(0, values.min()), max(0, values.max())), rel=0.04, abs=1e-41)


def exported(folder, path, fused=False):
    """The plan that an export makes of a run that tuned every layer in int8, and each node's type."""
    source = Source(load(path), folder, (), Accuracy(tolerance=np.inf))
    types = source.types(lambda layer: "int8", CARDS["h100"]).items()
    convs = {
        name: replace(x.workload, dtype=dtype, layout=CHANNELS_LAST) for x, (dtype, _) in types for name in x.nodes
    }
    for (name, *_), wider in source.model.fusions.items() if fused else ():
        if wider.workload.neighbour in ("pooling", "shortcut"):
            convs[name] = replace(wider.workload, dtype="int8", layout=CHANNELS_LAST)
    steps = plan(source.model, {name: Variant(x) for name, x in convs.items()}, source._calibration.nodes)
    return steps, {name: x.dtype for name, x in convs.items()}


def worst_error(steps, path, samples):
    runs = ({steps.inputs[0].name: x[None]} for x in samples)
    pairs = ((on_cpu.run(steps, x), reference.run(path, x)) for x in runs)
    return max(error_of(got[name], want[name], False) for got, want in pairs for name in got)


def test_the_outputs_pick_a_method_that_clips_a_harmless_outlier(tmp_path):
    nodes = [node("Conv", "x,w", "a"), node("Tanh", "a", "b"), node("Conv", "b,v", "y")]
    path = write_onnx(tmp_path / "m.onnx", nodes, {"x": (1, 8, 64, 64)}, w=(8, 8, 1, 1), v=(8, 8, 1, 1))
    x = normal(8, 8, 64, 64)
    x[0, 0, 0, 0] = 100
    result = assessed(tmp_path, path, "int8", {"x": x}, wishes=Wishes(tolerance=np.inf))
    assert result.calibrated["a"].arrays["x_scale"] * 255 < 20
    assert "Clipping: minmax" not in (note := result.notes[1]) and all(method in note for method in METHODS)


def uneven(folder):
    """Two equal layers, of which the first has one channel a hundred times the others, which the second undoes."""
    gains = np.array([100.0, *[1] * 15])
    nodes = [node("Conv", "x,u", "first"), node("Conv", "first,v", "second"), node("Conv", "second,w", "third")]
    nodes.append(node("Conv", "third,t", "last"))
    u, v, w, t = (normal(16, 16, 1, 1, seed=at) / 4 for at in range(4))
    constants = {"u": u, "v": (v.T * gains).T, "w": w / gains[:, None, None], "t": t}
    return write_onnx(folder / "m.onnx", nodes, {"x": (1, 16, 8, 8)}, **constants)


def test_the_layers_that_suffer_stay_in_fp16(tmp_path):
    path, x = uneven(tmp_path), normal(4, 16, 8, 8)
    assessed(tmp_path, path, "int8", {"x": x}, wishes=Wishes(tolerance=np.inf)).save(tmp_path)
    assert worst_error(exported(tmp_path, path)[0], path, x) > 0.2
    (result := assessed(tmp_path, path, "int8", {"x": x})).save(tmp_path)
    steps, types = exported(tmp_path, path)
    assert types == {"first": "int8", "second": "float16", "third": "float16", "last": "int8"}
    assert (
        set(result.casts) == {"first", "second"} and result.casts["second"].error < 0.01 < result.casts["first"].error
    )
    said = float(result.notes[1].partition(", and ")[2].split()[0])
    assert worst_error(steps, path, x) == pytest.approx(said, rel=0.3) and said < 0.1


def test_tune_and_export_agree_on_those_layers(tvmtc, emulated, tmp_path):
    np.savez(tmp_path / "x.npz", x=normal(1, 16, 8, 8))
    options = ["--dtype", "int8", "--calibrate", "x.npz", "--target", "a100", "--out", "run", "--json"]
    report = json.loads(tvmtc("tune", uneven(tmp_path), *options, cwd=tmp_path).stdout)
    assert [(x["workload"].get("dtype", "float16"), x["count"]) for x in report["layers"]] == [
        ("int8", 2),
        ("float16", 2),
    ]
    manifest = json.loads(tvmtc("export", "run", "--json", cwd=tmp_path).stdout)
    types = [x["shape"].split()[2] for x in manifest["launches"] if x["kind"] == "conv"]
    assert types[0] == types[-1] == "int8" and types.count("int8") == 2  # the two between may run as one block


@pytest.mark.parametrize("method", METHODS)
def test_nothing_is_rounded_anew_across_a_pooling(tmp_path, method):
    path, x = tiny_resnet(tmp_path / "m.onnx"), normal(16, 3, 16, 16)
    (result := assessed(tmp_path, path, "int8", {"x": x}, wishes=Wishes(clipping=method, tolerance=np.inf))).save(
        tmp_path
    )
    stem, block = result.calibrated["stem"].arrays, result.calibrated["block"].arrays
    assert stem["y_scale"] == block["x_scale"] == block["residual_scale"]
    assert [step.name for step in exported(tmp_path, path, fused=True)[0].steps][1:3] == ["stem", "block"]


@pytest.mark.parametrize("bias", [",bias", ""])
def test_a_calibrated_shortcut_joins_its_layer(tmp_path, bias):
    nodes = [node("Conv", "x,u", "a", strides=[2, 2]), node("Relu", "a", "b"), node("Conv", f"b,v{bias}", "main")]
    nodes += [node("Conv", f"x,w{bias}", "side", strides=[2, 2]), node("Add", "main,side", "y")]
    sizes = {"u": (32, 16, 1, 1), "v": (16, 32, 1, 1), "w": (16, 16, 1, 1), "bias": (16,)}
    path, x = write_onnx(tmp_path / "m.onnx", nodes, {"x": (1, 16, 8, 8)}, **sizes), normal(2, 16, 8, 8)
    assessed(tmp_path, path, "int8", {"x": x}).save(tmp_path)
    apart, joined = (exported(tmp_path, path, fused)[0] for fused in (False, True))
    assert len(joined.steps) == len(apart.steps) - 1
    assert worst_error(joined, path, x) < 1.5 * worst_error(apart, path, x) < 0.03


def test_blazeface_meets_the_tolerance(tmp_path, shared):
    path, x = shared / "models/face_detection_fp16.tflite", np.tanh(normal(1, 16, 16, 3)).repeat(8, 1).repeat(8, 2)
    assessed(tmp_path, path, "int8", {"x": x}).save(tmp_path)
    steps, types = exported(tmp_path, path)
    assert worst_error(steps, path, x) < 0.15 and "int8" in types.values()  # a few roundings fall the other way


@pytest.mark.parametrize(
    ("dtype", "wishes", "message"),
    [
        ("float16", {"clipping": "mse"}, "are for calibrating int8"),
        ("int8", {"clipping": "kl"}, "unknown clipping"),
        ("int8", {"tolerance": np.nan}, "the tolerance is nan"),
        ("int8", {"tolerance": 0.1}, "cannot be run to any"),
    ],
)
def test_wishes_that_cannot_be_met_are_refused(tmp_path, dtype, wishes, message):
    with pytest.raises(UserError, match=message):
        assessed(tmp_path, conv=CONV, dtype=dtype, data={"x": normal(*X)}, wishes=Wishes(**wishes))


def test_a_hybrid_tflite_model_runs_in_int8_once_it_is_calibrated(tmp_path, shared):
    path, x = shared / "models/kws_dscnn_hybrid.tflite", normal(2, 49, 10, 1)
    assessed(tmp_path, path, "int8", {"x": x}, wishes=Wishes(tolerance=np.inf)).save(tmp_path)
    steps, types = exported(tmp_path, path)
    assert set(types.values()) == {"int8"} and worst_error(steps, path, x) < 0.1
