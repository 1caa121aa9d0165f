"""An export for a host that owns all memory: its launches, the place of each tensor, and a library of the kernels."""

import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from tvmtc.compat.linking import write_kernels
from tvmtc.errors import UserError
from tvmtc.exporting.building.calls import constant_of
from tvmtc.exporting.building.work import Export
from tvmtc.graph.plan import Plan
from tvmtc.graph.steps import Buffer, Step
from tvmtc.kernels.common.sizes import round_up
from tvmtc.workload.index import Shape

#: The host's blocks of memory are the inputs, then the outputs, and then these.
CONSTANTS, PACKED, SCRATCH = -3, -2, -1
_ALIGNMENT = 512


class Argument(NamedTuple):
    block: int
    offset: int  # in bytes
    shape: Shape
    dtype: str


class Call(NamedTuple):
    function: str
    arguments: list[Argument]


class Flat(msgspec.Struct):
    packing: list[list[Call]]  # in stages, each of independent calls; they fill PACKED from the weights alone
    calls: list[Call]  # all others, in order
    packed_bytes: int
    scratch_bytes: int
    constants: bytes
    library: bytes


def flatten(work: Export) -> Flat:
    compiled, plan = work.compiled(), work.plan
    if any(step.starts for step in plan.steps):
        raise UserError("a tensor is too large for one launch", "use a smaller batch")
    kernels, overwriting = {step: kernel for step, (_, kernel) in compiled.items()}, work.overwriting(compiled)
    places, sizes = _places(plan, overwriting)
    constants, statistics = bytearray(), plan.statistics
    after_tensors = sizes[SCRATCH]

    def workspace(words: int, packs: bool) -> Argument:
        """Calls share one, but for those that pack: they may run side by side."""
        block, start = (PACKED, sizes[PACKED]) if packs else (SCRATCH, after_tensors)
        sizes[block] = max(sizes[block], start + round_up(4 * words, _ALIGNMENT))
        return Argument(block, start, (words,), "uint32")

    def call(step: Step, result: Buffer) -> Call:
        kernel = kernels[step]
        arguments = [workspace(kernel.workspace, bool(result.weight))] if kernel.workspace else []
        buffers = [*step.sources, result, *filter(None, [statistics.get(step)])]
        for at, (buffer, kind) in enumerate(zip(buffers, kernel.arguments, strict=True)):
            arguments.append(Argument(*((CONSTANTS, len(constants)) if buffer.read else places[buffer]), *kind))
            if buffer.read:
                data = constant_of(step, at, kernel).tobytes()
                constants.extend(data.ljust(round_up(len(data), _ALIGNMENT), b"\0"))
        return Call(kernel.function, arguments)

    packing, calls, stages = dict[int, list[Call]](), [], dict[Buffer, int]()
    for buffer in plan.buffers:
        if buffer.step and buffer.weight:
            stages[buffer] = 1 + max(stages.get(x.beside or x, 0) for x in buffer.step.needs)
            packing.setdefault(stages[buffer], []).append(call(buffer.step, buffer))
        elif buffer.step:
            calls.append(call(buffer.step, buffer))
    with tempfile.TemporaryDirectory() as folder:
        write_kernels(list({x.function: (x.host, x.device) for x in kernels.values()}.values()), Path(folder, "k.so"))
        library = Path(folder, "k.so").read_bytes()
    return Flat([packing[x] for x in sorted(packing)], calls, sizes[PACKED], sizes[SCRATCH], bytes(constants), library)


def _places(plan: Plan, overwriting: Collection[Step]) -> tuple[dict[Buffer, tuple[int, int]], dict[int, int]]:
    """The block and the offset of each buffer, and the sizes of our blocks. Scratch memory is reused."""
    owners, ends = dict[Buffer, Buffer](), dict[Buffer, int]()  # the buffer whose memory each has, and its last use
    for at, buffer in enumerate(plan.buffers):
        step = buffer.step
        shared = step and (step.sources[-1] if step in overwriting else step.into)
        owners[buffer] = owners[shared] if shared else buffer
        ends |= {owners[x]: at for x in (buffer, *(step.needs if step else ()))}
    places = {port.buffer: (block, 0) for block, port in enumerate([*plan.inputs, *plan.outputs])}
    statistics, sizes, live = plan.statistics, {PACKED: 0, SCRATCH: 0}, dict[Buffer, range]()
    for at, result in enumerate(plan.buffers):
        live = {x: span for x, span in live.items() if ends[x] >= at}
        for buffer in filter(None, (result, statistics.get(result.step)) if result.step else ()):
            if buffer in places or owners[buffer] is not buffer:
                continue
            block, size = PACKED if result.weight else SCRATCH, round_up(buffer.bytes, _ALIGNMENT)
            start = sizes[PACKED] if result.weight else _first_gap(list(live.values()), size)
            places[buffer], sizes[block] = (block, start), max(sizes[block], start + size)
            live |= {} if result.weight else {buffer: range(start, start + size)}
    return {x: places[owner] for x, owner in owners.items() if not x.read}, sizes


def _first_gap(taken: Sequence[range], size: int) -> int:
    start = 0
    for span in sorted(taken, key=lambda span: span.start):
        if start + size > span.start:
            start = max(start, span.stop)
    return start
