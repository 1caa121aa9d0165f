"""Ranges of batches: their spelling, their buckets, and the proof that samples stay apart."""

import math

import numpy as np
import pytest

import tvmtc
from tests.exporting.models import write_onnx
from tests.graph.builders import node
from tvmtc.errors import UserError
from tvmtc.graph.batches import Span, settle

CONV = node("Conv", "x,w", "c")
BATCH = [node("Shape", "c", "shape"), node("Gather", "shape,zero", "n")]
NUMBERS = {"zero": np.array(0), "one": np.array(1), "first": np.array([0]), "second": np.array([1])}


def model(folder, *nodes, batch="N", **constants):
    shapes = {"x": (batch, 4, 2, 3)}
    return write_onnx(folder / "m.onnx", [CONV, *nodes], shapes, w=(4, 4, 1, 1), **NUMBERS, **constants)


@pytest.mark.parametrize(
    ("batch", "shapes", "wanted"),
    [
        ("1..32", [], (32, (), (1, 32))),
        (None, ["x=1..8,3,16..64"], (8, ("x=1,3,16..64",), (1, 8))),
        ("4..4", [], (4, (), None)),
        (None, ["x=1..8,3,224,224,t=1"], (8, ("x=1,3,224,224,t=1",), (1, 8))),
        ("2..8", ["[2..8, 3]", "a..b=2..8x5"], (8, ("[1, 3]", "a..b=1x5"), (2, 8))),
        (3, ["x=1x3,1..2=1x4"], (3, ("x=1x3,1..2=1x4",), None)),
    ],
)
def test_spellings(batch, shapes, wanted):
    assert settle(batch, shapes) == wanted


@pytest.mark.parametrize(
    ("batch", "shapes", "message"),
    [
        ("8..2", [], "no range"),
        ("0..2", [], "no range"),
        ("1..", [], "cannot read"),
        ("1..2..3", [], "cannot read"),
        (4, ["x=1..8,3"], "more than one batch"),
        (None, ["x=1..8,3,y=1..4,3"], "more than one batch"),
        (None, ["x=1..8,3,t=1..8"], "one axis"),
        (None, ["x=2..8:2,3,8..9"], "a step on the batch"),
    ],
)
def test_bad_spellings(batch, shapes, message):
    with pytest.raises(UserError, match=message):
        settle(batch, shapes)


@pytest.mark.parametrize("span", [(1, 2), (1, 8), (1, 32), (5, 7), (17, 32), (1, 100), (1, 1024)])
def test_few_buckets_waste_little(span):
    buckets, batches = Span(*span).buckets, range(span[0], span[1] + 1)
    waste = math.prod((min(x for x in buckets if x >= n) / n) ** (1 / len(batches)) for n in batches)
    assert (buckets[0], buckets) == (span[1], sorted(set(buckets) & set(batches), reverse=True))
    assert waste <= 1.12 and len(buckets) <= 3 * math.log2(span[1])


APART = {
    "a softmax of channels": [node("Softmax", "c", "y", axis=1)],
    "samples that share an axis, and move back": [
        node("Reshape", "c,rows", "a"),
        node("Transpose", "a", "b", perm=[1, 0]),
        node("Softmax", "b", "d", axis=0),
        node("Transpose", "d", "y", perm=[1, 0]),
    ],
    "a product of a sample with itself": [node("Transpose", "c", "t", perm=[0, 1, 3, 2]), node("MatMul", "c,t", "y")],
    "a constant that is spread over the batch": [
        node("Shape", "c", "shape"),
        node("Expand", "token,shape", "tokens"),
        node("Concat", "tokens,c", "y", axis=1),
    ],
    "a padded window": [node("Conv", "c,window", "y", pads=[1] * 4)],
    "a sort": [node("TopK", "c,second", "y")],
    "a number for each sample": [node("ReduceMax", "c,rest", "y", keepdims=0)],
}
MIXING = {
    "Softmax 'y' may mix": [node("Softmax", "c", "y", axis=0)],
    "ReduceMean 'mean' may mix": [node("ReduceMean", "c,first", "mean"), node("Sub", "c,mean", "y")],
    "CumSum 'y' may mix": [node("CumSum", "c,zero", "y")],
    "Gather 'y' may mix": [node("Gather", "c,first", "y")],
    "MatMul 'y' may mix": [node("Flatten", "c", "f"), node("Transpose", "f", "t"), node("MatMul", "f,t", "y")],
    "Add 'y' may mix": [
        *(*BATCH, node("Range", "zero,n,one", "r"), node("Cast", "r", "f", to=1)),
        *(node("Unsqueeze", "f,rest", "u"), node("Add", "c,u", "y")),
    ],
    "what Div 'y' computes depends on the size": [*BATCH, node("Cast", "n", "f", to=1), node("Div", "c,f", "y")],
    r"'y' \(4x4x2x3\) does not have the 4 samples": [node("Transpose", "c", "y", perm=[1, 0, 2, 3])],
}
CONSTANTS = {"window": (4, 4, 3, 3), "rows": np.array([-1, 6]), "token": (1, 4, 2, 3), "rest": np.array([1, 2, 3])}


@pytest.mark.parametrize("name", APART)
def test_samples_that_stay_apart(tmp_path, name):
    network = tvmtc.tasks(model(tmp_path, *APART[name], **CONSTANTS), batch=range(1, 5))
    assert [network.layers[0].workload.batch, network.at(3).layers[0].workload.batch] == [4, 3]


@pytest.mark.parametrize("message", MIXING)
def test_samples_that_mix_are_refused_by_node(tmp_path, message):
    path = model(tmp_path, *MIXING[message], **CONSTANTS)
    for given in ({"batch": "1..4"}, {"input_shapes": {"x": (range(2, 5), 4, 2, 3)}}):
        with pytest.raises(UserError, match=message):
            tvmtc.tasks(path, **given)


def test_a_file_of_one_sample_runs_as_copies_whatever_it_does(tmp_path):
    network = tvmtc.tasks(model(tmp_path, node("Softmax", "c", "y", axis=0), batch=1), batch="1..4")
    assert (network.graph.copies, network.graph.inputs[0].shape) == (4, (1, 4, 2, 3))


def test_the_fix_for_a_fixed_batch_works(tmp_path):
    with pytest.raises(UserError, match=r"pass --input-shape x=1\.\.4x4x2x3"):
        tvmtc.tasks(path := model(tmp_path, batch=2), batch="1..4")
    assert tvmtc.tasks(path, batch="1..4", input_shapes=["x=1..4x4x2x3"]).graph.copies == 4


def test_only_a_model_file_takes_a_range():
    with pytest.raises(UserError, match="not for a recipe"):
        tvmtc.tasks("stem", batch="1..4")
