"""Models in fp8: a file's own Q/DQ against ONNX's reference evaluator, and a float file after calibration."""

import os
from dataclasses import replace

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tests.exporting.models import planned, tiny_resnet, weights
from tests.graph import on_cpu
from tests.graph.passes.test_integers import Net
from tvmtc.errors import UserError
from tvmtc.exporting import manifest
from tvmtc.exporting.building import calibration
from tvmtc.graph.load import load
from tvmtc.graph.plan import plan
from tvmtc.precision.assess import assess
from tvmtc.precision.choosing import Wishes
from tvmtc.rewrite.variant import Variant
from tvmtc.workload.cards import CARDS
from tvmtc.workload.conv import CHANNELS_LAST
from tvmtc.workload.dtypes import FP8

SHAPE = (1, 32, 6, 6)
X = np.random.default_rng(0).standard_normal(SHAPE).astype("f4")


class Fp8Net(Net):
    def pair(self, x, scale=0.01, dtype=FP8, **axis):
        return super().pair(x, scale, np.zeros(np.shape(scale), dtype), **axis)

    def layer(self, x, window, w_type=FP8):
        w = weights(32, 32, window, window, seed=len(self.nodes))
        rounded = self.pair(w, np.abs(w).max((1, 2, 3)) / 448, w_type, axis=0)
        return self.op("Conv", x, rounded, weights(32) / 4, pads=[window // 2] * 4)

    def block(self):
        """A layer that stays in fp8 with its residual, a pooling of fp8, and a layer whose result is real."""
        x = self.pair("x", 0.005)  # which saturates
        y = self.pair(self.op("Relu", self.op("Add", self.layer(x, 3), x)))
        self.layer(self.op("MaxPool", y, kernel_shape=[2, 2], strides=[2, 2]), 1)
        return self


def distance(got, path, x=X):
    """A tie that tips moves a few results by a step, so this is a mean."""
    (want,) = ReferenceEvaluator(str(path)).run(None, {"x": x})
    return np.abs(got - want).mean() / np.abs(want).mean()


def on_the_cpu(path, dtype):
    return next(iter(on_cpu.run(planned(path, dtype), {"x": X}).values()))


def test_a_files_layers_are_read_in_fp8(tmp_path):
    path = Fp8Net().block().write(tmp_path, SHAPE)
    convs = [layer.workload for layer in load(path).layers]
    assert [(x.dtype, x.fused_text) for x in convs] == [(FP8, "bias+residual+relu"), (FP8, "fp32")]
    assert distance(on_the_cpu(path, "own"), path) < 1e-3 and distance(on_the_cpu(path, "float16"), path) < 0.01


def joined(net):
    parts = [net.pair(net.layer(net.pair("x"), 1), scale) for scale in (0.01, 0.3)]
    net.layer(net.pair(net.op("Slice", net.op("Concat", *parts, axis=1), [16], [48], [1]), 0.02), 1)


def rounded_twice(net):
    x = net.pair("x")
    net.pair(net.op("Relu", net.op("Add", net.pair(net.layer(x, 1), 0.03), x)))


def normed(net):
    gamma = np.where(np.arange(32) % 5, weights(32), 0)
    net.op("BatchNormalization", net.layer(net.pair("x", 1.0), 3), gamma, weights(32), weights(32), np.ones(32))


@pytest.mark.parametrize("build", [joined, rounded_twice, normed])
def test_other_graphs_give_the_files_result(tmp_path, build):
    build(net := Fp8Net())
    path = net.write(tmp_path, SHAPE)
    assert distance(on_the_cpu(path, "own"), path) < 1e-3 and distance(on_the_cpu(path, "float16"), path) < 0.01


@pytest.mark.parametrize(("x_type", "w_type"), [("int8", FP8), (FP8, "int8"), ("float8_e5m2", FP8)])
def test_a_layer_of_mixed_types_runs_in_floats(tmp_path, x_type, w_type):
    net = Fp8Net()
    net.pair(net.layer(net.pair("x", 0.02, x_type), 1, w_type), 0.02, x_type)
    path = net.write(tmp_path, SHAPE)
    assert load(path).layers[0].workload.dtype == "float32" and distance(on_the_cpu(path, "float32"), path) < 1e-3


@pytest.mark.parametrize("card", ["h100", "rtx3090", pytest.param("auto", marks=pytest.mark.gpu)])
def test_an_export_is_in_fp8_where_the_card_has_it(tmp_path, tvmtc, request, card):
    path, target = Fp8Net().block().write(tmp_path, SHAPE), ("--target", card)
    env = {**request.getfixturevalue("emulated"), "TVMTC_EMULATOR_GPU": card} if card in CARDS else dict(os.environ)
    said = tvmtc("export", path, *target, "-o", "m.so", "--jobs", 1, cwd=tmp_path, env=env).stdout
    x = np.concatenate([X[:, :, :4], np.full_like(X[:, :, 4:], 1e6)], axis=2)
    np.savez(tmp_path / "x.npz", x=x)
    tvmtc("run", "m.so", "--input", "x.npz", "-o", "y.npz", cwd=tmp_path, env=env)
    assert distance(*np.load(tmp_path / "y.npz").values(), path, x) < 0.01
    in_fp8 = sum(
        " fp8" in launch.shape and launch.kind == "conv" for launch in manifest.read(tmp_path / "m.so").launches
    )
    assert in_fp8 == (0 if "has no fp8" in " ".join(said.split()) else 2)
    assert card not in CARDS or bool(in_fp8) == (card == "h100")


def test_calibrated_scales_give_nearly_the_float_result_and_serve_only_fp8(tmp_path):
    images = np.random.default_rng(0).standard_normal((2, 3, 16, 16)).astype("f4")
    np.savez(tmp_path / "data.npz", image=images)
    model = load(str(tiny_resnet(tmp_path / "model.onnx")))
    tuned = [replace(layer.workload, dtype=FP8, layout=CHANNELS_LAST) for layer in model.layers]

    def calibrate(**wishes):
        return assess(model, tuned, CARDS["h100"], tmp_path, tmp_path / "data.npz", wishes=Wishes(**wishes))

    assert set(calibrate(tolerance=0.02).kept.values()) == {"float16"}
    (done := calibrate(tolerance=1.0)).save(tmp_path)
    assert not done.kept and "In fp8, the outputs' largest error" in " ".join(done.notes)
    found, inputs = calibration.recall(tmp_path, model, model.layers, FP8), {"image": images[:1]}
    steps = plan(model, {x.name: Variant(conv, 4) for x, conv in zip(model.layers, tuned, strict=True)}, found.nodes)
    got = on_cpu.run(steps, inputs)
    for name, y in on_cpu.run(planned(tmp_path / "model.onnx", "float32"), inputs).items():
        assert 1e-3 < np.abs(got[name] - y).max() / np.abs(y).max() < 0.12
    with pytest.raises(UserError, match="tuned in int8, and the run has no scales"):
        calibration.recall(tmp_path, model, model.layers, "int8")
    with pytest.raises(UserError, match=r"differ\nfix: .*--dtype fp8"):
        calibration.recall(tmp_path, other := load(str(tiny_resnet(tmp_path / "other.onnx", 1))), other.layers, FP8)
    with pytest.raises(UserError, match="drop --clipping"):
        calibrate(clipping="mse")
