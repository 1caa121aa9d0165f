"""Small words for writing kernels with TVM's IR builder. Each emits into the function being built."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tvmtc.compat.core import IRBuilder, T
from tvmtc.kernels.common.instructions import MULTIPLIES, Multiply, multiplies_of
from tvmtc.kernels.common.parameters import divided, passed, signature
from tvmtc.kernels.common.sizes import cdiv, round_up, strides
from tvmtc.workload.dtypes import item_bytes
from tvmtc.workload.extent import Extent, Size, Symbol, Varies, most, smaller, varies
from tvmtc.workload.gpu import Gpu

Expr = Any  # a TIR expression, a Python number or an Extent
Pointer = Callable[[Expr], Expr]  # from a flat element offset to that element's address
_DEPENDENT_LAUNCH = {"tirx.kernel_launch_params": ["tirx.use_programtic_dependent_launch"]}  # TVM's spelling


def trace(
    name: str,
    shapes: Mapping[str, Sequence[int]],
    body: Callable[[dict[str, Any]], None],
    dependent: bool = False,
    types: Mapping[str, str] | None = None,
    symbols: Sequence[Symbol] = (),
) -> Any:
    """The PrimFunc `name`, with one argument per shape, in fp16 unless `types` differ. `body` gets them by name.

    A `dependent` kernel may start early, so its body must call `await_previous_kernel`.
    Its sizes may depend on the `symbols`, which are its last arguments.
    """
    with IRBuilder() as builder, T.prim_func():
        T.func_name(name)
        T.func_attr({"global_symbol": name, "tirx.noalias": True, **(_DEPENDENT_LAUNCH if dependent else {})})
        with signature(shapes, types or dict.fromkeys(shapes, "float16"), symbols) as tensors:
            body(tensors)
    return builder.get()


def launch(blocks: int, threads: int, per_sm: int, shared_bytes: int, cluster: int = 1) -> tuple[Expr, Expr, Expr]:
    """End the host code and open the kernel. Return the block, the thread and the address of shared memory."""
    T.device_entry()
    bounds = T.attr({"tirx.launch_bounds_min_blocks_per_sm": per_sm})
    bounds.add_callback(lambda: bounds.__exit__(None, None, None))  # stays open until the function ends
    bounds.__enter__()
    block = IRBuilder.name("block", T.cta_id([one_parameter(blocks)]))
    if cluster > 1:
        T.cta_id_in_cluster([cluster])
    thread = IRBuilder.name("thread", T.thread_id([threads]))
    if not shared_bytes:
        return block, thread, None
    shared = IRBuilder.name("shared", T.alloc_buffer((shared_bytes,), "uint8", scope="shared.dyn", align=128))
    return block, thread, let("shared_base", i32(T.cuda.cvta_generic_to_shared(T.address_of(shared[0]))))


@contextlib.contextmanager
def one_launch() -> Iterator[None]:
    """`launch` opens a kernel that lasts until its function ends, so each of several is traced in one of its own."""
    with IRBuilder() as builder, T.prim_func():
        yield
    T.add_to_parent(builder.get().body)


def advanced(buffer: Any, elements: Expr) -> Any:
    """The same buffer, starting so many elements later. In a kernel, constant offsets from there cost nothing."""
    data = let("slice", pointer(buffer)(elements))
    return T.decl_buffer(buffer.shape, buffer.dtype, data=data)


def reshaped(buffer: Any, shape: Sequence[int]) -> Any:
    return T.decl_buffer(tuple(shape), buffer.dtype, data=buffer.data)


def pointer(buffer: Any) -> Pointer:
    flat = reshaped(buffer, [math.prod(map(int, buffer.shape))])
    return lambda offset: T.address_of(flat[offset])


def halves_pointer(buffer: Any) -> Pointer:
    """The same, with offsets in units of 2 bytes whatever the type."""
    count = math.prod(map(int, buffer.shape)) * item_bytes(str(buffer.dtype)) // 2
    flat = T.decl_buffer((count,), "float16" if buffer.dtype == "float16" else "uint16", data=buffer.data)
    return lambda offset: T.address_of(flat[offset])


def ptx(instruction: str, *operands: Expr, wanted: Sequence[Expr] = ()) -> None:
    """One instruction, spelled as in the PTX manual. Destinations come first, and are elements of `registers`.

    It runs only where all that is `wanted` holds. Unlike a branch, that leaves ptxas free to move it.
    """
    predicate = {} if all(each is True for each in wanted) else {"pred": all_of(*wanted)}
    T.evaluate(T.ptx[instruction](*operands, **predicate))


def mma(multiply: Multiply, d: Sequence[Expr], a: Sequence[Expr], b: Sequence[Expr], fresh: bool = False) -> None:
    """Add the product of two fragments' `factors` to the sums `d`, or start `fresh` ones with it."""
    if multiply.widened:
        for half in range(2):
            (upper, lower), columns = a[2 * half : 2 * half + 2], b[half]
            mma(MULTIPLIES["float16"], d, [upper[0], lower[0], upper[1], lower[1]], columns, fresh and not half)
        return
    if multiply.coarse and not fresh:
        cells = registers("product", len(d), multiply.sum_type)
        mma(multiply, [cells[e] for e in range(len(d))], a, b, fresh=True)
        for e, total in enumerate(d):
            ptx("add.f32", total, total, cells[e])
        return
    for operands in multiply.operands(d, a, b, [T.Cast(multiply.sum_type, 0)] * len(d) if fresh else d):
        ptx(multiply.mma, *operands)


