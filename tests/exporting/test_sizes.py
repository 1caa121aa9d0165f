"""A range of shapes in the commands, where nothing is compiled. serving/ runs such a library."""

import numpy as np
import pytest

import tvmtc
from tests.exporting.serving.sized import network
from tvmtc.errors import UserError
from tvmtc.exporting.building.accuracy import Accuracy
from tvmtc.exporting.building.source import Source
from tvmtc.graph.load import load

SHAPE = (range(1, 3), 16, range(8, 17, 4), "5..9")


def test_layers_are_listed_and_explained_at_one_shape(tmp_path):
    path = network(tmp_path / "m.onnx")
    (layer,) = tvmtc.tasks(path, input_shapes=SHAPE).layers
    assert (layer.workload.batch, layer.workload.image) == (1, (12, 8))
    run = tvmtc.explain_files(path, input_shapes=SHAPE, target="h100")
    assert run["layers"][0]["shape"].startswith("1x12x8x16") and "8..16:4" in run["layers"][0]["command"]


@pytest.mark.parametrize(("given", "checked"), [((3, 16, 16, 5), (1, 16, 16, 5)), ((16, 12, 9), (1, 16, 12, 9))])
def test_precision_is_checked_at_the_shape_of_the_data(tmp_path, given, checked):
    np.savez(tmp_path / "data.npz", np.ones(given, "f2"))
    model = load(network(tmp_path / "m.onnx"), input_shapes=["1..2,16,8..16:4,5..9"])
    source = Source(model, None, (), Accuracy.of(tmp_path / "data.npz", None))
    assert [x.shape for x in source.example.graph.inputs] == [checked]


def test_a_range_past_the_kernels_offsets_is_refused(tmp_path):
    with pytest.raises(UserError, match="end the ranges of --input-shape at smaller sizes"):
        tvmtc.export(
            network(tmp_path / "m.onnx"),
            tmp_path / "m.so",
            input_shapes=["1..64,16,8..2048,2048"],
            target="h100",
            jobs=1,
        )
