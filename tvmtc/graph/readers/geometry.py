"""Padding rules that every kind of input shares."""

from dataclasses import replace

from tvmtc.graph.ir import Node, Padding, constant
from tvmtc.graph.ops import views
from tvmtc.workload.conv import Conv, Shape
from tvmtc.workload.extent import larger, symbols


def _halves(total: int, extra_first: bool) -> tuple[int, int]:
    small, large = total // 2, total - total // 2
    return (large, small) if extra_first else (small, large)


def same_padding(image: Shape, window: Shape, stride: Shape, dilation: Shape, extra_first: bool = False) -> Padding:
    """The padding that gives ceil(size / stride) outputs. An odd pixel goes after the image, unless `extra_first`."""
    return tuple(
        _halves(larger((-(-size // step) - 1) * step + (taps - 1) * gap + 1 - size, 0), extra_first)
        for size, taps, step, gap in zip(image, window, stride, dilation, strict=True)
    )


def padded_by_size(x: Node, first: int, padding: Padding) -> tuple[Node, Padding]:
    """A layer's padding is fixed. Where it would vary, x gets its zeros beforehand, on the axes from `first` on."""
    if not symbols(padding):
        return x, padding
    around = (*[(0, 0)] * first, *padding, *[(0, 0)] * (x.rank - first - len(padding)))
    return views.pad(x, constant(0, x.dtype), padding=around), ()


def with_output(conv: Conv, out_image: Shape, extra_first: bool = False) -> Conv:
    """An unpadded transposed convolution, cropped or extended to give `out_image`."""
    excess = [full - wanted for full, wanted in zip(conv.out_image, out_image, strict=True)]
    return replace(
        conv,
        padding=tuple(_halves(max(total, 0), extra_first) for total in excess),
        output_padding=tuple(kept + max(-total, 0) for kept, total in zip(conv.output_padding, excess, strict=True)),
    )
