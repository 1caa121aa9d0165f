"""The mma.sync kernel: a block finds its tile, sums it up and stores it."""

import functools
from collections.abc import Sequence
from typing import Any

from tvmtc.compat.core import T
from tvmtc.kernels.common import kit
from tvmtc.kernels.common.exchange import Exchange
from tvmtc.kernels.common.kit import Expr, div_mod
from tvmtc.kernels.common.outputs import Place, QuantizedOutputs, Vectors, outputs_for
from tvmtc.kernels.mma.pipeline import Pipeline, Tile
from tvmtc.kernels.mma.plan import MmaPlan
from tvmtc.kernels.mma.spreading import PartOutputs, add_parts
from tvmtc.kernels.mma.warp import WarpTile

_EARLY_WORDS = 32  # addends of up to this many registers load before the main loop, which hides their latency


def emit(plan: MmaPlan, buffers: dict[str, Any], dependent: bool) -> None:
    if not plan.spread:
        return _Kernel(plan, buffers, dependent).run()
    with kit.one_launch():
        _Kernel(plan, buffers, dependent).run()
    with kit.one_launch():
        add_parts(plan, buffers, dependent)


class _Kernel:
    def __init__(self, plan: MmaPlan, buffers: dict[str, Any], dependent: bool) -> None:
        """The first loads start before anything that only the products and the stores need."""
        self.plan, split = plan, plan.split
        block, thread, shared = kit.launch(plan.blocks, plan.threads, plan.per_sm or 1, plan.shared_bytes, split.blocks)
        tile, rank = div_mod(block, plan.shares)
        m_tile, group, n_tile = kit.unravel(tile, (plan.m_tiles, plan.conv.groups, plan.n_tiles))
        self.rounds = kit.rounds_of(m_tile, plan.m_tiles, plan.walkers) if plan.per_sm else 1
        m_tile = plan.m_tiles - 1 - m_tile if plan.backward else m_tile
        self.tile = Tile(m_tile * plan.bm, n_tile * plan.bn, group, rank)
        self.epilogue = outputs_for(plan.view, buffers, plan.run, (plan.bm, plan.bn), paired=not plan.turing)
        self.pipeline = Pipeline(plan, buffers, thread, shared, self.tile)
        prefetch = functools.partial(kit.prefetch_weights, buffers["w"], plan.gpu, block, plan.blocks, thread)
        self.pipeline.fill(dependent, prefetch)
        self.lane = thread % 32
        self.warp_k, self.position = kit.unravel(thread // 32, (plan.warps_k, split.positions))
        self.warp = WarpTile(plan, shared, self.lane, self.corner_of(self.position), self.warp_k, self.tile.m0)
        self.outputs = PartOutputs(plan, buffers, rank) if plan.spread else self.epilogue
        self.exchange = Exchange(split, shared + plan.stages_end, 0 if plan.spread else rank, thread, plan.multiply)

    def corner_of(self, position: Expr) -> tuple[Expr, Expr]:
        """The row and column of the tile at which a warp starts."""
        down, across = div_mod(position, self.plan.warps_n)
        return down * 16 * self.plan.frags_m, across * 8 * self.plan.frags_n

    def locate(self, position: Expr, piece: Expr) -> Place:
        plan = self.plan
        row, column = self.corner_of(position)
        half, run = div_mod(piece, 2 * plan.frags_n // plan.run)
        pixel = self.tile.m0 + row + half * 8 + self.lane // 4
        return Place(pixel, self.tile.n0 + column + (run * 4 + self.lane % 4) * plan.run, self.tile.group)

    def run(self) -> None:
        if self.plan.split.parts > 1:
            self.reduce_with_others()
        else:
            self.reduce_alone()

    def reduce_with_others(self) -> None:
        plan, exchange = self.plan, self.exchange
        early = plan.sums <= _EARLY_WORDS * plan.split.parts
        exchange.open()
        if early:
            exchange.claim(self.outputs, self.locate)
        self.pipeline.begin(self.warp)
        self.pipeline.feed(self.warp)
        exchange.await_neighbours()
        exchange.send(self.position, self.warp_k, self.pieces())
        if not early:
            exchange.claim(self.outputs, self.locate)
        exchange.finish(self.outputs)

    def reduce_alone(self) -> None:
        plan, first = self.plan, self.tile
        biases = self.outputs.early_biases(
            [self.locate(self.position, piece) for piece in range(2 * plan.frags_n // plan.run)]
        )
        if not plan.per_sm:
            return self.finish_tile(biases)
        self.pipeline.begin(self.warp)
        with T.serial(self.rounds, unroll=False) as turn:
            self.tile = first._replace(m0=kit.keep("m0", first.m0 + turn * self.pipeline.stride))
            self.finish_tile(biases)

    def finish_tile(self, biases: Sequence[Vectors | None]) -> None:
        places = [self.locate(self.position, piece) for piece in range(self.plan.split.pieces)]
        early = self.plan.sums <= 2 * _EARLY_WORDS
        residuals = list(map(self.outputs.residual, places)) if early else []
        if not self.plan.per_sm:
            self.pipeline.begin(self.warp)
        self.pipeline.feed(self.warp)
        residuals = residuals or list(map(self.outputs.residual, places))
        self.outputs.write_rows(places, self.pieces().__getitem__, biases, residuals)

    def pieces(self) -> list[list[Expr]]:
        """The warp's, less what the weights' zero points have added to them."""
        pieces, row_sums, runs = self.warp.pieces(), self.warp.row_sums, 2 * self.plan.frags_n // self.plan.run
        if row_sums is None:
            return pieces
        assert isinstance(self.epilogue, QuantizedOutputs)
        zeros = [self.epilogue.weight_zeros(self.locate(self.position, run)) for run in range(runs)]
        return [
            [total - zero * row_sums[i // runs * 2] for total, zero in zip(sums, zeros[i % runs], strict=True)]
            for i, sums in enumerate(pieces)
        ]
