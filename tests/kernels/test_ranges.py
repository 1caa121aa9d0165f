"""Kernels that take their extents at run time: one build, checked at both ends of its range and between."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest

from tests.cases import case, offered
from tests.kernels.test_attention import attention
from tests.kernels.test_mobile_blocks import excite, expansion
from tests.kernels.test_pair import pair
from tests.kernels.test_templates import SEEDS, device  # noqa: F401
from tvmtc.errors import UserError
from tvmtc.kernels.candidate import TVMTC, Candidate
from tvmtc.kernels.catalogue import TEMPLATES, has_plan, plan_of, plans
from tvmtc.kernels.common.sizes import cdiv, round_up
from tvmtc.kernels.template import BACKWARD, STATISTICS
from tvmtc.record.measurement import VALID
from tvmtc.rewrite.variant import Variant
from tvmtc.tuning import probing
from tvmtc.tuning.builder.compile import build
from tvmtc.tuning.search.prior import Prior
from tvmtc.worker import WorkerError
from tvmtc.workload.cards import CARDS
from tvmtc.workload.conv import Conv
from tvmtc.workload.extent import Varies, ranged
from tvmtc.workload.product import Product

# ruff: noqa: F811

H100 = CARDS["h100"]
N, H, W = ranged("n", 1, 3), ranged("h", 3, 21), ranged("w", 1, 26)
FEATURES = [
    *(
        "mma",
        "mma spread uint8",
        "mma int8 transposed",
        "mma gated bf16",
        "mma skipping",
        "mma persistent",
        "wgmma teams",
        "wgmma cluster",
    ),
    *("wgmma multicast halo", "wgmma shortcut", "wgmma int8 buffers halo", "few stem", "few pooled int8"),
    *("direct depthwise", "direct transposed uint8"),
]


def points(op, rng):
    ends = [{x.name: getattr(x, end) for x in op.symbols} for end in ("least", "most")]
    return ends + [{x.name: rng.randrange(x.least, x.most + 1, x.step) for x in op.symbols} for _ in range(2)]


def widened(conv, step):
    """From the smallest images that it takes to some beyond its own."""
    for smallest in range(1, 99):
        sizes = conv.shortcut.image if conv.shortcut else conv.image
        image = tuple(ranged(f"s{at}", smallest, max(size, smallest) + 2 * step, step) for at, size in enumerate(sizes))
        side = conv.shortcut and conv.shortcut._replace(image=image)
        image = tuple(map(cdiv, image, side.stride)) if side else image
        try:
            return replace(conv, batch=ranged("n", 1, max(2, conv.batch)), image=image, shortcut=side)
        except (UserError, Varies):
            continue


def check(device, candidate, gpu):
    every = points(candidate.variant.outer, random.Random(0))
    for values, verdict in zip(every, device.call("over_range", candidate, gpu, every), strict=True):
        assert verdict.outcome == VALID, (verdict, values, candidate)


@pytest.mark.parametrize("seed", SEEDS[::2])
@pytest.mark.parametrize("feature", FEATURES)
def test_a_setting_for_one_shape_is_right_at_all(device, feature, seed):
    if not offered(feature, device.gpu):
        pytest.skip("needs Hopper")
    for attempt in range(20):
        fixed, gpu = case(feature, f"{seed} {attempt}", device.gpu)
        conv = widened(fixed.variant.outer, step=4 if attempt % 2 else 1)
        knobs = {**TEMPLATES[fixed.template].suited(conv, fixed.schedule), BACKWARD: len(feature) % 2}
        if has_plan(candidate := Candidate.of(Variant(conv, dependent=gpu.hopper), TVMTC, fixed.template, knobs), gpu):
            return check(device, candidate, gpu)
    raise AssertionError("no setting takes a range")


TOKENS = ranged("t", 1, 150)
OTHERS = {
    "attention": attention(TOKENS + 3, TOKENS, 24, 40, stack=(N, 2), bias=(1, 2, TOKENS + 3)),
    "pair": pair(N * TOKENS, 40, 150, 42),
    "expansion": expansion(N, (H, W), 16, 34, 3, 2),
    "excite": excite(N, H * W, 72, 20),
    "mma": Product.of(N, TOKENS, TOKENS, round_up(TOKENS, 8), "float16"),
    "wgmma": Product.of(N, TOKENS, round_up(TOKENS, 64), round_up(TOKENS, 64), "float16"),
}


@pytest.mark.parametrize("seed", SEEDS[::2])
@pytest.mark.parametrize("template", OTHERS)
def test_other_operators(device, template, seed):
    if not offered(template, device.gpu):
        pytest.skip("needs Hopper")
    gpu = replace(device.gpu, sms=2)
    plan = random.Random(seed).choice([x for x in plans(OTHERS[template], gpu) if x.template == template])
    check(device, Candidate.of(Variant(plan.given), TVMTC, template, plan.knobs), gpu)


def test_statistics_leave_out_what_lies_outside_the_image(device):
    if not device.gpu.hopper:
        pytest.skip("needs Hopper")
    conv = Conv(batch=N, in_channels=96, out_channels=48, image=(H, W), window=3, padding=1, bias=True)
    knobs = {"bm": 128, "bn": 64, "bk": 32, "stages": 3, "halo": 16, "multicast": 1, "resident": 0, "trim": 0}
    knobs |= dict.fromkeys(("warpgroups", "teams", "per_sm", "split", "buffers", STATISTICS), 1)
    candidate = Candidate.of(Variant(conv), TVMTC, "wgmma", knobs)
    for values in ({"n": 2, "h": 19, "w": 11}, {"n": 1, "h": 3, "w": 17}):
        y, want, statistics = device.call("with_statistics", candidate, replace(device.gpu, sms=2), 1000, values)
        np.testing.assert_allclose(y, want, rtol=1e-3)
        y, means, squares = y.reshape(len(y), -1, conv.out_channels), statistics[..., 0], statistics[..., 1]
        np.testing.assert_allclose(means.mean(axis=1), y.mean(axis=1), rtol=1e-6)
        np.testing.assert_allclose(squares.sum(axis=1) / y.shape[1] + means.var(axis=1), y.var(axis=1), rtol=1e-3)


def test_a_kernel_refuses_a_shape_outside_its_range(device):
    op = OTHERS["excite"]
    plan = plans(op, device.gpu)[0]
    candidate = Candidate.of(Variant(op), TVMTC, plan.template, plan.knobs)
    with pytest.raises(WorkerError, match="h must be from 3 to 21"):
        device.call("over_range", candidate, device.gpu, [{"n": 1, "h": 22, "w": 1}])


WHOLE = {"batch": ranged("n", 1, 8), "image": (ranged("h", 16, 64), ranged("w", 16, 64))}
PROBES = [{"n": 2, "h": 32, "w": 32}, {"n": 1, "h": 41, "w": 57}, {"n": 5, "h": 24, "w": 19}]


@pytest.mark.parametrize("card", ["h100", "rtx3090"])
def test_the_favourite_divides_by_multiplying_and_spills_nothing(card):
    conv, gpu = Conv(**WHOLE, in_channels=128, out_channels=128, window=3, stride=2, padding=1), CARDS[card]
    (candidate, _), *_ = probing.favourites(Variant(conv), Prior(gpu.sm), 1, gpu, PROBES)
    built = build(candidate, gpu)
    assert built.symbols == ("h", "n", "w") and built.arguments[0] == ((math.prod(conv.x_shape),), "float16")
    assert not built.spilled_bytes and "div." not in built.ptx and "rem." not in built.ptx


def test_a_patch_embedding_is_not_judged_by_a_width_that_folds():
    """A kernel for 32 pixels alone would read each row of a patch as one pixel."""
    conv = Conv(**WHOLE, in_channels=12, out_channels=32, window=4, stride=4)
    round_width, odd_width = ([{"n": 8, "h": 64, "w": w}] for w in (32, 33))
    found = [probing.favourites(Variant(conv), Prior(), 1, H100, x) for x in (round_width, odd_width)]
    assert found[0] == found[1]


def test_logged_kernels_serve_a_range_without_what_one_shape_alone_allows():
    conv = Conv(**WHOLE, in_channels=4, out_channels=64, window=7, stride=2, padding=3)
    fixed = conv.at(PROBES[0])
    few = [x for x in plans(fixed, H100) if x.template == "few" and x.knobs["copy_width"] == 8]
    timed = [(Candidate.of(Variant(fixed), TVMTC, "few", few[0].knobs), 3.0)]
    ((kernel, _),) = probing.from_logs(timed, conv, Prior(H100.sm), H100, PROBES)
    assert plan_of(kernel, H100).knobs == {**few[0].knobs, "copy_width": 4}
