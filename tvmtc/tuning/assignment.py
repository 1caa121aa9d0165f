"""Decide how each layer is tuned: its type and layout, the strategy that can take it, and its variants."""

import functools
import math
from dataclasses import dataclass, replace

from tvmtc.compat.custom import Custom
from tvmtc.errors import UserError
from tvmtc.kernels import catalogue
from tvmtc.kernels.candidate import ANSOR, GIVEN, METASCHEDULE, TVMTC, Candidate
from tvmtc.kernels.default_rules.reach import wmma_objection
from tvmtc.kernels.template import Knobs, addressable, setting_key
from tvmtc.rewrite.adjoint import adjoint
from tvmtc.rewrite.cast import cast
from tvmtc.rewrite.channels import pad_channels
from tvmtc.rewrite.layout import relayout
from tvmtc.rewrite.parts import parts_of
from tvmtc.rewrite.variant import Variant
from tvmtc.workload.block import Block
from tvmtc.workload.conv import CHANNELS_FIRST, CHANNELS_LAST, Conv
from tvmtc.workload.dtypes import FP8, ITEM_BYTES, QUANTIZED, TUNABLE, short
from tvmtc.workload.extent import most
from tvmtc.workload.gpu import Gpu
from tvmtc.workload.layer import Layer
from tvmtc.workload.op import Op
from tvmtc.workload.routines import Routine

AUTO_PADDING = (0, 4, 8, 16)
_FEW_CHANNELS = 8  # a padded channels-first layer with more is transposed by the kernel that pads it


@dataclass(frozen=True, kw_only=True)
class Assignment:
    layer: Layer
    strategy: str  # the one that takes the layer, which may be a fallback
    variants: tuple[Variant, ...] = ()  # none if the layer cannot be tuned
    rewrites: tuple[str, ...] = ()  # applied to the layer as a whole, and free at run time
    reason: str = ""  # for the fallback, or for having no variants
    fix: str = ""  # for having none
    allowed: frozenset[tuple[Op, object]] | None = None  # each inner operator's settings, if the user has narrowed them

    @property
    def workload(self) -> Op | None:
        return self.variants[0].outer if self.variants else None

    def allows(self, variant: Variant, template: str, knobs: Knobs) -> bool:
        if variant.dependent and template not in catalogue.BUILT_IN:  # it would not wait for the kernel before it
            return False
        return self.allowed is None or (variant.inner, setting_key(template, knobs)) in self.allowed

    def admits(self, candidate: Candidate) -> bool:
        variant = candidate.variant
        return variant in self.variants and (
            not self.allowed or self.allows(variant, candidate.template, candidate.schedule)
        )

    def with_dependent_launch(self, gpu: Gpu) -> "Assignment":
        """Each variant competes with its twin that overlaps the kernel before it, where card and strategy can."""
        able = (x for x in self.variants if can_overlap(x.outer, self.strategy, gpu))
        twins = tuple(replace(x, dependent=True) for x in able if catalogue.takes(x.inner, gpu, built_in=True))
        return replace(self, variants=tuple(dict.fromkeys(self.variants + twins)))


def can_overlap(op: Op, strategy: str, gpu: Gpu) -> bool:
    """A dependent kernel reads its weights before it waits, so nothing may have just written them."""
    waits = not op.training and op.kind != "product" and not isinstance(op, Routine)
    return strategy == TVMTC and gpu.sm >= 90 and waits


def assign(
    layer: Layer, gpu: Gpu, strategy: str, *, dtype: str | None, pad: int | None, connected: bool, divide: bool = False
) -> Assignment:
    """`dtype` None casts fp32 to fp16, and keeps other types. `pad` is a multiple, 0 for none, or None to try each.

    Only convolutions are rewritten unasked. Any other operator is tuned as it stands, or cast to `dtype`.
    With `divide`, a layer that is too large for one launch becomes one of its equal parts, counted for them all.
    """
    op, rewrites, reason = layer.workload, list[str](), ""
    if op is None:
        return Assignment(layer=layer, strategy=strategy, reason=layer.problem)
    strategy = TVMTC if op.symbols else strategy  # the default rules take fixed shapes
    try:
        if isinstance(op, Conv):
            lacking = op.dtype == FP8 and not dtype and not gpu.multiplies(FP8)
            op, rewrites = _rewritten(op, "float16" if lacking else dtype, connected)
            if divide and not addressable(op):
                layer, op, rewrites = _divided(layer, op, rewrites, gpu)
            _require_reach(op, gpu, strategy)
            variants = functools.partial(_variants, op, gpu, pad)
        elif isinstance(op, Block):
            op = op.varied(dtype=_tuned_type(op.dtype, dtype), layout=CHANNELS_LAST) if dtype not in QUANTIZED else op
            if dtype in QUANTIZED or strategy != TVMTC or not catalogue.takes(op, gpu):
                raise UserError("no template takes these layers as one", "")
            _require_memory(op.bytes, gpu)
            variants = functools.partial(_as_it_stands, op, gpu)
        else:
            op, rewrites = _cast_custom(op, dtype) if isinstance(op, Custom) and dtype else (op, rewrites)
            _require_memory(op.bytes, gpu)
            variants = functools.partial(_as_it_stands, op, gpu)
    except UserError as error:
        return Assignment(layer=layer, strategy=strategy, reason=error.problem, fix=error.fix)
    if isinstance(op, Custom) and op.scheduled:
        return Assignment(layer=layer, strategy=GIVEN, variants=(Variant(op),), rewrites=tuple(rewrites))
    if not (found := variants(strategy)):
        reason = f"no template takes it: {catalogue.tensor_core_refusal(op, gpu) or 'no tile fits this shape'}"
        if not op.symbols:
            strategy = ANSOR if isinstance(op, Conv) and wmma_objection(op) else METASCHEDULE
            found = variants(strategy)
    return Assignment(layer=layer, strategy=strategy, variants=tuple(found), rewrites=tuple(rewrites), reason=reason)


