"""Give a library new weights. The new model is planned with the library's choices, and must need its very kernels."""

import importlib.metadata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from tvmtc import __version__
from tvmtc.errors import UserError
from tvmtc.exporting import manifest
from tvmtc.exporting.building import kit as kits
from tvmtc.exporting.building.accuracy import Accuracy, Verdict
from tvmtc.exporting.building.frames import require_raw_pixels
from tvmtc.exporting.building.kit import AGAIN, Kit
from tvmtc.exporting.building.origin import model_of
from tvmtc.exporting.building.parts import Part, leading, ranges_of, spec_of
from tvmtc.exporting.building.source import Source
from tvmtc.exporting.manifest import Manifest, Variant
from tvmtc.graph.digest import digest_of
from tvmtc.graph.model import Model
from tvmtc.kernels.candidate import Candidate
from tvmtc.kernels.catalogue import has_plan, plan_of
from tvmtc.precision.data import listed
from tvmtc.precision.images import Preprocessing
from tvmtc.record.report import PREDICTED
from tvmtc.record.trial import StoredCandidate
from tvmtc.rewrite.cast import cast
from tvmtc.text import counted, printable
from tvmtc.tuning.arrangement import between_layers
from tvmtc.tuning.builder.types import Artifact
from tvmtc.tuning.choice import Choice
from tvmtc.tuning.machine import resolve
from tvmtc.workload.cards import as_target
from tvmtc.workload.conv import Conv, by
from tvmtc.workload.gpu import Gpu
from tvmtc.workload.layer import Layer, Network
from tvmtc.workload.op import Op


def refit(
    old: Path, given: Path | Network, calibrate: Path | None, tolerance: float | None, images: Preprocessing
) -> Callable[[Path], None]:
    """What writes the new library. The last three arguments are for the check of fp16."""
    from tvmtc.exporting.building import library  # this loads TVM

    described = manifest.read(old)
    kit, devices = kits.read(old)
    require_raw_pixels(described.frames, images)
    accuracy = Accuracy.of(calibrate, kit.tolerance if tolerance is None else tolerance, images)
    _require_able(old, described, kit, accuracy)
    model = model_of(None, given, kit.batch, kit.input_shapes, kit.cut)
    _require_layers(model, kit)
    source = Source(model, None, (), accuracy, described.frames)
    code, parts = dict(zip(kit.kernels, devices, strict=True)), []
    for variant, stored in zip(described.variants, kit.variants, strict=True):
        own = source.at(variant.copies) if described.batches else source
        parts.append(_part(own, variant, stored, kit, code, described))
    verdicts, said = {}, dict[str, str]()
    for part in leading(parts):
        found = accuracy.again(source.example, earlier := kit.verdicts[part.gpu.name], described.quantized)
        verdicts[part.gpu.name] = found = replace(found, sums=_half_sums(source, part, found))
        said |= {earlier.note: found.note, earlier.sums: found.sums}
    new = (note for x in verdicts.values() for note in (x.note, x.sums))
    notes = dict.fromkeys(filter(None, [*(said.get(note, note) for note in described.notes), *new]))
    described = replace(described, model=model.name, model_digest=digest_of(model.origin), notes=list(notes))
    kit = msgspec.structs.replace(kit, verdicts=verdicts, tolerance=accuracy.tolerance, on_data=bool(accuracy.data))
    return library.build(parts, described, kit.encoded())


def _require_able(path: Path, described: Manifest, kit: Kit, accuracy: Accuracy) -> None:
    for name, version in (("tvmtc", __version__), ("tvm", importlib.metadata.version("apache-tvm"))):
        if (theirs := described.versions.get(name, "")) != version:
            raise UserError(
                f"{path} takes new weights only with {name} {printable(theirs)}, and this is {version}", AGAIN
            )
    if kit.calibrated:
        fix = "tune the new model with the same --dtype and --calibrate DATA, and export that run"
        raise UserError(f"{path} has 8-bit scales that were chosen for its own weights", fix)
    if kit.on_data and not accuracy.data and not accuracy.skipped:
        fix = "pass --calibrate with such inputs again, or --tolerance inf to skip the check"
        raise UserError(f"the fp16 of {path} was checked on your own inputs, and the new weights need that too", fix)


def _differs(model: Model, how: str) -> UserError:
    return UserError(f"{model.name} needs other kernels than the library has: {how}", AGAIN)


