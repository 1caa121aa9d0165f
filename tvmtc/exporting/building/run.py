"""A whole export: from a run folder or a model file to a library on disk."""

import functools
import importlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tvmtc.errors import UserError
from tvmtc.exporting import manifest
from tvmtc.exporting.building.accuracy import Accuracy
from tvmtc.exporting.building.choose import Chooser
from tvmtc.exporting.building.frames import declared
from tvmtc.exporting.building.kit import kit_of
from tvmtc.exporting.building.origin import folder_at, folder_for, model_of
from tvmtc.exporting.building.parts import Part, combined
from tvmtc.exporting.building.refit import refit
from tvmtc.exporting.building.source import Source
from tvmtc.exporting.building.work import Export
from tvmtc.exporting.manifest import Manifest
from tvmtc.graph.bands import Band, bands_of
from tvmtc.graph.batches import Batch
from tvmtc.graph.cut import WHOLE, Cut
from tvmtc.graph.digest import digest_of
from tvmtc.graph.model import Model
from tvmtc.graph.plan import Plan
from tvmtc.graph.readers.recipe import shipped_paths
from tvmtc.kernels.template import addressable
from tvmtc.precision.images import Preprocessing
from tvmtc.record.folder import RunFolder
from tvmtc.toolchain.linker import find_linker
from tvmtc.tuning.builder.pool import Builders
from tvmtc.tuning.machine import resolve
from tvmtc.workload.cards import as_target
from tvmtc.workload.extent import most
from tvmtc.workload.gpu import Gpu
from tvmtc.workload.hosts import on_one_host
from tvmtc.workload.layer import Network


@dataclass(frozen=True, kw_only=True)
class Options:
    model: Path | Network | None = None  # in place of what the run was tuned from
    targets: Sequence[str] = ()  # by default the run's card, or else this machine's
    host: str | None = None  # by default the one that a card comes with, or else this machine's
    batch: Batch = None
    input_shapes: Sequence[str] = ()
    cut: Cut = WHOLE
    input_formats: Sequence[str] = ()
    keep_fp32: Sequence[str] = ()
    calibrate: Path | None = None  # inputs on which to check fp16
    preprocessing: Preprocessing = field(default_factory=Preprocessing)  # if those are images
    tolerance: float | None = None
    accumulate: str | None = None  # by default as in the run, or else fp32
    dependent_launch: bool = True
    jobs: int | None = None


def export(
    source: Path | Network, out: Path, options: Options, progress: Callable[[str], None] = lambda stage: None
) -> Manifest:
    """`source` is a run folder, a model that gets logged and predicted kernels, or a library to refit."""
    if isinstance(source, Path) and os.path.isfile(source) and (source.suffix == ".so" or _is_library(source)):  # noqa: PTH113
        return _with_new_weights(source, out, options, progress)
    folder = _run_folder(source, options)
    names: Sequence[str | None] = options.targets or [None]
    gpus = list({gpu.name: gpu for gpu in (target_of(folder, name) for name in names)}.values())
    gpus = on_one_host(gpus, options.host)
    _require_writable(out)
    find_linker(gpus[0].host)
    _library(source, folder, gpus, options, progress)(out)  # writing copies the weights, so the model has gone by then
    return manifest.read(out)


def _is_library(path: Path) -> bool:
    return os.access(path, os.R_OK) and bool(path.stat().st_size) and manifest.is_ours(path)


def _with_new_weights(old: Path, out: Path, options: Options, progress: Callable[[str], None]) -> Manifest:
    if not options.model:
        raise UserError(f"{old} is a library already", "pass --model with the file that has its new weights")
    fixed: dict[str, object] = {
        "--target": options.targets,
        "--host": options.host,
        "--accumulate": options.accumulate,
        "--batch": options.batch,
        "--input-shape": options.input_shapes,
    }
    fixed |= {"--inputs or --outputs": options.cut, "--input-format": options.input_formats}
    fixed |= {"--keep-fp32": options.keep_fp32, "--no-dependent-launch": not options.dependent_launch}
    if flag := next(filter(fixed.get, fixed), None):
        raise UserError(f"{flag} would change the kernels of {old}", "drop it, or export the run or the model again")
    _require_writable(out)
    find_linker(manifest.read(old).host)
    progress("packing weights and linking")
    refit(old, options.model, options.calibrate, options.tolerance, options.preprocessing)(out)
    return manifest.read(out)


def _library(
    source: Path | Network, folder: Path | None, gpus: Sequence[Gpu], options: Options, progress: Callable[[str], None]
) -> Callable[[Path], None]:
    prepared, parts = None, list[Part]()
    for gpu in gpus:
        told = progress if len(gpus) == 1 else functools.partial(_naming, progress, gpu)
        with Builders(gpu, options.jobs) as builders:
            builders.warm_up()
            prepared = prepared or _source(source, folder, options)
            parts += _parts(prepared, folder, builders, options, told, marked=bool(parts))
    assert prepared
    progress("packing weights and linking")
    from tvmtc.exporting.building import library

    model = prepared.model
    described = replace(combined(parts, model.origin.span), model_digest=digest_of(model.origin))
    kit = described.model_digest and kit_of(model, parts, prepared.accuracy, prepared.verdicts, prepared.calibrated)
    return library.build(parts, described, kit.encoded() if kit else b"")


