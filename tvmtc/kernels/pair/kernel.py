"""The pair kernel. A lane reads its part of x straight into A fragments, so only weights pass through shared memory."""

import itertools
from dataclasses import replace
from typing import Any

from tvmtc.compat.core import T
from tvmtc.kernels.common import kit
from tvmtc.kernels.common.epilogue import finish, float_of
from tvmtc.kernels.common.fragments import Fragments
from tvmtc.kernels.common.instructions import MULTIPLIES
from tvmtc.kernels.common.kit import Expr, div, keep, ptx, u32, when
from tvmtc.kernels.common.lowering import lower
from tvmtc.kernels.common.outputs import Outputs, Place
from tvmtc.kernels.common.view import view_of
from tvmtc.kernels.pair.packing import PERIOD, run_of
from tvmtc.kernels.pair.plan import PairPlan
from tvmtc.kernels.pair.weights import BulkWeights, CopiedWeights
from tvmtc.kernels.wgmma.descriptors import descriptor
from tvmtc.workload.approximation import approximated

Rows = list[list[Expr]]  # for each of a lane's rows, its packed words


def emit(plan: PairPlan, buffers: dict[str, Any], dependent: bool) -> None:
    warpgroup = _Warpgroup(plan, buffers)
    warpgroup.weights.start()
    if dependent:
        kit.await_previous_kernel()
    warpgroup.run()


