"""What a library keeps in order to take new weights: how its model was read, its choices, and its kernels' host code.

It follows the library's modules in the file, and no runtime reads it.
"""

import hashlib
import json
import mmap
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from tvmtc.errors import UserError
from tvmtc.exporting.building.accuracy import Accuracy, Verdict
from tvmtc.exporting.building.parts import Part
from tvmtc.graph.cut import Cut
from tvmtc.graph.model import Model
from tvmtc.graph.plan import Plan
from tvmtc.kernels.template import Packing
from tvmtc.record.trial import candidate_json
from tvmtc.workload.index import Shape

FORMAT = 1
_MARK = b"\0tvmtc kit\0"
AGAIN = "export the new model from its run, with --model, or from its file"


class Kernel(msgspec.Struct):
    arguments: tuple[tuple[Shape, str], ...]
    workspace: int
    host: bytes
    device_bytes: int  # that code lies among the library's modules
    packing: str  # a digest, or empty if it has none
    candidate: str  # as JSON, if it has a packing


class Step(msgspec.Struct):
    function: str
    signature: str
    overwriting: bool


class Variant(msgspec.Struct):
    layers: list[str]  # for each of the model's layers in order: its kernel as JSON, or null
    steps: list[Step]


class Kit(msgspec.Struct):
    format: int
    batch: int | str | None
    input_shapes: tuple[str, ...]
    cut: Cut
    calibrated: bool  # it has int8 scales that were chosen for its weights
    tolerance: float | None
    on_data: bool  # fp16 was checked on the user's own inputs
    verdicts: dict[str, Verdict]  # of that check, by card
    structure: list[tuple[str, str]]
    variants: list[Variant]
    kernels: dict[str, Kernel]  # by function, in the order of the modules

    def encoded(self) -> bytes:
        return _MARK + zlib.compress(msgspec.msgpack.encode(self, enc_hook=lambda number: number.item()))  # NumPy's


def kit_of(
    model: Model, parts: Sequence[Part], accuracy: Accuracy, verdicts: Mapping[str, Verdict], calibrated: bool
) -> Kit:
    kernels, variants = {}, []
    for part in parts:
        steps = []
        for step, signature in zip(part.plan.steps, signatures(part.plan), strict=True):
            built = part.kernels[step]
            candidate = json.dumps(candidate_json(part.candidates[step])) if built.packing else ""
            packing = packing_digest(built.packing)
            kernel = Kernel(built.arguments, built.workspace, built.host, len(built.device), packing, candidate)
            kernels[built.function] = kernel
            steps.append(Step(built.function, signature, step in part.overwriting))
        layers = (part.layers.get(name) for name in model.nodes)
        variants.append(Variant([json.dumps(x and candidate_json(x)) for x in layers], steps))
    return Kit(
        format=FORMAT,
        batch=model.origin.batch,
        input_shapes=model.origin.input_shapes,
        cut=model.origin.cut,
        calibrated=calibrated,
        tolerance=accuracy.tolerance,
        on_data=bool(accuracy.data),
        verdicts=dict(verdicts),
        structure=structure_of(model),
        variants=variants,
        kernels=kernels,
    )


def structure_of(model: Model) -> list[tuple[str, str]]:
    """Each layer in order, and then each that could be fused: in words, and as a digest."""
    ops = {node: layer.workload for layer in model.layers for node in layer.nodes}
    every = [*(ops.get(name) for name in model.nodes), *(x.workload for x in model.fusions.values())]
    return [(str(op), _digest(op and op.key)) for op in every]


def signatures(plan: Plan) -> list[str]:
    """For each step, all that its kernel may have built in: what it computes, numbers included, and on what."""
    places, statistics = (
        {buffer: at for at, buffer in enumerate(x for x in plan.buffers if not x.read)},
        plan.statistics,
    )
    found = []
    for step in plan.steps:
        variant, reads = step.variant, [(places.get(x), x.size, x.dtype) for x in step.needs]
        ways = (variant.pad, variant.transposed, sorted(step.slices.items()), sorted(step.starts.items()))
        found.append(_digest((variant.outer.key, ways, reads, step in statistics)))
    return found


def packing_digest(packing: Packing | None) -> str:
    return _digest(packing) if packing else ""


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def read(path: Path) -> tuple[Kit, list[bytes]]:
    """With the device code of each kernel."""
    from tvmtc.compat.linking import devices_before  # this loads TVM

    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if (start := data.rfind(_MARK)) < 0:
            raise UserError(f"{path} takes no new weights: it is of an older tvmtc, or not of a model file", AGAIN)
        try:
            stored = msgspec.msgpack.decode(zlib.decompressobj().decompress(data[start + len(_MARK) :]))
            if stored["format"] <= FORMAT:
                kit = msgspec.convert(stored, Kit)
                return kit, devices_before(data, start, [x.device_bytes for x in kit.kernels.values()])
        except (zlib.error, ValueError, LookupError, TypeError):
            raise UserError(f"{path} is damaged", "copy or export it again") from None
    raise UserError(f"{path} has a kit of format {stored['format']}; this tvmtc reads up to {FORMAT}", "upgrade tvmtc")