def factors(dtype: str, gpu: Gpu, words: Sequence[Expr]) -> list[Expr]:
    """Words of a fragment, as `mma` takes them. TF32 is rounded in place, and `widened` fp8 becomes pairs of words."""
    if dtype == "tf32":
        _round_to_tf32(words, gpu)
    return list(map(_widen, words) if multiplies_of(gpu)[dtype].widened else words)


def _widen(word: Expr) -> tuple[Expr, Expr]:
    pairs, cells = registers("pairs", 2, "uint16"), registers("widened", 2, "uint32")
    ptx("mov.b32", pairs[0], pairs[1], word)
    for pair in range(2):
        ptx("cvt.rn.f16x2.e4m3x2", cells[pair], pairs[pair])
    return cells[0], cells[1]


def mma_in_halves(
    multiply: Multiply, halves: Sequence[Expr], a: Sequence[Expr], b: Sequence[Expr], fresh: bool
) -> list[Expr]:
    """The same on two words of fp16 sums. Return the four in fp32, in the order of `mma`."""
    mma(multiply._replace(total="f16"), halves, a, b, fresh)
    return [half_of(word, which) for word in halves for which in range(2)]


def await_previous_kernel() -> None:
    """Until here a dependent kernel may read only weights and bias, which no kernel before it may write."""
    ptx("griddepcontrol.wait")
    ptx("griddepcontrol.launch_dependents")


