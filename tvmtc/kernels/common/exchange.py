"""Add up a split reduction within the launch, in a fixed order, so that the result is the same on every run."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tvmtc.compat.core import T
from tvmtc.kernels.common.gemm import Split
from tvmtc.kernels.common.instructions import Multiply
from tvmtc.kernels.common.kit import (
    Expr,
    assign,
    div,
    div_mod,
    keep,
    ptx,
    registers,
    swap,
    sync_block,
    u32,
    wait_for,
    when,
)
from tvmtc.kernels.common.outputs import Outputs, Place, Vectors
from tvmtc.kernels.common.sizes import cdiv


def in_runs(pairs: Sequence[Expr], lane: Expr) -> list[Expr]:
    """From a lane's four pairs of accumulators, eight columns apart, to eight neighbours: its quad transposes them.

    Weights in `channel_of_column` order make this unnecessary.
    """
    cells = registers("run", 8, "float32")
    for e, total in enumerate(pairs):
        ptx("mov.b32", cells[e], total)  # a volatile read, which the compiler keeps behind wgmma's wait
    for apart in (1, 2):
        upper = lane // apart % 2 > 0
        for low, high in ((e, e + 2 * apart) for e in range(8) if not e // 2 & apart):
            got = registers("got", 1, "float32")
            assign(got, 0, swap(T.Select(upper, cells[low], cells[high]), apart))
            assign(cells, low, T.Select(upper, got[0], cells[low]))
            assign(cells, high, T.Select(upper, cells[high], got[0]))
    return [cells[e] for e in range(8)]


class Exchange:
    """Each warp pushes its pieces into their owners' inboxes; each owner sums what it got and writes it to y.

    Pushing costs one trip across the cluster and, with st.async, no fence. Pulling would cost a barrier on each side.
    """

    def __init__(self, split: Split, after_stages: Expr, rank: Expr, thread: Expr, multiply: Multiply) -> None:
        self.sum_type, self.kind = multiply.sum_type, multiply.total.replace("s32", "b32")
        self.split, self.rank, self.thread = split, rank, thread
        self.inbox = after_stages - split.inbox_bytes if split.overlaid else after_stages
        self.barrier = self.inbox + split.inbox_bytes
        self.total = split.positions * split.pieces
        self.owned: list[tuple[Expr, Place, Vectors, Vectors]] = []

    def open(self) -> None:
        """For every thread of the block, early. Unless the inbox is overlaid, this says that it can take data."""
        split = self.split
        if split.blocks == 1:
            return
        with when(self.thread < 1):
            ptx("mbarrier.init.shared.b64", u32(self.barrier), u32(1))
            ptx("fence.mbarrier_init.release.cluster")
        if not split.overlaid:
            ptx("barrier.cluster.arrive.relaxed")

    def await_neighbours(self) -> None:
        """For every thread of the block, before it sends: the other blocks have started and opened their inboxes."""
        split = self.split
        if split.blocks == 1:
            return sync_block() if split.overlaid else None
        if split.overlaid:  # this thread is done with the stages
            ptx("barrier.cluster.arrive.relaxed")
        ptx("barrier.cluster.wait")
        # Data may come before it is expected. Straight after the barrier's init, racecheck takes this for a race.
        with when(self.thread < 1):
            owned = div(self.total + split.blocks - 1 - self.rank, split.blocks)
            ptx("mbarrier.arrive.expect_tx.shared.b64", u32(self.barrier), u32(owned * split.parts * split.piece_bytes))

    def claim(self, outputs: Outputs, locate: Callable[[Expr, Expr], Place]) -> None:
        """Start loading the bias and residual of this warp's pieces. `locate` takes a position and a piece."""
        split = self.split
        warps = split.positions * split.warps_k
        for turn in range(cdiv(split.slots, warps)):
            slot = keep("slot", turn * warps + self.thread // 32)
            index = keep("index", slot * split.blocks + self.rank)
            place = locate(*div_mod(index, split.pieces))
            if (turn + 1) * warps * split.blocks > self.total:
                place = replace(place, valid=(*place.valid, index < self.total))
            self.owned.append((slot, place, outputs.bias(place), outputs.residual(place)))

    def send(self, position: Expr, warp_k: Expr, pieces: Sequence[Sequence[Expr]]) -> None:
        split, kind = self.split, self.kind
        remote = registers("remote", 2, "uint32")
        for piece, sums in enumerate(pieces):
            if split.pieces % split.blocks:
                slot, owner = div_mod(position * split.pieces + piece, split.blocks)
            else:
                slot, owner = position * (split.pieces // split.blocks) + piece // split.blocks, piece % split.blocks
            address = self._address(slot, self.rank * split.warps_k + warp_k)
            if split.blocks > 1:
                ptx("mapa.shared::cluster.u32", remote[0], u32(address), u32(owner))
                ptx("mapa.shared::cluster.u32", remote[1], u32(self.barrier), u32(owner))
            for first in range(0, split.run, 4):
                four = sums[first : first + 4]
                if split.blocks > 1:
                    # TVM's instruction table spells st.async with an underscore.
                    to = remote[0] + u32(first * 128)
                    ptx(f"st_async.shared::cluster.mbarrier::complete_tx::bytes.v4.{kind}", to, *four, remote[1])
                else:
                    ptx(f"st.shared.v4.{kind}", u32(address + first * 128), *four)

    def finish(self, outputs: Outputs) -> None:
        split = self.split
        if split.blocks > 1:
            wait_for(self.barrier, 0)
        else:
            sync_block()
        for slot, place, bias, residual in self.owned:
            got = registers("got", split.parts * split.run, self.sum_type)
            sums = registers("sums", split.run, self.sum_type)
            with when(*place.valid):
                for part in range(split.parts):
                    for first in range(0, split.run, 4):
                        four = (got[part * split.run + first + e] for e in range(4))
                        ptx(f"ld.shared.v4.{self.kind}", *four, u32(self._address(slot, part) + first * 128))
                for e in range(split.run):
                    assign(sums, e, sum((got[part * split.run + e] for part in range(1, split.parts)), got[e]))
                outputs.write(place, [sums[e] for e in range(split.run)], bias, residual)

    def _address(self, slot: Expr, part: Expr) -> Expr:
        return self.inbox + (slot * self.split.parts + part) * self.split.piece_bytes + self.thread % 32 * 16