def _as_it_stands(op: Op, gpu: Gpu, strategy: str) -> list[Variant]:
    return [Variant(op)] if strategy != TVMTC or catalogue.takes(op, gpu) else []


def _cast_custom(op: Custom, dtype: str) -> tuple[Op, list[str]]:
    if op.multiplies == (dtype,) or (not op.multiplies and op.dtype == dtype):
        return op, []
    if op.scheduled:
        return op, ["not cast, as it is already scheduled"]
    if not (floats := [short(x) for x in op.multiplies if "float" in x]):
        return op, ["not cast, as it sums no product of two float tensors"]
    if "float" not in dtype or dtype in QUANTIZED:
        return op, [f"not cast, as only convolutions and matrix products run in {short(dtype)}"]
    return replace(op, cast=dtype), [f"operands of its sums cast from {' and '.join(floats)} to {short(dtype)} (timed)"]


def _rewritten(source: Conv, dtype: str | None, connected: bool) -> tuple[Conv, list[str]]:
    conv, rewrites = cast(source, _tuned_type(source.dtype, dtype)), []
    if conv != source:
        rewrites.append(f"cast {short(source.dtype)} to {short(conv.dtype)}")
    if connected and conv.layout != CHANNELS_LAST:
        conv = relayout(conv, CHANNELS_LAST)
        rewrites.append("channels-last throughout the model")
    return conv, rewrites


def _divided(layer: Layer, conv: Conv, rewrites: list[str], gpu: Gpu) -> tuple[Layer, Conv, list[str]]:
    _require_memory(conv.bytes, gpu)
    if not (parts := parts_of(conv)):
        return layer, conv, rewrites
    count = len(parts.starts)
    return replace(layer, count=count * layer.count), parts.conv, [*rewrites, f"run as {count} parts of this shape"]


def _tuned_type(source: str, asked: str | None) -> str:
    if asked is None:
        return "float16" if source in ("float32", "float64") else source
    return source if source in QUANTIZED and asked in QUANTIZED else asked


def _require_reach(conv: Conv, gpu: Gpu, strategy: str) -> None:
    if conv.dtype not in (types := [name for name in TUNABLE if name == "float32" or gpu.multiplies(name)]):
        names = ", ".join(short(name) for name in types if name != "uint8")
        raise UserError(f"the {gpu.title} has no {short(conv.dtype)} kernels", f"--dtype takes {names} there")
    if conv.quantized and conv.training:
        raise UserError("quantized layers have no training passes", "--dtype fp16 tunes the same shape in fp16")
    if conv.direction != "fwd" and adjoint(conv).out_image != conv.image:
        raise UserError("its output padding is over a stride long, which its gradients' kernels do not take", "")
    _require_memory(conv.bytes + 4 * math.prod(conv.tensors[conv.output]), gpu)  # with the fp32 reference
    if not addressable(conv):
        raise UserError(f"kernels take tensors of under {conv.most_elements:,} elements", "use a smaller batch")
    if conv.neighbour and (reason := catalogue.neighbour_refusal(conv, gpu)):
        raise UserError(reason, "")
    if conv.neighbour and strategy != TVMTC:
        raise UserError(f"only tvmtc's templates fuse its {conv.neighbour}", "")


def _require_memory(needed: int, gpu: Gpu) -> None:
    if (needed := most(needed)) > gpu.memory_bytes:
        sizes = f"{needed / 2**30:.1f} GiB of memory, and the {gpu.title} has {gpu.memory_bytes / 2**30:.0f} GiB"
        raise UserError(f"running and checking it needs {sizes}", "use a smaller batch")


def _variants(conv: Conv, gpu: Gpu, pad: int | None, strategy: str) -> list[Variant]:
    if conv.neighbour:  # no adapter takes it
        return [Variant(conv)]
    variants = [Variant(conv, multiple) for multiple in _paddings(conv, strategy, pad)]
    if strategy != TVMTC:
        return variants

    def ways(variant: Variant) -> list[Variant]:
        """Reading a channels-first layer as it lies competes with transposing it."""
        direct, transposed = [variant] * catalogue.takes(variant.inner, gpu), replace(variant, transposed=True)
        if conv.layout != CHANNELS_FIRST or (variant.pad and variant.pad <= _FEW_CHANNELS and direct):
            return direct
        return direct * (not variant.pad) + [transposed] * catalogue.takes(transposed.inner, gpu)

    return [way for variant in variants for way in ways(variant)]


def _paddings(conv: Conv, strategy: str, pad: int | None) -> list[int]:
    """The multiples that give distinct layers. On CUDA cores the default rules gain nothing from zeros."""
    if strategy == ANSOR or (strategy == METASCHEDULE and wmma_objection(conv)):
        return [0]
    if conv.dtype == "float32" or conv.training:
        return [0]
    if pad is None and conv.in_channels * ITEM_BYTES[conv.dtype] % 16 == 0:
        return [0]
    distinct = {conv: 0} if pad is None else {}
    for multiple in filter(None, AUTO_PADDING if pad is None else [pad]):
        if addressable(padded := pad_channels(conv, multiple)):
            distinct.setdefault(padded, multiple if padded != conv else 0)
    return list(distinct.values()) or [0]
