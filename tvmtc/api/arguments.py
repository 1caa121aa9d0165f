"""The types of arguments that several functions share, and their forms on the command line."""

import numbers
import os
import re
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict, TypeGuard

from tvmtc.errors import UserError, UserNotice
from tvmtc.workload.dtypes import FULL_DTYPE

File = str | os.PathLike[str]
#: TE tensors with the output last, a PrimFunc or a Relax module; or an nn.Module or an ExportedProgram.
Code = Any
#: The sizes of a model's only input, or of several by name; or the texts of --input-shape.
Shapes = Sequence[int | range] | Mapping[str, Sequence[int | range | str]] | Sequence[str]
#: A number, or a range of batches: range(1, 33) or "1..32".
Batches = int | range | str | None
_LEAST = dict.fromkeys(("trials", "pad_channels", "seed", "tolerance", "rpc_wait"), 0.0)
_LEAST |= {"jobs": 1, "seconds": 1e-9, "timeout": 1e-9}


class Selection(TypedDict, total=False):
    example_inputs: Any  # of an nn.Module: a tensor, a tuple of arguments, or a dict of them by name
    conv: str | None
    batch: Batches
    input_shapes: Shapes | None
    inputs: str | Sequence[str]
    outputs: str | Sequence[str]
    layers: str | Sequence[str]


class Tuning(Selection, total=False):
    target: str
    space: Any
    cost_model: Any
    template: str | None
    knobs: str | Mapping[str, int] | None
    trials: int | None
    seconds: float | None
    dtype: str | None
    accumulate: str
    calibrate: File | None
    image_size: str | float | Sequence[float] | None
    mean: str | float | Sequence[float] | None
    std: str | float | Sequence[float] | None
    clipping: str | None
    tolerance: float | None
    passes: str | None
    pad_channels: int | None
    dependent_launch: bool
    out: File | None
    fresh: bool
    timeout: float
    jobs: int | None
    seed: int
    devices: str | None
    rpc: str | None
    rpc_key: str | None
    rpc_wait: float


def as_typed(selection: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := set(selection) - set(Selection.__annotations__):
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    lists = {
        key: [] if selection.get(key) is None else texts(selection[key]) for key in ("inputs", "outputs", "layers")
    }
    plain = {name: value for name, value in selection.items() if name != "example_inputs"}
    plain |= {"batch": batch_text(selection["batch"])} if "batch" in selection else {}
    return {**plain, "input_shapes": shape_texts(selection.get("input_shapes")), **lists}


def is_file_name(source: Any) -> TypeGuard[File]:
    return isinstance(source, str | os.PathLike)


def is_from_pytorch(source: Any, example_inputs: Any = None) -> bool:
    """Whether it is an nn.Module or an ExportedProgram. Told without importing PyTorch."""
    torch = sys.modules.get("torch")
    found = torch is not None and isinstance(source, torch.nn.Module | torch.export.ExportedProgram)
    if example_inputs is not None and not found:
        raise UserError("example_inputs is for an nn.Module, and none was given", "drop it")
    return found


def texts(given: str | Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(map(str, given))


def shape_texts(shapes: Shapes | None) -> list[str]:
    if isinstance(shapes, Mapping):
        return [f"{name}={'x'.join(map(_size_text, shape))}" for name, shape in shapes.items()]
    if not shapes or all(isinstance(each, str) for each in shapes):
        return texts(shapes or ())  # type: ignore[arg-type]
    return ["x".join(map(_size_text, shapes))]


def batch_text(batch: Batches) -> int | str | None:
    """Anything but a number is text, which is read as that of --batch."""
    return batch if batch is None or isinstance(batch, numbers.Real) else _size_text(batch)  # type: ignore[return-value]


def _size_text(size: object) -> str:
    if not (isinstance(size, range) and size):
        return str(size)
    return f"{size.start}..{size[-1]}" + f":{size.step}" * (size.step != 1)


def knob_values(given: str | Mapping[str, int] | None) -> dict[str, int]:
    """From a dict, or from text as `log best` prints it."""
    words = (
        given.replace(",", " ").split() if isinstance(given, str) else [f"{k}={v}" for k, v in (given or {}).items()]
    )
    knobs = {match[1]: int(match[2]) for word in words if (match := re.fullmatch(r"(\w+)=(-?[0-9]{1,18})", word))}
    if len(knobs) < len(words):
        raise UserError(f"cannot read the knobs {given!r:.200}", 'give each once, with a whole number: "bm=64,bn=128"')
    return knobs


def full_dtype(name: str | None) -> str | None:
    return FULL_DTYPE.get(name or "", name)


def require_numbers(given: Mapping[str, Any]) -> None:
    """Each that has a least value, and is not None, must be finite and at least that."""
    for name, least in _LEAST.items():
        if given.get(name) is not None and not least <= given[name] <= 2**30:
            raise UserError(f"{name} is {given[name]}", "give a number above 0" if least else "give 0 or more")


def warn(sentences: Iterable[str]) -> None:
    """A function of the API calls this itself, so that the warnings name its caller."""
    for sentence in sentences:
        warnings.warn(sentence, UserNotice, stacklevel=3)
