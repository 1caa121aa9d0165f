"""The excite kernel. The mean and both layers are sums over the rows of a matrix, which are added in a fixed order."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvmtc.compat.core import T
from tvmtc.kernels.common import kit
from tvmtc.kernels.common.epilogue import finish, float_of
from tvmtc.kernels.common.kit import Expr, assign, keep, ptx, registers, u32, when
from tvmtc.kernels.common.lowering import convert, lower
from tvmtc.kernels.common.sizes import cdiv
from tvmtc.kernels.excite.plan import AHEAD, IN_FLIGHT, ExcitePlan, Matrix
from tvmtc.workload.approximation import approximated
from tvmtc.workload.extent import most


def emit(plan: ExcitePlan, buffers: dict[str, Any], dependent: bool) -> None:
    block = _Block(plan, buffers)
    first = block.layer(plan.first, 0, plan.inputs)
    second = block.layer(plan.second, (plan.inputs + 1) * plan.hidden, plan.hidden)
    block.open_inbox()
    if dependent:
        kit.await_previous_kernel()
    block.average(kit.pointer(buffers["x"]))
    block.send(first)
    block.activate(first)
    block.write(second, kit.pointer(buffers["y"]))


class _Columns:
    """The sums of a matrix's columns, which one set of threads accumulates and another then adds up."""

    def __init__(self, block: "_Block", matrix: Matrix, results: int) -> None:
        self.block, self.matrix, self.results = block, matrix, results
        self.group, vector = kit.div_mod(block.thread, matrix.columns // 8)
        self.column, self.pitch = 8 * vector, 4 * (matrix.columns + 4)
        # So many neighbouring lanes add up a column.
        self.team = 1 << max(1, min(32, matrix.groups, block.plan.threads // matrix.columns)).bit_length() - 1
        own = range(0, matrix.columns, block.plan.threads // self.team)
        self.owned = [keep("owned", first + block.thread // self.team) for first in own]
        self.loaded: list[tuple[Expr, list[Expr]]] = []
        self.biases: list[Expr] = []

    def open(self, address: kit.Pointer, ahead: int, *conditions: Expr) -> None:
        """`address` gives this thread's columns of a row, if the conditions hold. Start its first loads."""
        self.address, self.conditions = address, (self.group < self.matrix.groups, *conditions)
        self.loaded = self._load(0, min(ahead, self.matrix.loads)) if ahead else []

    def _load(self, first: Expr, count: int) -> list[tuple[Expr, list[Expr]]]:
        cells, matrix, loaded = registers("loaded", 4 * count, "uint32"), self.matrix, []
        for at in range(count):
            row = keep("row", self.group + (first + at) * matrix.groups)
            words = kit.load_or_zero(cells, 4 * at, self.address(row), 8, [*self.conditions, row < matrix.rows])
            loaded.append((T.min(row, matrix.rows - 1), words))
        return loaded

    def totals(self, factor: Callable[[int, Expr], Expr]) -> Iterator[tuple[int, Expr, list[Expr]]]:
        """With a factor for each result and row. Whatever the caller emits for a column, only its owner runs."""
        matrix, block, sums = self.matrix, self.block, kit.zeros("sums", 8 * self.results, "float32")

        def add(loaded: Sequence[tuple[Expr, list[Expr]]]) -> None:
            for row, words in loaded:
                for result in range(self.results):
                    by = factor(result, row)
                    for at in range(8):
                        assign(sums, 8 * result + at, sums[8 * result + at] + float_of(block.dtype, words, at) * by)

        add(self.loaded)
        if rest := matrix.loads - len(self.loaded):
            count = cdiv(most(rest), cdiv(most(rest), IN_FLIGHT))
            with T.serial(cdiv(rest, count), unroll=False) as trip:
                add(self._load(len(self.loaded) + trip * count, count))
        with when(self.group < matrix.groups):
            for at in range(0, 8 * self.results, 4):
                target = block.shared + (at // 8 * matrix.groups + self.group) * self.pitch + 4 * (self.column + at % 8)
                ptx("st.shared.v4.f32", u32(target), *(sums[at + e] for e in range(4)))
        kit.sync_block()
        for turn, column in enumerate(self.owned):
            totals = [self._total(result, T.min(column, matrix.columns - 1)) for result in range(self.results)]
            with when(T.EQ(block.thread % self.team, 0), column < matrix.columns):
                yield turn, column, totals

    def _total(self, result: int, column: Expr) -> Expr:
        groups, member, total = self.matrix.groups, self.block.thread % self.team, kit.zeros("total", 1, "float32")
        own = keep("own", self.block.shared + (result * groups + member) * self.pitch + 4 * column)
        for group in range(0, groups, self.team):
            with when(group + self.team <= groups or member < groups - group):
                assign(total, 0, total[0] + _read(own + group * self.pitch))
        for bit in range(self.team.bit_length() - 1):
            assign(total, 0, total[0] + getattr(T.cuda, "__shfl_xor_sync")(u32(0xFFFFFFFF), total[0], 1 << bit, 32))
        return total[0]


class _Block:
    def __init__(self, plan: ExcitePlan, buffers: dict[str, Any]) -> None:
        block, self.thread, self.shared = kit.launch(
            plan.blocks, plan.threads, 512 // plan.threads, plan.shared_bytes, plan.split
        )
        self.plan, self.dtype, self.w = plan, plan.given.dtype, kit.pointer(buffers["w"])
        cluster, self.rank = kit.div_mod(block, plan.split)
        self.sample, self.batch = cluster * plan.samples, plan.given.layers[0].batch
        self.input, self.inbox, self.barrier = (
            self.shared + x for x in (plan.input_at, plan.inbox_at, plan.barrier_at)
        )

    def layer(self, matrix: Matrix, start: int, bias_row: int) -> _Columns:
        """Start loading its weights, and the biases of the columns that this thread owns."""
        layer, corner = _Columns(self, matrix, self.plan.samples), self.rank * self.plan.packing().shape[1] + start
        layer.open(lambda row: self.w(corner + row * matrix.columns + layer.column), AHEAD)
        cells = registers("bias", len(layer.owned), "uint32")
        for at, column in enumerate(layer.owned):
            address = self.w(corner + bias_row * matrix.columns + column)
            layer.biases += kit.load_or_zero(cells, at, address, 1, [column < matrix.columns])
        return layer

    def open_inbox(self) -> None:
        if self.plan.split > 1:
            with when(self.thread < 1):
                ptx("mbarrier.init.shared.b64", u32(self.barrier), u32(1))
                ptx("fence.mbarrier_init.release.cluster")
            ptx("barrier.cluster.arrive.relaxed")

    def average(self, x: kit.Pointer) -> None:
        """The samples' channels are the columns of one matrix."""
        plan, columns, channels = self.plan, _Columns(self, self.plan.x, 1), self.plan.given.layers[0].in_channels
        sample, channel = kit.div_mod(columns.column, plan.inputs)
        sample, channel = self.sample + sample, self.rank * plan.inputs + channel
        corner = keep("corner", sample * plan.pixels * channels + channel)
        columns.open(lambda row: x(corner + row * channels), 0, sample < self.batch, channel < channels)
        for _, column, (total,) in columns.totals(lambda *_: T.float32(1)):
            ptx("st.shared.f32", u32(self.input + 4 * column), convert(total * kit.reciprocal(plan.pixels), self.dtype))
        kit.sync_block()

    def send(self, layer: _Columns) -> None:
        """Every block of the cluster gets this one's part of the first layer's sums."""
        plan, part, remote = self.plan, 4 * self.plan.samples * self.plan.hidden, registers("remote", 2, "uint32")
        if plan.split > 1:
            ptx("barrier.cluster.wait")
            with when(self.thread < 1):
                ptx("mbarrier.arrive.expect_tx.shared.b64", u32(self.barrier), u32(plan.split * part))
        for _, column, totals in layer.totals(lambda sample, row: _read(self.input + 4 * (sample * plan.inputs + row))):
            for sample, total in enumerate(totals):
                address = u32(self.inbox + self.rank * part + 4 * (sample * plan.hidden + column))
                if plan.split == 1:
                    ptx("st.shared.f32", address, total)
                    continue
                for rank in range(plan.split):
                    ptx("mapa.shared::cluster.u32", remote[0], address, u32(rank))
                    ptx("mapa.shared::cluster.u32", remote[1], u32(self.barrier), u32(rank))
                    ptx("st_async.shared::cluster.mbarrier::complete_tx::bytes.f32", remote[0], total, remote[1])
        if plan.split > 1:
            kit.wait_for(self.barrier, 0)

    def activate(self, layer: _Columns) -> None:
        plan, formula = self.plan, approximated(self.plan.given.layers[0].epilogue, self.dtype)
        for column, bias in zip(layer.owned, layer.biases, strict=True):
            with when(T.EQ(self.thread % layer.team, 0), column < plan.hidden):
                for sample in range(plan.samples):
                    at = 4 * (sample * plan.hidden + column)
                    parts = [
                        _read(self.inbox + 4 * rank * plan.samples * plan.hidden + at) for rank in range(plan.split)
                    ]
                    total = sum(parts, float_of(self.dtype, [bias], 0))
                    ptx(
                        "st.shared.f32",
                        u32(self.input + at),
                        convert(lower(formula, {"sum": total}, T.Bind), self.dtype),
                    )
        kit.sync_block()

    def write(self, layer: _Columns, y: kit.Pointer) -> None:
        plan, conv, word = self.plan, self.plan.given.layers[1], registers("word", 1, "uint32")
        for turn, column, totals in layer.totals(
            lambda sample, row: _read(self.input + 4 * (sample * plan.hidden + row))
        ):
            channel = self.rank * plan.outputs + column
            for sample, total in enumerate(totals):
                finish(conv, [total + float_of(self.dtype, [layer.biases[turn]], 0)], [], [word[0]])
                with when(self.sample + sample < self.batch, channel < conv.out_channels):
                    kit.store("global", y((self.sample + sample) * conv.out_channels + channel), [word[0]], 1)


def _read(address: Expr) -> Expr:
    cell = registers("read", 1, "float32")
    ptx("ld.shared.f32", cell[0], u32(address))
    return cell[0]
