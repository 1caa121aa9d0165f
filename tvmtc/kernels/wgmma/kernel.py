"""The wgmma kernel: some warpgroups multiply, while two threads drive TMA."""

from typing import Any

from tvmtc.compat.core import T
from tvmtc.kernels.common import kit
from tvmtc.kernels.common.kit import Expr, when
from tvmtc.kernels.template import STATISTICS
from tvmtc.kernels.wgmma.block import Block
from tvmtc.kernels.wgmma.copiers import load_operands, move_outputs, preload_weights
from tvmtc.kernels.wgmma.multipliers import Multipliers
from tvmtc.kernels.wgmma.plan import WgmmaPlan
from tvmtc.kernels.wgmma.roles import take_role


def emit(plan: WgmmaPlan, buffers: dict[str, Any], dependent: bool) -> None:
    _run(Block(plan, buffers), dependent)


def _run(block: Block, dependent: bool) -> None:
    plan, summing = block.plan, STATISTICS in block.buffers

    def multiply(warpgroup: Expr) -> None:
        Multipliers(block, warpgroup).run()
        block.meet_pair("release")

    def copy() -> None:
        with when(T.EQ(block.thread, plan.math_threads)):
            load_operands(block, preloaded=dependent)
        if plan.buffers:
            lanes = 32 if summing else 1
            with when(T.EQ(block.thread // lanes, (plan.math_threads + 32) // lanes)):
                move_outputs(block)
        block.exchange.await_neighbours()
        block.meet_pair("release")

    if dependent:
        with when(T.EQ(block.thread, plan.math_threads)):
            preload_weights(block)
        kit.prefetch_weights(block.buffers["w"], plan.gpu, block.index, plan.blocks, block.thread)
        kit.sync_warp()
        kit.await_previous_kernel()
    take_role(block.thread, plan.math_threads, plan.rebalance, multiply, copy, 56 if summing else 40)
