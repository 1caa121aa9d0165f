"""--inputs and --outputs, and the refusals that advise them."""

import json
import re
import shlex

import numpy as np
import onnx
import pytest

import tvmtc as api
from tests.exporting.models import noise_for, tiny_resnet, write_onnx
from tests.graph import on_cpu
from tests.graph.builders import dynamic_tflite, node, save
from tvmtc.errors import UserError
from tvmtc.exporting import reference
from tvmtc.exporting.building.origin import model_of
from tvmtc.graph.advice import plan_or_advise
from tvmtc.graph.cut import Cut
from tvmtc.graph.load import load, load_model
from tvmtc.graph.model import Origin
from tvmtc.graph.plan import plan
from tvmtc.graph.readers.tflite.writer import Writer
from tvmtc.record import origin

X = {"x": (1, 8, 4, 4)}


def foreign(op, inputs, output):
    return node(op, inputs, output, domain="com.microsoft")


def part(path, inputs=(), outputs=(), shapes=(), batch=None):
    """Its ports, once its results agree with those of the file's own runtime."""
    model = load_model(Origin(path, batch, shapes, Cut(inputs, outputs)))
    arrays, off = noise_for(steps := plan(model)), reference.cut_off(model.graph)
    found = reference.check(on_cpu.run(steps, arrays), path, arrays, copies=batch or 1, quantized=False, cut_off=off)
    assert all(each.error < 5e-3 for each in found)
    return [{port.name: port.shape for port in ports} for ports in (steps.inputs, steps.outputs)]


def test_parts_of_an_onnx_model(tmp_path):
    path, small = tiny_resnet(tmp_path / "m.onnx"), (1, 16, 8, 8)
    assert part(path, outputs=("stem, b",)) == [{"image": (1, 3, 16, 16)}, {"stem": (1, 16, 16, 16), "b": small}]
    assert part(path, ("b",)) == [{"b": small}, {"scores": (1, 10), "features": small}]
    assert part(path, ("b",), ("sum",), ("b=1x16x5x3",), 2) == [{"b": (2, 16, 5, 3)}, {"sum": (2, 16, 5, 3)}]
    assert list(part(path, ("block",), ("sum",))[0]) == ["block", "image"]  # the shortcut still needs the image


def test_a_part_with_external_data(tmp_path):
    path = tiny_resnet(tmp_path / "m.onnx")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    assert list(part(path, ("b",), ("sum",))[1]) == ["sum"]


def test_a_part_that_needs_only_the_shape_of_what_is_cut_off(tmp_path):
    nodes = [node("Relu", "x", "a"), node("Conv", "a,w", "c"), node("Shape", "x", "s"), node("Reshape", "c,s", "y")]
    assert part(write_onnx(tmp_path / "m.onnx", nodes, X, w=(8, 8, 1, 1)), ("a",), batch=2)[0] == {"a": (2, 8, 4, 4)}


def test_parts_of_a_tflite_model(tmp_path):
    path, shapes = save(tmp_path, dynamic_tflite(bias=True), "m.tflite"), ("image=1x16x16x3",)
    assert part(path, ("pool",), shapes=shapes) == [{"pool": (1, 4, 4, 8)}, {"head": (1, 4, 5)}]
    assert part(path, outputs=("first",), shapes=shapes)[1] == {"first": (1, 8, 8, 8)}


def test_layers_keep_their_names_and_a_note_counts_the_rest(tmp_path):
    nodes = [node("Conv", "x,w", "/net/neck/a/Conv"), node("Conv", "/net/neck/a/Conv,v", "/net/head/Conv")]
    path = write_onnx(tmp_path / "m.onnx", nodes, X, w=(8, 8, 3, 3), v=(8, 8, 1, 1))
    cut = api.tasks(path, outputs="/net/neck/a/Conv")
    assert (cut.layers, cut.notes) == (api.tasks(path).layers[:1], ("The cut leaves out 1 layer.",))


