"""The warp that stores a tile's panels also sums them up for a norm, while the tensor cores are on the next tile."""

import math
from typing import Any

from tvmtc.compat.core import T
from tvmtc.kernels.common import kit
from tvmtc.kernels.common.epilogue import float_of
from tvmtc.kernels.common.kit import Expr, assign, registers, when
from tvmtc.kernels.template import STATISTICS
from tvmtc.kernels.wgmma.block import Block
from tvmtc.kernels.wgmma.halo import WIDTH

_RUN = 4  # channels in a lane. With 56 registers the warp then has several rows' loads in flight.


def summarise(block: Block, index: Expr, buffer: Expr, panel: int) -> None:
    """Values count from the tile's first, which keeps the deviations exact when the mean is far from zero."""
    plan, conv, lane = block.plan, block.plan.conv, block.thread % 32
    across = plan.panel // _RUN
    down, column = 32 // across, lane % across

    def address(row: Expr) -> Expr:
        offset = kit.swizzled(row, column // 2, 2 * plan.panel) + column % 2 * 8
        return kit.keep("address", block.output_panel(buffer, panel) + offset)

    def read(source: Expr) -> list[Expr]:
        cells = registers("pairs", 2, "uint32")
        kit.load("shared", [cells[0], cells[1]], source, _RUN)
        return [float_of(conv.dtype, [cells[0], cells[1]], e) for e in range(_RUN)]

    if clipped := plan.sums_clipped_tiles:
        left, top, sample = block.tile(index)[0]
        sides = zip(conv.out_image, (top, left), (plan.bm // WIDTH, WIDTH), strict=True)
        height, width = (kit.keep("side", T.min(size - at, whole)) for size, at, whole in sides)
    first_row = address(0)
    origin, sums = [kit.let("origin", value) for value in read(first_row)], kit.zeros("moments", 2 * _RUN, "float32")
    with T.serial(plan.bm // (8 * down), unroll=False) as turn:  # every eighth row of a slab: they are swizzled alike
        slab, row = kit.div_mod(turn * down + lane // across, 8)
        start = address(64 * slab + row)
        sources = [start + i * 16 * plan.panel for i in range(8)]
        if clipped:  # what lies outside reads the first value again, which adds nothing
            lines = kit.keep("lines", T.Select(row < width, height - 8 * slab, 0))
            sources = [T.Select(lines > i, source, first_row) for i, source in enumerate(sources)]
        for values in list(map(read, sources)):
            for e, value in enumerate(values):
                step = kit.let("step", value - origin[e])
                assign(sums, 2 * e, sums[2 * e] + step)
                assign(sums, 2 * e + 1, sums[2 * e + 1] + step * step)
    for apart in (lanes for lanes in (16, 8, 4) if lanes >= across):
        for e in range(2 * _RUN):
            assign(sums, e, sums[e] + kit.swap(sums[e], apart))

    m_tile, group, n_tile = block.place(index)
    channel = n_tile * plan.bn + panel * plan.panel + column * _RUN
    inside = [lane < across, channel < conv.group_out]
    if clipped:
        inside.append(kit.less(sample, conv.batch))
        results = _as_an_equal_part(block, group * conv.group_out + channel, inside, height * width, origin, sums)
    else:
        means = [sums[2 * e] * T.float32(1 / plan.bm) for e in range(_RUN)]
        results = [x for e, mean in enumerate(means) for x in (origin[e] + mean, sums[2 * e + 1] - sums[2 * e] * mean)]
    words = [T.reinterpret("uint32", x) for x in results]
    at = 2 * (m_tile * conv.out_channels + group * conv.group_out + channel)
    with when(*inside):
        for first in (0, 4):
            kit.store("global", kit.pointer(block.buffers[STATISTICS])(at + first), words[first : first + 4], 4, 4)


def _as_an_equal_part(
    block: Block, channel: Expr, inside: list[Expr], pixels: Expr, origin: list[Expr], sums: Any
) -> list[Expr]:
    """The means and deviations of a part with the average count of pixels, and with the same sums as this tile.

    Those sums must count from the same value in all tiles. That is the bias, which is likely to be near the mean.
    """
    plan, conv, results = block.plan, block.plan.conv, []
    assert plan.statistics
    bias = [T.float32(0)] * _RUN
    if conv.bias:
        at = kit.pointer(block.buffers["bias"])(channel)
        words = kit.load_or_zero(registers("bias", 2, "uint32"), 0, at, _RUN, inside)
        bias = [float_of(conv.dtype, words, e) for e in range(_RUN)]
    count = kit.let("count", T.Cast("float32", pixels))
    share = kit.let("share", T.Cast("float32", kit.i32(plan.statistics[1])) * kit.reciprocal(math.prod(conv.out_image)))
    for e in range(_RUN):
        shift = kit.let("shift", origin[e] - bias[e])
        total = kit.let("total", sums[2 * e] + count * shift)
        squares = sums[2 * e + 1] + shift * (sums[2 * e] + total)
        results += [bias[e] + total * share, squares - total * total * share]
    return results
