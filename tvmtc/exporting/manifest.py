"""What a library says about itself. It is JSON inside the file, and reading it runs none of the file's code."""

import json
import mmap
import struct
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import msgspec

from tvmtc.errors import UserError

FORMAT = 3  # a library says the oldest that has all it needs, so that older releases load it
TUNED, LOGGED, PREDICTED = "tuned", "logged", "predicted"
_MARK = b'{"tvmtc_library": '
_EXPORT = "give a file that `tvmtc export` wrote"


@dataclass(frozen=True, kw_only=True)
class TensorSpec:
    name: str
    shape: list[int]
    dtype: str


@dataclass(frozen=True, kw_only=True)
class Launch:
    name: str  # of its layer, or of the nodes that it computes
    function: str  # in the library, and in a profile
    kind: str  # conv, dense, attention, product or other
    shape: str
    dependent: bool  # it starts while the kernel before it ends
    source: str = ""  # tuned in the run, logged with tvmtc, or predicted
    floor_us: float | None = None  # its arithmetic at the card's peak, or its bytes at full bandwidth; 0.1.0 has none


@dataclass(frozen=True, kw_only=True)
class Band:
    """The shapes of a range that a variant serves. Its Relax function runs the largest shape of the whole range."""

    elements: int  # the most that it serves, of all inputs together
    typical: dict[str, int]  # the symbols' values for which its kernels were chosen
    symbols: list[list[str]]  # for each launch: those whose values follow its tensors
    written: list[Any]  # for each launch: the elements of its last tensor, as a size


@dataclass(frozen=True, kw_only=True)
class Variant:
    """The model for one card, at one batch or for one band of shapes. A library's variants share its constants."""

    function: str = "launch"  # the Relax function that queues its kernels, without a CUDA graph
    target: str
    card: str
    arch: str
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    copies: int  # --batch, where the file has a batch of 1; in a library with `batches`, always its samples
    launches: list[Launch]
    band: Band | None = None


@dataclass(frozen=True, kw_only=True)
class Batches:
    """A library takes any number of samples in this range. None affects another, so a larger variant can run them."""

    least: int
    most: int
    input_rows: list[int]  # of each input's first axis, for one sample; 0 if all samples share the input
    output_rows: list[int]


@dataclass(frozen=True, kw_only=True)
class Ranges:
    """A library's kernels take their sizes at run time. Each size here is as `extent.encode` writes it."""

    inputs: list[list[Any]]  # the shape of each
    outputs: list[list[Any]]
    copies: Any  # the samples that run side by side


@dataclass(frozen=True, kw_only=True)
class Frame:
    """An input that the library takes in another form than the model. That gets (pixel - mean) / std of it."""

    name: str
    dtype: str  # as it arrives; in uint8, a pixel of 1 is 255
    last: bool  # it arrives with its channels last
    model_dtype: str
    model_axis: int | None  # of the channels, if it holds images
    mean: list[float] = field(default_factory=list)
    std: list[float] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Manifest(Variant):
    """It is also its own first variant: the first card's at the largest batch, which `main` runs."""

    model: str
    model_digest: str = ""  # the SHA-256 of its file, followed by any external data
    frames: list[Frame] = field(default_factory=list)
    shapes: dict[str, str] = field(default_factory=dict)  # for an output whose size varies, the one that has its shape
    cut_off: list[TensorSpec] | None = None  # of a part of a model: one sample of the file's inputs that it lacks
    quantized: bool  # the file, or a calibration, rounds tensors to integers
    unapplied: list[str]  # each tuned record that is not in the library, and why
    unapplied_by_reason: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str]
    versions: dict[str, str]
    host: str = ""  # the processor of its host code: x86_64 or aarch64; 0.1.0 has none
    batches: Batches | None = None
    ranges: Ranges | None = None  # with neither, it takes only the shapes of `inputs`; else those are the largest
    more_variants: list[Variant] = field(default_factory=list)

    @property
    def variants(self) -> list[Variant]:
        """Card by card, and for each from the largest batch or band down. Every card has the same ones."""
        return [Variant(**{x.name: getattr(self, x.name) for x in fields(Variant)}), *self.more_variants]

    @property
    def results(self) -> list[TensorSpec]:
        """The model's own outputs, each at its largest."""
        return self.results_among(self.outputs)

    def results_among(self, outputs: list[TensorSpec]) -> list[TensorSpec]:
        """Without those that only give another's shape."""
        return [spec for spec in outputs if spec.name not in self.shapes.values()]

    def unapplied_in_brief(self) -> list[str]:
        """Records that share a reason share a line."""
        groups = self.unapplied_by_reason.items()
        return [f"{x[0]}{f' and {len(x) - 1} more' * (len(x) > 1)}: {why}" for why, x in groups]

    def to_json(self) -> dict[str, Any]:
        format = 3 if self.ranges else 2 if self.batches or self.more_variants or self.frames else 1
        return {"tvmtc_library": format, **asdict(self)}


def is_ours(path: Path) -> bool:
    """Even if it is damaged; or it is empty, so that nothing is lost with it."""
    if not path.is_file() or not path.stat().st_size:
        return path.is_file()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data[:4] == b"\x7fELF" and data.find(_MARK) >= 0


def read(path: Path) -> Manifest:
    if not path.is_file():
        raise UserError(f"{path} is not a file" if path.exists() else f"there is no file {path}", _EXPORT)
    with path.open("rb") as file:
        head = file.read(64)
        if len(head) < 64 or not head.startswith(b"\x7fELF"):
            raise UserError(f"{path} is not a shared library", _EXPORT)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            table, entry_bytes, entries = struct.unpack_from("<40xQ10xHH", head)
            if table + entry_bytes * entries > len(data):  # the loader would crash on it
                raise UserError(f"{path} is cut off", "copy or export it again")
            if (start := data.find(_MARK)) < 8:
                raise UserError(f"{path} is not a library of tvmtc's", _EXPORT)
            text = data[start : start + int.from_bytes(data[start - 8 : start], "little")]
    try:
        stored = json.loads(text)
        if (format := stored["tvmtc_library"]) <= FORMAT:
            return msgspec.convert(stored, Manifest)
    except (ValueError, RecursionError, LookupError, TypeError):
        raise UserError(f"{path} is damaged", "copy or export it again") from None
    raise UserError(f"{path} has format {format}; this tvmtc reads up to {FORMAT}", "upgrade tvmtc")