def _naming(progress: Callable[[str], None], gpu: Gpu, stage: str) -> None:
    progress(f"{stage} for the {gpu.title}")


def _source(source: Path | Network, folder: Path | None, options: Options) -> Source:
    model = model_of(folder, options.model if folder else source, options.batch, options.input_shapes, options.cut)
    _require_reach(model)
    frames, images = declared(options.input_formats, model, options.preprocessing), options.preprocessing
    images = replace(images, mean=(), std=()) if frames else images  # the library then takes pixels as they are
    accuracy = replace(Accuracy.of(options.calibrate, options.tolerance, images), accumulate=options.accumulate)
    return Source(model, folder, options.keep_fp32, accuracy, frames)


def _parts(
    source: Source, folder: Path | None, builders: Builders, options: Options, told: Callable[[str], None], marked: bool
) -> list[Part]:
    """Of one card, from the largest batch or band down."""
    model, span = source.model, source.model.origin.span
    any_layout = model.module is not None or not model.connected
    chooser_of = functools.cache(lambda run: Chooser(builders, run, any_layout=any_layout, divide=True))

    def started(own: Source, band: Band | None = None, largest: Export | None = None) -> Export:
        if band:
            chooser = Chooser(builders, folder and folder_for(folder, band), probes=[band.typical, *band.others])
        else:
            chooser = chooser_of(folder and folder_at(folder, own.model.graph.copies))
        overlap = options.dependent_launch
        return Export(own, chooser, dependent_launch=overlap, largest=largest, marked=marked, band=band)

    told("choosing kernels")
    bands = bands_of(model.input_shapes)
    largest = started(source, next(iter(bands), None))
    _require_room(largest.plan, builders.gpu)
    told("compiling kernels")
    importlib.import_module("tvmtc.exporting.building.library")  # this loads TVM, while the builders work
    built = {largest: largest.compiled()}
    smaller = [started(source.at(batch), None, largest) for batch in (span.buckets[1:] if span else ())]
    smaller += [started(source, band, largest) for band in bands[1:]]
    built |= {work: work.compiled() for work in smaller}
    return [work.part(kernels) for work, kernels in built.items()]


def _require_reach(model: Model) -> None:
    """At one shape, such a layer runs in parts."""
    for layer in model.layers:
        if (op := layer.workload) and op.symbols and not addressable(op):
            problem = (
                f"a tensor of {layer.name} reaches {op.most_elements:,} elements, which no kernel of a range takes"
            )
            raise UserError(problem, "end the ranges of --input-shape at smaller sizes")


def _require_room(plan: Plan, gpu: Gpu) -> None:
    """For the least that it needs: all weights, and the largest other tensor."""
    weights, others = ([most(x.bytes) for x in plan.buffers if bool(x.read) == constant] for constant in (True, False))
    if (needed := sum(weights) + max(others)) > gpu.memory_bytes:
        sizes = f"{needed / 2**30:.1f} GiB of memory, and the {gpu.title} has {gpu.memory_bytes / 2**30:.0f} GiB"
        raise UserError(f"the model needs over {sizes}", "use smaller shapes, or cut it with --outputs and --inputs")


def target_of(folder: Path | None, name: str | None) -> Gpu:
    if not folder:
        return resolve(name or "auto").gpu
    report = RunFolder(folder).read_report()
    own = as_target(report.target, report.card)
    try:
        return resolve(name or own).gpu
    except UserError:
        if name:
            raise
    fix = f"export on a machine that has one, or pass --target {report.arch}"
    raise UserError(f"the run is for the {report.card}, which tvmtc knows only through its driver", fix)


def _run_folder(source: Path | Network, options: Options) -> Path | None:
    if isinstance(source, Path):
        if os.path.isdir(source):  # noqa: PTH112 (Path.is_dir raises on an overlong name)
            return source
        if not os.path.lexists(os.path.expanduser(source)) and str(source) not in shipped_paths():  # noqa: PTH111
            raise UserError(f"there is no run folder or model called '{source}'", "check the path")
    if options.model:
        raise UserError("--model goes with a run folder or a library, and none was given", "drop --model")
    return None


def _require_writable(out: Path) -> None:
    if out.suffix != ".so" or out.is_dir():
        raise UserError(f"{out} is not a name for a library", "give a file name that ends in .so, which TVM needs")
    if out.exists() and not manifest.is_ours(out):
        raise UserError(f"{out} exists, and is not a library of tvmtc's", "remove it, or give another name")
    out.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(out.parent, os.W_OK):
        raise UserError(f"cannot write to {out.parent}", "give another path")
