"""Quantized models run in integers, however their tools spell them, and give what their own runtimes give."""

import runpy

import numpy as np
import pytest
from onnx import helper
from onnxruntime import quantization

from tests.exporting.models import error_on_cpu, noise_for, planned, weights, write_onnx
from tests.graph import on_cpu
from tests.graph.builders import node
from tvmtc.errors import UserError
from tvmtc.exporting import reference
from tvmtc.exporting.building.accuracy import Accuracy
from tvmtc.exporting.building.source import Source
from tvmtc.graph.load import load
from tvmtc.graph.plan import plan
from tvmtc.rewrite.layout import relayout
from tvmtc.rewrite.variant import Variant
from tvmtc.workload.cards import CARDS
from tvmtc.workload.conv import CHANNELS_LAST

SHAPE = (1, 8, 12, 12)


class Net:
    """With `paired`, as training for quantization leaves it: Q/DQ before each layer, and batch norms after."""

    def __init__(self, paired=False):
        self.paired, self.nodes, self.constants = paired, [], {}

    def op(self, code, *inputs, **attributes):
        name = f"{code}{len(self.nodes)}"
        names = [x if isinstance(x, str) else f"{name}.{at}" for at, x in enumerate(inputs)]
        self.constants |= {key: x for key, x in zip(names, inputs, strict=True) if key is not x}
        self.nodes.append(node(code, ",".join(names), name, **attributes))
        return name

    def pair(self, x, scale=4 / 127, zero=None, **axis):
        zero = np.zeros(np.shape(scale), "i1") if zero is None else zero
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, scale, zero, **axis), scale, zero, **axis)

    def conv(self, x, inputs=8, outputs=8, window=3, stride=1, relu=True):
        w, seed = weights(outputs, inputs, window, window, seed=len(self.nodes)), len(self.nodes)
        operands = (self.pair(x), self.pair(w, np.abs(w).max((1, 2, 3)) / 127, axis=0)) if self.paired else (x, w)
        y = self.op("Conv", *operands, pads=[window // 2] * 4, strides=[stride] * 2)
        gamma, beta, mean = weights(3 * outputs, seed=seed).reshape(3, -1)
        y = self.op("BatchNormalization", y, gamma, beta / 4, mean / 4, np.ones(outputs)) if self.paired else y
        return self.op("Relu", y) if relu else y

    def resnet(self):
        """ResNet-18's kinds of layer: a pooled stem, a block with and one without a shortcut, and a classifier."""
        x = self.op("MaxPool", self.conv("x"), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        x = self.op("Relu", self.op("Add", self.conv(self.conv(x), relu=False), x))
        branch = self.conv(self.conv(x, 8, 16, stride=2), 16, 16, relu=False)
        x = self.op("Relu", self.op("Add", branch, self.conv(x, 8, 16, 1, 2, relu=False)))
        x, w = self.op("Flatten", self.op("GlobalAveragePool", x)), weights(10, 16)
        self.op("Gemm", *((self.pair(x), self.pair(w, 0.01)) if self.paired else (x, w)), weights(10), transB=1)
        return self

    def write(self, folder, shape=SHAPE, **more):
        return write_onnx(folder / "model.onnx", self.nodes, {"x": shape}, **more, **self.constants)


class Noise(quantization.CalibrationDataReader):
    def __init__(self):
        self.samples = iter(np.random.default_rng(0).uniform(-1, 1, (4, *SHAPE)).astype("f4"))

    def get_next(self):
        return next(({"x": x} for x in self.samples), None)


def in_integers(path, tolerance=0.02):
    """Each layer's epilogue, once `tasks` and `export` are seen to agree on integers, and the result to be right."""
    model = load(path)
    exported = Source(model, None, (), Accuracy()).types(lambda layer: "", CARDS["h100"])
    assert [dtype for dtype, _ in exported.values()] == [layer.workload.dtype for layer in model.layers]
    assert error_on_cpu(path, "own") <= tolerance
    return [x["conv"].fused_text for x in model.nodes.values()]


def test_a_model_that_kept_its_batch_norms(shared, tmp_path):
    cases = runpy.run_path(str(shared / "cases/refused.py"))
    (path := tmp_path / "m.onnx").write_bytes(cases["qat_int8"]().SerializeToString())
    assert in_integers(path) == ["bias+relu", "int32"]


def test_fp8_pairs_are_followed_or_named(shared, tmp_path):
    cases = runpy.run_path(str(shared / "cases/refused.py"))
    (path := tmp_path / "m.onnx").write_bytes(cases["fp8_qdq"]().SerializeToString())
    assert error_on_cpu(path) < 0.02


@pytest.mark.parametrize("batch", [1, 2])
def test_a_resnet_whose_residuals_stay_in_floats(tmp_path, batch):
    path = Net(paired=True).resnet().write(tmp_path)
    assert in_integers(path) == ["int32", "bias+relu", "int32", "bias+relu", "int32", "int32", "int32"]
    assert error_on_cpu(path, "own", batch=batch) < 0.02 and error_on_cpu(path, "float16", batch=batch) < 0.03


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("activations", ["QInt8", "QUInt8"])
def test_a_resnet_from_onnx_runtimes_quantizer(tmp_path, form, activations):
    types = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType[activations]}
    path = tmp_path / "quantized.onnx"
    quantization.quantize_static(Net().resnet().write(tmp_path), path, Noise(), per_channel=True, **types)
    assert len(in_integers(path, 0.05)) == 7


@pytest.mark.parametrize("weight_type", ["QInt8", "QUInt8"])
def test_a_dynamically_quantized_resnet(tmp_path, weight_type):
    path, kind = tmp_path / "quantized.onnx", quantization.QuantType[weight_type]
    quantization.quantize_dynamic(Net().resnet().write(tmp_path), path, weight_type=kind)
    assert in_integers(path) == ["int32"] * 7
    assert error_on_cpu(path, "own", batch=2) < 0.02 and error_on_cpu(path, "float16") < 0.03


def test_pairs_move_across_pooling_upsampling_and_concatenation(tmp_path):
    net = Net(paired=True)
    small = net.op("MaxPool", net.conv("x"), kernel_shape=[2, 2], strides=[2, 2])
    both = net.op("Concat", net.op("Resize", small, "", [1.0, 1, 2, 2], mode="nearest"), net.conv("x"), axis=1)
    net.pair(net.op("Concat", net.conv(both, 16), net.conv(both, 16), axis=1))
    assert in_integers(net.write(tmp_path)) == ["bias+relu"] * 4


def test_a_concatenation_of_equal_steps_stays_in_integers(tmp_path):
    net = Net(paired=True)
    both = net.op("Concat", net.pair(net.conv("x")), net.pair(net.conv("x")), axis=1)
    net.pair(net.conv(both, 16))
    assert in_integers(path := net.write(tmp_path)) == ["bias+relu"] * 3
    assert {x.dtype for x in planned(path, "own").buffers[:-1] if x.step} == {"int8"}


def exact(path):
    steps = planned(path, "own")
    inputs = noise_for(steps)
    for name, want in reference.run(path, inputs).items():
        np.testing.assert_array_equal(on_cpu.run(steps, inputs)[name], want, strict=True)


@pytest.mark.parametrize(("x_type", "w_type", "w_zero"), [("u1", "u1", 120), ("u1", "u1", 128), ("u1", "i1", 0)])
@pytest.mark.parametrize("zero", ["constant", "input"])
@pytest.mark.parametrize("code", ["ConvInteger", "MatMulInteger"])
def test_integer_sums_are_exact(tmp_path, code, zero, x_type, w_type, w_zero):
    geometry = {"pads": [2, 1, 0, 1], "strides": [2, 1], "group": 2} if code == "ConvInteger" else {}
    w = np.random.default_rng(0).integers(256, size=(6, 4, 3, 3) if geometry else (12, 5)).astype(w_type)
    w //= 1 + (w_type == "i1")  # with AVX2, ONNX Runtime saturates each pair of uint8 x int8 products to 16 bits
    inputs, constants = ({"z": ()}, {}) if zero == "input" else ({}, {"z": np.array(77, x_type)})
    types, nodes = {"x": x_type, "z": x_type, "y": "i4"}, [node(code, "x,w,z,wz", "y", **geometry)]
    constants |= {"w": w, "wz": np.array(w_zero, w_type)}
    exact(write_onnx(tmp_path / "m.onnx", nodes, {"x": SHAPE, **inputs}, types=types, **constants))


def test_integer_sums_are_exact_over_a_range(tmp_path):
    """Where the last window ends depends on the size, and the zero point comes at run time."""
    w = np.random.default_rng(0).integers(256, size=(6, 8, 3, 3)).astype("u1")
    nodes = [node("ConvInteger", "x,w,z", "y", pads=[2, 3, 1, 2], strides=[2, 3], dilations=[1, 2])]
    shapes, types = {"x": (1, 8, "h", "w"), "z": ()}, {"x": "u1", "z": "u1", "y": "i4"}
    model = load(
        path := write_onnx(tmp_path / "m.onnx", nodes, shapes, types=types, w=w), input_shapes=["x=1,8,1..9,1..9"]
    )
    steps = plan(model, {x.name: Variant(relayout(x.workload, CHANNELS_LAST)) for x in model.layers})
    for size in ((1, 1), (2, 3), (7, 8), (9, 9)):
        inputs = {"x": np.random.default_rng(1).integers(256, size=(1, 8, *size), dtype="u1"), "z": np.array(77, "u1")}
        np.testing.assert_array_equal(on_cpu.run(steps, inputs)["y"], reference.run(path, inputs)["y"], strict=True)


@pytest.mark.parametrize(
    ("code", "operands"),
    [("DynamicQuantizeMatMul", "x,w,scale,zero,bias"), ("MatMulIntegerToFloat", "q,w,s,scale,z,zero,bias")],
)
def test_onnx_runtimes_fused_dynamic_products(tmp_path, code, operands):
    nodes = [
        helper.make_node("DynamicQuantizeLinear", ["x"], ["q", "s", "z"]),
        node(code, operands, "y", domain="com.microsoft"),
    ]
    w, scale = np.random.default_rng(0).integers(-63, 64, (12, 5), "i1"), np.linspace(0.01, 0.02, 5)
    constants = {"w": w, "scale": scale, "zero": np.zeros(5, "i1"), "bias": weights(5)}
    assert in_integers(write_onnx(tmp_path / "m.onnx", nodes, {"x": SHAPE}, **constants), 1e-5) == ["int32"]


def test_integer_weights_that_come_at_run_time_are_refused(tmp_path):
    types, inputs = {"x": "u1", "w": "u1", "y": "i4"}, {"x": SHAPE, "w": (4, 8, 1, 1)}
    with pytest.raises(UserError, match="weights are computed at run time"):
        planned(write_onnx(tmp_path / "m.onnx", [node("ConvInteger", "x,w", "y")], inputs, types=types), "own")


@pytest.mark.parametrize("kind", ["trained", "dynamic"])
def test_a_library_runs_them_in_integers(tvmtc, emulated, tmp_path, kind):
    net = Net(paired=kind == "trained")
    net.conv(net.op("MaxPool", net.conv("x", 8, 16), kernel_shape=[2, 2], strides=[2, 2]), 16)
    path = net.write(tmp_path)
    if kind == "dynamic":
        quantization.quantize_dynamic(path, path)
    said = tvmtc("export", path, "--target", "h100", "--json", cwd=tmp_path, env=emulated).stdout
    assert "int8 int32" in said and "fp16" not in said
    tvmtc("run", "model.so", "--check", path, "--tolerance", "0.01", cwd=tmp_path, env=emulated)
