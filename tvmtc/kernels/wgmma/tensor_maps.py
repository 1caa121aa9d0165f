"""Host code that describes a tensor to TMA, and the device instructions that use the description.

Axes are listed innermost first, as the driver wants them. What lies outside a tensor loads as zero and is not stored.
Sizes count channels of 2 bytes. A map of an fp32 tensor rounds to TF32 as it loads, where wgmma would cut bits off.
Its coordinates count whole fp32 elements. A slice of a wider buffer gives the `pitch` of its pixels.
"""

from collections.abc import Sequence
from typing import Any

from tvmtc.compat.core import IRBuilder, T
from tvmtc.kernels.common.kit import Expr, assign, i32, keep, let, ptx, u32
from tvmtc.kernels.common.parameters import wide
from tvmtc.kernels.common.sizes import strides
from tvmtc.workload.conv import Conv
from tvmtc.workload.extent import varies

# Values of the driver's CUtensorMap enumerations. The swizzle goes by the channels in a row of the box.
_SWIZZLE = {16: 1, 32: 2, 64: 3}
_FLOAT16, _TFLOAT32, _NO_INTERLEAVE, _L2_128_BYTES, _FILL_ZERO = 6, 11, 0, 2, 0


def tiled(name: str, buffer: Any, extents: Sequence[int], box: Sequence[int], pitch: int = 0) -> Expr:
    tensor_map = _allocate(name)
    steps = _byte_strides(extents, pitch)
    sizes = (wide(size) if varies(size) else size for size in (*_in_elements(buffer, extents), *steps))
    geometry = (*sizes, *_in_elements(buffer, box), *[1] * len(box))
    dtype, forced = ("float32", [_TFLOAT32]) if buffer.dtype == "float32" else ("float16", [])
    encode = ("runtime.cuTensorMapEncodeTiled", tensor_map, dtype, len(extents), buffer.data)
    T.evaluate(T.call_packed(*encode, *geometry, _NO_INTERLEAVE, _SWIZZLE[box[0]], _L2_128_BYTES, _FILL_ZERO, *forced))
    return tensor_map


def windows(name: str, buffer: Any, conv: Conv, channels: int, pixels: int, pitch: int = 0) -> Expr:
    """For loading one tap of some output pixels' windows. Unless the layer is pointwise, that takes im2col mode."""
    if conv.pointwise:
        return tiled(name, buffer, (conv.in_channels, conv.pixels), (channels, pixels), pitch)
    return _im2col(name, buffer, conv, channels, pixels, pitch)


def window_corner(conv: Conv, pixel: Sequence[Expr]) -> list[Expr]:
    """From an output's sample and position to the coordinates in x at which its window starts."""
    axes = zip(pixel[1:], conv.stride, conv.padding, strict=True)
    return [pixel[0], *(keep("low", p * step - before) for p, step, (before, _) in axes)][::-1]


def _im2col(name: str, buffer: Any, conv: Conv, channels: int, pixels: int, pitch: int) -> Expr:
    """TVM's runtime has no encoder for this mode, so the library calls the driver itself."""
    tensor_map = _allocate(name)
    extents = (conv.in_channels, *conv.image[::-1], conv.batch)
    lower = [-before for before, _ in conv.padding]
    upper = [after - span + 1 for (_, after), span in zip(conv.padding, conv.span, strict=True)]
    dtype = _TFLOAT32 if buffer.dtype == "float32" else _FLOAT16
    status = T.call_extern(
        *("int32", "cuTensorMapEncodeIm2col", tensor_map, dtype, len(extents), buffer.data),
        *(_array("int64", _in_elements(buffer, extents)), _array("int64", _byte_strides(extents, pitch))),
        *(_array("int32", lower[::-1]), _array("int32", upper[::-1]), *_in_elements(buffer, (channels, pixels))),
        *(_array("int32", [1, *conv.stride[::-1], 1]), _NO_INTERLEAVE, _SWIZZLE[channels], _L2_128_BYTES, _FILL_ZERO),
    )
    with T.Assert(T.EQ(let("status", status), 0), "cuTensorMapEncodeIm2col failed"):
        T.evaluate(0)
    return tensor_map


def prefetch(tensor_map: Expr) -> None:
    ptx("prefetch.tensormap", T.address_of(tensor_map))


def load(
    tensor_map: Expr, where: Sequence[Expr], to: Expr, barrier: Expr, taps: Sequence[Expr] = (), blocks: int = 1
) -> None:
    """Start loading a box into the first `blocks` blocks of the cluster; `barrier` counts its bytes in each.

    An im2col map also takes the tap's offset on each axis.
    """
    mode = ".im2col" if taps else ""
    instruction = f"cp.async.bulk.tensor.{len(where)}d.shared::cluster.global{mode}.mbarrier::complete_tx::bytes"
    shorts = list(taps)
    if blocks > 1:
        instruction += ".multicast::cluster"
        shorts.append((1 << blocks) - 1)
    operands = (T.Cast("uint16", i32(value)) for value in shorts)
    ptx(instruction, u32(to), T.address_of(tensor_map), *where, u32(barrier), *operands)


def store(tensor_map: Expr, where: Sequence[Expr], source: Expr) -> None:
    instruction = f"cp.async.bulk.tensor.{len(where)}d.global.shared::cta.tile.bulk_group"
    ptx(instruction, T.address_of(tensor_map), *where, u32(source))


def _allocate(name: str) -> Expr:
    return IRBuilder.name(name, T.Bind(T.tvm_stack_alloca("tensormap", 1), T.handle("tensormap")))


def _in_elements(buffer: Any, sizes: Sequence[int]) -> list[int]:
    return [sizes[0] // 2 if buffer.dtype == "float32" else sizes[0], *sizes[1:]]


def _byte_strides(extents: Sequence[int], pitch: int) -> list[int]:
    """Of every axis but the innermost."""
    return strides(extents[:0:-1], 2 * (pitch or extents[0]))[::-1]


def _array(dtype: str, values: Sequence[int]) -> Expr:
    slots = IRBuilder.name("values", T.Bind(T.tvm_stack_alloca("shape", len(values))))  # int64 slots on the stack
    view = T.decl_buffer((len(values),), dtype, data=slots)
    for i, value in enumerate(values):
        assign(view, i, wide(value) if varies(value) else T.IntImm(dtype, value))
    return slots
