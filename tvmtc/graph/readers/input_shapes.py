"""Settle the shapes of a model's inputs from the file, --input-shape and --batch."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tvmtc.errors import UserError
from tvmtc.graph import limits
from tvmtc.text import printable
from tvmtc.workload import extent
from tvmtc.workload.conv import Shape, by

#: A size is a number, or a name if it is dynamic ("" if it has none). None stands for an unknown rank.
Declared = tuple[int | str, ...] | None
_SIZE = re.compile(r"([0-9]{1,10})(?:\s*\.\.\s*([0-9]{1,10})(?:\s*:\s*([0-9]{1,10}))?)?")


@dataclass(frozen=True)
class Pinned:
    shapes: dict[str, Shape]
    copies: int  # what to multiply each layer's batch by
    symbols: dict[str, int]  # the values of the named sizes
    resized: bool  # a size that the file fixes was changed, so the other shapes in the file are stale
    notes: list[str]


def pin(
    declared: Mapping[str, Declared],
    texts: Sequence[str],
    batch: int | None,
    inner: Sequence[str] = (),
    narrowed: Mapping[str, extent.Size] = {},
) -> Pinned:
    """A larger batch is read as copies of one sample, since converters write a batch of 1 into reshapes.

    The `inner` tensors, which a cut makes inputs, have a shape here only if the texts give one.
    A range in the texts is a symbol, unless it has been `narrowed` to another size.
    """
    for name, sizes in declared.items():
        if len(sizes or ()) > limits.RANK:
            problem = f"its input '{printable(name)}' has {len(sizes or ())} axes, and the limit is {limits.RANK}"
            raise UserError(problem, "merge some of its axes")
    given = extent.at(parse_all(texts, {**declared, **dict.fromkeys(sorted(inner))}), narrowed)
    within = {name: given.pop(name) for name in inner if name in given}
    symbols = {
        symbol: size
        for name, shape in given.items()
        for symbol, size in zip(declared[name] or (), shape, strict=False)
        if isinstance(symbol, str) and symbol
    }
    notes = []
    for name, sizes in declared.items():
        if name not in given and sizes and len(sizes) > 1 and isinstance(sizes[0], str) and sizes[0] not in symbols:
            if sizes[0]:
                symbols[sizes[0]] = 1
            if batch is None:
                notes = ["The model's batch is dynamic and was taken as 1; --batch sets it."]
    shapes = {name: given.get(name) or _complete(name, sizes, symbols) for name, sizes in declared.items()}

    copies = 1
    batched = [name for name, shape in shapes.items() if len(shape) > 1]
    if batched:
        first = batched[0]
        size = shapes[first][0]
        if batch is not None and size not in (1, batch):
            if first in given:
                raise UserError(
                    f"--batch {by([batch])} conflicts with --input-shape {by(shapes[first])}", "drop one of them"
                )
            raise UserError(
                f"its input '{printable(first)}' fixes the batch at {size}, which --batch cannot change",
                f"pass --input-shape {printable(first)}={by((batch, *shapes[first][1:]))}",
            )
        if size == 1:
            copies = batch or 1
        elif all((declared[name] or (0,))[0] == 1 and shapes[name][0] == size for name in batched):
            copies = size
            shapes.update({name: (1, *shapes[name][1:]) for name in batched})
    resized = any(
        isinstance(fixed, int) and fixed != size
        for name, shape in shapes.items()
        for fixed, size in zip(declared[name] or (), shape, strict=False)
    )
    for name, x in within.items():
        shapes[name] = (x[0] // copies, *x[1:]) if len(x) > 1 and extent.divides(copies, x[0]) else x
    return Pinned(shapes, copies, symbols, resized or bool(within), notes)


def _complete(name: str, sizes: Declared, symbols: Mapping[str, int]) -> Shape:
    label = printable(name)
    if sizes is None:
        raise UserError(f"its input '{label}' has no shape", f"pass --input-shape {label}=SIZES, such as 1x3x224x224")
    known = [symbols.get(size, size) if isinstance(size, str) else size for size in sizes]
    if len(known) > 1 and isinstance(known[0], str):
        known[0] = 1
    if any(isinstance(size, str) for size in known):
        example = by([224 if isinstance(size, str) else size for size in known])
        raise UserError(
            f"its input '{label}' has dynamic sizes: {_describe(sizes)}",
            f"give them with --input-shape, such as --input-shape {label}={example}",
        )
    return tuple(map(extent.plain, known))


def _describe(sizes: Sequence[int | str]) -> str:
    return "[" + ", ".join(printable(str(size)) or "?" for size in sizes) + "]"


def beside(texts: Sequence[str], inputs: Collection[str]) -> list[str]:
    """What they say of other tensors than these."""
    labels = {"", *inputs, *map(without_signature, inputs)}
    return [item for item in _items(texts) if item.rpartition("=")[0].strip() not in labels]


def _items(texts: Sequence[str]) -> list[str]:
    """In "a=1,3,b=1,4" a comma starts another input only where a name follows it."""
    return [item for text in texts for item in re.split(r",(?=[^,=]*=)", text)]


def parse_all(texts: Sequence[str], declared: Mapping[str, Declared]) -> dict[str, Shape]:
    given: dict[str, Shape] = {}
    for item in _items(texts):
        label, _, sizes = item.rpartition("=")
        name = _input_called(label.strip(), declared)
        shape = _parse_sizes(sizes, item, list(declared).index(name))
        if name in given:
            raise UserError(f"--input-shape gives '{printable(name)}' twice", "give each input once")
        if (expected := declared[name]) is not None and len(expected) != len(shape):
            raise UserError(
                f"--input-shape gives {len(shape)} sizes for '{printable(name)}', which is {_describe(expected)}",
                f"give {len(expected)} sizes, in that order",
            )
        given[name] = shape
    return given


def _input_called(label: str, declared: Mapping[str, Declared]) -> str:
    if label in declared:
        return label
    matches = [name for name in declared if not label or label == without_signature(name)]
    if len(matches) == 1:
        return matches[0]
    raise UserError(
        f"it has no input called '{printable(label)}'" if label else "--input-shape does not say which input it is for",
        f"write --input-shape NAME=SIZES, where NAME is one of: {', '.join(map(printable, list(declared)[:20]))}",
    )


def _parse_sizes(sizes: str, item: str, place: int) -> Shape:
    """The symbol of a range is named after its axis, and after the `place` of its input."""
    words = [word.strip() for word in re.split("[xX,]", sizes.strip().strip("[]()").rstrip(", "))]
    shape = tuple(_size(word, f"input{place}_" * (place > 0) + f"axis{axis}") for axis, word in enumerate(words))
    if len(words) > limits.RANK or 0 in shape or extent.varies(shape[0]):
        ranges = "give each range as 256..1024, or with a step that divides both ends as 256..1024:32"
        fix = ranges if ".." in sizes else "give sizes of 1 or more, such as input=1x3x224x224"
        raise UserError(f"cannot read --input-shape '{printable(item)}'", fix)
    return shape


def _size(word: str, name: str) -> extent.Size:
    """0 if it is none."""
    if not (found := _SIZE.fullmatch(word)):
        return 0
    least, most, step = int(found[1]), int(found[2] or found[1]), int(found[3] or 1)
    fits = 1 <= least <= most <= limits.SIZE and step and least % step == most % step == 0
    return extent.ranged(name, least, most, step) if fits else 0


def without_signature(name: str) -> str:
    """TensorFlow calls the input `image` "serving_default_image:0"."""
    return re.sub(r"^serving_default_|:0$", "", name)
