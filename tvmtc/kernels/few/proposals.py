"""The settings worth trying: for each promising shape of block, the few tiles that suit it best.

A rough count of the busiest SM's cycles orders them. It only has to keep the good ones among the first two thousand.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tvmtc.kernels.common.sizes import cdiv, round_up
from tvmtc.kernels.few.geometry import VECTOR, D, Geometry, H, N, W, geometry_of
from tvmtc.kernels.few.patch import Patch, widest_copy
from tvmtc.kernels.few.reduction import reduction_of
from tvmtc.kernels.few.setting import Setting
from tvmtc.kernels.few.tiling import Tiling, WarpTile, register_limit
from tvmtc.workload.conv import Conv, Shape
from tvmtc.workload.extent import divisor
from tvmtc.workload.gpu import Gpu

MOST_SETTINGS = 2000
TILES_PER_BLOCK = 4
TILES_PER_SIZE = 2
MOST_TILE_PIXELS = 2048
MOST_WARP_CHANNELS = 64
LINE_BYTES = 128  # of L2
LOAD_CYCLES = 800  # from starting a patch's copy to its arrival
BARRIER_CYCLES = 150  # for which a block's pipelines run dry between tiles
ROUND_EXTENTS = sorted(base << shift for base in (1, 3) for shift in range(12))


class Block(NamedTuple):
    """The knobs that give a block its shape."""

    warp_pixels: int
    warp_channels: int
    pixel_warps: int
    channel_warps: int
    blocks_per_sm: int


def fragment(geometry: Geometry) -> tuple[int, int]:
    """The pixels and channels of one mma.sync."""
    return (8, 16) if geometry.planar_y else (16, 8)


def smallest(conv: Conv) -> list[Setting]:
    """The settings that ask least of an SM. The template takes a convolution if they fit."""
    pixels, channels = fragment(geometry_of(conv, 1))
    height, width = [axis.window for axis in conv.pool] or (1, 1)
    return [Setting(1, 1, height, width, pixels, channels, warps, 1, 1) for warps in (2, 4, 8)]


def can_stage(geometry: Geometry, tile_w: int) -> bool:
    if geometry.planar_y:
        return divisor(geometry.out[W], tile_w) % geometry.y_vector == 0
    return geometry.out_channels % VECTOR == 0


def propose(conv: Conv, gpu: Gpu, fits: Callable[[Setting], bool]) -> list[Setting]:
    """Distinct settings that fit, the most promising first."""
    ranked = sorted(pair for fold in _folds(conv) for pair in _pairings(geometry_of(conv, fold), gpu))
    taken: dict[tuple[int, Block], int] = {}
    settings: list[Setting] = []
    for _, fold, block, tile in ranked:
        if len(settings) >= MOST_SETTINGS:
            break
        if taken.get((fold, block), 0) < TILES_PER_BLOCK:
            variants = list(filter(fits, _variants(geometry_of(conv, fold), gpu, block, tile)))
            taken[fold, block] = taken.get((fold, block), 0) + bool(variants)
            settings += variants
    if len(settings) < TILES_PER_BLOCK:
        settings += [setting for setting in smallest(conv) if setting not in settings]
    return settings[:MOST_SETTINGS]


def _folds(conv: Conv) -> list[int]:
    """Folding pays while the channels are too few to repay a warp's gathers."""
    most = (
        1
        if conv.quantized or conv.pool or geometry_of(conv, 1).planar_y
        else max(1, min(16, MOST_WARP_CHANNELS // conv.out_channels))
    )
    return [fold for fold in range(1, most + 1) if conv.out_image[-1] % fold == 0]


def _pairings(geometry: Geometry, gpu: Gpu) -> Iterator[tuple[float, int, Block, Shape]]:
    """Each block with its best tiles, and some spare ones in case those do not fit."""
    tiles = _Tiles(geometry, gpu)
    for block in _blocks(geometry):
        for cycles, tile in itertools.islice(tiles.ranked(block), 2 * TILES_PER_BLOCK):
            yield cycles, geometry.fold, block, tile


def _blocks(geometry: Geometry) -> Iterator[Block]:
    """Those that waste few channels and whose weights and sums leave some registers."""
    least_pixels, least_channels = fragment(geometry)
    needed, steps = round_up(geometry.out_channels, least_channels), reduction_of(geometry, 0).steps
    for channels, channel_warps in itertools.product(
        range(least_channels, MOST_WARP_CHANNELS + 1, least_channels), (1, 2, 3, 4, 8)
    ):
        if round_up(needed, channels * channel_warps) > 1.2 * needed:
            continue
        for pixels, pixel_warps, per_sm in itertools.product((8, 16, 32), (1, 2, 3, 4, 6, 8), (1, 2, 3, 4, 6)):
            warps, held = pixel_warps * channel_warps, channels * (8 * steps + pixels) // 32
            if pixels >= least_pixels and warps <= 16 and held + 18 <= register_limit(warps * per_sm):
                yield Block(pixels, channels, pixel_warps, channel_warps, per_sm)


def _variants(geometry: Geometry, gpu: Gpu, block: Block, tile: Shape) -> Iterator[Setting]:
    """The ways to copy, store and loop that may matter for this block and tile."""
    plain = Setting(tile[N], tile[D], tile[H], tile[W] * geometry.fold, *block, fold=geometry.fold)
    widest = widest_copy(geometry, tile[W])
    widths = [widest] if Patch(geometry, tile, widest, gpu).verbatim else sorted({1, min(4, widest), widest})
    warp, special = WarpTile(geometry, plain), geometry.conv.quantized or geometry.conv.pool
    gains = warp.columns * geometry.y_item >= LINE_BYTES if geometry.planar_y else warp.run < geometry.y_vector
    stagings = (0, 1) if gains and not special and can_stage(geometry, plain.tile_w) else (0,)
    tiling = Tiling(geometry, plain, gpu.sms)
    unrollings = (0, 1) if 1 < tiling.turns <= 4 else (0,)
    orders = (0, 1) if tiling.rounds == 1 else (0,)  # the prologue counts most in the shortest kernels
    streams = (0, 1) if geometry.conv.bytes > 4 * gpu.l2_bytes and not special else (0,)
    for width, staged, unrolled, order, streaming in itertools.product(widths, stagings, unrollings, orders, streams):
        copying = plain._replace(copy_width=width, weights_first=order)
        yield copying._replace(staged_store=staged, unroll_strips=unrolled, streaming=streaming)


def _extents(size: int) -> list[int]:
    """Round numbers, divisors and even shares that cover an axis with little waste."""
    divisors = (extent for extent in range(1, min(size, 256) + 1) if size % extent == 0)
    shares = (round_up(cdiv(size, parts), unit) for parts in range(1, 5) for unit in (1, 16))
    return sorted(e for e in {*ROUND_EXTENTS, *divisors, *shares} if round_up(size, e) <= 1.15 * size)


def _tile_shapes(geometry: Geometry) -> list[Shape]:
    """Parts of one sample, or several whole ones."""
    if pool := geometry.conv.pool:
        axes = zip(pool, geometry.conv.y_image, strict=True)
        sides = (map(axis.reach, _extents(size)) for axis, size in axes)
        return [(1, 1, *tile) for tile in itertools.product(*sides) if math.prod(tile) <= MOST_TILE_PIXELS]
    batch, *image = geometry.out
    parts = itertools.product([1], *map(_extents, image))
    wholes = ((samples, *image) for samples in _extents(batch) if samples > 1)
    return [tile for tile in itertools.chain(parts, wholes) if math.prod(tile) <= MOST_TILE_PIXELS]


class _Tiles:
    """The candidate tiles, with an array for each of their sizes, so that a block weighs them all at once."""

    def __init__(self, geometry: Geometry, gpu: Gpu) -> None:
        self.geometry, self.gpu, self.shapes = geometry, gpu, _tile_shapes(geometry)
        patches = [Patch(geometry, tile, widest_copy(geometry, tile[W]), gpu) for tile in self.shapes]
        extents = np.array(self.shapes)
        self.pixels, self.columns = extents.prod(axis=1), extents[:, W]
        self.count = _ceil(np.array(geometry.step(geometry.out)), extents - geometry.overlap).prod(axis=1)
        self.patch_bytes = np.array([patch.least_bytes for patch in patches])
        self.elements = np.array([patch.least_bytes // patch.slot_bytes for patch in patches])
        self.loads = self.elements / np.array([patch.width for patch in patches])
        self.words_held = np.where(
            [patch.asynchronous for patch in patches], 0, np.maximum(self.loads, self.elements / 2)
        )

    def ranked(self, block: Block) -> Iterator[tuple[float, Shape]]:
        """Quickest first. Tiles of one size differ little, so only a few of each appear."""
        cycles = self._cycles(block)
        seen: Counter[int] = Counter()
        for index in np.argsort(cycles, kind="stable")[: np.isfinite(cycles).sum()]:
            seen[self.pixels[index]] += 1
            if seen[self.pixels[index]] <= TILES_PER_SIZE:
                yield float(cycles[index]), self.shapes[index]

    def _cycles(self, block: Block) -> np.ndarray:
        """Of the busiest SM, for each tile. Infinite where warps or blocks would idle, or the patches cannot fit."""
        geometry, gpu, per_sm = self.geometry, self.gpu, block.blocks_per_sm
        warps = block.pixel_warps * block.channel_warps
        weights = reduction_of(geometry, 0).steps * block.warp_channels // 4
        channel_sets = cdiv(geometry.out_channels, block.warp_channels * block.channel_warps)
        walkers = np.minimum(self.count, max(1, gpu.sms * per_sm // channel_sets))
        rounds = _ceil(self.count, walkers)
        strips = _ceil(self.pixels, block.warp_pixels)

        # Each of an SM's four schedulers runs its own warps, and a lone one hides no latency.
        turn = self._strip_cycles(block) * (4 * cdiv(warps * per_sm, 4) + 1.5)
        copy = per_sm * (self.loads / 8 + self.patch_bytes / 64 + 10 * warps)
        staged = bool(geometry.conv.pool) * self.pixels * (2 * block.warp_channels * block.channel_warps + 32)
        setup = per_sm * warps * weights / 2 + copy  # nothing overlaps the first patch
        waves = cdiv(channel_sets, gpu.sms * per_sm)
        tile = _ceil(strips, block.pixel_warps) * turn + copy + BARRIER_CYCLES / per_sm + per_sm * staged / 64
        cycles = waves * (setup + tile + (rounds - 1) * np.maximum(tile, LOAD_CYCLES))

        busy = (strips >= block.pixel_warps) & (walkers * channel_sets > gpu.sms * (per_sm - 1))
        held = weights + block.warp_pixels * block.warp_channels // 32 + (rounds > 1) * self.words_held / (32 * warps)
        reserved = gpu.reserved_shared_bytes
        fit = (np.minimum(2, rounds) * self.patch_bytes + staged + reserved) * per_sm <= gpu.shared_bytes + reserved
        fit &= (held + 18 <= register_limit(warps * per_sm)) & (self.loads <= 32 * 32 * warps)
        return np.where(busy & fit, cycles, np.inf)

    def _strip_cycles(self, block: Block) -> np.ndarray:
        """A strip's share of the SM's time: products, gathers, stores, and divisions where strips cross rows."""
        geometry, pixels, channels = self.geometry, block.warp_pixels, block.warp_channels
        if geometry.planar_y:
            run = np.gcd(self.columns, math.gcd(VECTOR, pixels // 4, geometry.out[W]))
        else:
            run = math.gcd(VECTOR, channels // 4, geometry.out_channels)
        steps = reduction_of(geometry, 0).steps
        products, gathers, stores = steps * pixels * channels / 128, steps * pixels / 4, pixels * channels / 32 / run
        return 1.5 * products + 0.5 * gathers + 3 * stores + 4 + (self.columns % pixels > 0) * pixels / 4


def _ceil(a: Any, b: Any) -> np.ndarray:
    return -(-a // b)
