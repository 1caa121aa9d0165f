"""fp8 kernels: each template against NumPy, the conversions against ONNX's, and what long sums lose."""

import contextlib
import random
import re
from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from tests import cases
from tests.cases import ANY, DEEP, EIGHTS, FEW, POINTWISE, SUMS, always, candidate_of
from tests.kernels.test_templates import Device
from tests.shapes import random_conv
from tvmtc.kernels.catalogue import plans
from tvmtc.rewrite.variant import Variant
from tvmtc.toolchain import driver
from tvmtc.toolchain.disassembler import disassemble
from tvmtc.tuning.builder.compile import compile_kernel
from tvmtc.verify.evidence import judge
from tvmtc.workload.cards import CARDS
from tvmtc.workload.conv import CHANNELS_LAST, Conv
from tvmtc.workload.dtypes import FP8
from tvmtc.workload.expression import load
from tvmtc.workload.formula import Formula
from tvmtc.workload.index import axes

LONG = {"channels": (256,), "outputs": (64,), "window": 3, "ranks": (2,), "pixels": 90}
STAGED = POINTWISE | {"channels": (64,), "residual": True, "outputs": (64,), "activation": "relu", "slope": 0.0}
# name: (template, shapes, SMs, which settings), as in tests/cases.py
FEATURES = {
    "mma": ("mma", ANY | {"channels": (24,), "outputs": (20,), "residual": True}, 4, lambda p: p.split.parts == 1),
    "mma spread": ("mma", DEEP | SUMS, 132, lambda p: p.spread and p.warps_k > 1),
    "few": ("few", {"channels": (3,), "outputs": (32,), "stride": 2, "pixels": 400}, 2, always),
    "direct": ("direct", cases.DEPTHWISE | {"residual": True}, 1, always),
    "wgmma buffers": ("wgmma", STAGED, 2, lambda p: p.buffers),
    "wgmma long": ("wgmma", LONG, 1, lambda p: p.flush and p.teams == 2 and not p.buffers),
    # Only on a card
    "mma cluster": ("mma", EIGHTS, 132, lambda p: p.split.blocks > 1),
    "mma transposed": ("mma", ANY | cases.TRANSPOSED, 4, always),
    "mma channels-first": ("mma", EIGHTS | cases.PLANAR, 4, always),
    "few sums": ("few", FEW | SUMS | {"channels": (2, 4), "layouts": (CHANNELS_LAST,)}, 2, always),
    "direct shares": ("direct", cases.NARROW, 4, lambda p: p.shares > 1),
    "direct sums": ("direct", cases.GROUPED | SUMS, 2, always),
    "wgmma sums": ("wgmma", EIGHTS | SUMS, 2, always),
    "wgmma halo": ("wgmma", cases.IMAGES, 2, lambda p: p.halo and p.buffers and p.flush),
    "wgmma cluster": ("wgmma", LONG, 132, lambda p: p.split.blocks == 2 and p.flush),
    "wgmma multicast": ("wgmma", LONG | {"pixels": 400}, 2, lambda p: p.pair > 1 and p.flush),
}
EMULATED = list(FEATURES)[:6]


