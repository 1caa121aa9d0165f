"""One frozen description of a convolution. Shapes, FLOPs and the GEMM view are computed here and nowhere else."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from tvmtc.errors import UserError
from tvmtc.workload import encoding, extent
from tvmtc.workload.activation import ACTIVATIONS, activate, bounds
from tvmtc.workload.arrays import Arrays
from tvmtc.workload.border import Border, Cuts
from tvmtc.workload.dtypes import FP8, INTEGERS, ITEM_BYTES, QUANTIZED, short, storage, sum_type
from tvmtc.workload.expression import Scalar, symbol
from tvmtc.workload.index import Shape
from tvmtc.workload.neighbours import PoolAxis, Prologue, Shortcut
from tvmtc.workload.op import HALF_SUMS_TOLERANCE, MAX_ELEMENTS, TOLERANCES, Op, by
from tvmtc.workload.reference import convolve, random_inputs

CHANNELS_LAST, CHANNELS_FIRST = "channels-last", "channels-first"
DIRECTIONS = ("fwd", "dgrad", "wgrad")
#: What an epilogue is written in: the sum with its bias, and the residual.
SUM, RESIDUAL = symbol("sum"), symbol("residual")
FP8_TOLERANCE = 1e-2  # beyond correct rounding: the tensor cores add fp8's products with about 14 bits
HALF_RUN = 64  # with `half_sums`, our kernels sum at most so many products in fp16, and add those sums in fp32


@dataclass(frozen=True, kw_only=True)
class Conv(Op):
    """y = activation(conv(x, w) + bias + residual), accumulated in fp32 (integers: int32).

    `image`, `window`, `stride`, `dilation`, `padding` and `output_padding` have one entry per spatial axis, so 1-D, 2-D
    and 3-D are one type. A padding entry is (before, after). A fully connected layer is a 1x1 convolution of a 1x1
    image. Weights are (out_channels, *window, in_channels // groups) in either layout.

    `direction` picks the result: y, the gradient of x, or the gradient of w. All sizes describe the forward layer.
    """

    batch: int = 1
    in_channels: int
    out_channels: int
    image: Shape
    window: Shape
    stride: Shape = ()
    padding: tuple[tuple[int, int], ...] = ()
    dilation: Shape = ()
    groups: int = 1
    transposed: bool = False
    output_padding: Shape = ()  # of a transposed convolution
    direction: str = "fwd"
    training: bool = False  # the weights change between calls, so packing them counts in the time
    dtype: str = "float16"  # of x, w, bias, residual and y
    layout: str = CHANNELS_LAST  # of x, residual and y
    bias: bool = False
    residual: bool = False
    activation: str = "none"
    slope: float = 0.0  # of leaky_relu
    tail: Scalar | None = None  # any other epilogue, in place of adding the residual and of the activation
    rounded: bool = False  # an integer layer rounds and clips its sum to steps of its own, before its epilogue
    sums: bool = False  # a quantized layer has no epilogue, and y holds its 32-bit sums
    pool: tuple[PoolAxis, ...] = ()  # max pooling after the activation, for each axis; y is then the pooled tensor
    shortcut: Shortcut | None = None
    prologue: Prologue | None = None
    shuffle: Shape = ()  # a pixel shuffle last, by so much on each axis; the channels before it are (*place, channel)
    half_sums: bool = False  # fp16 inference may sum in fp16. As part of the key, it hides such kernels from other runs

    def __post_init__(self) -> None:
        """Accept lists, one number for all axes and one number for both sides; store plain tuples of int."""
        rank = len(self.image)
        plain: dict[str, Any] = {"slope": float(self.slope), "training": bool(self.training) or self.direction != "fwd"}
        for name in ("batch", "in_channels", "out_channels", "groups"):
            plain[name] = extent.plain(getattr(self, name))
        for name in ("transposed", "bias", "residual", "rounded", "sums"):
            plain[name] = bool(getattr(self, name))
        plain["half_sums"] = bool(self.half_sums) and self.dtype == "float16" and not plain["training"]
        for name, default in (("image", 1), ("window", 1), ("stride", 1), ("dilation", 1), ("output_padding", 0)):
            plain[name] = tuple(map(extent.plain, _per_axis(getattr(self, name), rank, default)))
        plain["padding"] = tuple(tuple(map(int, _per_axis(p, 2, 0))) for p in _per_axis(self.padding, rank, 0))
        plain["pool"] = tuple(PoolAxis(*map(int, axis)) for axis in self.pool)
        plain["shuffle"] = tuple(map(int, self.shuffle))
        if self.shortcut:
            channels, image, stride = self.shortcut
            plain["shortcut"] = Shortcut(int(channels), tuple(map(extent.plain, image)), tuple(map(int, stride)))
        if self.prologue:
            plain["prologue"] = Prologue(*map(bool, self.prologue))
        for name, value in plain.items():
            object.__setattr__(self, name, value)
        self._validate()

    def _validate(self) -> None:
        if not 1 <= self.rank <= 3:
            raise UserError(f"a convolution has 1 to 3 spatial axes, not {self.rank}", "give a 1-D, 2-D or 3-D image")
        for name in ("window", "stride", "dilation", "padding", "output_padding"):
            if len(getattr(self, name)) != self.rank:
                raise UserError(f"{name} does not have the image's {self.rank} axes", "give one value for each axis")
        for name in ("batch", "in_channels", "out_channels", "groups", "image", "window", "stride", "dilation"):
            if (least := min(map(extent.least, _per_axis(getattr(self, name), 1, 1)))) < 1:
                raise UserError(f"{name} is {least}", "make it 1 or more")
        if any(len(pair) != 2 or min(pair) < 0 for pair in self.padding):
            raise UserError(f"padding is {self.padding}", "give each axis a (before, after) pair of 0 or more")
        for name, known in (
            ("dtype", ITEM_BYTES),
            ("layout", (CHANNELS_LAST, CHANNELS_FIRST)),
            ("activation", ACTIVATIONS),
            ("direction", DIRECTIONS),
        ):
            if getattr(self, name) not in known:
                raise UserError(f"unknown {name} {getattr(self, name)!r}", f"use one of {', '.join(known)}")
        if self.tail is not None:
            symbols = {x for x in self.tail.walk() if x.op in ("symbol", "load", "variable")} - {SUM}
            if self.activation != "none" or self.tail.dtype != "float32" or symbols != set([RESIDUAL] * self.residual):
                fix = "write it in SUM, and in RESIDUAL if there is one, with no activation beside it"
                raise UserError("the tail is no fp32 formula of this layer's values", fix)
        if self.rounded and self.dtype not in INTEGERS:
            raise UserError(f"a {self.dtype} layer has no even steps to round its sum to", "drop `rounded`")
        if self.sums and (not self.quantized or self.rounded or self.neighbour or self.epilogue != SUM):
            raise UserError("only a quantized layer with no more than a bias gives int32 sums", "drop `sums`")
        if self.direction != "fwd" and self.fused_text:
            raise UserError(f"{self.direction} cannot fuse {self.fused_text}", "describe the bare convolution")
        if not math.isfinite(self.slope):
            raise UserError(f"the slope of leaky_relu is {self.slope}", "give a finite number")
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise UserError(
                f"{self.groups} groups do not divide {self.in_channels} input and {self.out_channels} output channels",
                "choose a group count that divides both",
            )
        if min(map(extent.least, self.out_image)) < 1:
            raise UserError(
                f"a window that spans {by(self.span)} leaves no output on a {by(self.image)} image",
                "use a larger image, more padding or a smaller window",
            )
        if self.pool and not self.takes(self.pool):
            fix = "pool a plain inference layer with no residual, in windows that leave no gaps and each hold a pixel"
            raise UserError(f"{self.shape_text} cannot fuse this pooling", fix)
        if self.shortcut and not (self.takes_shortcut and self.parts[1].out_image == self.image):
            fix = "give a plain 1x1 layer with no residual, whose image is the shortcut's after its stride"
            raise UserError(f"{self.shape_text} cannot fuse this shortcut", fix)
        if self.prologue and not self.takes_prologue:
            fix = "give a plain 1x1 float layer with stride 1, one group and no shortcut"
            raise UserError(f"{self.shape_text} cannot fuse a prologue", fix)
        if self.shuffle and not self.takes_shuffle(self.shuffle):
            fix = "give a plain float layer with one group and no residual, and factors that divide its channels"
            raise UserError(f"{self.shape_text} cannot fuse this pixel shuffle", fix)

    def takes_shuffle(self, factors: Shape) -> bool:
        others = self.training or self.residual or self.transposed or self.quantized or self.groups > 1
        fits = len(factors) == self.rank and min(factors) >= 1 and self.out_channels % math.prod(factors) == 0
        return fits and not (others or self.pool or self.shortcut or self.prologue)

    def shuffled(self, factors: Shape) -> "Conv":
        return replace(self, shuffle=factors)

    @property
    def takes_half_sums(self) -> bool:
        """Not in training, whose values change, nor with a neighbour, which changes the operands or hides the sums."""
        return self.dtype == "float16" and not self.training and not self.neighbour

    @property
    def takes_prologue(self) -> bool:
        others = self.training or self.shortcut or self.transposed or self.pool or self.quantized or self.groups > 1
        return self.pointwise and not others

    @property
    def takes_shortcut(self) -> bool:
        others = self.training or self.residual or self.transposed or self.pool or self.rounded or self.groups > 1
        return self.pointwise and not others and not self.prologue

    @property
    def parts(self) -> tuple["Conv", ...]:
        """The layer that reads x, and any that reads a shortcut."""
        if not self.shortcut:
            return (self,)
        channels, image, stride = self.shortcut
        first = replace(self, in_channels=self.in_channels - channels, shortcut=None)
        return first, replace(first, in_channels=channels, image=image, stride=stride)

    @property
    def neighbour(self) -> str:
        each = {"pooling": self.pool, "shortcut": self.shortcut, "prologue": self.prologue, "shuffle": self.shuffle}
        return next(filter(each.get, each), "")

    def takes(self, pool: Sequence[PoolAxis]) -> bool:
        plain = not (self.training or self.residual or self.transposed) and len(pool) == self.rank
        return plain and all(map(PoolAxis.fits, pool, self.out_image))

    @property
    def rank(self) -> int:
        return len(self.image)

    @cached_property
    def span(self) -> Shape:
        """How far the dilated window reaches along each axis."""
        return tuple((r - 1) * d + 1 for r, d in zip(self.window, self.dilation, strict=True))

    @cached_property
    def out_image(self) -> Shape:
        axes = zip(self.image, self.span, self.stride, map(sum, self.padding), self.output_padding, strict=True)
        if self.transposed:
            return tuple((size - 1) * step + span - pad + extra for size, span, step, pad, extra in axes)
        return tuple((size + pad - span) // step + 1 for size, span, step, pad, _ in axes)

    @property
    def y_image(self) -> Shape:
        """`out_image`, after any pooling or shuffle."""
        shuffled = tuple(map(operator.mul, self.shuffle, self.out_image))
        return tuple(map(PoolAxis.outputs, self.pool, self.out_image)) or shuffled or self.out_image

    @property
    def y_channels(self) -> int:
        return self.out_channels // math.prod(self.shuffle)

    @property
    def channels_first(self) -> bool:
        return self.layout == CHANNELS_FIRST

    @property
    def group_in(self) -> int:
        return self.in_channels // self.groups

    @property
    def group_out(self) -> int:
        return self.out_channels // self.groups

    @cached_property
    def taps(self) -> int:
        return math.prod(self.window)

    @cached_property
    def pixels(self) -> int:
        """Output pixels in the whole batch: M of the implicit GEMM, whose N is `group_out` and K is `depth`."""
        return self.batch * math.prod(self.out_image)

    @cached_property
    def depth(self) -> int:
        """Products in each output's sum."""
        return self.taps * self.group_in

    @property
    def terms(self) -> int:
        """The same for any pass, on average and at least 1."""
        return self.depth if self.pool else max(1, self.flop // 2 // math.prod(self.tensors[self.output]))

    @property
    def quantized(self) -> bool:
        return self.dtype in QUANTIZED

    @cached_property
    def borders(self) -> tuple[Border | Cuts, ...]:
        """For each axis of y, the positions whose windows meet the image in different taps."""
        borders: list[Border | Cuts] = []
        for axis, (size, step, span) in enumerate(zip(self.out_image, self.stride, self.span, strict=True)):
            before, gap, image = self.padding[axis][0], self.dilation[axis], self.image[axis]
            if extent.varies(image) and self.transposed:
                borders.append(Cuts.of(size, step, 1, gap, span - 1 - before, (image - 1) * step - before))
            elif extent.varies(image):
                borders.append(Cuts.of(size, 1, step, gap, before, image + before - span))
            elif self.transposed:
                tail = size + before - image * step
                borders.append(Border.of(size, max(0, span - 1 - before), step, max(0, tail)))
            else:
                whole = (image + before - span) // step + 1  # windows that end inside the image
                borders.append(Border.of(size, -(-before // step), 1, max(0, size - whole)))
        return tuple(borders)

    @cached_property
    def pointwise(self) -> bool:
        """Whether this is a plain matrix product: each output pixel reads the input pixel with the same index."""
        return self.taps == 1 and set(self.stride) == {1} and self.out_image == self.image

    @cached_property
    def flop(self) -> int:
        pixels = self.batch * math.prod(self.image) if self.transposed else self.pixels
        return 2 * pixels * self.out_channels * self.depth

    @property
    def x_shape(self) -> Shape:
        return self._laid_out(self.image, self.parts[0].in_channels)

    @property
    def w_shape(self) -> Shape:
        return (self.out_channels, *self.window, self.group_in)

    @property
    def y_shape(self) -> Shape:
        return self._laid_out(self.y_image, self.y_channels)

    def _laid_out(self, image: Shape, channels: int) -> Shape:
        return (self.batch, *image, channels) if self.layout == CHANNELS_LAST else (self.batch, channels, *image)

    @property
    def tensors(self) -> dict[str, Shape]:
        """A kernel's arguments, in order: two operands, whatever the epilogue needs, and the result.

        rewrite/quantize.py describes the constants that take the place of a quantized layer's bias.
        """
        if self.direction == "dgrad":
            return {"dy": self.y_shape, "w": self.w_shape, "dx": self.x_shape}
        if self.direction == "wgrad":
            return {"x": self.x_shape, "dy": self.y_shape, "dw": self.w_shape}
        shapes = {"x": self.x_shape, "w": self.w_shape}
        if self.quantized:
            cases = math.prod(border.cases for border in self.borders) if self.dtype in INTEGERS else 1
            shapes["offset"] = (cases, self.out_channels)
            shapes |= {} if self.sums else {"scale": (self.out_channels,), "levels": (12 if self.rounded else 8,)}
            shapes |= {"w_zero": (self.out_channels,)} if self.dtype == "uint8" else {}
        elif self.bias:
            shapes["bias"] = (self.out_channels,)
        if self.prologue:
            rows = self.batch if self.prologue.per_sample else 1
            shapes |= dict.fromkeys(self.prologue.tensors, (rows, self.in_channels))
        if self.shortcut:
            shapes["shortcut"] = self.parts[1].x_shape
        if self.residual:
            shapes["residual"] = self.y_shape
        return {**shapes, "y": self.y_shape}

    @property
    def types(self) -> dict[str, str]:
        constants = {"offset": sum_type(self.dtype), "scale": "float32", "levels": "float32", "w_zero": "int32"}
        constants |= {"y": sum_type(self.dtype)} if self.sums else {}
        return {name: constants.get(name, storage(self.dtype)) for name in self.tensors}

    @cached_property
    def bytes_touched(self) -> int:
        """The least traffic: all tensors once, less the input pixels that a stride steps over."""
        if self.transposed or self.direction == "dgrad":
            return self.bytes
        if self.shortcut:
            return self.bytes - (self.parts[1].bytes - self.parts[1].bytes_touched)
        used = math.prod(
            extent.smaller(size, out * r) for size, out, r in zip(self.image, self.out_image, self.window, strict=True)
        )
        return self.bytes - self.batch * (math.prod(self.image) - used) * self.in_channels * ITEM_BYTES[self.dtype]

    @cached_property
    def epilogue(self) -> Scalar:
        """y before any pooling, as a formula of SUM and RESIDUAL. Those of a quantized layer are real numbers."""
        return self.tail or activate(self.activation, SUM + RESIDUAL if self.residual else SUM, self.slope)

    @property
    def clip(self) -> tuple[float, float] | None:
        """The bounds, if the epilogue does no more than add the residual and clip."""
        return None if self.tail else bounds(self.activation)

    @cached_property
    def bare(self) -> "Conv":
        plain = replace(self, rounded=False, sums=False)
        return replace(plain, bias=False, residual=False, activation="none", slope=0.0, tail=None)

    @property
    def most_elements(self) -> int:
        """Operands are addressed in units of at most 2 bytes."""
        return MAX_ELEMENTS // max(1, ITEM_BYTES[self.dtype] // 2)

    @property
    def kind(self) -> str:
        return "dense" if self.pointwise and set(self.image) == {1} and self.groups == 1 else "conv"

    @property
    def tolerance(self) -> float:
        """An integer layer's is in steps, beyond correct rounding: what fp32 loses in the epilogue."""
        if self.half_sums:
            return HALF_SUMS_TOLERANCE
        if self.dtype == FP8:
            return FP8_TOLERANCE
        return (2e-4 if self.clip else 2e-3) if self.quantized else TOLERANCES[self.dtype]

    def inputs(self, seed: int = 0) -> dict[str, np.ndarray]:
        return random_inputs(self, seed)

    def reference(self, arrays: Arrays) -> np.ndarray:
        return convolve(self, arrays)

    @property
    def fused_text(self) -> str:
        """What is fused, such as "bias+residual+relu"."""
        parts = ["bias"] * self.bias + ["round"] * self.rounded + ["residual"] * self.residual
        parts += [short(sum_type(self.dtype))] * self.sums
        parts += ["formula"] if self.tail else [self.activation] * (self.activation != "none")
        if self.pool:
            windows, strides, *_ = zip(*self.pool, strict=True)
            parts.append(f"pool{by(windows)}/{_compact(strides)}")
        if self.shuffle:
            parts.append(f"shuffle{_compact(self.shuffle)}")
        if self.shortcut:
            parts.insert(0, f"shortcut{self.shortcut.channels}/{_compact(self.shortcut.stride)}")
        if self.prologue:
            words = ["gate" if self.prologue.per_sample else "gain", *["shift"] * self.prologue.shift]
            parts.insert(0, f"input({'+'.join(words + ['relu'] * self.prologue.relu)})")
        return "+".join(parts)

    @property
    def shape_text(self) -> str:
        """The geometry alone, such as "1x224x224x3->64 7x7/2"."""
        text = f"{by((self.batch, *self.image, self.in_channels))}->{self.out_channels} {by(self.window)}"
        text += f"/{_compact(self.stride)}" * (set(self.stride) != {1})
        text += f" d{_compact(self.dilation)}" * (set(self.dilation) != {1})
        return text + f" g{self.groups}" * (self.groups > 1) + " transposed" * self.transposed

    def __str__(self) -> str:
        words = [self.shape_text, short(self.dtype), self.fused_text]
        words += [self.layout] * (self.layout != CHANNELS_LAST) + [self.direction] * self.training
        return " ".join(filter(None, [*words, "accumulate=fp16" * self.half_sums]))

    def to_json(self) -> dict[str, Any]:
        """The fields that differ from their defaults, so that a field added later changes no stored key."""
        bare = Conv(in_channels=1, out_channels=1, image=(1,) * self.rank, window=(1,) * self.rank)
        return {
            field.name: _as_json(getattr(self, field.name))
            for field in fields(self)
            if field.default is MISSING or getattr(self, field.name) != getattr(bare, field.name)
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Conv":
        return cls(**{**data, "tail": encoding.decode(data["tail"]) if "tail" in data else None})


def _compact(values: Shape) -> str:
    return by(values[:1] if len(set(values)) == 1 else values)


def _per_axis(value: Any, rank: int, default: int) -> tuple[Any, ...]:
    if not hasattr(value, "__len__"):
        return (value,) * rank
    return tuple(value) if len(value) else (default,) * rank


def _as_json(value: Any) -> Any:
    if isinstance(value, Scalar):
        return encoding.encode(value)
    if isinstance(value, extent.Extent):
        return extent.encoded(value)
    return [_as_json(v) for v in value] if isinstance(value, tuple) else value
