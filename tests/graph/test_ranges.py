"""A model that is read once for a range of shapes, against ONNX Runtime at the range's ends and at odd sizes."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from tests.exporting.heads import HEADS, Net
from tests.graph import on_cpu
from tests.graph.builders import dynamic_tflite, node, onnx_model, save
from tvmtc.errors import UserError
from tvmtc.exporting import reference
from tvmtc.graph.load import load
from tvmtc.graph.passes import blocks
from tvmtc.graph.plan import plan
from tvmtc.graph.steps import Abilities
from tvmtc.rewrite.cast import cast
from tvmtc.rewrite.variant import Variant
from tvmtc.workload import extent
from tvmtc.workload.conv import by

RNG = np.random.default_rng(0)
CONV, DOWN = node("Conv", "x,w", "c", pads=[1] * 4), node("Conv", "c,w", "d", pads=[1] * 4, strides=[2, 2])
SHAPE = [node("Shape", "x", "shape"), node("Gather", "shape,two", "h"), node("Gather", "shape,three", "wide")]
TOKENS = [node("Reshape", "c,rows", "r"), node("Transpose", "r", "t", perm=[0, 2, 1])]
CONSTANTS = {
    "w": RNG.normal(0, 0.15, (8, 8, 3, 3)).astype("f4"),
    "point": RNG.normal(0, 0.3, (8, 8, 1, 1)).astype("f4"),
    "gates": RNG.normal(0, 0.3, (1, 24, 8)).astype("f4"),
    "table": RNG.normal(0, 1, (1, 8, 4, 4)).astype("f4"),
    **{name: np.array([at]) for at, name in enumerate(["zero", "one", "two", "three", "four"])},
    **{"rows": np.array([0, 8, -1]), "groups": np.array([0, 2, -1]), "last": np.array([-1]), "fixed": np.array([6, 7])},
    **{"twice": np.float32([1, 1, 2, 2]), "more": np.float32([1, 1, 1.5, 0.75]), "pair": np.float32([1, 2])},
    **{"start": np.float32(0), "step": np.float32(1), "half": np.float32(0.5), "none": np.zeros(6, "i8")},
}


def resized(source, **settings):
    return node("Resize", f"{source},,,shape", "y", **settings)


MODELS = {
    "stem": [
        CONV,
        node("Relu", "c", "r"),
        node("MaxPool", "r", "p", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        node("GlobalAveragePool", "p", "y"),
    ],
    "excite": [
        CONV,
        node("GlobalAveragePool", "c", "m"),
        node("Conv", "m,point", "a"),
        node("Conv", "a,point", "gate"),
        node("Mul", "c,gate", "g"),
        node("Conv", "g,point", "y"),
    ],
    "same padding": [
        node("Conv", "x,w", "c", auto_pad="SAME_UPPER", strides=[2, 2]),
        node("AveragePool", "c", "p", kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER"),
        node("MaxPool", "p", "y", kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1),
    ],
    "group norm": [
        CONV,
        node("Reshape", "c,groups", "g"),
        node("InstanceNormalization", "g,pair,pair", "n"),
        node("Shape", "c", "shape"),
        node("Reshape", "n,shape", "y"),
    ],
    "upsampling": [CONV, node("Resize", "c,,twice", "u"), node("Conv", "u,w", "y", pads=[1] * 4)],
    "scaled": [CONV, node("Resize", "c,,more", "y", mode="linear")],
    "to the input's size": [CONV, DOWN, SHAPE[0], resized("d", mode="linear")],
    "nearest": [CONV, DOWN, SHAPE[0], resized("d", nearest_mode="floor", coordinate_transformation_mode="asymmetric")],
    "to a fixed size": [CONV, node("Resize", "c,,,fixed", "y", mode="linear", antialias=1, axes=[2, 3])],
    "position table": [
        CONV,
        node("Shape", "x", "image", start=2),
        node("Resize", "table,,,image", "e", mode="cubic", axes=[2, 3]),
        node("Add", "c,e", "y"),
    ],
    "anchors": [
        CONV,
        *SHAPE,
        node("Cast", "wide", "f", to=1),
        node("Squeeze", "f", "end"),
        node("Range", "start,end,step", "columns"),
        node("Div", "columns,f", "shares"),
        node("Add", "c,shares", "y"),
    ],
    "windows": [
        CONV,
        *SHAPE,
        node("Neg", "wide", "less"),
        node("Mod", "less,four", "spare"),
        node("Concat", "none,zero,spare", "pads", axis=0),
        node("Pad", "c,pads", "p"),
        node("Concat", "zero,zero,zero,last,four", "split", axis=0),
        node("Reshape", "p,split", "s"),
        node("Softmax", "s", "y"),
    ],
    "cropped": [
        CONV,
        *SHAPE,
        node("Cast", "h", "f", to=1),
        node("Mul", "f,half", "middle"),
        node("Cast", "middle", "end", to=7),
        node("Slice", "c,one,end,two", "top"),
        node("Slice", "top,last,zero,three,last", "y"),
    ],
    "attention": [
        CONV,
        *TOKENS,
        node("MatMul", "t,r", "scores"),
        node("Softmax", "scores", "shares"),
        node("MatMul", "shares,t", "y"),
    ],
    "gram": [CONV, *TOKENS, node("MatMul", "r,t", "y")],
    "recurrent": [
        CONV,
        node("ReduceMean", "c,two", "m", keepdims=0),
        node("Transpose", "m", "t", perm=[2, 0, 1]),
        helper.make_node("GRU", ["t", "gates", "gates"], ["states"], hidden_size=8),
        node("Transpose", "states", "y", perm=[2, 0, 1, 3]),
    ],
    "best": [CONV, node("Reshape", "x,rows", "r"), helper.make_node("TopK", ["r", "four"], ["y", "at"])],
    "skip": [CONV, DOWN, node("Resize", "d,,twice", "u"), node("Concat", "c,u", "y", axis=1)],
}


def write(folder, nodes, inputs=None):
    used = {name: CONSTANTS[name] for each in nodes for name in each.input if name in CONSTANTS}
    model = onnx_model(nodes, inputs or {"x": ("n", 8, "h", "w")}, ["y"], 19, **used)
    model.ir_version = 9
    return save(folder, model)


def check(path, planned, **inputs):
    (want,) = onnxruntime.InferenceSession(path).run(None, inputs)
    (got,) = on_cpu.run(planned, inputs).values()
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, atol=0.01 * np.abs(want).max())


def drawn(*shape):
    return np.random.default_rng(0).standard_normal(shape, "f4")


@pytest.mark.parametrize("name", MODELS)
def test_one_plan_serves_every_shape(tmp_path, name):
    model = load(path := write(tmp_path, MODELS[name]), input_shapes=["x=1..3,8,4..22,4..26"])
    planned, static = plan(model), load(path, input_shapes=["x=1,8,12,16"], batch=2)
    for shape in [(1, 8, 4, 4), (3, 8, 22, 26), (2, 8, 6, 14) if model.notes else (2, 8, 13, 7)]:
        check(path, planned, x=drawn(*shape))
    assert bool(model.notes) == (name == "skip")
    assert model.fusions.keys() == static.fusions.keys()
    assert [x.workload.transposed for x in model.layers] == [x.workload.transposed for x in static.layers]
    assert all(
        x.variant.outer.key != extent.typical(x.variant.outer).key for x in planned.steps if x.variant.outer.symbols
    )


def test_partial_means_that_do_not_divide_the_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "_LARGE_SAMPLE", 0)
    model = load(path := write(tmp_path, MODELS["excite"]), input_shapes=["x=1,8,4..22,4..26"])
    block = model.fusions["gate", "a"].workload.varied(dtype="float16", layout="channels-last")
    plain = {name: Variant(cast(model.nodes[name]["conv"], "float16"), transposed=True) for name in model.nodes}
    assert block.mean == 128
    check(path, plan(model, {**plain, "gate": Variant(block)}), x=drawn(1, 8, 13, 19))


def test_a_norm_takes_a_layers_statistics_in_parts_that_do_not_divide_the_pixels(tmp_path):
    model = load(path := write(tmp_path, MODELS["group norm"]), input_shapes=["x=1..2,8,4..22,4..26"])
    conv = model.layers[0].workload
    tiles = -(-conv.image[0] // 8) * -(-conv.image[1] // 16)
    planned = plan(model, abilities={"c": Abilities(statistics=(conv.batch, tiles, 8, 2))})
    assert planned.statistics
    for shape in [(1, 8, 4, 4), (2, 8, 19, 23)]:
        check(path, planned, x=drawn(*shape))


def test_a_step_is_found_for_the_axes_that_need_it(tmp_path):
    model = load(write(tmp_path, MODELS["skip"]), input_shapes=["x=1,8,5..31,8..32:4"])
    assert [(x.least, x.most, x.step) for x in model.symbols] == [(6, 30, 2), (8, 32, 4)]
    assert model.notes == ("For Concat 'y', axis 2 of 'x' must be among the multiples of 2 from 6 to 30.",)


def test_a_range_of_one_size_is_that_size(tmp_path):
    model = load(write(tmp_path, MODELS["stem"]), input_shapes=["x=1..4,8,6..6,7..7"])
    assert (model.symbols, model.origin.span, model.graph.inputs[0].shape) == ([], (1, 4), (1, 8, 6, 7))


def test_inputs_that_must_match_share_their_sizes(tmp_path):
    path = write(tmp_path, [CONV, node("Add", "c,mask", "y")], {"x": (1, 8, "a", "b"), "mask": (1, 1, "c", "d")})
    model = load(path, input_shapes=["x=1,8,4..20,4..20", "mask=1,1,4..20,6..30"])
    assert [by(x.shape) for x in model.graph.inputs] == ["1x8x4..20x6..20", "1x1x4..20x6..20"]
    assert len(model.symbols) == 2 and "axis 2 of 'mask' must equal axis 2 of 'x'" in " ".join(model.notes)
    check(path, plan(model), x=drawn(1, 8, 5, 9), mask=drawn(1, 1, 5, 9))


def kept_rows():
    """Sizes from the data meet those of the range."""
    net = Net()
    x = net.input(1, 20, 4)
    rows = net.Compress(x, net.Greater(net.Squeeze(net.Gather(x, 0, axis=2), [0]), 0.0), axis=1)
    count, size = (net.Slice(net.Shape(y), [1], [2]) for y in (rows, x))
    first = net.Slice(x, [0], net.Min(count, net.Div(size, 2)), [1])
    return net.giving(rows, first, net.Range(0, net.Squeeze(net.Sub(size, count)), 2), net.image(1, 8, 20))


#: The size in each head's inputs that gets a range, and that range.
VARIED = {
    "best_queries": (700, 30, 90),
    "suppression": (600, 5, 120),
    "detections": (400, 9, 120),
    "kept_rows": (20, 3, 30),
    "scatters": (33, 2, 9),
    "warping": (7, 2, 9),
    "regions": (9, 4, 12),
}


@pytest.mark.parametrize("name", VARIED)
def test_a_head_gives_what_it_does_at_each_fixed_shape(tmp_path, name):
    (size, least, most), path = VARIED[name], HEADS.get(name, kept_rows)().save(tmp_path)
    shapes = {x["name"]: x.shape for x in load(path).graph.inputs}

    def planned(word):
        texts = [f"{key}={by([word if n == size else n for n in shape])}" for key, shape in shapes.items()]
        return plan(load(path, input_shapes=texts))

    ranged = planned(f"{least}..{most}")
    for static in map(planned, (least + 2, most)):
        inputs = {x.name: RNG.uniform(-1, 1, x.shape).astype("f4") for x in static.inputs}
        for got, want in zip(*(on_cpu.run(x, inputs).values() for x in (ranged, static)), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, strict=True)


def test_a_file_of_fixed_shapes_and_a_tflite_file(tmp_path):
    fixed = write(tmp_path, MODELS["stem"], {"x": (1, 8, 8, 8)})
    lite = save(tmp_path, dynamic_tflite(bias=True), "m.tflite")
    for path, text, shape in [(fixed, "8,9..30,9..30", (8, 11, 14)), (lite, "13..40,13..40,3", (17, 22, 3))]:
        ranged, static = (load(path, input_shapes=[f"1,{x}"], batch=n) for x, n in ((text, "1..4"), (by(shape), 2)))
        inputs = {ranged.graph.inputs[0]["name"]: drawn(2, *shape)}
        (got,), (want,) = (on_cpu.run(plan(x), inputs).values() for x in (ranged, static))
        np.testing.assert_allclose(got, *reference.run(path, inputs, 2).values(), atol=0.01 * np.abs(got).max())
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)
        assert extent.most(ranged.layers[0].workload.batch) == 4 and ranged.origin.span is None


@pytest.mark.parametrize(
    ("nodes", "text", "message"),
    [
        ([CONV, node("Add", "c,table", "y")], "1,8,2..9,4", "Add 'y': whether sizes of 4 and 2..9 are equal depends"),
        ([CONV, node("Det", "c", "y")], "1,8,2..9,4", "Det 'y' is not supported"),
        ([CONV, node("SplitToSequence", "c", "s", axis=2), node("SequenceAt", "s,zero", "y")], "1,8,2..9,4", "fixed"),
        ([CONV, node("Slice", "c,four,last,two", "y")], "1,8,2..9,4", "Slice 'y': whether 0 is less than 0..4"),
        ([CONV, node("Softmax", "c", "y", axis=0)], "1..4,8,2..9,4", "may mix the samples"),
        ([node("Conv", "x,w", "y")], "1,8,2..9,4", "leaves no output on a 2..9x4 image"),
        ([CONV, node("Relu", "c", "y")], "1,8,1..99999,1..99999", "the limit is.*\nfix: give --input-shape a narrower"),
        ([node("Conv", "x,w", "y")], "1,8..16,4,4", "how many weights it needs"),
        *(
            ([node("Conv", "x,w", "y")], f"1,8,{x},4", "cannot read")
            for x in ("9..4", "0..4", "4..9:2", "4..8:0", "4..")
        ),
    ],
)
def test_what_takes_no_range_is_named(tmp_path, nodes, text, message):
    with pytest.raises(UserError, match=message):
        plan(load(write(tmp_path, nodes), input_shapes=[text]))
