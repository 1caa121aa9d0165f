"""A layer with tensors past a kernel's 32-bit offsets, as equal parts: runs of samples, or bands of rows of each.

One kernel serves all parts. So the last overlaps the one before it, and bands find their padding in memory.
"""

import math
from dataclasses import dataclass, replace

from tvmtc.workload.conv import Conv
from tvmtc.workload.op import MAX_ELEMENTS

PART_ELEMENTS = 2**28  # enough to fill any card, and few enough to check
LARGEST_SAMPLE = MAX_ELEMENTS // 2  # that a kernel of any type takes whole
_ALIGNMENT = 64  # elements, and so at least as many bytes: at any other offset, TVM makes a copy in place of a view


@dataclass(frozen=True)
class Parts:
    conv: Conv  # one of them
    starts: tuple[tuple[int, int], ...]  # of each: in pixels of x, and in pixels of y and of the residual
    padding: tuple[int, int] = (0, 0)  # rows of zeros that each sample of x needs before and after it


def parts_of(conv: Conv) -> Parts | None:
    """They do not depend on its type. None for a layer that cannot be divided."""
    pixels = math.prod(conv.image), math.prod(conv.out_image)
    if conv.training or conv.neighbour or conv.symbols:
        return None
    if max(_elements(conv, *pixels)) < LARGEST_SAMPLE:
        length, firsts = _runs(conv.batch, _elements(conv, *pixels))
        return Parts(replace(conv, batch=length), tuple((at * pixels[0], at * pixels[1]) for at in firsts))
    return None if conv.channels_first or conv.quantized else _bands(conv)


def _elements(conv: Conv, of_x: int, of_y: int) -> tuple[int, int]:
    return of_x * conv.in_channels, of_y * conv.out_channels


def _runs(total: int, sizes: tuple[int, int], overlap: int = 0) -> tuple[int, list[int]]:
    """The length and the aligned starts of equal runs that cover some units, each of so many elements of x and y."""
    grain, count = _ALIGNMENT // math.gcd(_ALIGNMENT, *sizes), -(-total * max(sizes) // PART_ELEMENTS)
    step = -(-total // (count * grain)) * grain
    length = min(total, step + overlap + (total - overlap) % grain)
    return length, [*range(0, total - length, step), total - length]


def _bands(conv: Conv) -> Parts | None:
    """A unit is one row of y and a stride's rows of x. In a transposed layer it is the other way round."""
    step, span, (before, _), height = conv.stride[0], conv.span[0], conv.padding[0], conv.out_image[0]
    across = math.prod(conv.image[1:]), math.prod(conv.out_image[1:])
    if conv.transposed:
        unit, short, lead = (across[0], step * across[1]), -height % step, max(0, -((before + 1 - span) // step))
        length, firsts = _runs((height + short) // step, _elements(conv, *unit), bool(short))
        crop, wanted = before + lead * step, length * step - short
        rows = (wanted - 1 + crop) // step + 1
        excess = (rows - 1) * step + span - crop - wanted
        padding, extra = (crop, max(excess, 0)), max(-excess, 0)
    else:
        unit, lead, padding, extra = (step * across[0], across[1]), before, (0, 0), 0
        length, firsts = _runs(height, _elements(conv, *unit))
        rows = (length - 1) * step + span
    held = max(firsts[-1] * unit[0] // across[0] + rows, lead + conv.image[0])
    if conv.batch > 1:  # further rows of zeros align each sample of x
        held += -held % (_ALIGNMENT // math.gcd(_ALIGNMENT, across[0] * conv.in_channels))
    sample = held * across[0], height * across[1]
    if conv.batch > 1 and math.gcd(*_elements(conv, *sample)) % _ALIGNMENT:
        return None
    first_axis = {"image": rows, "padding": padding, "output_padding": extra}
    band = replace(conv, batch=1, **{name: (x, *getattr(conv, name)[1:]) for name, x in first_axis.items()})  # type: ignore[arg-type]
    starts = ((n * sample[0] + at * unit[0], n * sample[1] + at * unit[1]) for n in range(conv.batch) for at in firsts)
    return Parts(band, tuple(starts), (lead, held - lead - conv.image[0]))
