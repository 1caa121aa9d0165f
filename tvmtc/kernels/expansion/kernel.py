"""The expansion kernel. The weights are the A operand of mma.sync, so a lane receives two channels of two pixels.

Those pixels are chosen from the lane's own strip. It thus gets every value under its windows in fp32, with no exchange.
"""

from typing import Any

from tvmtc.compat.core import T
from tvmtc.kernels.common import kit
from tvmtc.kernels.common.epilogue import finish, float_of
from tvmtc.kernels.common.instructions import MULTIPLIES
from tvmtc.kernels.common.kit import Expr, all_of, assign, below, keep, ptx, registers, u32, when
from tvmtc.kernels.common.lowering import lower
from tvmtc.kernels.common.sizes import exceeds
from tvmtc.kernels.expansion.plan import ExpansionPlan
from tvmtc.workload.approximation import approximated
from tvmtc.workload.extent import varies

Row = dict[tuple[int, int], Expr]  # by a strip's column and a lane's channel


def emit(plan: ExpansionPlan, buffers: dict[str, Any], dependent: bool) -> None:
    block, thread, shared = kit.launch(plan.blocks, plan.threads, plan.per_sm, plan.shared_bytes)
    quad, chunk = kit.unravel(block, plan.grid)
    copier = _Copier(plan, buffers["x"], quad, thread, shared)
    lane = _Lane(plan, buffers, quad, keep("slab", chunk * plan.warps + thread // 32), thread % 32, shared)
    if dependent:
        kit.await_previous_kernel()
    for step in range(plan.stages - 1):
        copier.start(step, step)
    (reading,), next_reading = kit.counter("reading", [plan.stages], [0])
    (filling,), next_filling = kit.counter("filling", [plan.stages], [plan.stages - 1])
    with T.serial(plan.steps, unroll=False) as step:
        ptx("cp.async.wait_group", plan.stages - 2)
        kit.sync_block()
        copier.start(step + plan.stages - 1, filling)
        lane.take(step, reading)
        next_reading()
        next_filling()


class _Strip:
    """Where one of a block's four strips lies. Those past the last repeat it."""

    def __init__(self, plan: ExpansionPlan, quad: Expr, which: Expr) -> None:
        conv, (samples, down, across) = plan.second, plan.strips
        index = keep("strip", T.min(4 * quad + which, samples * down * across - 1))
        self.sample, band, position = kit.unravel(index, plan.strips)
        self.top, self.left = band * plan.tile_h, position * plan.tile_w  # in y
        # In x. A step ends with the last row that a row of results needs, so the first may start above the strip.
        above = conv.padding[0][0] + (plan.unfinished + 1) * plan.stride - conv.window[0]
        self.row = keep("row", self.top * plan.stride - above)
        self.column = keep("column", self.left * conv.stride[1] - conv.padding[1][0])


class _Copier:
    """An eighth of the threads copy each segment, which is contiguous in x. Outside the image it is zero."""

    def __init__(self, plan: ExpansionPlan, x: Any, quad: Expr, thread: Expr, shared: Expr) -> None:
        self.plan, self.x, (height, width) = plan, x, plan.second.image
        segment, self.vector = kit.div_mod(thread, 4 * plan.warps)
        strip, self.line = _Strip(plan, quad, segment // 2), width * plan.vectors
        self.row, column = strip.row, strip.column + plan.columns.start + segment % 2 * plan.half
        self.in_line = keep("in_line", column * plan.vectors + self.vector)
        self.source = keep("source", 8 * ((strip.sample * height + strip.row) * self.line + self.in_line))
        self.target = keep("target", shared + segment * plan.segment_bytes + 16 * self.vector)

    def start(self, step: Expr, slot: Expr) -> None:
        plan, length, apart = self.plan, self.plan.half * self.plan.vectors, 4 * self.plan.warps
        with when(step < plan.steps):
            for phase in range(plan.stride):
                row = step * plan.stride + phase
                x = kit.pointer(kit.advanced(self.x, self.source + 8 * self.line * row))
                target = keep("target", self.target + slot * plan.slot_bytes + phase * 8 * plan.segment_bytes)
                in_image = below(self.row + row, plan.second.image[0])
                for at in range(0, length, apart):
                    size = T.Select(all_of(in_image, below(self.in_line + at, self.line)), u32(16), u32(0))
                    with when(at + apart <= length or self.vector < length - at):
                        ptx("cp.async.cg.shared.global", u32(target + 16 * at), x(8 * at), 16, size)
        ptx("cp.async.commit_group")


class _Lane:
    def __init__(
        self, plan: ExpansionPlan, buffers: dict[str, Any], quad: Expr, slab: Expr, lane: Expr, shared: Expr
    ) -> None:
        self.plan, self.strip, conv = plan, _Strip(plan, quad, lane % 4), plan.second
        self.channel, self.y = keep("channel", 16 * slab + lane // 4 * 2), buffers["y"]
        pixel = (self.strip.sample * conv.out_image[0] + self.strip.top) * conv.out_image[1] + self.strip.left
        self.corner = keep("corner", pixel * conv.out_channels + self.channel)
        self.segment = keep("segment", shared + lane % 8 * plan.segment_bytes + lane // 8 * 16)
        slabs, vectors, *_ = plan.packing().shape
        cells, w, words = registers("constants", 4 * vectors, "uint32"), kit.pointer(buffers["w"]), list[Expr]()
        for at in range(vectors):
            words += kit.load_or_zero(
                cells, 4 * at, w(((T.min(slab, slabs - 1) * vectors + at) * 32 + lane) * 8), 8, []
            )
        self.fragments, others = words[: 2 * plan.vectors], words[2 * plan.vectors :][: conv.taps + 2]
        pairs = [_held([float_of(conv.dtype, [word], channel) for channel in (0, 1)]) for word in others]
        *self.taps, self.first_bias, self.bias = pairs
        self.sums = [kit.zeros("sums", 2 * plan.tile_w, "float32") for _ in range(plan.unfinished + 1)]

    def take(self, step: Expr, slot: Expr) -> None:
        """A step's rows of x. With the last of them the first row of sums is written, and the others move up."""
        plan, taps_down = self.plan, self.plan.second.window[0]
        for phase in range(plan.stride):
            taps = range(taps_down - plan.stride + phase, -1, -plan.stride)  # this row's, for each row of sums
            with when(len(taps) > plan.unfinished or step > 0):
                address = keep("address", self.segment + slot * plan.slot_bytes + phase * 8 * plan.segment_bytes)
                row = self.expanded(address, self.strip.row + step * plan.stride + phase)
                for at, tap in enumerate(taps):
                    result = step - plan.unfinished + at
                    with when(below(result, plan.tile_h)):
                        sums = self.accumulated(self.sums[at], row, tap)
                        if phase == plan.stride - 1 and at == 0:
                            self.write(result, sums)
                        else:
                            for index, value in enumerate(sums):
                                assign(self.sums[at - (phase == plan.stride - 1)], index, value)

    def expanded(self, address: Expr, image_row: Expr) -> Row:
        """A row of the 1x1 layer's results. In the padding x is zero and the bias is left out, so they are zero."""
        plan, conv, row = self.plan, self.plan.first, Row()
        in_image, formula = below(image_row, plan.second.image[0]), approximated(conv.epilogue, conv.dtype)
        for at in range(plan.half):
            columns = [plan.columns.start + at + segment * plan.half for segment in (0, 1)]
            places = [(column, channel) for channel in (0, 1) for column in columns]
            inside = {column: all_of(in_image, *self.within_width(column)) for column in columns}
            sums = _held([T.Select(inside[column], self.first_bias[c], T.float32(0)) for column, c in places])
            self.multiply(sums, address + 16 * at * plan.vectors)
            row |= zip(places, _held([lower(formula, {"sum": x}, T.Bind) for x in sums]), strict=True)
        return {place: value for place, value in row.items() if place[0] in plan.columns}

    def within_width(self, column: int) -> list[Expr]:
        """No condition for a column that is padding in no strip."""
        plan, conv = self.plan, self.plan.second
        (before, after), width = conv.padding[1], conv.image[1]
        first, apart = column - before, plan.tile_w * conv.stride[1]
        if varies(width):
            padding = first < 0 or (after > 0 and exceeds(first + (plan.strips[2] - 1) * apart + 1, width))
        else:
            padding = any(
                at < 0 or width <= at < width + after for at in range(first, first + plan.strips[2] * apart, apart)
            )
        return [below(self.strip.column + column, width)] if padding and column in plan.columns else []

    def multiply(self, sums: list[Expr], address: Expr) -> None:
        """Add the product with one pixel of each segment."""
        vectors, mma = self.plan.vectors, MULTIPLIES[self.plan.first.dtype].mma
        cells, at = registers("x", vectors, "uint32"), 0
        x = [cells[i] for i in range(vectors)]
        while at < vectors:
            count = next(count for count in (4, 2, 1) if at + count <= vectors)
            ptx(f"ldmatrix.sync.aligned.m8n8.x{count}.shared.b16", *x[at : at + count], u32(address + 16 * at))
            at += count
        for at in range(0, vectors, 2):
            instruction = mma if at + 1 < vectors else mma.replace("k16", "k8")
            ptx(instruction, *sums, *self.fragments[2 * at : 2 * at + 4], *x[at : at + 2], *sums)

    def accumulated(self, sums: Any, row: Row, tap: int) -> list[Expr]:
        """A row of sums after one more row of taps."""
        conv, totals = self.plan.second, []
        for index in range(2 * self.plan.tile_w):
            column, channel = divmod(index, 2)
            total = sums[index] if tap else self.bias[channel]
            for across, weights in enumerate(self.taps[tap * conv.window[1] :][: conv.window[1]]):
                if (place := (column * conv.stride[1] + across, channel)) in row:
                    total = total + row[place] * weights[channel]
            totals.append(total)
        return _held(totals)

    def write(self, row: Expr, sums: list[Expr]) -> None:
        """Eight lanes fill a sector."""
        plan, conv, (height, width) = self.plan, self.plan.second, self.plan.second.out_image
        y = kit.pointer(kit.advanced(self.y, self.corner + row * width * conv.out_channels))
        cells = registers("results", plan.tile_w, "uint32")
        words = [cells[i] for i in range(plan.tile_w)]
        finish(conv, sums, [], words)
        with when(self.channel < conv.out_channels, self.strip.top + row < height):
            for column, word in enumerate(words):
                may_overrun = exceeds((plan.strips[2] - 1) * plan.tile_w + column + 1, width)
                with when(not may_overrun or kit.less(self.strip.left + column, width)):
                    kit.store("global", y(column * conv.out_channels), [word], 2)


def _held(values: list[Expr]) -> list[Expr]:
    """Computed here, into registers."""
    cells = registers("held", len(values), "float32")
    for index, value in enumerate(values):
        assign(cells, index, value)
    return [cells[index] for index in range(len(values))]
