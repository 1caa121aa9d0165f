"""Every template against NumPy, on seeded random shapes and settings: on the emulator, and on any GPU."""

import contextlib
import json
import os
import random
from dataclasses import replace

import numpy as np
import pytest

from tests.cases import ANY, FEATURES, always, candidate_of, case, offered
from tests.shapes import BOTH_LAYOUTS, random_conv
from tvmtc.kernels.candidate import TVMTC, Candidate
from tvmtc.kernels.catalogue import plans, summing_plans
from tvmtc.kernels.common.skipping import taps_in_reach
from tvmtc.kernels.norm_sums import ADDED, MASKED, NORM
from tvmtc.kernels.template import BACKWARD, STATISTICS, VIEWS
from tvmtc.record.measurement import VALID
from tvmtc.rewrite.variant import Variant
from tvmtc.toolchain import driver
from tvmtc.tuning.assignment import assign
from tvmtc.tuning.search.prior import Prior
from tvmtc.tuning.search.ranking import Ranking
from tvmtc.worker import Worker
from tvmtc.workload.activation import activate
from tvmtc.workload.cards import CARDS
from tvmtc.workload.conv import CHANNELS_FIRST, RESIDUAL, SUM, Conv
from tvmtc.workload.dtypes import FP8
from tvmtc.workload.expression import apply
from tvmtc.workload.layer import Layer

SEEDS = range(int(os.environ.get("TVMTC_TEST_SEEDS", "2")))
TOLERANCES = {"float16": 1e-3, "bfloat16": 4e-3, "tf32": 1e-4, "float32": 1e-4}


class Device:
    def __init__(self, gpu, environment):
        self.gpu, self.environment, self.worker = gpu, environment, Worker("tests.harness")

    def call(self, *arguments):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in self.environment.items():
                patch.setenv(name, value)
            try:
                return self.worker.call(*arguments, timeout=120)
            except Exception:
                self.worker.stop()
                raise

    def check(self, candidate, gpu=None, arrays=None):
        verdict, (got, again), want = self.call("run", candidate, gpu or self.gpu, arrays)
        assert verdict.outcome == VALID, (verdict, candidate)
        conv = candidate.variant.outer
        rtol, atol = (0, 0.502) if conv.quantized else (TOLERANCES[conv.dtype],) * 2
        if conv.dtype == FP8:  # half a step, and what its sums lose
            rtol, atol = 0.005 + (not conv.sums) / 16, 0.005 * np.sqrt(np.mean(want**2)) + 0.001
        np.testing.assert_allclose(got, want, rtol=rtol, atol=atol)
        np.testing.assert_array_equal(got, again, "two launches must give the same bits")