def _require_layers(model: Model, kit: Kit) -> None:
    if len(model.nodes) != len(kit.variants[0].layers):
        raise _differs(model, f"it has {counted(len(model.nodes), 'layer')}, and not {len(kit.variants[0].layers)}")
    found, names = kits.structure_of(model), [*model.nodes, *(nodes[0] for nodes in model.fusions)]
    for name, (new, digest), (old, wanted) in zip(names, found, kit.structure, strict=False):
        if digest != wanted:
            how = f"is {new}, and not {printable(old)}" if new != old else "has other numbers or borders built in"
            raise _differs(model, f"{name} {how}")
    if len(found) != len(kit.structure):
        raise _differs(model, "its layers are connected in another way")


def _part(
    source: Source, variant: Variant, stored: kits.Variant, kit: Kit, code: Mapping[str, bytes], described: Manifest
) -> Part:
    model, gpu = source.model, replace(resolve(as_target(variant.target, variant.card)).gpu, host=described.host)
    layers = {name: _candidate(text, gpu) for name, text in zip(model.nodes, stored.layers, strict=True)}
    ops = {node: layer.workload for layer in model.layers for node in layer.nodes}
    choices = {
        node: Choice(assignment=between_layers(op), status=PREDICTED, candidate=layers[node])
        for node, op in ops.items()
        if op
    }
    plan = source.plan(choices, gpu, slices=True)
    for role, ports, specs in (("input", plan.inputs, variant.inputs), ("output", plan.outputs, variant.outputs)):
        if (own := list(map(spec_of, ports))) != specs:
            raise _differs(model, f"its {role}s are {_listed(own)}, and not {_listed(specs)}")
    for step, signature, old in zip(plan.steps, kits.signatures(plan), stored.steps, strict=False):
        if signature != old.signature:
            raise _differs(
                model, f"'{printable(step.name, 80)}' computes something else, or has other numbers built in"
            )
    if ranges_of(plan, model.graph.copies) != described.ranges:
        raise _differs(model, "it takes or gives other ranges of shapes")
    if len(plan.steps) != len(stored.steps) or plan.shapes != described.shapes:
        raise _differs(model, f"it takes {counted(len(plan.steps), 'kernel')}, and not {len(stored.steps)}")
    steps = dict(zip(plan.steps, stored.steps, strict=True))
    built = {step: _artifact(x.function, kit.kernels[x.function], code[x.function], gpu) for step, x in steps.items()}
    return Part(gpu, plan, built, {step for step, x in steps.items() if x.overwriting}, described, layers=layers)


def _half_sums(source: Source, part: Part, verdict: Verdict) -> str:
    """Sums in fp16 were allowed for the old weights. Check them for the new ones, and say what that found."""
    ops = {node: x.variant.outer for node, x in part.layers.items() if x and x.variant.outer.half_sums}
    if not ops:
        return ""
    model, tried = source.model, dict[Layer, Op]()
    for layer in model.layers:
        if isinstance(conv := layer.workload, Conv) and (nodes := tuple(x for x in layer.nodes if x in ops)):
            tried[replace(layer, name=nodes[0], nodes=nodes)] = cast(conv, "float16")
    found = source.examined(tried, part.gpu, verdict)
    if refused := [node for node in ops if node not in found.allowed]:
        raise _differs(model, f"{listed(refused)} can no longer sum in fp16")
    return found.verdict


def _listed(specs: Sequence[manifest.TensorSpec]) -> str:
    return printable(", ".join(f"{x.name} ({by(x.shape)} {x.dtype})" for x in specs), 200)


def _candidate(text: str, gpu: Gpu) -> Candidate | None:
    stored = msgspec.json.decode(text, type=StoredCandidate | None)
    kernel = stored.candidate(ranged=True) if stored else None
    if kernel and kernel.template and not has_plan(kernel, gpu):
        problem = f"the library has a kernel of {printable(kernel.template)}, which this process cannot plan for"
        raise UserError(f"{problem} the {gpu.title}", f"register that template if it is your own, or {AGAIN}")
    return kernel


def _artifact(function: str, kernel: kits.Kernel, device: bytes, gpu: Gpu) -> Artifact:
    candidate = _candidate(kernel.candidate, gpu) if kernel.candidate else None
    packing = plan_of(candidate, gpu).packing() if candidate else None
    if kits.packing_digest(packing) != kernel.packing:
        raise UserError(f"this tvmtc would pack the weights of {printable(function)} in another way", AGAIN)
    return Artifact(
        folder=Path(),
        function=function,
        arguments=kernel.arguments,
        workspace=kernel.workspace,
        registers=0,
        spilled_bytes=0,
        packing=packing,
        cuda="",
        ptx="",
        cubin=b"",
        host=kernel.host,
        device=device,
    )
