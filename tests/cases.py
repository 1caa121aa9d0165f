"""A seeded random candidate for each feature of each template."""

import random
from dataclasses import replace
from unittest import mock

from tests.shapes import BOTH_LAYOUTS, random_conv
from tvmtc.kernels import catalogue
from tvmtc.kernels.candidate import TVMTC, Candidate
from tvmtc.kernels.catalogue import plans
from tvmtc.rewrite.variant import Variant
from tvmtc.workload.conv import CHANNELS_FIRST, CHANNELS_LAST

ANY = {"channels": (5, 6, 12, 16, 24, 40, 64, 72), "outputs": (1, 3, 10, 20, 32, 56, 64, 100)}
EIGHTS = {"channels": (8, 16, 24, 32, 64, 72, 128), "outputs": (8, 24, 32, 64, 72, 96, 128, 200)}
LARGE = {"channels": (64,), "outputs": (128, 256), "pixels": 500}
DEEP = ANY | {"channels": (72, 100, 128), "pixels": 60}
IMAGES = EIGHTS | {"stride": 1, "pixels": 600}
STRIDED = EIGHTS | {"stride": 2, "dilation": 1, "pixels": 900}
VOLUMES = {"channels": (24, 32, 72), "outputs": (24, 32), "stride": 1, "pixels": 5000, "ranks": (3,)}
FEW = {"channels": (1, 2, 3, 3, 4), "outputs": (1, 5, 8, 19, 32, 40, 64), "layouts": BOTH_LAYOUTS}
BF16, TF32, INT8, PLANAR = {"dtype": "bfloat16"}, {"dtype": "tf32"}, {"dtype": "int8"}, {"layouts": (CHANNELS_FIRST,)}
BARE = {"bias": False, "residual": False, "activation": "none", "slope": 0.0}
DGRAD, WGRAD = BARE | {"direction": "dgrad"}, BARE | {"direction": "wgrad"}
STEMS = {"channels": (1, 3, 3, 4, 8), "outputs": (6, 32, 64, 104), "pixels": 2000} | WGRAD
SUMS = BARE | {"bias": True, "rounded": False, "sums": True}
NARROWING = {"channels": (32, 48, 64), "outputs": (4, 24, 32), "pixels": 700}
DEPTHWISE = {"channels": (1,), "outputs": (1,), "groups": (3, 8, 12, 16, 40), "layouts": BOTH_LAYOUTS}
GROUPED = DEPTHWISE | {"channels": (1, 2, 3), "outputs": (1, 2, 3, 4, 6), "groups": (2, 4, 5, 8)}
NARROW = {"channels": (6, 9, 16, 27), "outputs": (1, 2, 3), "layouts": BOTH_LAYOUTS}
TRAINING = {"training": True}
POOLED = {"channels": (1, 3, 4), "outputs": (8, 24, 64), "pixels": 1600, "residual": False, "pooled": True}
DILATED = {"channels": (64, 72), "outputs": (24, 64), "pixels": 900, "window": 3, "dilation": 7, "padding": 7}
UPSAMPLING = {"channels": (24, 80), "outputs": (64,), "ranks": (2,), "image": (15, 16), "transposed": True}
UPSAMPLING |= {"window": 4, "stride": 2, "padding": 1, "dilation": 1}
POINTWISE = {"window": 1, "stride": 1, "padding": 0, "pixels": 200}
WALKED = ANY | POINTWISE | {"pixels": 1500}
JOINED = EIGHTS | {"channels": (16, 32, 64, 128), "shortcut": (8, 40, 64, 128), "residual": False}
NORMED, GATED = POINTWISE | {"prologue": (False, True, True)}, POINTWISE | {"prologue": (True, False, False)}
SHUFFLED = EIGHTS | {"ranks": (2,), "groups": (1,), "outputs": (12, 48, 96), "shuffle": (2, 3), "residual": False}
SAME = {"channels": (64, 128), "outputs": (24, 64), "window": 3, "stride": 1, "dilation": 1, "padding": 1}
FP32, UINT8, TRANSPOSED = {"dtype": "float32"}, {"dtype": "uint8"}, {"transposed": True, "pixels": 80}


