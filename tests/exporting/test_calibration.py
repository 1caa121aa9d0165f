"""A float model that was tuned in another type is exported in that type."""

from dataclasses import replace

import numpy as np
import pytest

from tests.exporting.models import planned, tiny_resnet
from tests.graph import on_cpu
from tvmtc.errors import UserError
from tvmtc.exporting.building import calibration
from tvmtc.exporting.building.accuracy import Accuracy
from tvmtc.exporting.building.choose import Chooser
from tvmtc.exporting.building.source import Source
from tvmtc.graph.load import load, load_model
from tvmtc.graph.model import Origin
from tvmtc.graph.plan import plan
from tvmtc.precision.assess import assess
from tvmtc.record.folder import RunFolder
from tvmtc.rewrite.variant import Variant
from tvmtc.tuning.builder.pool import Builders
from tvmtc.workload.cards import CARDS
from tvmtc.workload.conv import CHANNELS_LAST
from tvmtc.workload.layer import Layer

IMAGES = np.random.default_rng(0).standard_normal((4, 3, 16, 16)).astype("f4")


def in_int8(conv):
    return replace(conv, dtype="int8", layout=CHANNELS_LAST)


@pytest.fixture
def folder(tmp_path):
    np.savez(tmp_path / "data.npz", image=IMAGES)
    network = load(str(tiny_resnet(tmp_path / "model.onnx")))
    tuned = [in_int8(layer.workload) for layer in network.layers]
    assess(network, tuned, CARDS["h100"], tmp_path, tmp_path / "data.npz").save(tmp_path)
    return tmp_path


def recalled(folder, batch=None):
    model = load_model(Origin(folder / "model.onnx", batch))
    return model, calibration.recall(folder, model, model.layers)


@pytest.mark.parametrize("batch", [None, 2])
def test_the_stored_scales_give_nearly_the_float_result(folder, batch):
    model, found = recalled(folder, batch)
    steps = plan(model, {x.name: Variant(in_int8(x.workload), 4) for x in model.layers}, found.nodes)
    inputs = {"image": IMAGES[: batch or 1]}
    got, want = on_cpu.run(steps, inputs), on_cpu.run(planned(folder / "model.onnx", "float32", batch=batch), inputs)
    assert steps.quantized and found.notes == [
        "Kernels in int8, with the scales in int8_scales.npz, serve 3 float layers."
    ]
    assert sum(x.step.name.startswith("MaxPool") for x in steps.buffers if x.step) == 1
    for name, y in want.items():
        assert 1e-4 < np.abs(got[name] - y).max() / np.abs(y).max() < 0.05


@pytest.mark.parametrize(
    "spoil", [lambda x: (x / "int8_scales.npz").unlink(), lambda x: tiny_resnet(x / "model.onnx", 1)]
)
def test_an_export_in_int8_needs_scales_of_these_weights(folder, spoil):
    def types():
        return Source(load(folder / "model.onnx"), folder, (), Accuracy()).types(lambda layer: "int8", CARDS["h100"])

    assert [dtype for dtype, _ in types().values()] == ["int8"] * 3
    spoil(folder)
    with pytest.raises(UserError, match=r"no scales for these weights.*\nfix: .*--calibrate"):
        types()


@pytest.mark.parametrize(("card", "dtype"), [("h100", "bfloat16"), ("a100", "bfloat16"), ("t4", "float32")])
def test_a_type_outlives_the_batch_the_pass_and_the_card(stored_run, card, dtype):
    report = RunFolder(stored_run).read_report()
    row = next(row for row in report.layers if row.kernel)
    trained = replace(row, name="a.fwd", workload=row.workload | {"dtype": "bfloat16", "training": True})
    RunFolder(stored_run).write_report(replace(report, layers=[trained]))
    with Builders(CARDS[card], 1) as builders:
        chooser = Chooser(builders, stored_run)
    assert chooser.tuned_type(Layer(name="a", workload=replace(row.op, batch=7))) == dtype
    assert chooser.unapplied == {"an export is for inference, and takes no training pass": [f"a.fwd ({trained.op})"]}
