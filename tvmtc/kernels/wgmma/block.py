"""What the warps of a block agree on: its tiles, its shared memory and its barriers."""

import itertools
from collections.abc import Callable
from typing import Any

from tvmtc.compat.core import T
from tvmtc.kernels.common import kit
from tvmtc.kernels.common.exchange import Exchange
from tvmtc.kernels.common.kit import Expr, div, div_mod, i32, keep, ptx, u32, when
from tvmtc.kernels.common.sizes import ragged, strides
from tvmtc.kernels.common.skipping import taps_in_reach
from tvmtc.kernels.wgmma import tensor_maps
from tvmtc.kernels.wgmma.plan import WgmmaPlan
from tvmtc.workload.conv import Shape


class Block:
    """Making one emits the host code and the kernel's prologue."""

    def __init__(self, plan: WgmmaPlan, buffers: dict[str, Any]) -> None:
        self.plan, self.buffers, split = plan, buffers, plan.split
        self.maps = self._encode_maps()
        self.index, self.thread, base = kit.launch(
            plan.blocks, plan.threads, plan.per_sm, plan.shared_bytes, plan.cluster
        )
        self.shared = keep("aligned", (base + 1023) & -1024)  # the swizzle works on address bits
        self.walker, self.rank = div_mod(self.index, plan.cluster)
        alike = plan.rounds == 1 or plan.tiles == plan.rounds * plan.walkers
        self.tiles = plan.rounds if alike else kit.rounds_of(self.walker, plan.tiles, plan.walkers)
        self.first_step = self.rank * plan.steps if split.blocks > 1 else 0
        uneven = ragged(plan.all_steps, split.blocks)
        self.steps = keep("steps", T.min(plan.steps, plan.all_steps - self.first_step)) if uneven else plan.steps
        self.exchange = Exchange(split, self.shared + plan.outputs_at, self.rank, self.thread, plan.multiply)
        self._initialise_barriers()

    def _encode_maps(self) -> dict[str, Expr]:
        plan, conv, buffers = self.plan, self.plan.conv, self.buffers
        y_extents: Shape = (conv.out_channels, conv.pixels)
        y_box: Shape = (plan.panel, plan.rows)
        x_pitch = plan.pitch("x") * plan.view.item // 2
        if plan.halo:
            x_extents = (conv.in_channels, *conv.image[::-1], conv.batch)
            x = tensor_maps.tiled("x_map", buffers["x"], x_extents, (plan.bk, *plan.halo.patch), x_pitch)
            y_extents, y_box = conv.y_shape[::-1], (plan.panel, *plan.halo.box)
        else:
            x = tensor_maps.windows("x_map", buffers["x"], conv.parts[0], plan.bk, plan.rows, x_pitch)
        w_extents, w_box = (conv.group_in, plan.taps, plan.arguments["w"][0]), (plan.bk, 1, plan.bn // plan.pair)
        if plan.turned:
            w_extents, w_box = (conv.group_out, *w_extents[1:]), (plan.panel, 1, plan.bk // plan.pair)
        maps = {"x": x, "w": tensor_maps.tiled("w_map", buffers["w"], w_extents, w_box)}
        if conv.shortcut:
            maps["shortcut"] = tensor_maps.windows(
                "shortcut_map", buffers["shortcut"], conv.parts[1], plan.bk, plan.rows
            )
        for name in plan.gains.names:
            extents, box = conv.tensors[name][::-1], (plan.bk, plan.gains.samples)
            maps[name] = tensor_maps.tiled(f"{name}_map", buffers[name], extents, box)
        y_extents, y_box = ((first * plan.view.y_item // 2, *rest) for first, *rest in (y_extents, y_box))
        for name in ("y", "residual"):
            if plan.buffers and name in buffers:
                maps[name] = tensor_maps.tiled(f"{name}_map", buffers[name], y_extents, y_box, plan.pitch(name))
        return maps

    def _initialise_barriers(self) -> None:
        plan, thread = self.plan, self.thread
        with when(T.EQ(thread, plan.math_threads)):
            for tensor_map in self.maps.values():
                tensor_maps.prefetch(tensor_map)
        with when(thread < plan.barriers):
            warps = 4 * plan.warpgroups * T.Select(thread < 2 * plan.stages + plan.buffers, plan.pair, 1)
            arrivals = T.Select(thread < plan.stages + plan.buffers, 1, warps)
            ptx("mbarrier.init.shared.b64", u32(self._barrier(thread)), u32(arrivals))
            ptx("fence.mbarrier_init.release.cluster")
            ptx("fence.proxy.async.shared::cta")
        self.exchange.open()
        kit.sync_block()
        self.meet_pair("relaxed")

    def meet_pair(self, order: str) -> None:
        """Each block of a multicast pair uses the other's barriers, so they start and end together."""
        if self.plan.pair > 1:
            ptx(f"barrier.cluster.arrive.{order}")
            ptx("barrier.cluster.wait")

    def arrive(self, barrier: Expr) -> None:
        """Once for the warp."""
        with when(T.EQ(self.thread % 32, 0)):
            ptx("mbarrier.arrive.shared.b64", u32(barrier))

    def release(self, slot: Expr) -> None:
        """This warp has read a slot. Both blocks of a pair load into it, so both are told."""
        if self.plan.pair == 1:
            return self.arrive(self.consumed(slot))
        remote = kit.registers("remote", 1, "uint32")
        with when(self.thread % 32 < self.plan.pair):
            ptx("mapa.shared::cluster.u32", remote[0], u32(self.consumed(slot)), u32(self.thread % 32))
            ptx("mbarrier.arrive.shared::cluster.b64", remote[0])

    # One copying thread arrives on the first two kinds of barrier; each warp of a team on the others.

    def loaded(self, slot: Expr) -> Expr:
        """A slot of the pipeline holds its step."""
        return self._barrier(slot)

    def vacant(self, buffer: Expr) -> Expr:
        """An output tile may be written, and holds the residual if there is one."""
        return self._barrier(self.plan.stages + buffer)

    def consumed(self, slot: Expr) -> Expr:
        return self._barrier(self.plan.stages + self.plan.buffers + slot)

    def turn(self, team: Expr) -> Expr:
        """The other team has left the tensor cores."""
        return self._barrier(2 * self.plan.stages + self.plan.buffers + team)

    def written(self, buffer: Expr, panel: Expr) -> Expr:
        plan = self.plan
        return self._barrier(2 * plan.stages + plan.buffers + 2 + panel * plan.buffers + buffer)

    def _barrier(self, index: Expr) -> Expr:
        return self.shared + self.plan.barriers_at + 8 * index

    def place(self, index: Expr) -> tuple[Expr, Expr, Expr]:
        """Of this block's index-th tile: among the tiles of pixels, the groups, and a group's tiles of channels."""
        plan = self.plan
        tile = keep("tile", self.walker + index * plan.walkers)
        m_tile, group, n_tile = kit.unravel(tile, (plan.tiles // plan.columns, plan.conv.groups, plan.n_tiles))
        if plan.backward:
            m_tile = plan.tiles // plan.columns - 1 - m_tile
        if plan.pair > 1:
            m_tile = m_tile * plan.pair + self.rank
        return m_tile, group, n_tile

    def tile(self, index: Expr) -> tuple[list[Expr], Expr, Expr]:
        """Its first pixel, its group, and its first channel in that group.

        The pixel is given as y's tensor map takes it: one number, or with a halo its coordinates, innermost first.
        """
        plan, (m_tile, group, n_tile) = self.plan, self.place(index)
        first = [m_tile * plan.rows]
        if plan.halo:
            samples, *others = plan.halo.grid  # one more along the batch is where a pair's odd tile out lies
            place = kit.unravel(m_tile, (samples + ragged(plan.m_tiles, plan.pair), *others))
            first = [i * size for i, size in zip(place[::-1], plan.halo.box, strict=True)]
        if plan.phases:
            layer = plan.view.layer
            origin = plan.phases.origin(kit.unravel(div(n_tile, layer.group_out // plan.bn), layer.stride), div)
            first = [keep("first", at + shift) for at, shift in zip(first, (*origin[::-1], 0), strict=True)]
        return first, group, n_tile * plan.bn

    def pixel_of(self, first: list[Expr], row: Expr) -> tuple[Expr, tuple[Expr, ...]]:
        """That of a row of the tile that starts at `first`, and the conditions for it to be the tile's to write."""
        plan, conv = self.plan, self.plan.conv
        if not plan.halo:
            return first[0] + row, (row < plan.rows,) * (plan.rows < plan.bm)
        extents = (conv.batch, *conv.out_image)
        point = [a + b for a, b in zip(first[::-1], kit.unravel(row, plan.halo.box[::-1]), strict=True)]
        return kit.dot(point, strides(extents)), tuple(map(kit.less, point, extents))

    def steps_of_turn(self, turn: Expr) -> tuple[Expr, Expr, Expr]:
        """Where a tile takes phases in turns: its index, the first of its steps that the turn has, and their count."""
        assert self.plan.separate
        index, phase = div_mod(turn, self.plan.turns)
        counts = [each.taps * self.plan.channel_steps for each in self.plan.separate.phases]
        return index, kit.look_up([0, *itertools.accumulate(counts[:-1])], phase), kit.look_up(counts, phase)

    def steps_of(self, index: Expr) -> tuple[Expr, Expr]:
        """The first of this block's steps of the index-th tile, and their count."""
        plan = self.plan
        if not plan.skip:
            return self.first_step, self.steps
        first = keep("first", self.tile(index)[0][0] - (self.rank * plan.rows if plan.pair > 1 else 0))
        tap, taps = taps_in_reach(plan.conv, first, plan.rows * plan.pair, T.min, T.max, div_mod)
        each = plan.all_steps // plan.conv.window[0]
        return kit.share_of(tap * each, taps * each, plan.split.blocks, self.rank)

    def first_row(self, position: Expr, slab: Expr) -> Expr:
        """Of the 16 that the warp at a position in its team holds of one of its slabs."""
        return (position // 4 * self.plan.slabs + slab) * 64 + position % 4 * 16

    def stage_position(self, count: Expr) -> tuple[list[Expr], Callable[[], None]]:
        """Counters for the slot and its parity after `count` steps."""
        lap, slot = div_mod(count, self.plan.stages)
        return kit.counter("position", (self.plan.stages, 2), (slot, lap & 1))

    def reduction(self, index: Expr) -> tuple[Expr, list[Expr], Expr, Callable[[], None]]:
        """Counters over the index-th tile's steps: the chunk of channels, the tap (innermost axis first), and with a
        halo the slot of its patch. There the taps run fastest, and otherwise the chunks.
        """
        plan, window = self.plan, self.plan.conv.window[::-1]
        if plan.halo:
            start = div_mod(index * (plan.steps // plan.halo.taps), plan.a_slots)[1]
            (*taps, chunk), advance = kit.counter("step", (*window, plan.channel_steps), [0] * (len(window) + 1))
            patch = chunk * window[2] + taps[2] if plan.conv.rank == 3 else chunk
            return chunk, taps, i32(T.truncmod(u32(start + patch), u32(plan.a_slots))), advance
        limits = (plan.channel_steps, *window)
        first = kit.unravel(self.steps_of(index)[0], limits[::-1])
        (chunk, *taps), advance = kit.counter("step", limits, first[::-1])
        return chunk, taps, None, advance

    def a_tile(self, slot: Expr) -> Expr:
        return self.shared + slot * self.plan.a_bytes

    def b_tile(self, slot: Expr, step: Expr) -> Expr:
        return self.shared + self.plan.weights_at + (step if self.plan.resident else slot) * self.plan.b_bytes

    def output_panel(self, buffer: Expr, panel: Expr) -> Expr:
        plan = self.plan
        return (
            self.shared
            + plan.outputs_at
            + buffer * plan.buffer_bytes
            + panel * (plan.view.y_item * plan.bm * plan.panel)
        )