def always(plan):
    return True


# name: (template, shapes, SMs, which settings). With few SMs a persistent block takes several tiles.
FEATURES = {
    "mma": ("mma", ANY, 4, lambda p: p.split.parts == 1),
    "mma odd channels": ("mma", ANY | {"channels": (1, 3, 7, 17)}, 4, always),
    "mma whole steps": ("mma", EIGHTS | {"channels": (64, 128)}, 4, lambda p: p.steps > p.stages),
    "mma large warp tile": ("mma", LARGE, 2, lambda p: p.sums >= 96),
    "mma groups": ("mma", ANY | {"groups": (2, 3)}, 132, always),
    "mma warps across depth": ("mma", ANY, 132, lambda p: p.warps_k > 1 and p.split.blocks == 1),
    "mma cluster": ("mma", ANY, 132, lambda p: p.split.blocks > 1),
    "mma cluster and warps": ("mma", EIGHTS, 132, lambda p: p.split.blocks > 2 and p.warps_k > 1),
    "mma spread": ("mma", DEEP | {"groups": (1, 2)}, 132, lambda p: p.spread and p.split.overlaid),
    "mma spread uint8": ("mma", DEEP | UINT8, 132, lambda p: p.spread > 2 and p.warps_k == 1),
    "mma two stages": ("mma", LARGE | {"channels": (72, 128)}, 2, lambda p: p.stages == 2 < p.steps),
    "mma persistent": ("mma", WALKED | {"groups": (1, 2)}, 1, lambda p: p.rounds > 2 and p.steps > 1),
    "mma persistent uint8 one step": ("mma", WALKED | UINT8, 1, lambda p: p.rounds > 3 and p.steps == 1),
    "mma persistent normed": ("mma", ANY | NORMED | {"pixels": 1500}, 1, lambda p: p.rounds > 1),
    "mma halo": ("mma", SAME | {"channels": (96, 192)}, 2, lambda p: p.halo and p.steps > 2 * p.conv.taps),
    "mma halo spread groups": ("mma", SAME | {"groups": (2,)}, 132, lambda p: p.halo and p.spread and p.warps_k > 1),
    "mma halo int8 dilated": ("mma", SAME | INT8 | {"dilation": 2, "padding": 2}, 2, lambda p: p.halo),
    "wgmma": ("wgmma", EIGHTS, 2, lambda p: p.rounds > 2 and p.teams == 1 and p.bk == 64),
    "wgmma narrow steps": ("wgmma", EIGHTS, 3, lambda p: p.bk < 64),
    "wgmma teams": ("wgmma", EIGHTS, 2, lambda p: p.teams == 2 and p.rounds > 2),
    "wgmma resident": ("wgmma", EIGHTS, 3, lambda p: p.resident and p.rounds > 2),
    "wgmma trimmed": ("wgmma", EIGHTS, 5, lambda p: p.rows < p.bm and p.m_tiles > 2),
    "wgmma buffers": ("wgmma", EIGHTS | {"residual": True}, 1, lambda p: p.rounds > p.buffers > p.teams),
    "wgmma warpgroups": ("wgmma", EIGHTS, 2, lambda p: p.warpgroups > 1 and p.split.blocks == 1),
    "wgmma setmaxnreg": ("wgmma", LARGE, 2, lambda p: p.rebalance),
    "wgmma groups": ("wgmma", EIGHTS | {"groups": (2, 3), "outputs": (16, 32, 64)}, 4, always),
    "wgmma groups of 24": (
        "wgmma",
        IMAGES | {"groups": (3,), "channels": (24,), "outputs": (24,)},
        2,
        lambda p: p.bn == 24 and p.halo,
    ),
    "wgmma halo": ("wgmma", IMAGES, 2, lambda p: p.halo and not p.resident and p.rounds > 2),
    "wgmma halo resident": ("wgmma", IMAGES, 2, lambda p: p.halo and p.resident and p.bk == 64 and p.bm > 64),
    "wgmma halo 3-D": ("wgmma", VOLUMES, 2, lambda p: p.halo and p.halo.planes > 1 and p.buffers and p.teams > 1),
    "wgmma direct halo 3-D": ("wgmma", VOLUMES, 2, lambda p: p.halo and not p.buffers and p.channel_steps > 1),
    "wgmma direct": ("wgmma", EIGHTS | {"outputs": (3, 21, 36, 64)}, 3, lambda p: not p.buffers and p.cluster == 1),
    "wgmma direct halo": ("wgmma", IMAGES | {"outputs": (3, 21, 64)}, 2, lambda p: p.halo and not p.buffers),
    "wgmma multicast": ("wgmma", EIGHTS, 4, lambda p: p.pair > 1 and p.rounds > 1 and p.m_tiles % 2),
    "wgmma multicast halo": ("wgmma", IMAGES, 4, lambda p: p.pair > 1 and p.halo and p.m_tiles % 2),
    "wgmma cluster": ("wgmma", EIGHTS, 132, lambda p: p.split.blocks > 1),
    "few": ("few", FEW, 2, always),
    "few stem": ("few", FEW | {"channels": (3,), "outputs": (64,), "pixels": 900}, 2, always),
    "few channels-first": ("few", FEW | {"layouts": (CHANNELS_FIRST,)}, 2, always),
    "few folded": ("few", FEW | {"outputs": (1, 4, 8)}, 2, lambda p: p.knobs["fold"] > 1),
    "few staged": ("few", FEW, 2, lambda p: p.knobs["staged_store"]),
    "few bf16": ("few", FEW | BF16, 2, always),
    "few tf32": ("few", FEW | TF32, 2, always),
    "few tf32 channels-first": ("few", FEW | TF32 | {"channels": (1,)} | PLANAR, 2, always),
    "few int8": ("few", FEW | INT8 | {"channels": (2, 4, 10, 16), "layouts": (CHANNELS_LAST,)}, 2, always),
    "few int8 stem": ("few", {"channels": (1, 3), "outputs": (64,), "stride": 2, "pixels": 900} | INT8, 2, always),
    "few tf32 channels-first staged": (
        "few",
        FEW | TF32 | {"channels": (1,)} | PLANAR,
        2,
        lambda p: p.warp.stage_bytes,
    ),
    "few training": ("few", FEW | TRAINING, 2, lambda p: p.gathers_weights),
    "few training tf32": ("few", FEW | TF32 | TRAINING, 2, lambda p: p.gathers_weights),
    "few training tf32 channels-first": ("few", FEW | TF32 | TRAINING | {"channels": (1,)} | PLANAR, 2, always),
    "few pooled": ("few", POOLED, 2, lambda p: p.tiling.rounds > 1),
    "few pooled bf16": ("few", POOLED | BF16, 2, lambda p: p.pooling.band > 1 and p.tiling.rounds > 1),
    "few pooled channel sets": ("few", POOLED | {"outputs": (88, 136)}, 8, lambda p: p.tiling.channel_sets > 1),
    "few dgrad": ("few", {"channels": (3, 16), "outputs": (1, 4, 8), "stride": 1} | DGRAD, 2, always),
    "mma bf16": ("mma", ANY | BF16, 4, always),
    "mma tf32": ("mma", ANY | TF32, 4, always),
    "mma int8": ("mma", ANY | INT8, 4, lambda p: p.split.parts == 1),
    "mma int8 wide": ("mma", LARGE | INT8, 2, lambda p: p.run == 16),
    "mma int8 cluster": ("mma", EIGHTS | INT8, 132, lambda p: p.split.blocks > 1),
    "mma int8 transposed": ("mma", ANY | INT8 | {"transposed": True, "pixels": 80}, 4, always),
    "mma uint8": ("mma", ANY | {"dtype": "uint8", "groups": (1, 2)}, 4, lambda p: p.split.parts == 1),
    "mma uint8 warps across depth": ("mma", EIGHTS | {"dtype": "uint8"}, 132, lambda p: p.split.warps_k > 1),
    "mma channels-first": ("mma", EIGHTS | PLANAR | {"groups": (1, 2)}, 4, always),
    "mma channels-first int8": ("mma", EIGHTS | PLANAR | INT8, 4, always),
    "mma channels-first tf32 dgrad": ("mma", EIGHTS | PLANAR | TF32 | DGRAD, 4, always),
    "mma transposed": ("mma", ANY | {"transposed": True, "groups": (1, 2), "pixels": 80}, 4, lambda p: p.view.dealt),
    "mma dgrad": ("mma", ANY | DGRAD | {"groups": (1, 2)}, 4, always),
    "mma dgrad of transposed": ("mma", ANY | DGRAD | {"transposed": True, "pixels": 80}, 4, always),
    "wgmma shortcut": ("wgmma", JOINED, 2, lambda p: p.rounds > 1 and not p.conv.parts[1].pointwise),
    "wgmma shortcut resident bf16": ("wgmma", JOINED | BF16, 2, lambda p: p.resident and p.conv.parts[1].pointwise),
    "wgmma shortcut cluster": ("wgmma", JOINED, 132, lambda p: p.split.blocks > 1),
    "mma normed": ("mma", ANY | NORMED, 4, lambda p: p.conv.depth % p.bk and p.steps > 1),
    "mma gated bf16": ("mma", ANY | GATED | BF16, 132, lambda p: p.gains.samples > 1 and p.warps_k > 1),
    "wgmma normed": ("wgmma", EIGHTS | NORMED, 2, lambda p: p.conv.depth % p.bk and p.steps > 1 and p.rounds > 1),
    "wgmma gated": ("wgmma", EIGHTS | GATED | {"batch": 40, "pixels": 12}, 2, lambda p: p.slabs > 1 and p.rounds > 1),
    "wgmma normed per sample bf16 cluster": (
        "wgmma",
        EIGHTS | POINTWISE | BF16 | {"prologue": (True, True, True)},
        132,
        lambda p: p.gains.samples > 1 and p.split.blocks > 1,
    ),
    "mma shuffled": ("mma", SHUFFLED, 4, always),
    "wgmma shuffled": ("wgmma", SHUFFLED, 4, lambda p: p.split.blocks == 1),
    "wgmma shuffled cluster": ("wgmma", SHUFFLED, 132, lambda p: p.split.blocks > 1),
    "mma skipping": ("mma", DILATED, 4, lambda p: p.skip and p.split.blocks == 1),
    "mma skipping cluster": ("mma", DILATED, 132, lambda p: p.skip and p.split.blocks > 1),
    "wgmma skipping": ("wgmma", DILATED, 2, lambda p: p.skip and p.rounds > 2 and p.pair == 1),
    "wgmma skipping multicast": ("wgmma", DILATED, 4, lambda p: p.skip and p.rounds > 1 and p.pair > 1),
    "wgmma skipping overlaid cluster": ("wgmma", DILATED | LARGE, 16, lambda p: p.skip and p.split.overlaid),
    "wgmma filling width": (
        "wgmma",
        LARGE | {"channels": (128,), "outputs": (200,)},
        6,
        lambda p: p.bn in (80, 112),
    ),
    "wgmma bf16": ("wgmma", EIGHTS | BF16, 2, lambda p: p.buffers),
    "wgmma tf32": ("wgmma", EIGHTS | TF32, 2, always),
    "wgmma int8": ("wgmma", EIGHTS | INT8, 2, lambda p: p.cluster == 1 and not p.buffers),
    "wgmma int8 halo": ("wgmma", IMAGES | INT8, 2, lambda p: p.halo and p.bn >= 128 and not p.buffers),
    "wgmma int8 buffers": (
        "wgmma",
        EIGHTS | POINTWISE | INT8 | {"residual": True, "outputs": (80, 128, 208), "pixels": 900},
        2,
        lambda p: p.keeps_constants and p.rounds > p.buffers and p.bn > 64,
    ),
    "wgmma int8 buffers halo": ("wgmma", IMAGES | INT8, 2, lambda p: p.halo and p.buffers and p.slabs > 1),
    "wgmma int8 buffers groups": ("wgmma", LARGE | INT8 | {"groups": (3,)}, 2, lambda p: p.buffers and p.rows < p.bm),
    "wgmma int8 shortcut": ("wgmma", JOINED | INT8 | {"rounded": False}, 2, lambda p: p.rounds > 1),
    "wgmma int32": ("wgmma", EIGHTS | INT8 | SUMS, 2, always),
    "wgmma int32 cluster": ("wgmma", EIGHTS | INT8 | SUMS, 132, lambda p: p.split.blocks > 1),
    "mma uint8 int32": ("mma", ANY | SUMS | {"dtype": "uint8", "layouts": BOTH_LAYOUTS}, 4, always),
    "few int32": ("few", FEW | INT8 | SUMS | {"channels": (2, 4), "layouts": (CHANNELS_LAST,)}, 2, always),
    "direct int32": ("direct", GROUPED | INT8 | SUMS, 2, always),
    "few pooled int8": ("few", POOLED | INT8 | {"stride": 2, "pixels": 3000}, 2, lambda p: p.tiling.rounds > 1),
    "wgmma int8 cluster": ("wgmma", EIGHTS | INT8, 132, lambda p: p.split.blocks > 1),
    "wgmma transposed": ("wgmma", EIGHTS | {"transposed": True, "pixels": 80}, 2, lambda p: p.view.dealt),
    "wgmma phased": ("wgmma", UPSAMPLING, 2, lambda p: p.phases and p.conv.taps == 4 and p.rounds > 2),
    "wgmma phased groups": ("wgmma", UPSAMPLING | {"stride": (3, 2), "groups": (2,)}, 2, lambda p: p.phases),
    "wgmma dgrad halo": ("wgmma", IMAGES | DGRAD, 2, lambda p: p.halo),
    "wgmma dgrad resident": ("wgmma", EIGHTS | DGRAD | BF16, 2, lambda p: p.turned and p.resident and p.buffers),
    "wgmma dgrad multicast": ("wgmma", EIGHTS | DGRAD, 4, lambda p: p.turned and p.pair > 1 and p.bn > p.panel),
    "wgmma dgrad cluster": ("wgmma", EIGHTS | DGRAD, 132, lambda p: p.turned and p.split.blocks > 1),
    "wgmma dgrad groups": ("wgmma", EIGHTS | DGRAD | {"groups": (2, 3)}, 2, lambda p: p.turned),
    "wgmma dgrad of transposed": ("wgmma", EIGHTS | DGRAD | TRANSPOSED, 2, lambda p: p.turned),
    "wgmma dgrad phases": ("wgmma", STRIDED | DGRAD, 2, lambda p: p.turns > 1 and p.teams > 1 and p.rounds > 1),
    "wgmma dgrad phases resident": ("wgmma", STRIDED | DGRAD, 2, lambda p: p.turns > 2 and p.resident),
    "wgmma dgrad empty phases": ("wgmma", STRIDED | DGRAD | {"window": 1}, 2, lambda p: p.separate),
    "wgmma training": ("wgmma", EIGHTS | TRAINING, 2, lambda p: p.unpacked and p.conv.bias),
    "wgmma training transposed": ("wgmma", STRIDED | TRANSPOSED | TRAINING, 2, lambda p: p.turns > 1),
    "wgmma training channels-first": ("wgmma", EIGHTS | PLANAR | TRAINING | BF16, 2, lambda p: p.unpacked),
    "wgmma training channels-first bias": (
        "wgmma",
        EIGHTS | PLANAR | TRAINING,
        2,
        lambda p: p.by_planes and p.conv.bias and p.plane_run == 1,
    ),
    "wgmma dgrad channels-first pairs": (
        "wgmma",
        IMAGES | PLANAR | DGRAD,
        2,
        lambda p: p.plane_run == 2 and p.rounds > 1,
    ),
    "wgmma dgrad channels-first phases": ("wgmma", STRIDED | PLANAR | DGRAD, 4, lambda p: p.view.dealt),
    "mma wgrad": ("mma_wgrad", ANY | WGRAD | {"groups": (1, 2)}, 8, lambda p: p.parts > 1),
    "mma wgrad large tile": ("mma_wgrad", LARGE | WGRAD | BF16, 2, lambda p: p.sums >= 64 and p.steps > p.stages),
    "mma wgrad odd channels": (
        "mma_wgrad",
        ANY | WGRAD | {"channels": (1, 3), "pixels": 2000},
        132,
        lambda p: p.parts > 16,
    ),
    "mma wgrad tf32": ("mma_wgrad", ANY | WGRAD | TF32, 4, lambda p: p.frags_m > 1 and p.frags_n > 2),
    "mma wgrad of transposed": ("mma_wgrad", ANY | WGRAD | {"transposed": True, "groups": (1, 2)}, 4, always),
    "wgmma wgrad": ("wgmma_wgrad", EIGHTS | WGRAD | {"groups": (1, 2)}, 16, lambda p: p.parts > 1 and p.panels > 1),
    "wgmma wgrad narrow panels": ("wgmma_wgrad", EIGHTS | WGRAD | BF16, 4, lambda p: p.panel < 64 and p.panels > 2),
    "wgmma wgrad setmaxnreg": ("wgmma_wgrad", LARGE | WGRAD, 2, lambda p: p.rebalance and p.steps > p.stages),
    "wgmma wgrad whole": ("wgmma_wgrad", EIGHTS | WGRAD | {"groups": (1, 2)}, 2, lambda p: p.whole),
    "wgmma wgrad narrowing": (
        "wgmma_wgrad",
        WGRAD | BF16 | {"channels": (200,), "outputs": (128,), "window": 1},
        24,
        lambda p: p.m_tiles > 1 and p.n_tiles > 1 and p.parts > 1,
    ),
    "few wgrad": ("few_wgrad", STEMS, 2, lambda p: p.steps > p.stages and p.warps_n > 1),
    "few wgrad warps across pixels": ("few_wgrad", STEMS | BF16, 2, lambda p: p.warps_k > 1 and p.tile[-2] > 1),
    "few wgrad channels-first": ("few_wgrad", STEMS | PLANAR, 2, lambda p: p.tile[-2] > 1),
    "few wgrad 3-D": ("few_wgrad", STEMS | {"ranks": (3,), "layouts": BOTH_LAYOUTS}, 4, always),
    "few wgrad few outputs": ("few_wgrad", STEMS | NARROWING, 8, lambda p: p.n_tiles > 1 and p.conv.taps > 2),
    "few wgrad few outputs 3-D": ("few_wgrad", STEMS | NARROWING | {"ranks": (3,)}, 2, lambda p: p.bk == 32),
    "few wgrad of transposed": ("few_wgrad", ANY | WGRAD | TRANSPOSED | {"outputs": (2, 3)}, 2, always),
    "direct depthwise": ("direct", DEPTHWISE, 1, lambda p: p.tile.groups > 1 and p.tile.y.row_count > 1),
    "direct depthwise channels-first": ("direct", DEPTHWISE | PLANAR, 1, lambda p: len(p.tile.y.pieces[0].cells) > 1),
    "direct depthwise bf16": ("direct", DEPTHWISE | BF16, 2, always),
    "direct depthwise int8": ("direct", DEPTHWISE | INT8, 1, lambda p: p.tile.groups > 1),
    "direct depthwise dgrad": ("direct", DEPTHWISE | DGRAD, 2, always),
    "direct grouped": ("direct", GROUPED, 2, always),
    "direct grouped uint8": ("direct", GROUPED | UINT8, 2, always),
    "direct grouped tf32 dgrad": ("direct", GROUPED | TF32 | DGRAD, 2, always),
    "direct transposed": ("direct", GROUPED | TRANSPOSED, 2, lambda p: not p.tile.rolled),
    "direct transposed uint8": ("direct", GROUPED | TRANSPOSED | UINT8, 2, always),
    "direct dgrad of transposed": ("direct", GROUPED | TRANSPOSED | DGRAD, 2, always),
    "direct rolled": ("direct", GROUPED, 2, lambda p: p.tile.rolled_taps > 1),
    "direct rolled transposed": ("direct", GROUPED | TRANSPOSED, 2, lambda p: p.tile.rolled_taps > 1),
    "direct few inputs": ("direct", FEW, 2, always),
    "direct passes": ("direct", FEW | FP32, 1, lambda p: p.passes > 1),
    "direct passes int8": ("direct", FEW | INT8, 1, lambda p: p.passes > 1),
    "direct few outputs": ("direct", NARROW, 1, lambda p: p.steps > 1),
    "direct shares": ("direct", NARROW | FP32, 4, lambda p: p.shares > 1),
    "direct shares int8": ("direct", NARROW | INT8, 4, lambda p: p.shares > 1),
    "direct few inputs dgrad": ("direct", FEW | FP32 | DGRAD, 2, always),
    "direct wgrad depthwise": ("direct_wgrad", DEPTHWISE | WGRAD, 2, lambda p: p.visits > 1),
    "direct wgrad grouped bf16": ("direct_wgrad", GROUPED | WGRAD | BF16, 4, always),
    "direct wgrad few inputs": ("direct_wgrad", FEW | WGRAD | FP32, 132, lambda p: p.parts > 4),
    "direct wgrad few outputs": ("direct_wgrad", NARROW | WGRAD, 4, always),
    "direct wgrad rolled": ("direct_wgrad", GROUPED | WGRAD, 4, lambda p: p.tile.rolled_taps > 1),
    "direct wgrad transposed": ("direct_wgrad", GROUPED | WGRAD | TRANSPOSED, 4, always),
}


def candidate_of(variant, plan):
    return Candidate.of(variant, TVMTC, plan.template, plan.knobs)


def offered(feature, gpu):
    return gpu.hopper or not ("wgmma" in feature or "cluster" in feature)


def case(feature, seed, card, also=always):
    """The candidate, and the card with as few SMs as it was planned for."""
    template, shapes, sms, wanted = FEATURES[feature]
    rng, gpu = random.Random(f"{feature} {seed}"), replace(card, sms=sms)
    older = gpu.hopper and ("spread" in feature or feature.startswith(("mma halo", "mma persistent")))
    listing = replace(gpu, capability=(8, 0)) if older else gpu
    for _ in range(300):
        conv = random_conv(rng, **shapes)
        with mock.patch.object(catalogue, "TEMPLATES", {template: catalogue.TEMPLATES[template]}):  # for speed
            listed = plans.__wrapped__(conv, listing)
        if choices := [x for x in listed if wanted(x) and also(x)]:
            return candidate_of(Variant(conv), rng.choice(choices)), gpu
    raise AssertionError(f"no shape has a setting for {feature}")