class _Warpgroup:
    def __init__(self, plan: PairPlan, buffers: dict[str, Any]) -> None:
        self.plan, self.buffers, self.wgmma, self.rows = plan, buffers, plan.gpu.hopper, range(2 * plan.slabs)
        block, thread, shared = kit.launch(plan.blocks, plan.threads, 1, plan.shared_bytes)
        # The shuffle tells the compiler that the value is the same across the warp.
        warp = keep("warp", getattr(T.cuda, "__shfl_sync")(u32(0xFFFFFFFF), thread // 32, 0, 32))
        self.lane, self.warp_row = thread % 32, keep("warp_row", warp % 4 * 16 * plan.slabs)
        self.zero = u32(keep("zero", warp >> 16))  # which the compiler cannot know
        # A last round that is not full is spread over all blocks.
        self.first_tile = keep("first_tile", block + warp // 4 * plan.walkers)
        self.stride = plan.walkers * plan.warpgroups
        self.tiles, most = (div(plan.tiles + self.stride - 1 - x, self.stride) for x in (self.first_tile, block))
        kind, shared = BulkWeights if self.wgmma else CopiedWeights, keep("aligned", (shared + PERIOD - 1) & -PERIOD)
        self.weights = kind(plan, buffers["w"], shared, thread, most * plan.steps)
        self.outputs = Outputs(view_of(replace(plan.second, bias=False)), buffers, run_of(plan.bn), (plan.bm, plan.bn))
        self.incoming = kit.registers("incoming", plan.slabs * plan.depth // 4, "uint32")  # the next tile's x

    def words(self, name: str, columns: int) -> Rows:
        cells = kit.registers(name, len(self.rows) * columns // 8, "uint32")
        return [[cells[row * columns // 8 + at] for at in range(columns // 8)] for row in self.rows]

    def first_pixel(self, index: Expr) -> Expr:
        """Of this warp, in its index-th tile. The last tile stands in for any past the end."""
        tile = T.min(self.first_tile + index * self.stride, self.plan.tiles - 1)
        tile = self.plan.tiles - 1 - tile if self.plan.backward else tile
        return keep("pixel", tile * self.plan.bm + self.warp_row)

    def run(self) -> None:
        plan, weights = self.plan, self.weights
        self.load_x(0)
        with T.serial(self.tiles, unroll=False) as index:
            self.tile(index)
        if not plan.resident:  # the pipeline needs it even in a round in which it has no tile
            with T.serial(self.tiles * plan.steps, weights.steps, unroll=False) as step:
                weights.wait(step)
                weights.refill(step)
                weights.release(step)

    def tile(self, index: Expr) -> None:
        """A step's first product is issued with the last step's second, which then hides the activation."""
        plan, weights, first = self.plan, self.weights, keep("first", index * self.plan.steps)
        x, activated = self.words("x", plan.depth), self.words("activated", plan.bk)
        sums, hidden = Fragments("sums", plan.slabs, plan.bn), Fragments("hidden", plan.slabs, plan.bk)
        w1, w2, bias1, bias2, _ = plan.chunks.starts
        epilogue = approximated(plan.first.epilogue, plan.first.dtype)

        def advance(step: Expr, opening: bool) -> None:
            weights.wait(step)
            stage = weights.address(step)
            self.seed(hidden, stage + bias1, plan.first.bias)
            self.multiply(hidden, x, stage + w1)
            if not opening:
                self.multiply(sums, activated, weights.address(step - 1) + w2)
            weights.refill(step)
            self.await_products(int(not opening))
            values = [_pinned([lower(epilogue, {"sum": x}, T.Bind) for x in _pinned(hidden.row(r))]) for r in self.rows]
            if opening:
                self.seed(sums, stage + bias2, plan.second.bias)
            elif self.wgmma:
                weights.wait(step)  # it passes at once, but its loop keeps ptxas from awaiting the product too early
                self.await_products(0)
                weights.release(step - 1)
            for row in self.rows:  # only now, since the second product was reading these registers
                finish(plan.first.bare, values[row], [], activated[row])

        # ptxas would drop plain moves, and then gather a fragment's words anew for each mma.sync.
        for at, word in enumerate(itertools.chain(*x)):
            ptx("mov.b32", word, self.incoming[at] if self.wgmma else self.incoming[at] ^ self.zero)
        self.prefetch("residual", index)
        self.prefetch("x", index + 1)
        advance(first, opening=True)
        if plan.steps > 1:
            with T.serial(1, plan.steps, unroll=False) as step:
                advance(keep("step", first + step), opening=False)
        self.multiply(sums, activated, weights.address(first + plan.steps - 1) + w2)
        places = self.places(index)
        residuals = [self.outputs.residual(place) for place in places]
        self.load_x(index + 1)
        self.await_products(0)
        weights.release(first + plan.steps - 1)
        values, run = [x for row in self.rows for x in sums.row(row)], self.outputs.run
        for at, (place, residual) in enumerate(zip(places, residuals, strict=True)):
            self.outputs.write(place, _pinned(values[at * run :][:run]), [], residual)

    def places(self, index: Expr) -> list[Place]:
        """Of this lane's runs of y, row by row."""
        pixel, run = self.first_pixel(index) + self.lane // 4, self.outputs.run
        runs = itertools.product(self.rows, range(0, self.plan.bn, 4 * run))
        return [Place(pixel + 8 * row, channel + self.lane % 4 * run, 0) for row, channel in runs]

    def load_x(self, index: Expr) -> None:
        """Rows past the last pixel repeat it, and channels past the last are zero."""
        plan, at, run = self.plan, kit.pointer(self.buffers["x"]), run_of(self.plan.depth)
        pixel, own, channels = self.first_pixel(index) + self.lane // 4, self.lane % 4 * run, plan.first.in_channels
        for row in self.rows:
            start = keep("start", T.min(pixel + 8 * row, plan.first.pixels - 1) * (plan.pitch("x") or channels) + own)
            for channel in range(0, plan.depth, 4 * run):
                inside = [own < channels - channel] * (channel + 4 * run > channels)
                kit.load_or_zero(self.incoming, (row * plan.depth + channel) // 8, at(start + channel), run, inside)

    def prefetch(self, name: str, index: Expr) -> None:
        """Bring this warp's rows into L2, so that memory works while it multiplies."""
        plan = self.plan
        if plan.gpu.sm >= 90 and name in self.buffers and not plan.pitch(name):
            channels, pixel = plan.given.tensors[name][-1], self.first_pixel(index)
            size = keep("size", T.min(16 * plan.slabs, plan.first.pixels - pixel) * 2 * channels & -16)
            with when(T.EQ(self.lane, 0), size > 0, index < self.tiles):
                ptx("cp.async.bulk.prefetch.L2.global", kit.pointer(self.buffers[name])(pixel * channels), u32(size))

    def seed(self, sums: Fragments, bias: Expr, exists: bool) -> None:
        """Sums start at their bias."""
        run, words = run_of(sums.columns), self.words("bias", sums.columns)[0]
        for channel in range(0, sums.columns * exists, 4 * run):
            kit.load("shared", words[channel // 8 :][: run // 2], bias + 2 * (channel + self.lane % 4 * run), run)
        for row in self.rows:
            for at, total in enumerate(sums.row(row)):
                ptx("mov.b32", total, float_of(self.plan.given.dtype, words, at) if exists else T.float32(0))

    def multiply(self, sums: Fragments, a: Rows, b: Expr) -> None:
        """With wgmma this only starts the product."""
        multiply, columns, lane = MULTIPLIES[self.plan.given.dtype], sums.columns, self.lane
        pairs = list(zip(a[::2], a[1::2], strict=True))
        slices = [[[x[at], y[at], x[at + 1], y[at + 1]] for x, y in pairs] for at in range(0, len(a[0]), 2)]
        if self.wgmma:
            start = descriptor(b, 16, 8)
            ptx("wgmma.fence.sync.aligned")
            for (k, fragments), slab in itertools.product(enumerate(slices), range(len(pairs))):
                matrix = start + T.uint64(2 * k * columns)
                ptx(multiply.wgmma(columns), *sums.slab(slab), *fragments[slab], matrix, T.bool(True), 1, 1, 0)
            ptx("wgmma.commit_group.sync.aligned")
            return
        own = keep("own", b + kit.swizzled(lane % 8 + lane // 16 * 8, lane // 8 % 2, 32))
        for (k, fragments), column in itertools.product(enumerate(slices), range(0, columns, 16)):
            words = self.words("b", 32)[0]
            ptx("ldmatrix.sync.aligned.m8n8.x4.shared.b16", *words, u32(own + 32 * (k * columns + column)))
            sums.accumulate(multiply.mma, fragments, words, column, columns)

    def await_products(self, pending: int) -> None:
        if self.wgmma:
            ptx("wgmma.wait_group.sync.aligned", pending)


def _pinned(sums: list[Expr]) -> list[Expr]:
    """Copied by volatile instructions, which the compiler keeps in their order with the waits for wgmma."""
    cells = kit.registers("values", len(sums), "float32")
    for at, value in enumerate(sums):
        ptx("mov.b32", cells[at], value)
    return [cells[at] for at in range(len(sums))]