def prefetch_weights(w: Any, gpu: Gpu, block: Expr, blocks: int, thread: Expr) -> None:
    """Have the first blocks each bring a share into L2. In a whole model, weights seldom stay there between calls."""
    size = math.prod(map(int, w.shape)) * item_bytes(str(w.dtype)) // 16 * 16
    if 0 < size <= gpu.l2_bytes // 4:
        share = round_up(cdiv(size, smaller(blocks, gpu.sms)), 128)
        with when(T.EQ(thread, 0), block < cdiv(size, share)):
            start = keep("start", block * share)
            ptx("cp.async.bulk.prefetch.L2.global", halves_pointer(w)(start // 2), u32(T.min(share, size - start)))


def _round_to_tf32(words: Iterable[Expr], gpu: Gpu) -> None:
    """In place. The tensor cores would cut off the last 13 bits, which shrinks every sum by 0.07%."""
    mode = "rn" if gpu.sm >= 90 else "rna"  # they differ in ties alone; where it exists, rn is one instruction, not two
    for word in words:
        ptx(f"cvt.{mode}.tf32.f32", word, T.reinterpret("float32", word))


def sync_block() -> None:
    T.evaluate(T.cuda.cta_sync())


def sync_warp() -> None:
    T.evaluate(T.cuda.warp_sync())


def shuffle(value: Expr, lane: Expr) -> Expr:
    """The value that another lane has. The whole warp must take part."""
    return getattr(T.cuda, "__shfl_sync")(u32(0xFFFFFFFF), value, lane, 32)


def swap(value: Expr, apart: int) -> Expr:
    """The same, from the lane whose number differs in the bit `apart`."""
    return getattr(T.cuda, "__shfl_xor_sync")(u32(0xFFFFFFFF), value, apart, 32)


def add_across_lanes(cells: Any, count: int, apart: int) -> None:
    """Replace the first cells by their sums over the lanes that are multiples of `apart` from this one."""
    while apart < 32:
        for e in range(count):
            assign(cells, e, cells[e] + swap(cells[e], apart))
        apart *= 2


def wait_for(barrier: Expr, parity: Expr) -> None:
    """Spin until the mbarrier's phase of this parity is complete."""
    T.evaluate(T.cuda.mbarrier_wait(u32(barrier), parity))


def let(name: str, value: Expr) -> Expr:
    """Name a value. The simplifier may inline it into every use; see `keep`."""
    return IRBuilder.name(name, T.Bind(T.int32(value) if isinstance(value, int) else value))


def registers(name: str, count: int, dtype: str) -> Any:
    return IRBuilder.name(name, T.alloc_buffer((count,), dtype, scope="local"))


def zeros(name: str, count: int, dtype: str) -> Any:
    cells = registers(name, count, dtype)
    with T.unroll(count) as i:
        assign(cells, i, T.Cast(dtype, 0))
    return cells


def assign(cells: Any, index: Expr, value: Expr) -> None:
    T.buffer_store(cells, value, [index])


def keep(name: str, value: Expr) -> Expr:
    """Compute an int32 once, here. Python integers and Extents stay as they are."""
    if isinstance(value, int | Extent):
        return value
    cell = registers(name, 1, "int32")
    assign(cell, 0, value)
    return cell[0]


def counter(name: str, limits: Sequence[int], start: Sequence[Expr]) -> tuple[list[Expr], Callable[[], None]]:
    """A mixed-radix counter in registers, fastest digit first, which keeps divisions out of a loop.

    Return its digits, and a function that emits its increment.
    """
    digits = registers(name, len(limits), "int32")
    for i, value in enumerate(start):
        assign(digits, i, value)

    def advance() -> None:
        carry: Expr = 1
        for i, limit in enumerate(limits):
            if limit != 1:
                bumped = keep("bumped", digits[i] + carry)
                carry = i32(T.EQ(bumped, limit))
                assign(digits, i, T.Select(T.EQ(bumped, limit), 0, bumped))

    return [digits[i] if limit != 1 else 0 for i, limit in enumerate(limits)], advance


def u32(value: Expr) -> Expr:
    return T.uint32(value) if isinstance(value, int) else T.Cast("uint32", value)


def i32(value: Expr) -> Expr:
    return T.int32(value) if isinstance(value, int) else T.Cast("int32", value)


def div(a: Expr, b: int) -> Expr:
    """a // b for a >= 0. Unsigned, since TVM adds a correction wherever it cannot prove the sign.

    TVM also turns (2 - a) // 2 into (-a >> 1) + 1, which ptxas can get wrong.
    """
    if b == 1:
        return a
    if isinstance(a, int | Extent):
        return a // b
    return keep("quotient", i32(divided(u32(a), b) if varies(b) else T.truncdiv(u32(a), u32(b))))


def div_mod(a: Expr, b: int) -> tuple[Expr, Expr]:
    quotient = div(a, b)
    return quotient, 0 if b == 1 else keep("rest", a - quotient * b)


def unravel(index: Expr, extents: Sequence[int]) -> list[Expr]:
    """Digits, slowest first. The first axis longer than 1 takes any excess."""
    digits = []
    for extent, stride in zip(extents, strides(extents), strict=True):
        digit, index = div_mod(index, stride) if most(extent) > 1 else (0, index)
        digits.append(digit)
    return digits


def look_up(table: Sequence[int], index: Expr) -> Expr:
    """An entry of a short table, chosen by comparisons."""
    entry: Expr = table[0]
    for at in range(1, len(table)):
        entry = T.Select(index < at, entry, table[at]) if table[at] != table[at - 1] else entry
    return keep("entry", entry)


def dot(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    return sum(i * j for i, j in zip(a, b, strict=True) if not any(isinstance(v, int) and v == 0 for v in (i, j)))


def share_of(first: Expr, count: Expr, blocks: int, rank: Expr) -> tuple[Expr, Expr]:
    """The start and the length of one block's even share of a range."""
    count = keep("count", count)
    start, end = (div(count * at, blocks) for at in (rank, rank + 1)) if blocks > 1 else (0, count)
    return keep("first", first + start), keep("length", end - start)


def rounds_of(first: Expr, tiles: int, walkers: int) -> Expr:
    """How many tiles a persistent block takes, from its `first` on."""
    return div(tiles - 1 - first, walkers) + 1


def below(value: Expr, limit: int) -> Expr:
    """0 <= value < limit, in one comparison. TVM fails on an unsigned cast of a range that it sees go negative."""
    if isinstance(value, int):
        return value >= 0 and less(value, limit)
    return u32(keep("unsigned", value)) < u32(limit)


def less(a: Expr, b: Expr) -> Expr:
    """a < b: a bool where the whole range has one answer, and otherwise the kernel's own comparison."""
    try:
        return a < b
    except Varies:
        return i32(a) < i32(b)


def one_parameter(size: Size) -> Expr:
    """For a stride. The kernel then works out its multiples, which would otherwise each be a parameter."""
    return passed(size) if varies(size) else size


def reciprocal(size: Size) -> Expr:
    """In fp32."""
    if not varies(size):
        return T.float32(1 / size)
    return passed(size, "reciprocal", "float32", lambda x: T.float64(1) / T.Cast("float64", x))


def all_of(*conditions: Expr) -> Expr:
    return functools.reduce(T.And, (T.bool(c) if isinstance(c, bool) else c for c in conditions), T.bool(True))


@contextlib.contextmanager
def when(*conditions: Expr) -> Iterator[None]:
    """Emit the body under all of these conditions; with none, as it is."""
    if all(c is True for c in conditions):
        yield
    else:
        with T.If(all_of(*conditions)), T.Then():
            yield


def load(space: str, words: Sequence[Expr], address: Expr, count: int, item: int = 2) -> None:
    """Read `count` elements of `item` bytes, 1 to 16 bytes in all, from "global" or "shared" into 32-bit registers."""
    ptx(f"ld.{space}{_WIDTH[count * item]}", *words, u32(address) if space == "shared" else address)


def load_or_zero(
    cells: Any, first: int, address: Expr, count: int, conditions: Sequence[Expr], item: int = 2
) -> list[Expr]:
    """Fill registers from `cells[first]` on from global memory, or with zeros if a condition fails. Return them.

    This uses a predicate: in a branch the compiler puts the first use beside the load, and loads then wait in turn.
    """
    indices = range(first, first + cdiv(count * item, 4))
    words = [cells[i] for i in indices]
    if conditions:
        for i in indices:
            assign(cells, i, u32(0))
        T.evaluate(
            T.ptx[f"ld.global{_WIDTH[count * item]}"](*words, address, pred=all_of(*conditions), preserve_dst=True)
        )
    else:
        load("global", words, address, count, item)
    return words


def store(
    space: str, address: Expr, words: Sequence[Expr], count: int, item: int = 2, wanted: Sequence[Expr] = ()
) -> None:
    target = u32(address) if space == "shared" else address
    ptx(f"st.{space}{_WIDTH[count * item]}", target, *words, wanted=wanted)


_WIDTH = {1: ".u8", 2: ".u16", 4: ".b32", 8: ".v2.b32", 16: ".v4.b32"}


def split(words: Sequence[Expr], count: int, item: int) -> list[Expr]:
    """The bits of each element of some packed words."""
    each, mask = 4 // item, u32((1 << 8 * item) - 1)
    return [words[i // each] >> u32(i % each * 8 * item) & mask for i in range(count)]


def join(bits: Sequence[Expr], item: int) -> list[Expr]:
    """The reverse."""
    shifted = [value << u32(i * 8 * item % 32) for i, value in enumerate(bits)]
    return [functools.reduce(operator.or_, shifted[i : i + 4 // item]) for i in range(0, len(bits), 4 // item)]


def swizzled(row: Expr, chunk: Expr, row_bytes: int) -> Expr:
    """The byte offset of a row's 16-byte chunk, placed so that one chunk of eight rows covers all 32 banks.

    For rows of 32, 64 and 128 bytes this is the pattern that TMA and wgmma use. It repeats every eight rows.
    """
    key = row % 8 if row_bytes >= 128 else row // (128 // row_bytes) % (row_bytes // 16)
    return row * row_bytes + (chunk ^ key) * 16


def half_of(word: Expr, which: int) -> Expr:
    """One fp16 of a packed pair, as fp32."""
    return T.Cast("float32", T.reinterpret("float16", T.Cast("uint16", word >> T.uint32(16 * which))))
