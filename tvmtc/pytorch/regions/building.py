"""A region's library: built as an export is, and kept in the cache."""

import contextlib
import math
from dataclasses import replace
from pathlib import Path

import msgspec

from tvmtc import paths
from tvmtc.errors import UserError
from tvmtc.exporting.building.accuracy import Accuracy
from tvmtc.exporting.building.choose import Chooser
from tvmtc.exporting.building.flat import Flat, flatten
from tvmtc.exporting.building.source import Source
from tvmtc.exporting.building.work import Export
from tvmtc.graph.ir import Graph
from tvmtc.pytorch.journal import Decision
from tvmtc.pytorch.settings import Settings
from tvmtc.pytorch.supplier import PREDICTED, RUN, SHIPPED, TUNED, Supplier
from tvmtc.toolchain import driver
from tvmtc.toolchain.linker import find_linker
from tvmtc.tuning.builder.pool import Builders
from tvmtc.workload.conv import Conv
from tvmtc.workload.layer import Layer

FORMAT = 1
_MOST_KEPT = 200  # of a few megabytes each


class Built(msgspec.Struct):
    format: int
    flat: Flat
    layers: list[dict[str, object]]  # a Decision for each that has a kernel of its own, as far as building settles it


def library_for(graph: Graph, settings: Settings, ordinal: int, key: str) -> Built:
    """It holds no weights, so it serves every model of the same shape."""
    file = paths.cache("regions") / key
    with contextlib.suppress(msgspec.DecodeError):
        if (built := msgspec.msgpack.decode(paths.read_cached(file) or b"", type=Built)).format == FORMAT:
            return built
    built = _build(graph, settings, ordinal)
    with contextlib.suppress(OSError):  # the next process builds it again
        paths.write_cached(file, msgspec.msgpack.encode(built))
        for old in sorted(file.parent.iterdir(), key=lambda each: each.stat().st_mtime)[:-_MOST_KEPT]:
            Path(old).unlink()
    return built


def _build(graph: Graph, settings: Settings, ordinal: int) -> Built:
    find_linker()
    with Builders(driver.local_gpu(ordinal)) as builders:
        builders.warm_up()
        source, supplier = Source.of_code(graph, "the region", Accuracy(tolerance=math.inf)), Supplier(settings)
        chooser = Chooser(builders, None, logs=supplier.logs)
        work = Export(source, chooser, _type_of, dependent_launch=True)
        tasks = {node: x.assignment for node, x in work.layers.items() if isinstance(x.assignment.workload, Conv)}
        as_run = {node: replace(x, layer=replace(x.layer, workload=x.workload)) for node, x in tasks.items()}
        if tuned := {node for node, task in as_run.items() if supplier.tune(chooser.picker, task, ordinal)}:
            work = Export(source, chooser, _type_of, dependent_launch=True)
        if work.slow:
            raise UserError(work.slow[0], "")
        flat = flatten(work)
    launched = dict.fromkeys(step.name for step in work.plan.steps if step.name in work.layers)
    return Built(FORMAT, flat, [_described(work, node, node in tuned).to_json() for node in launched])


def _type_of(layer: Layer) -> str:
    """The model's own. A region has an fp32 layer only where PyTorch would use TF32."""
    assert layer.workload
    return layer.workload.dtype.replace("float32", "tf32")


def _described(work: Export, node: str, tuned: bool) -> Decision:
    choice = work.layers[node]
    op, template = choice.assignment.workload, choice.candidate.template if choice.candidate else ""
    source = PREDICTED if not choice.checked else TUNED if tuned else RUN if choice.own else SHIPPED
    workload = op if isinstance(op, Conv) else None
    return Decision(layer=node, shape=str(op), workload=workload, reason="", source=source, template=template)