def test_a_run_stores_its_cut(tmp_path, monkeypatch):
    monkeypatch.setattr("tvmtc.record.folder.RunFolder.read_winners", lambda self: [])
    model = load(tiny_resnet(tmp_path / "m.onnx"), inputs=["b"], outputs=["sum"])
    (tmp_path / "origin.json").write_text(origin.files(model, tmp_path)["origin.json"])
    assert model_of(tmp_path, None, None, ()).origin.cut == Cut(("b",), ("sum",))
    assert model_of(tmp_path, None, None, (), Cut(outputs=("head",))).origin.cut == Cut(("b",), ("head",))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": "feature"}, "names 'feature', and it computes no such tensor\nfix: did you mean features"),
        ({"inputs": "w1"}, "--inputs names 'w1'"),
        ({"outputs": "b,"}, "--outputs names ''"),
        ({"inputs": "sum", "outputs": "b"}, "no output depends on 'sum'"),
        ({"inputs": "a", "outputs": "b"}, "the part that is cut out has no layers"),
        ({"inputs": "b", "input_shapes": {"b": (1, 16)}}, "gives 2 sizes for 'b'\nfix: give 4"),
    ],
)
def test_bad_cuts(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        api.tasks(tiny_resnet(tmp_path / "m.onnx"), **options)


def test_only_model_files_are_cut():
    for source in ({"source": "stem"}, {"conv": "c=8,k=8,w=8,s=3"}):
        with pytest.raises(UserError, match="are for model files"):
            api.tasks(**source, outputs="y")


def test_a_tensor_of_unknown_shape_needs_one(tmp_path):
    path = write_onnx(tmp_path / "m.onnx", [foreign("Odd", "x", "a"), node("Conv", "a,w", "y")], X, w=(8, 8, 1, 1))
    with pytest.raises(UserError, match="pass --input-shape a=SIZES"):
        load(path, inputs=["a"])
    assert part(path, ("a",), shapes=("a=1x8x3x3",)) == [{"a": (1, 8, 3, 3)}, {"y": (1, 8, 3, 3)}]


def test_a_refusal_lists_every_kind_and_cuts_that_work(tmp_path):
    odd = [foreign(f"Odd{at % 7}", f"t{at}", f"t{at + 1}") for at in range(9)]
    nodes = [
        node("Conv", "x,w", "c"),
        node("Relu", "c", "t0"),
        *odd,
        node("Conv", "t9,w", "d"),
        node("Conv", "d,w", "y"),
    ]
    model = onnx.load(path := write_onnx(tmp_path / "m.onnx", nodes, X, w=(8, 8, 1, 1)))
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("t9", onnx.TensorProto.FLOAT, X["x"]))
    onnx.save(model, path)
    with pytest.raises(UserError) as caught:
        plan_or_advise(load(path))
    assert caught.value.problem.count("not supported") == 7
    assert "Odd1 't2' and 1 more are not supported; com.microsoft.Odd2 't3' is not" in caught.value.problem
    assert caught.value.fix.startswith(
        "pass `--outputs t0` to export 1 of its 3 layers, or `--inputs t9` to export 2 of its 3 layers"
    )
    assert list(part(path, outputs=("t0",))[1]) == ["t0"] and list(part(path, ("t9",))[0]) == ["t9"]


def test_the_advised_command_exports_a_library_that_passes_its_check(tmp_path, tvmtc, emulated):
    nodes = [node("Conv", "x,w", "it's c"), foreign("Odd", "it's c", "y")]
    write_onnx(tmp_path / "m.onnx", nodes, X, w=(8, 8, 1, 1))
    export = ("export", "m.onnx", "--target", "h100", "--jobs", 1)
    advised = re.search("`(.*?)`", tvmtc(*export, cwd=tmp_path, status=1).stderr)[1]
    tvmtc(*export, *shlex.split(advised), cwd=tmp_path, env=emulated)
    ran = tvmtc("run", "model.so", "--check", "m.onnx", "--json", cwd=tmp_path, env=emulated)
    assert [(y["name"], y["check"]["passed"]) for y in json.loads(ran.stdout)["outputs"]] == [("it's c", True)]


def test_no_convolution_is_left_out_without_a_word(tmp_path):
    nodes = [node("Conv", "k,w", "fixed"), node("Conv", "x,w", "c"), node("Add", "c,fixed", "s")]
    nodes += [foreign("NhwcConv", "s,w", "a"), foreign("DCNv2", "a,w", "b"), foreign("ConvertColours", "b", "y")]
    network = load(write_onnx(tmp_path / "m.onnx", nodes, X, w=(8, 8, 1, 1), k=X["x"]))
    assert [(x.name, x.kind, bool(x.problem)) for x in network.layers] == [(x, "conv", x != "c") for x in "cab"]
    assert "1 convolution of constants, from fixed on" in network.notes[0]

    file = Writer()
    x, w = file.tensor("x", (1, 4)), file.constant("w", np.ones((4, 4), "f4"))
    y = file.operator("FULLY_CONNECTED", [x, w], file.tensor("dense", (1, 4)))
    y = file.operator("STABLEHLO_CONVOLUTION", [y, w], file.tensor("odd", (1, 4)))
    assert [x.kind for x in load(save(tmp_path, file.finish([x], [y]), "m.tflite")).layers] == ["dense", "conv"]
