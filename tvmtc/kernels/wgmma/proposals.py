"""The settings of the wgmma template that are worth trying on a layer."""

import itertools
import math
from collections.abc import Iterator

from tvmtc.kernels.common.gemm import covering, fold_patches, tile_count
from tvmtc.kernels.common.sizes import cdiv, round_up
from tvmtc.kernels.common.view import View
from tvmtc.kernels.template import Knobs
from tvmtc.kernels.wgmma.halo import Halo
from tvmtc.workload.conv import Conv
from tvmtc.workload.gpu import Gpu

_TEAMS = ((1, 1), (2, 1), (3, 1), (1, 2))  # (warpgroups, teams)


def tilings(view: View, gpu: Gpu, unpackable: bool) -> Iterator[Knobs]:
    """Each way to run each tile shape: every knob but `skip` and `stages`.

    Packing weights in every call can pay only for a tile of several phases, or one that is narrow or ends a group.
    """
    conv = fold_patches(view.halves)
    if not unpackable or view.dealt or conv.groups > 1 or conv.group_out < 16:
        yield from ({**shape, **way} for shape in _shapes(view, conv, gpu) for way in _ways(conv, gpu, shape))
    if unpackable:
        conv = view.separate.grid if view.separate else conv
        for shape in _shapes(view, conv, gpu):
            ways = (way for way in _ways(conv, gpu, shape) if _suits_unpacked(view, gpu, {**shape, **way}))
            yield from ({**shape, **way, "unpacked": 1} for way in ways)


def _suits_unpacked(view: View, gpu: Gpu, knobs: Knobs) -> bool:
    """Not where an H100 measured far slower than with a neighbouring setting."""
    layer, bn, panel = view.layer, knobs["bn"], math.gcd(64, knobs["bn"])
    if view.given.direction == "dgrad" and panel < 32 and bn > 48:
        return False  # the weights would load in many rows of 32 bytes
    if view.separate and (knobs["halo"] or knobs["buffers"]):
        return False
    if knobs["buffers"] or knobs["split"] > 1:
        return True
    if view.planar:
        return not knobs["halo"]  # whose lines of eight pixels are half a sector
    if not view.separate and gpu.memory_us(view.given) >= gpu.floor_us(view.given):
        return False  # TMA's stores get more out of memory
    return fills_lines(layer, bn)


def fills_lines(conv: Conv, bn: int) -> bool:
    """Whether a tile this wide is narrow, or stores its rows in as much of a cache line at once as the layer allows."""
    return bn <= 32 or math.gcd(64, bn) >= math.gcd(64, conv.group_out)


def _filling_width(conv: Conv, gpu: Gpu, bm: int) -> Iterator[int]:
    """The narrowest with which a deep layer's tiles still make one wave."""
    width = round_up(cdiv(conv.group_out, max(1, gpu.sms // cdiv(conv.pixels, bm))), 16)
    if conv.groups == 1 and conv.depth >= 1024 and 64 < width <= 256 and tile_count(conv, bm, width) <= gpu.sms:
        yield width


def _halos(view: View, conv: Conv, bm: int, bn: int) -> Iterator[Knobs]:
    yield {"halo": 0}
    phases = view.dealt if view.dealt and any(view.dealt.shift) and view.layer.group_out % bn == 0 else None
    for height in Halo.heights(conv, bm, phases.image if phases else conv.out_image):
        yield {"halo": height, "phased": 1} if phases else {"halo": height}


def _shapes(view: View, conv: Conv, gpu: Gpu) -> Iterator[Knobs]:
    depths = [bk for bk in (64, 32, 16) if 3 * round_up(conv.group_in, bk) <= 4 * round_up(conv.group_in, 16)]
    depths = [bk for bk in (64, 32, 16) if conv.parts[0].in_channels % bk == 0] if conv.shortcut else depths
    widths = list(covering((8, 16, 32, 64, 96, 128, 160, 192, 256), conv.group_out))
    if conv.groups > 1 and conv.group_out % 8 == 0 and conv.group_out < 256:  # a tile cannot reach into the next group
        widths = sorted({*widths, conv.group_out})
    heights = covering((64, 128, 192, 256), conv.pixels)
    for bm, bn in ((m, n) for m in heights for n in dict.fromkeys([*widths, *_filling_width(conv, gpu, m)])):
        if bn < min(64, widths[-1]) and conv.groups == 1 and (bn == 8 or tile_count(conv, bm, bn) > 2 * gpu.sms):
            continue  # wider tiles would fill the chip too
        if bn == 160 and 10 * round_up(conv.group_out, bn) > 11 * conv.group_out:
            continue
        groupings = [grouping for grouping in _TEAMS if bm % (64 * grouping[0]) == 0]
        halos = _halos(view, conv, bm, bn)
        for bk, (warpgroups, teams), halo in itertools.product(
            depths[: 1 + bool(conv.group_in % 64)], groupings, halos
        ):
            yield {"bm": bm, "bn": bn, "bk": bk, "warpgroups": warpgroups, "teams": teams, **halo}


def _ways(conv: Conv, gpu: Gpu, shape: Knobs) -> Iterator[Knobs]:
    tiles = tile_count(conv, shape["bm"], shape["bn"])
    weights = [(0, 0), (1, 0)] + [(0, 1)] * (conv.depth >= 512 and 2 * tiles > gpu.sms)
    per_sms, trims = (1, 2) if tiles > gpu.sms else (1,), (0,) if shape["halo"] else (0, 1)
    for per_sm, buffers, (resident, multicast), trim in itertools.product(per_sms, (0, 1, 2), weights, trims):
        yield {
            **{"split": 1, "per_sm": per_sm, "buffers": buffers},
            **{"resident": resident, "multicast": multicast, "trim": trim},
        }
    for split in (2, 3, 4, 6, 8):
        if tiles * split <= 2 * gpu.sms:
            way = {"split": split, "per_sm": 1, "buffers": 1, "resident": 0, "multicast": 0, "trim": 0}
            yield way
            if shape["bm"] * shape["bn"] > 128 * 128:  # its partial sums leave few stages
                yield {**way, "overlay": 1}
