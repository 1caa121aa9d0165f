"""ONNX's own node tests. Each one's first input is given at run time, and its others become constants."""

import warnings
from collections import defaultdict

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from tests.exporting.models import planned
from tests.graph import on_cpu
from tests.graph.builders import save
from tvmtc.errors import UserError
from tvmtc.exporting import reference

#: Its expected values are not ONNX Runtime's, and ours are.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
RUN_TIME_TYPES = ("float32", "float16", "float64", "int8", "uint8", "int32", "int64", "bool")
SIZED_BY_THEIR_INPUT = ("ConstantOfShape", "Range", "HannWindow", "HammingWindow", "BlackmanWindow", "MelWeightMatrix")


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def prepared(case):
    """A convolution stands beside the test's nodes, as a model without one is refused."""
    model, one = onnx.ModelProto.FromString(case.model.SerializeToString()), np.ones((1, 1, 1, 1), "f4")
    graph = model.graph
    given = {info.name: as_array(value) for info, value in zip(graph.input, case.data_sets[0][0], strict=True)}
    first = list(given.items())[: graph.node[0].op_type not in SIZED_BY_THEIR_INPUT]
    inputs = {name: x for name, x in first if x.size and x.dtype.name in RUN_TIME_TYPES}
    del graph.input[len(inputs) :]
    constants = {name: x for name, x in given.items() if name not in inputs} | {"side_w": one}
    graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in constants.items())
    graph.input.append(helper.make_tensor_value_info("side_x", TensorProto.FLOAT, one.shape))
    graph.output.append(helper.make_tensor_value_info("side_y", TensorProto.FLOAT, one.shape))
    graph.node.append(helper.make_node("Conv", ["side_x", "side_w"], ["side_y"]))
    return model, inputs | {"side_x": one}


def agrees(got, want):
    if (got.shape, got.dtype) != (want.shape, want.dtype) or "float" not in want.dtype.name:
        return got.dtype == want.dtype and np.array_equal(got, want)
    share, got, want = 1e-3 if want.itemsize > 2 else 2e-2, got.astype("f8"), want.astype("f8")
    return np.allclose(got, want, rtol=0, atol=share * np.abs(want[np.isfinite(want)]).max(initial=0), equal_nan=True)


def outcome_of(case, path):
    model, inputs = prepared(case)
    path.write_bytes(model.SerializeToString())
    try:
        got = on_cpu.run(planned(path, "float32"), inputs)
    except UserError:
        return "refused"
    names = [info.name for info in case.model.graph.output]
    want = dict(zip(names, map(as_array, case.data_sets[0][1]), strict=True))
    if case.name == DISPUTED:
        model.ir_version = 10
        want = reference.run(save(path.parent, model), inputs)
    return "passed" if all(agrees(got[name], want[name]) for name in names) else "wrong"


def test_none_is_wrong_and_few_are_refused(tmp_path):
    outcomes = defaultdict(list)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for case in collect_testcases():
            graph = case.model.graph
            tensors = all(x.type.HasField("tensor_type") for x in (*graph.input, *graph.output))
            if tensors and "_expanded" not in case.name:
                outcomes[outcome_of(case, tmp_path / f"{case.name}.onnx")].append(case.name)
    assert outcomes["wrong"] == []
    assert len(outcomes["passed"]) >= 1250, outcomes["refused"]