@pytest.fixture(scope="module", params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def device_for(request):
    """For a feature: the emulated H100 if it needs Hopper, and else an Ada card. Or this machine's."""
    if request.param == "gpu":
        hopper = ada = Device(driver.local_gpu(), {})
    else:
        emulated = request.getfixturevalue("emulated")
        hopper, ada = (Device(CARDS[x], {**emulated, "TVMTC_EMULATOR_GPU": x}) for x in ("h100", "rtx4090"))

    def choose(feature):
        device = ada if cases.offered(feature, ada.gpu) else hopper
        if not device.gpu.multiplies(FP8) or not cases.offered(feature, device.gpu):
            pytest.skip(f"the {device.gpu.title} lacks it")
        return device

    with contextlib.closing(hopper.worker), contextlib.closing(ada.worker):
        yield choose


@pytest.mark.parametrize(
    ("device_for", "feature"),
    [*(("emulator", x) for x in EMULATED), *(pytest.param("gpu", x, marks=pytest.mark.gpu) for x in FEATURES)],
    indirect=["device_for"],
    scope="module",
)
def test_a_template_agrees_with_numpy(device_for, feature):
    device, (template, shapes, sms, wanted), rng = device_for(feature), FEATURES[feature], random.Random(feature)
    gpu = replace(device.gpu, sms=sms)
    listing = replace(gpu, capability=(8, 9)) if "spread" in feature else gpu
    convs = (random_conv(rng, **shapes, dtype=FP8) for _ in range(300))
    found = ([x for x in plans(conv, listing) if x.template == template and wanted(x)] for conv in convs)
    plan = rng.choice(next(filter(None, found)))
    device.check(candidate_of(Variant(plan.given), plan), gpu)


def output_of(device, template, conv, arrays):
    plan = next(x for x in plans(conv, replace(device.gpu, sms=1)) if x.template == template and x.split.parts == 1)
    ones = {f"{name}_scale": np.float32(1) for name in "xy"} | {"w_scale": np.ones(conv.out_channels, "f4")}
    arrays = conv.inputs() | ones | arrays
    return device.call("run", candidate_of(Variant(conv), plan), replace(device.gpu, sms=1), arrays)[1][0]


def as_onnx_casts(values):
    ports = (helper.make_empty_tensor_value_info(name) for name in "xy")
    node = helper.make_node("Cast", ["x"], ["y"], to=TensorProto.FLOAT8E4M3FN)
    graph = helper.make_graph([node], "cast", *([port] for port in ports))
    return ReferenceEvaluator(helper.make_model(graph)).run(None, {"x": values})[0].astype("f8")


def hard_to_round():
    """Every number, every tie and its two neighbours, and what lies past the ends."""
    numbers = np.arange(127, dtype="u1").view(FP8).astype("f4")
    ties = (numbers[1:] + numbers[:-1]) / 2
    sizes = np.concatenate([numbers, ties, np.nextafter(ties, 0), np.nextafter(ties, 999), [464, 480, 1e9, 1e-30]])
    return np.resize(np.concatenate([sizes, -sizes]), 1024).astype("f4")


def test_the_epilogue_rounds_and_saturates_as_onnx_does(device_for):
    conv, values = Conv(in_channels=32, out_channels=1024, image=(1,), window=1, dtype=FP8, bias=True), hard_to_round()
    got = output_of(device_for("mma"), "mma", conv, {"x": np.zeros(conv.x_shape, FP8), "bias": values})
    np.testing.assert_array_equal(got.ravel(), as_onnx_casts(values))


def test_a_formula_converts_both_ways_as_onnx_does(device_for):
    """A store rounds by itself, and a load takes any byte."""
    device, values = device_for("mma"), np.append(hard_to_round()[:-4], np.array([np.inf, -np.inf, np.nan, -0.0], "f4"))
    for given, dtype in ((values, FP8), (np.arange(256, dtype="u1").view(FP8), "float32")):
        body = load(0, axes(given.shape)[0], given.dtype.name)
        op = Formula(shape=given.shape, dtype=dtype, body=body, sources=((given.size, given.dtype.name),))
        candidate = candidate_of(Variant(op), plans(op, device.gpu)[0])
        _, got = device.call("outcome", candidate, device.gpu, {next(iter(op.tensors)): given})
        np.testing.assert_array_equal(got, as_onnx_casts(given.astype("f4")))


@pytest.mark.parametrize(
    ("card", "template", "verdict"),
    [
        *((card, "mma", r"QMMA fp8 x\d+") for card in ("rtx4090", "rtx5090")),
        ("h100", "wgmma", r"QGMMA fp8 x\d+"),
        ("h100", "mma", r"HMMA x\d+"),
    ],
)
def test_the_verdict_names_the_type(tmp_path, card, template, verdict):
    conv = Conv(in_channels=64, out_channels=16, image=(16,), window=1, dtype=FP8, sums=True)
    plan = next(x for x in plans(conv, CARDS[card]) if x.template == template)
    kernel, _ = compile_kernel(candidate_of(Variant(conv), plan), CARDS[card])
    (cubin := tmp_path / "kernel.cubin").write_bytes(kernel.cubin)
    assert re.fullmatch(verdict, judge(kernel.cuda, kernel.ptx, disassemble(cubin)).summary)


@pytest.mark.parametrize("template", ["mma", "direct"])
def test_a_nan_passes_through_a_relu(device_for, template):
    device, groups = device_for(template), 32 if template == "direct" else 1
    conv = Conv(in_channels=32, out_channels=32, groups=groups, image=(4,), window=1, dtype=FP8, activation="relu")
    plan = next(x for x in plans(conv, device.gpu) if x.template == template)
    y = device.call("with_a_nan", candidate_of(Variant(conv), plan), device.gpu).astype("f4")
    assert np.isnan(y[0, 0, 0]) and np.isnan(y).sum() == 32 // groups


@pytest.mark.parametrize("template", ["mma", "wgmma"])
def test_a_long_sum_of_one_sign_loses_little(device_for, template):
    """Left to the instruction, it would come out some percent too small."""
    conv, rng = Conv(in_channels=8192, out_channels=16, image=(16,), window=1, dtype=FP8, sums=True), np.random
    x, w = (rng.default_rng(0).uniform(0, 100, shape).astype(FP8) for shape in (conv.x_shape, conv.w_shape))
    got = output_of(device_for(template), template, conv, {"x": x, "w": w})
    np.testing.assert_allclose(got[0], x[0].astype("f8") @ w[:, 0].astype("f8").T, rtol=0.008)
