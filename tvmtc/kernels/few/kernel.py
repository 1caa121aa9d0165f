"""The kernel: a persistent block walks over tiles, and multiplies one patch while the next one loads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tvmtc.compat.core import T
from tvmtc.kernels.common import kit
from tvmtc.kernels.common.kit import Expr, keep, when
from tvmtc.kernels.few.copier import copier_for
from tvmtc.kernels.few.geometry import VECTOR
from tvmtc.kernels.few.multiplier import Multiplier
from tvmtc.kernels.few.patch import GUARD_BYTES
from tvmtc.kernels.few.plan import FewPlan
from tvmtc.kernels.few.pooler import Pooler
from tvmtc.kernels.few.position import Position
from tvmtc.kernels.few.quantized import QuantizedPooler, QuantizedWriter
from tvmtc.kernels.few.writer import Writer


def emit(plan: FewPlan, buffers: dict[str, Any], dependent: bool) -> None:
    tiling, transfer = plan.tiling, plan.transfer
    block, thread, shared = kit.launch(tiling.blocks, tiling.threads, plan.setting.blocks_per_sm, plan.shared_bytes)
    tensors = {name: (kit.halves_pointer if name in ("x", "w") else kit.pointer)(at) for name, at in buffers.items()}
    position = Position(plan, block, thread)
    first_patch, patch_bytes = shared + GUARD_BYTES, plan.patch.bytes(plan.layout.pitches)
    all_patches = plan.patches * patch_bytes

    copier = copier_for(transfer)(transfer, plan.layout.pitches, tensors["x"], thread, tiling.threads)
    multiplier = Multiplier(plan, position)
    writer: Writer | QuantizedWriter
    if plan.conv.quantized and plan.pooling:
        writer = QuantizedPooler(plan, position, buffers, tensors, stages=shared + all_patches)
    elif plan.conv.quantized:
        writer = QuantizedWriter(plan, position, buffers)
    else:
        writer = (Pooler if plan.pooling else Writer)(plan, position, tensors, stages=shared + all_patches)

    def load_parameters() -> None:
        writer.load_bias()
        multiplier.load_weights(tensors["w"])

    def fetch_first_patch() -> None:
        if transfer.needs_zeros and plan.patch.asynchronous:  # cp.async may write at once
            _clear(shared, all_patches, thread, tiling.threads)
        if dependent:
            kit.await_previous_kernel()
        copier.fetch(position.origin(position.first_tile), first_patch)

    starts = [load_parameters, fetch_first_patch]
    for start in starts if plan.setting.weights_first or dependent else reversed(starts):
        start()
        kit.sync_warp()  # ptxas otherwise mixes the two, or waits for the patch before it asks for the weights
    if transfer.needs_zeros and not plan.patch.asynchronous:
        _clear(shared, all_patches, thread, tiling.threads)
    writer.widen_bias()
    multiplier.join_weights()

    # One barrier a tile is enough: a patch is refilled only after the barrier that follows its last use.
    with T.serial(_rounds(plan, position), unroll=False) as turn:
        tile = keep("tile", position.first_tile + turn * tiling.walkers)
        patch = keep("patch", first_patch + (turn & 1) * patch_bytes)
        copier.land(patch)
        kit.sync_block()
        if tiling.rounds > 1:
            with when(tile + tiling.walkers < tiling.tiles):
                other_patch = keep("other_patch", 2 * first_patch + patch_bytes - patch)
                copier.fetch(position.origin(tile + tiling.walkers), other_patch)
        target = writer.target(position.origin(tile))
        with _each_strip(plan, position) as strip:
            residual = writer.fetch_residual(target, strip)
            sums = multiplier.multiply(patch, strip, writer.seeds if isinstance(writer, QuantizedPooler) else ())
            writer.write(target, strip, sums, residual)
        if isinstance(writer, Pooler):
            writer.finish(target)


def _clear(address: Expr, size: int, thread: Expr, threads: int) -> None:
    for start in range(0, size, 16 * threads):
        with when(start + 16 * thread < size):
            kit.store("shared", address + start + 16 * thread, [kit.u32(0)] * 4, VECTOR)
    kit.sync_block()


def _rounds(plan: FewPlan, position: Position) -> Expr:
    """How many tiles this block takes."""
    tiling = plan.tiling
    if tiling.rounds == 1 or tiling.tiles == tiling.rounds * tiling.walkers:
        return tiling.rounds
    return keep("rounds", kit.rounds_of(position.first_tile, tiling.tiles, tiling.walkers))


@contextmanager
def _each_strip(plan: FewPlan, position: Position) -> Iterator[Expr]:
    """Loop over this warp's strips of a tile, giving the first pixel of each."""
    tiling, setting = plan.tiling, plan.setting
    with T.unroll(tiling.turns) if setting.unroll_strips else T.serial(tiling.turns, unroll=False) as turn:
        index = turn * setting.pixel_warps + position.pixel_warp
        with when(tiling.strips % setting.pixel_warps == 0 or index < tiling.strips):
            yield keep("strip", index * setting.warp_pixels)
