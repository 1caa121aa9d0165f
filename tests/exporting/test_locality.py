"""What an export does across layers: fusing, ordering, results in place, and running backward."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tests.exporting.models import write_onnx
from tests.graph import on_cpu
from tests.graph.builders import node
from tvmtc.exporting import manifest, reference
from tvmtc.exporting.building import locality
from tvmtc.graph.load import load, load_model
from tvmtc.graph.model import Origin
from tvmtc.graph.plan import plan
from tvmtc.precision.noise import _miniature
from tvmtc.record.log import History
from tvmtc.rewrite.variant import Variant
from tvmtc.workload.cards import CARDS
from tvmtc.workload.conv import CHANNELS_LAST, Conv

POOL = {"kernel_shape": [3, 3], "strides": [2, 2]}
RELU, PAD = node("Relu", "stem", "a"), node("Pad", "a,ring", "padded")


def wider(model):
    return [layer for layer in model.wider if layer.kind != "block"]


def with_neighbours(model):
    convs = {name: layer.workload for layer in (*model.layers, *wider(model)) for name in layer.nodes}
    return plan(model, {name: Variant(replace(x, dtype="float16", layout=CHANNELS_LAST)) for name, x in convs.items()})


def stem_with(folder, *nodes, outputs=None):
    nodes = [node("Conv", "x,w", "stem", pads=[1] * 4), *nodes]
    ring = np.array([0, 0, 1, 1] * 2)
    return write_onnx(folder / "m.onnx", nodes, {"x": (1, 3, 14, 18)}, outputs, w=(8, 3, 3, 3), ring=ring)


@pytest.mark.parametrize(
    ("nodes", "axis"),
    [
        ([RELU, node("MaxPool", "a", "y", pads=[1] * 4, **POOL)], (3, 2, 1, 0)),
        ([RELU, PAD, node("MaxPool", "padded", "y", **POOL)], (3, 2, 1, 0)),
        ([node("MaxPool", "stem", "y", ceil_mode=1, **POOL)], (3, 2, 0, 1)),
        ([node("MaxPool", "stem", "y", auto_pad="SAME_UPPER", kernel_shape=[2, 2])], (2, 1, 0, 1)),
    ],
)
def test_a_layer_with_its_pooling_gives_the_files_result(tmp_path, nodes, axis):
    model = load_model(Origin(path := stem_with(tmp_path, *nodes)))
    (pooled,) = model.wider
    assert pooled.workload.pool == (axis, axis) and not model.layers[0].workload.pool
    fused = with_neighbours(model)
    assert not any("MaxPool" in step.name for step in fused.steps)
    inputs = {"x": np.random.default_rng(0).standard_normal((1, 3, 14, 18), "f4")}
    np.testing.assert_allclose(on_cpu.run(fused, inputs)["y"], reference.run(path, inputs)["y"], atol=5e-3)


@pytest.mark.parametrize(
    ("nodes", "outputs"),
    [
        ([node("Identity", "stem", "a"), PAD, node("MaxPool", "padded", "y", **POOL)], None),  # zeros may win
        ([RELU, node("MaxPool", "a", "y", **POOL)], ["a", "y"]),
        ([RELU, node("AveragePool", "a", "y", **POOL)], None),
        ([RELU, node("MaxPool", "a", "y", dilations=[2, 2], **POOL)], None),
        ([RELU, node("MaxPool", "a", "y", kernel_shape=[2, 2], strides=[3, 3])], None),
    ],
)
def test_other_pooling_is_left_alone(tmp_path, nodes, outputs):
    assert load(stem_with(tmp_path, *nodes, outputs=outputs)).wider == ()


def bottleneck(folder, *side, outputs=None):
    nodes = [node("Conv", "x,w1", "a", strides=[2, 2]), node("Conv", "a,w2,b2", "b"), node("Conv", "b,w3", "c"), *side]
    nodes += [node("Add", "c,shortcut", "sum"), node("Relu", "sum", "y")]
    sizes = {"w1": (16, 8, 1, 1), "w2": (16, 16, 1, 1), "b2": (16,), "w3": (24, 16, 1, 1), "w4": (24, 8, 1, 1)}
    sizes |= {"w5": (24, 8, 3, 3), "b4": (24,), "scale": (24, 1, 1)}
    return write_onnx(folder / "m.onnx", nodes, {"x": (2, 8, 9, 6)}, outputs, **sizes)


SIDE = node("Conv", "x,w4,b4", "side", strides=[2, 2])


def test_a_layer_with_its_shortcut_gives_the_files_result(tmp_path):
    model = load_model(Origin(path := bottleneck(tmp_path, SIDE, node("Mul", "side,scale", "shortcut"))))
    assert [str(x.workload) for x in wider(model)] == ["2x5x3x24->24 1x1 fp32 shortcut8/2+bias+relu channels-first"]
    fused = with_neighbours(model)
    assert [step.name for step in fused.steps if isinstance(step.kernel, Variant)] == ["a", "b", "c"]
    inputs = {"x": np.random.default_rng(0).standard_normal((2, 8, 9, 6), "f4")}
    np.testing.assert_allclose(on_cpu.run(fused, inputs)["y"], reference.run(path, inputs)["y"], atol=5e-3)


@pytest.mark.parametrize(
    ("side", "outputs"),
    [
        ([SIDE, node("Relu", "side", "shortcut")], None),
        ([SIDE, node("Identity", "side", "shortcut")], ["y", "shortcut"]),
        ([node("Conv", "x,w5", "shortcut", strides=[2, 2], pads=[1] * 4)], None),
    ],
)
def test_other_shortcuts_are_left_alone(tmp_path, side, outputs):
    assert not wider(load(bottleneck(tmp_path, *side, outputs=outputs)))


@pytest.mark.parametrize(
    "fields",
    [{"in_channels": 3, "pool": [(4, 4), (4, 4)]}, {"in_channels": 96, "shortcut": (32, (16, 15), (2, 2))}],
    ids=["pooling", "shortcut"],
)
def test_a_cast_is_assessed_on_a_layer_with_a_neighbour(fields):
    conv = Conv(out_channels=16, image=(8, 8), window=1, dtype="float32", **fields)
    assert Conv.from_json(json.loads(json.dumps(conv.to_json()))) == conv
    assert not _miniature(conv, keep_weights=False).neighbour


def blocks(folder, outputs=("y",)):
    """A pooled stem, a block whose shortcut comes first in the file, and two that pass it on."""
    nodes = [node("Conv", "x,w0", "stem", pads=[1] * 4), RELU, node("MaxPool", "a", "b", pads=[1] * 4, **POOL)]
    nodes += [node("Conv", "b,w", "shortcut"), node("Conv", "b,w", "first"), node("Conv", "first,w", "second")]
    nodes += [node("Add", "second,shortcut", "c"), node("Conv", "c,w", "third"), node("Conv", "third,w", "fourth")]
    nodes += [node("Add", "fourth,c", "d"), node("Conv", "d,w", "fifth"), node("Add", "fifth,d", "y")]
    return write_onnx(folder / "m.onnx", nodes, {"x": (1, 3, 14, 18)}, outputs, w0=(16, 3, 3, 3), w=(16, 16, 1, 1))


def names(steps):
    return {step.name for step in steps}


def test_a_shortcut_runs_just_before_its_reader(tmp_path):
    before = plan(load_model(Origin(blocks(tmp_path))))
    order = [[step.name for step in each.steps[3:6]] for each in (before, locality.with_late_shortcuts(before))]
    assert order == [["shortcut", "first", "second"], ["first", "shortcut", "second"]]


@pytest.mark.parametrize(("outputs", "expected"), [(["y"], {"second", "fourth"}), (["y", "c"], {"second"})])
def test_only_a_residual_that_nothing_else_needs_is_overwritten(tmp_path, outputs, expected):
    steps = plan(load_model(Origin(blocks(tmp_path, outputs))))
    assert names(locality.overwriting(steps, steps.steps)) == expected
    assert not locality.overwriting(steps, ())


def test_large_layers_alternate(tmp_path):
    steps, gpu = plan(load_model(Origin(blocks(tmp_path)))).steps, CARDS["h100"]
    assert not locality.running_backward(steps, steps, gpu)
    backward = locality.running_backward(steps, steps[3:-1], replace(gpu, l2_bytes=1024))
    assert names(backward) == {"shortcut", "second", "fourth"}


def test_a_tuned_run_exports_its_pooled_kernel_and_is_right(tmp_path, tvmtc, device):
    path = blocks(tmp_path, ("y", "first", "third"))  # so that no 1x1 pair competes with the shortcut
    tuned = json.loads(tvmtc("tune", path, "--trials", 10, "--out", "run", "--json", cwd=tmp_path, env=device).stdout)
    assert [layer["name"] for layer in tuned["layers"]] == ["stem", "shortcut", "second"]
    assert [x["name"] for x in tuned["other_kernels"] if x["kind"] == "conv"] == ["stem", "second"]
    twins = {x.candidate.variant.outer for x in History([tmp_path / "run/log"]) if x.candidate.variant.dependent}
    assert sum(op.kind != "formula" for op in twins) == 5
    tvmtc("export", "run", cwd=tmp_path, env=device)
    described = manifest.read(tmp_path / "model.so")
    assert [(x.name, x.source) for x in described.launches if "pool" in x.shape] == [("stem", "tuned")]
    assert [x.name for x in described.launches if "shortcut" in x.name + x.shape] == ["second"]
    assert described.notes[1].startswith("One kernel each replaces the layers' own for stem with its pooling")
    assert not described.unapplied
    tvmtc("run", "model.so", "--check", path, "--tolerance", 5e-3, "--bench", "--runs", 2, cwd=tmp_path, env=device)
