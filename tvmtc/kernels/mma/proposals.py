"""The settings of the mma.sync template that are worth trying on a layer.

Hopper gets fewer, since wgmma takes its large layers.
"""

import itertools
from collections.abc import Iterator

from tvmtc.kernels.common import skipping
from tvmtc.kernels.common.gemm import covering, tile_count
from tvmtc.kernels.common.instructions import is_turing
from tvmtc.kernels.common.sizes import cdiv
from tvmtc.kernels.template import Knobs
from tvmtc.workload.conv import Conv
from tvmtc.workload.extent import varies
from tvmtc.workload.gpu import Gpu

MOST_SPREAD = 16
_WARP_GRIDS = ((1, 1), (1, 2), (2, 1), (2, 2), (4, 1), (1, 4), (2, 4), (4, 2))
_HEIGHTS, _ODD_HEIGHTS, _WIDTHS = (16, 32, 48, 64, 96, 128, 256), (80, 112, 160, 192, 224), (16, 32, 64, 96, 128, 256)
_LONGEST_LINE = 9  # of a halo's taps, which are unrolled
_LEAST_PART = 128  # of the reduction, in halves: a block with less stores more than it loads
_DEEPEST_WALK = 512  # in a deeper layer, starting a tile is a small share of its time


def tilings(conv: Conv, gpu: Gpu) -> Iterator[Knobs]:
    """With a block for each tile, or several."""
    patches = keeps_image(conv) and not (gpu.hopper or is_turing(gpu))
    for shape, sharing in _shapes(conv, gpu):
        bm, bk, blocks = shape["bm"], shape["bk"], max(sharing.values())
        small = tile_count(conv, bm, shape["bn"]) <= 2 * gpu.sms and (gpu.hopper or bm * shape["bn"] <= 2048)
        for stages in _depths(gpu, cdiv(conv.depth, bk * blocks), small, "spread" in sharing):
            knobs = {**shape, "stages": stages, **sharing}
            knobs |= {"overlay": 1} if shape["warps_k"] > 1 and not gpu.hopper else {}
            yield knobs | ({"skip": 1} if can_skip(conv, bk, stages * blocks) and skipping.pays(conv, bm) else {})
            if patches and stages <= min(4, conv.taps) and bm >= 48 and conv.group_in % (bk * blocks) == 0:
                yield {**knobs, "halo": 1}


def walks(conv: Conv, gpu: Gpu) -> Iterator[Knobs]:
    """With persistent blocks: every knob but `per_sm`."""
    if gpu.hopper or not conv.pointwise or conv.depth > _DEEPEST_WALK:
        return
    for shape, sharing in _shapes(conv, gpu):
        if tile_count(conv, shape["bm"], shape["bn"]) > 2 * gpu.sms and shape["bk"] == (64 if _fits(conv, 64) else 32):
            yield from ({**shape, "stages": stages, **sharing} for stages in ((2,) if is_turing(gpu) else (2, 3)))


def keeps_image(conv: Conv) -> bool:
    plain = set(conv.stride) == {1} and not any(map(varies, conv.image)) and conv.out_image == conv.image
    return plain and conv.taps > 2 and max(conv.window) <= _LONGEST_LINE and not conv.channels_first


def can_skip(conv: Conv, bk: int, stages: int) -> bool:
    steps, rest = divmod(conv.depth // conv.window[0], bk)
    return steps >= stages and not rest


def _fits(conv: Conv, stride: int) -> bool:
    """Whether going through the reduction so much at a time wastes little."""
    return stride <= 32 or 3 * cdiv(conv.depth, stride) * stride <= 4 * conv.depth + 32


def _sizes(conv: Conv, gpu: Gpu) -> Iterator[tuple[int, int]]:
    """Of tiles. Heights between the usual ones are for filling the last wave."""

    def busiest(bm: int, bn: int) -> int:
        return bm * cdiv(tile_count(conv, bm, bn), gpu.sms)

    heights, widths = list(covering(_HEIGHTS, conv.pixels)), list(covering(_WIDTHS, conv.group_out))
    sizes = list(itertools.product(heights, widths))
    for bm, bn in itertools.product(() if gpu.hopper else _ODD_HEIGHTS, widths):
        taller = min(height for height in _HEIGHTS if height > bm)
        if bm < conv.pixels and (bm == 192 or busiest(bm, bn) < 0.95 * busiest(taller, bn)):
            sizes.append((bm, bn))
    most = max(6 * gpu.sms, 16 * tile_count(conv, heights[-1], widths[-1]))  # past this, larger tiles fill the chip too
    for bm, bn in sizes:
        tiny = bm * bn < 4096 and bm < heights[-1] and not gpu.hopper  # the estimate misses how these wait for memory
        if tile_count(conv, bm, bn) <= (6 * gpu.sms if tiny else most):
            yield bm, bn


def _shapes(conv: Conv, gpu: Gpu) -> Iterator[tuple[dict[str, int], Knobs]]:
    """A block's tile, step and warps, and how blocks share the tile."""
    for bm, bn in _sizes(conv, gpu):
        tiles = tile_count(conv, bm, bn)
        deep = (1, 2, 4, 8) if tiles <= 2 * gpu.sms else (1,)  # a split gains nothing on a full chip
        sharings = {warps_k: list(_sharings(conv, gpu, tiles, warps_k)) for warps_k in deep}
        for (warps_m, warps_n), warps_k in itertools.product(_WARP_GRIDS, sharings):
            warps = warps_m * warps_n * warps_k
            if bm % (16 * warps_m) or bn % (16 * warps_n) or warps > 8 or warps < min(4, bm * bn // 256):
                continue
            for bk, sharing in itertools.product((32 * warps_k, 64 * warps_k), sharings[warps_k]):
                if bk <= 256 and _fits(conv, bk * max(sharing.values())):
                    grid = {"warps_m": warps_m, "warps_n": warps_n, "warps_k": warps_k}
                    yield {"bm": bm, "bn": bn, "bk": bk, **grid}, sharing


def _sharings(conv: Conv, gpu: Gpu, tiles: int, warps_k: int) -> Iterator[Knobs]:
    """The ways in which blocks share a tile. Without clusters, as many as fill the chip once or twice."""
    yield {"split": 1}
    if gpu.hopper:
        yield from ({"split": split} for split in (2, 3, 4, 6, 8) if tiles * split <= 2 * gpu.sms)
    elif warps_k <= 2:
        counts = {min(per_sm * gpu.sms // tiles, conv.depth // _LEAST_PART, MOST_SPREAD) for per_sm in (1, 2)}
        yield from ({"split": 1, "spread": count} for count in sorted(counts) if count > 1)


def _depths(gpu: Gpu, steps: int, small: bool, spread: bool) -> list[int]:
    if gpu.hopper:
        return sorted({min(stages, steps + 1) for stages in ((3, 4, 6, 10) if small else (2, 3, 4, 5))})
    depths = (2,) if is_turing(gpu) else (3,) if spread else (2, 3, 4, 8) if small else (2, 3, 4)
    return sorted({min(stages, max(2, steps)) for stages in depths})