@pytest.fixture(scope="module", params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    on_gpu = request.param == "gpu"
    device = Device(driver.local_gpu(), {}) if on_gpu else Device(CARDS["h100"], request.getfixturevalue("emulated"))
    yield device
    device.worker.close()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("feature", FEATURES)
def test_template_agrees_with_numpy(device, feature, seed):
    if not offered(feature, device.gpu):
        pytest.skip("needs Hopper")
    device.check(*case(feature, seed, device.gpu))


@pytest.mark.parametrize(
    "feature",
    [
        *("mma", "mma cluster", "mma whole steps", "few", "few pooled", "wgmma", "wgmma resident", "wgmma teams"),
        *("wgmma halo", "wgmma halo resident", "wgmma multicast", "wgmma cluster", "wgmma shortcut", "wgmma int8"),
        *("mma gated bf16", "wgmma gated", "mma skipping", "wgmma skipping", "mma spread", "mma persistent"),
    ],
)
def test_dependent_launch_agrees(device, feature):
    if not device.gpu.hopper:
        pytest.skip("needs Hopper")
    candidate, gpu = case(feature, 0, device.gpu)
    device.check(replace(candidate, variant=replace(candidate.variant, dependent=True)), gpu)


@pytest.mark.parametrize(
    "feature", ["mma groups", "mma persistent", "wgmma trimmed", "wgmma halo", "wgmma multicast", "wgmma cluster"]
)
def test_running_backward_agrees(device, feature):
    if not offered(feature, device.gpu):
        pytest.skip("needs Hopper")
    candidate, gpu = case(feature, 0, device.gpu)
    knobs = {**candidate.schedule, BACKWARD: 1}
    device.check(Candidate.of(candidate.variant, TVMTC, candidate.template, knobs), gpu)


def test_a_phased_tile_finds_its_origin_without_the_shift_that_ptxas_gets_wrong(device):
    """The first upsampling of Stable Diffusion's U-Net, with fewer inputs."""
    if not device.gpu.hopper:
        pytest.skip("needs Hopper")
    conv = replace(UPSAMPLING, batch=2, in_channels=64, out_channels=1280, image=(8, 8), bias=True)
    knobs = {"bm": 64, "bn": 128, "bk": 64, "stages": 4, "halo": 8, "phased": 1}
    knobs |= dict.fromkeys(("warpgroups", "teams", "per_sm", "split"), 1)
    knobs |= dict.fromkeys(("buffers", "resident", "trim"), 0)
    device.check(Candidate.of(Variant(conv), TVMTC, "wgmma", knobs))


SLICED = {
    **dict.fromkeys(("mma", "mma odd channels", "mma cluster", "mma tf32", "mma transposed"), VIEWS),
    **dict.fromkeys(("wgmma buffers", "wgmma halo", "wgmma direct", "wgmma groups", "wgmma tf32"), VIEWS),
    **dict.fromkeys(("wgmma halo 3-D", "wgmma transposed", "direct depthwise", "direct transposed"), VIEWS),
    **dict.fromkeys(("wgmma shortcut",), ("x", "y")),
    **dict.fromkeys(("mma normed", "wgmma normed", "mma spread"), VIEWS),
    **dict.fromkeys(("few stem", "few staged", "few pooled"), ("y",)),
}


@pytest.mark.parametrize("feature", SLICED)
def test_slices_agree_and_leave_their_neighbours_alone(device, feature):
    if not offered(feature, device.gpu):
        pytest.skip("needs Hopper")
    candidate, gpu = case(feature, 0, device.gpu, lambda plan: plan.views == set(SLICED[feature]))
    conv, knobs, first = candidate.variant.outer, candidate.schedule, 8
    for name in SLICED[feature]:  # the residual lies in the buffer of x, if they have the same pixels, and never in y's
        knobs |= {f"{name}_pitch": 1024 + 8 * (name == "y"), f"{name}_first": first}
        first += -(-conv.tensors[name][-1] // 8) * 8
    got, want = device.call("in_slices", Candidate.of(candidate.variant, TVMTC, candidate.template, knobs), gpu)
    np.testing.assert_allclose(got, want, rtol=TOLERANCES[conv.dtype], atol=TOLERANCES[conv.dtype])


DEEP = {"batch": 2, "in_channels": 96, "window": 3, "padding": 1, "bias": True}
SUMMED = {
    "halo": (Conv(**DEEP, out_channels=128, image=(16, 24), residual=True), {"halo": 16, "bn": 128, "teams": 2}),
    "ragged channels": (Conv(**DEEP, out_channels=24, image=(16, 12)), {"halo": 0, "bm": 192, "warpgroups": 3}),
    "3-D bf16": (Conv(**DEEP, out_channels=16, image=(4, 8, 8), dtype="bfloat16"), {"halo": 8, "bm": 128}),
}


@pytest.mark.parametrize("name", SUMMED)
def test_statistics_are_exact_far_from_zero(device, name):
    if not device.gpu.hopper:
        pytest.skip("needs Hopper")
    (conv, knobs), gpu = SUMMED[name], replace(device.gpu, sms=1)
    plan = next(x for x in plans(conv, gpu) if x.statistics and knobs.items() <= x.knobs.items())
    candidate = Candidate.of(Variant(conv), TVMTC, plan.template, {**plan.knobs, STATISTICS: 1, BACKWARD: 1})
    y, want, statistics = device.call("with_statistics", candidate, gpu, 1000 if conv.dtype == "float16" else 100)
    np.testing.assert_allclose(y, want, rtol=TOLERANCES[conv.dtype])
    y, means, squares = y.reshape(conv.batch, -1, conv.out_channels), statistics[..., 0], statistics[..., 1]
    np.testing.assert_allclose(means.mean(axis=1), y.mean(axis=1), rtol=1e-6)
    np.testing.assert_allclose(squares.sum(axis=1) / y.shape[1] + means.var(axis=1), y.var(axis=1), rtol=1e-4)


WIDE = {"batch": 3, "in_channels": 72, "out_channels": 72, "image": (15, 14), "window": 3, "padding": 1}
BEFORE_NORM, AFTER_NORM = Conv(**WIDE, training=True, bias=True), Conv(**WIDE, direction="dgrad")
NORMED = {
    "ragged": (BEFORE_NORM, {}, lambda p: p.teams > 1 and p.bn > p.panel and not p.halo),
    "trimmed bf16": (replace(BEFORE_NORM, dtype="bfloat16"), {}, lambda p: p.rows < p.bm and p.warpgroups > 1),
    "halo multicast": (replace(BEFORE_NORM, out_channels=64), {}, lambda p: p.halo and p.pair > 1 and p.slabs > 1),
    "groups": (replace(BEFORE_NORM, in_channels=32, out_channels=64, groups=2, image=(16, 16)), {}, always),
    "gradient": (AFTER_NORM, {}, lambda p: p.halo and p.teams > 1),
    "masked phases": (replace(AFTER_NORM, stride=2, in_channels=64), {MASKED: 1}, lambda p: p.teams > 1),
    "added masked bf16": (replace(AFTER_NORM, dtype="bfloat16"), {ADDED: 1, MASKED: 1}, lambda p: p.rows < p.bm),
}


@pytest.mark.parametrize("name", NORMED)
def test_a_batch_norms_sums_are_exact_far_from_zero(device, name):
    if not device.gpu.hopper:
        pytest.skip("needs Hopper")
    (conv, knobs, wanted), gpu = NORMED[name], replace(device.gpu, sms=4)
    plan = next(filter(wanted, summing_plans(conv, gpu, {**knobs, NORM: 1})))
    mean = 1000 if conv.dtype == "float16" else 100
    arrays, want, ((got, sums), again) = device.call("with_norm_sums", candidate_of(Variant(conv), plan), gpu, mean)
    want = np.where(arrays.get("mask", 1) > 0, want + arrays.get("addend", 0), 0)
    np.testing.assert_allclose(got, want, rtol=2 * TOLERANCES[conv.dtype], atol=4 * TOLERANCES[conv.dtype])
    assert np.array_equal(got, again[0]) and np.array_equal(sums, again[1])
    if conv.direction == "fwd":
        np.testing.assert_allclose(sums, [got.mean(axis=(0, 1, 2)), got.var(axis=(0, 1, 2))], rtol=1e-5)
    else:
        terms = np.array([got, got * (arrays["norm_x"] - arrays["norm_mean"])])
        np.testing.assert_allclose(sums, terms.sum(axis=(1, 2, 3)), atol=1e-4)


def test_one_buffer_holds_x_the_residual_and_y(device):
    conv = Conv(in_channels=24, out_channels=40, image=(9, 11), window=1, residual=True)
    slices = {"x_first": 40, "y_first": 64, **{f"{name}_pitch": 112 for name in VIEWS}}
    for plan in {plan.template: plan for plan in plans(conv, device.gpu)}.values():
        candidate = Candidate.of(Variant(conv), TVMTC, plan.template, {**plan.knobs, **slices})
        np.testing.assert_allclose(*device.call("in_slices", candidate, device.gpu), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("knobs", "problem"),
    [
        ({"x_pitch": 36}, "16 bytes"),
        ({"y_pitch": 64, "y_first": 4}, "16 bytes"),
        ({"y_pitch": 64, "y_first": 40}, "within its pitch"),
        ({"x_first": 8}, "within its pitch"),
        ({"residual_pitch": 64}, "no slice for residual"),
        ({"x_pitch": 1 << 26}, "elements"),
        ({STATISTICS: 1}, "gives no statistics"),
        ({NORM: 1}, "gives no sums"),
    ],
)
def test_what_a_kernel_cannot_take_is_refused(knobs, problem):
    conv, gpu = Conv(in_channels=32, out_channels=32, image=(8, 8), window=1), CARDS["rtx3090"]
    plan = plans(conv, gpu)[0]
    with pytest.raises(ValueError, match=problem):
        _ = type(plan)(conv, gpu, {**plan.knobs, **knobs}).arguments


def test_prologues_and_skipping_agree_on_ampere(emulated):
    ampere = Device(CARDS["rtx3090"], {**emulated, "TVMTC_EMULATOR_GPU": "rtx3090"})
    with contextlib.closing(ampere.worker):
        for feature in ("mma normed", "mma gated bf16", "mma skipping"):
            ampere.check(*case(feature, 0, ampere.gpu))


ATROUS = Conv(in_channels=2048, out_channels=256, image=(65, 65), window=3, dilation=24, padding=24)
UPSAMPLING = Conv(in_channels=256, out_channels=256, image=(256, 256), window=4, stride=2, padding=1, transposed=True)


@pytest.mark.parametrize(
    ("card", "conv", "knobs"),
    [
        ("h100", Conv(in_channels=32, out_channels=32, image=(96, 96, 96), window=3, padding=1), ["halo"]),
        ("h100", ATROUS, ["skip", "overlay"]),
        ("rtx3090", ATROUS, ["skip"]),
        ("h100", UPSAMPLING, ["phased"]),
    ],
    ids=str,
)
def test_the_performance_model_picks_the_knob_that_suits_a_layer(card, conv, knobs):
    (favourite, _), *_ = Ranking(Variant(conv), CARDS[card], Prior()).favourites(1)
    assert all(favourite.schedule[name] for name in knobs), favourite


@pytest.mark.parametrize("layout", BOTH_LAYOUTS)
def test_every_channel_padding_agrees(device, layout):
    """TFLite's SAME on a stride-2 stem pads 2 before and 3 after."""
    shape = {"image": (16, 24), "window": (7, 7), "stride": 2, "padding": ((2, 3), (2, 3)), "layout": layout}
    layer = Layer(name="stem", workload=Conv(batch=2, in_channels=3, out_channels=24, residual=True, **shape))
    variants = assign(layer, device.gpu, TVMTC, dtype=None, pad=None, connected=False).variants
    assert [variant.inner.in_channels for variant in variants] == [3] * (layout == CHANNELS_FIRST) + [3, 4, 8, 16]
    for variant in variants:
        device.check(candidate_of(variant, plans(variant.inner, device.gpu)[0]))


@pytest.mark.parametrize("seed", SEEDS)
def test_transposing_odd_sizes(device, seed):
    rng = random.Random(seed)
    variant = Variant(random_conv(rng, **ANY, layouts=(CHANNELS_FIRST,), residual=True), transposed=True)
    device.check(candidate_of(variant, rng.choice(plans(variant.inner, device.gpu))))


@pytest.mark.parametrize(
    "conv",
    [
        Conv(in_channels=512, out_channels=1000, image=(1, 1), window=(1, 1), bias=True),
        Conv(in_channels=8, out_channels=16, image=(90,), window=(41,), padding=20),  # too many taps for a bit mask
        Conv(in_channels=16, out_channels=8, image=(5, 6), window=(1, 2), padding=((2, 0), (3, 4))),
        Conv(in_channels=3, out_channels=32, image=(32, 48), window=(16, 16), stride=16),
        Conv(
            batch=2, in_channels=3, out_channels=24, image=(13, 20), window=(6, 6), stride=2, padding=((2, 2), (2, 3))
        ),
    ],
    ids=str,
)
def test_unusual_shapes_on_each_template_that_takes_them(device, conv):
    for plan in {plan.template: plan for plan in plans(conv, device.gpu)}.values():
        device.check(candidate_of(Variant(conv), plan))


TF32_LAYER = Conv(in_channels=32, out_channels=32, image=(16, 16), window=(3, 3), padding=1, dtype="tf32")
TF32_PATHS = {
    "mma": ("mma", TF32_LAYER, {}),
    "mma dgrad": ("mma", replace(TF32_LAYER, direction="dgrad"), {}),
    "few": ("few", replace(TF32_LAYER, in_channels=3), {}),
    "wgrad": ("mma_wgrad", replace(TF32_LAYER, direction="wgrad"), {}),
    "wgmma im2col": ("wgmma", TF32_LAYER, {"halo": 0}),
    "wgmma halo": ("wgmma", TF32_LAYER, {"halo": 8}),
    "wgmma pointwise": ("wgmma", replace(TF32_LAYER, in_channels=128, window=(1, 1), padding=0), {}),
    "wgmma groups dgrad": ("wgmma", replace(TF32_LAYER, groups=2, direction="dgrad"), {}),
}


@pytest.mark.parametrize("path", TF32_PATHS)
def test_tf32_operands_are_rounded_and_not_cut(device, path):
    """Cutting one operand alone gives a bias of -3.3e-4."""
    template, conv, knobs = TF32_PATHS[path]
    if template == "wgmma" and not device.gpu.hopper:
        pytest.skip("needs Hopper")
    plan = next(x for x in plans(conv, device.gpu) if x.template == template and knobs.items() <= x.knobs.items())
    assert abs(device.call("bias_of", candidate_of(Variant(conv), plan), device.gpu)) < 5e-5


EPILOGUES = {
    **{name: {"activation": name} for name in ("gelu", "gelu_tanh", "mish")},
    "gated": {"tail": activate("silu", SUM) * RESIDUAL - apply("abs", SUM), "residual": True},
}


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize(("template", "channels"), [("mma", 32), ("wgmma", 32), ("few", 4), ("direct", 4)])
def test_every_template_fuses_any_epilogue(device, template, channels, epilogue, dtype):
    shape = {"in_channels": channels, "out_channels": 16, "image": (6, 8), "window": 3, "padding": 1, "bias": True}
    conv = Conv(**shape, dtype=dtype, rounded=dtype == "int8" and epilogue != "gelu", **EPILOGUES[epilogue])
    if not offered(template, device.gpu):
        pytest.skip("needs Hopper")
    assert Conv.from_json(json.loads(json.dumps(conv.to_json()))) == conv
    device.check(candidate_of(Variant(conv), next(x for x in plans(conv, device.gpu) if x.template == template)))


@pytest.mark.parametrize(
    "fused",
    [{"activation": "relu6"}, {"activation": "relu", "pool": ((2, 2), (2, 2))}, {"prologue": (False, True, True)}],
    ids=str,
)
@pytest.mark.parametrize("channels", [4, 32])
def test_no_template_swallows_a_nan(device, channels, fused):
    conv = Conv(in_channels=4 if "pool" in fused else channels, out_channels=16, image=(6, 8), window=1, **fused)
    for plan in {plan.template: plan for plan in plans(conv, device.gpu)}.values():
        y = device.call("with_a_nan", candidate_of(Variant(conv), plan), device.gpu)
        assert np.isnan(y[0, 0, 0]).all() and np.isfinite(y[0, 2:]).all(), plan.template


@pytest.mark.parametrize("seed", range(20))
def test_skipping_keeps_every_tap_that_meets_the_image(seed):
    rng = random.Random(seed)
    wide = {"dilation": rng.randint(1, 9), "padding": rng.randint(0, 12), "ranks": (1, 2)}
    conv, pixels = random_conv(rng, channels=(8,), outputs=(8,), **wide), rng.choice((16, 50))
    starts = np.arange(0, conv.pixels, pixels)
    for start, low, count in zip(starts, *taps_in_reach(conv, starts, pixels, np.minimum, np.maximum), strict=True):
        tile = np.arange(start, min(start + pixels, conv.pixels))
        samples, lines, *_ = np.unravel_index(tile, (conv.batch, *conv.out_image))
        at = lines[:, None] * conv.stride[0] + np.arange(conv.window[0]) * conv.dilation[0] - conv.padding[0][0]
        met = np.flatnonzero(((at >= 0) & (at < conv.image[0])).any(axis=0))
        assert 0 <= low < low + count <= conv.window[0] and set(met) <= set(range(low, low + count))
        if samples[0] == samples[-1] and conv.stride[0] == 1:
            assert count == max(1, len(met))


def test_streaming_stores_agree(device):
    """They are offered only where the tensors far outgrow L2."""
    gpu, conv = replace(device.gpu, l2_bytes=256), Conv(in_channels=1, out_channels=8, image=(9, 12), window=3)
    device.check(candidate_of(Variant(conv), next(p for p in plans(conv, gpu) if p.knobs.get("streaming"))), gpu)


def test_large_pixels_are_summed_in_fp32(device):
    """With pixels up to 255 and positive weights the sums pass 2048, where fp16 would drop whole units at each step."""
    conv = Conv(in_channels=3, out_channels=16, image=(22, 22), window=(7, 7), stride=2)
    rng = np.random.default_rng(0)
    arrays = {"x": rng.integers(0, 256, conv.x_shape).astype("f2"), "w": rng.random(conv.w_shape).astype("f2")}
    for plan in {plan.template: plan for plan in plans(conv, device.gpu)}.values():
        device.check(candidate_of(Variant(conv), plan), arrays=arrays)


@pytest.mark.parametrize("feature", ["mma cluster", "wgmma teams", "wgmma direct", "wgmma int8", "few staged"])
def test_a_schedule_serves_another_epilogue(device, feature):
    """As the picker borrows one: where the plan has no objection."""
    if not offered(feature, device.gpu):
        pytest.skip("needs Hopper")
    candidate, gpu = case(feature, 0, device.gpu)
    conv = candidate.variant.outer
    changes = {"bias": not conv.bias, "residual": not conv.residual, "activation": "gelu", "rounded": conv.quantized}
    device.check(candidate.varied(outer=replace(conv, slope=0, **changes)), gpu)


@pytest.mark.parametrize("y_zero", [-128, 0])
def test_a_staged_int8_relu_clips_at_any_zero_point(device, y_zero):
    if not device.gpu.hopper:
        pytest.skip("needs Hopper")
    shape = {"in_channels": 64, "out_channels": 128, "image": (12, 12), "window": 1}
    conv = Conv(**shape, dtype="int8", bias=True, residual=True, activation="relu")
    plan = next(x for x in plans(conv, device.gpu) if x.template == "wgmma" and x.buffers)
    device.check(candidate_of(Variant(conv), plan), arrays=conv.inputs() | {"y_zero": np.array(y_zero, np.int32)})
