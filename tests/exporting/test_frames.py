"""Inputs as they arrive, and new weights for a library that has numbers built in."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tests.exporting.models import weights, write_onnx
from tests.graph.builders import node
from tvmtc.api.libraries import export
from tvmtc.errors import UserError
from tvmtc.exporting import manifest, reference
from tvmtc.exporting.building import frames
from tvmtc.graph import reference as in_numpy
from tvmtc.graph.load import load
from tvmtc.graph.plan import plan
from tvmtc.precision.images import Preprocessing

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
PIXELS = np.random.default_rng(0).integers(0, 255, (1, 6, 8, 3), "u1", endpoint=True)


def stem(path, gain=1.0, scale=3.0, pads=(1, 1, 1, 1), name="image", slope=0.1):
    nodes = [node("Conv", f"{name},w", "stem", pads=pads), node("LeakyRelu", "stem", "a", alpha=slope)]
    nodes += [node("Sin", "a", "wave"), node("Mul", "wave,scale", "y")]
    return write_onnx(path, nodes, {name: (1, 3, 6, 8)}, w=gain * weights(8, 3, 3, 3), scale=scale)


def normalized(pixels):
    return ((pixels - MEAN) / STD).transpose(0, 3, 1, 2).astype("f4")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tvmtc, device):
    stem((folder := tmp_path_factory.mktemp("frames")) / "m.onnx")
    numbers = ["--mean", ",".join(map(str, MEAN)), "--std", ",".join(map(str, STD))]
    tvmtc("export", "m.onnx", "--input-format", "uint8,nhwc", *numbers, "--jobs", 1, cwd=folder, env=device)
    return folder


def test_frames_are_normalized_before_the_padding_and_cost_no_launch(folder, tvmtc, device):
    described = manifest.read(folder / "model.so")
    assert [(x.shape, x.dtype) for x in described.inputs] == [([1, 6, 8, 3], "uint8")]
    assert ([x.kind for x in described.launches], described.to_json()["tvmtc_library"]) == (
        ["other", "conv", "other"],
        2,
    )
    np.save(folder / "x.npy", PIXELS)
    words = ["run", "model.so", "--input", "x.npy", "-o", "y.npy", "--check", "m.onnx", "--json"]
    assert json.loads(tvmtc(*words, cwd=folder, env=device).stdout)["outputs"][0]["check"]["error"] < 0.005
    want = reference.run(folder / "m.onnx", {"image": normalized(PIXELS / 255)})["y"]
    np.testing.assert_allclose(np.load(folder / "y.npy"), want, atol=0.02)


@pytest.mark.parametrize(
    ("text", "frame"),
    [
        ("image=uint8", PIXELS.transpose(0, 3, 1, 2)),
        ("FP16:NHWC", (PIXELS / 255).astype("f2")),
        ("nhwc", (PIXELS / 255).astype("f4")),
    ],
)
def test_each_format_means_the_same_picture(tmp_path, text, frame):
    model = load(stem(tmp_path / "m.onnx"))
    declared = frames.declared([text], model, Preprocessing.of(None, MEAN, STD))
    graph, x = frames.taking(model.graph, declared), normalized(PIXELS / 255)
    assert [(each.shape, each.dtype) for each in graph.inputs] == [(frame.shape, frame.dtype)]
    assert len(plan(replace(model, graph=graph)).steps) == len(plan(model).steps)
    np.testing.assert_allclose(frames.for_the_model({"image": frame}, declared)["image"], x, atol=2e-3)
    np.testing.assert_allclose(
        in_numpy.run(graph, {"image": frame}), in_numpy.run(model.graph, {"image": x}), atol=0.01
    )


@pytest.mark.parametrize(
    ("texts", "mean", "message"),
    [
        (["int4"], None, "cannot read"),
        (["uint8,fp16"], None, "cannot read"),
        (["picture=uint8"], None, "no input 'picture'"),
        (["uint8", "nhwc"], None, "twice"),
        (["uint8"], "1,2", "3 channel"),
    ],
)
def test_bad_formats(tmp_path, texts, mean, message):
    with pytest.raises(UserError, match=message):
        frames.declared(texts, load(stem(tmp_path / "m.onnx")), Preprocessing.of(None, mean))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale": 2.0}, "has other numbers built in"),
        ({"slope": 0.2}, "stem (is|has)"),
        ({"pads": (2, 2, 0, 0)}, "stem (is|has)"),
        ({"name": "x"}, "input"),
        ({"gain": 1e6}, "in the library's types, new gives NaN or Inf"),
    ],
)
def test_new_weights_that_need_other_kernels_are_refused(folder, tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        export(folder / "model.so", tmp_path / "new.so", model=stem(tmp_path / "new.onnx", **change))
    assert not (tmp_path / "new.so").exists()


def test_new_weights_keep_the_frames(folder, tmp_path):
    old = manifest.read(folder / "model.so")
    new = export(folder / "model.so", tmp_path / "new.so", model=stem(tmp_path / "new.onnx", gain=0.5))
    assert (new.frames, new.launches, new.inputs) == (old.frames, old.launches, old.inputs)
    assert new.model_digest != old.model_digest
