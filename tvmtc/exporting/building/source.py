"""A model, as an export sees it. Nothing else in an export looks inside the graph."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tvmtc.errors import UserError
from tvmtc.exporting.building import calibration, locality
from tvmtc.exporting.building.accuracy import Accuracy, Verdict
from tvmtc.exporting.building.choose import Wanted
from tvmtc.exporting.building.frames import taking
from tvmtc.exporting.manifest import Frame
from tvmtc.graph.advice import plan_or_advise
from tvmtc.graph.ir import Graph
from tvmtc.graph.load import sized
from tvmtc.graph.model import Model, Origin
from tvmtc.graph.plan import Plan
from tvmtc.precision.sizing import example_of
from tvmtc.precision.widening import Types, parted
from tvmtc.record.folder import RunFolder
from tvmtc.rewrite.cast import cast
from tvmtc.tuning.accumulating import FP16, FP32, HalfSums, wants_fp16
from tvmtc.tuning.arrangement import plan_with
from tvmtc.tuning.choice import Choice
from tvmtc.workload import extent
from tvmtc.workload.conv import Conv
from tvmtc.workload.dtypes import QUANTIZED, short
from tvmtc.workload.gpu import Gpu
from tvmtc.workload.layer import Layer, Network
from tvmtc.workload.op import Op


def obstacle(network: Network) -> str:
    """Why the model behind some layers cannot be exported, if it cannot. This reads no large weights."""
    try:
        if isinstance(network, Model):
            plan_or_advise(network)
    except UserError as error:
        return f"{error.problem}. Its convolutions can still be tuned. To export it, {error.fix}."
    return ""


def _prepared(model: Model, folder: Path | None, frames: Sequence[Frame]) -> tuple[Model, Types]:
    model, floats = calibration.as_calibrated(folder, model)
    return replace(model, graph=taking(model.graph, frames)) if frames else model, floats


class Source:
    """Making one refuses a model that cannot be exported, before kernels take any time."""

    def __init__(
        self,
        model: Model,
        folder: Path | None,
        keep_fp32: Sequence[str],
        accuracy: Accuracy,
        frames: Sequence[Frame] = (),
    ) -> None:
        self.model, self._floats = _prepared(model, folder, frames)
        self.frames, self._read, self._values = frames, model, example_of(self.model, accuracy.data)
        self.calibrated = False  # whether any card has layers with the run's 8-bit scales
        self.verdicts: dict[str, Verdict] = {}  # of the check of fp16, for each card whose types were asked
        self._folder, self._kept = folder, self.model.select(keep_fp32, "--keep-fp32") if keep_fp32 else ()
        self.accuracy, self._quantized = accuracy, plan_or_advise(self.model).quantized
        self._calibration, self._verdict = calibration.Calibration(), ""
        self.half_sums = HalfSums()  # once `types` has been asked

    @functools.cached_property
    def example(self) -> Model:
        """At the one shape on which its precision is checked."""
        return _prepared(sized(self._read, self._values), self._folder, self.frames)[0] if self._values else self.model

    @classmethod
    def of_code(cls, graph: Graph, name: str, accuracy: Accuracy) -> "Source":
        """Of a part of another compiler's program."""
        return cls(Model.of_code(graph, Origin(Path(name))), None, (), accuracy)

    def types(self, tuned_type: Callable[[Layer], str], gpu: Gpu) -> dict[Layer, Wanted]:
        """The type of each layer that could be read: the one that it was tuned in, if an export can have that."""
        wanted, rounded = {}, dict[Layer, str]()
        for layer, own in ((layer, layer.workload.dtype) for layer in self.model.layers if layer.workload):
            dtype = "float32" if layer in self._kept else tuned_type(layer) or (own if own in QUANTIZED else "float16")
            why = "--keep-fp32 names it" if layer in self._kept else "it has no scales that integer kernels take"
            if dtype in QUANTIZED and (spared := self._floats.get(layer.name)):
                why = f"{short(dtype)} is not accurate enough for it"
                dtype = spared if gpu.multiplies(spared) else "float32"
            elif dtype in QUANTIZED and own not in QUANTIZED:
                rounded[layer] = dtype
            elif dtype in QUANTIZED and not (dtype == own and gpu.multiplies(own)):
                dtype = "float16"
            wanted[layer] = dtype, why
        narrow = max(rounded.values(), default="")  # a run has one
        scaled = self.example if rounded else self.model
        self._calibration = calibration.recall(self._folder, scaled, list(rounded), narrow)
        self.calibrated |= bool(rounded)
        types = dict(self._widened(wanted, gpu))
        self.half_sums = self._half_sums(types, gpu)
        self.verdicts[gpu.name] = replace(self.verdicts[gpu.name], sums=self.half_sums.verdict)
        return types

    def _half_sums(self, types: Mapping[Layer, Wanted], gpu: Gpu) -> HalfSums:
        """A layer to which the run refused them stays without: the run may have seen data that the export does not."""
        run = self._folder and RunFolder(self._folder)
        tuned_with = FP16 if run and run.finished and run.read_report().options.get("accumulate") == FP16 else FP32
        if not wants_fp16(self.accuracy.accumulate or tuned_with):
            return HalfSums()
        winners = run.read_winners() if run and tuned_with == FP16 else ()
        refused = {node for x in winners if x.listed and not x.candidate.variant.outer.half_sums for node in x.nodes}
        left = ((x, dtype) for x, (dtype, _) in types.items() if refused.isdisjoint(x.nodes))
        ops = {x: cast(x.workload, dtype) for x, dtype in left if isinstance(x.workload, Conv)}
        return self.examined(ops, gpu, self.verdicts[gpu.name])

    def examined(self, ops: Mapping[Layer, Op], gpu: Gpu, verdict: Verdict) -> HalfSums:
        """Which of these may sum in fp16, in a model whose layers have the verdict's types."""
        judge = functools.partial(self.accuracy.bearing, self.example, verdict, self._quantized)
        sized = {layer: extent.at(op, self._values) for layer, op in ops.items()}
        return HalfSums.of(self.example, sized, gpu, self.accuracy.data, judge)

    def _widened(self, wanted: Mapping[Layer, Wanted], gpu: Gpu) -> Iterator[tuple[Layer, Wanted]]:
        """A layer is split where only some of its nodes need more than fp16."""
        floats = (x for x in wanted if x.workload and x.workload.dtype not in QUANTIZED and wanted[x][0] == "float16")
        narrow = sorted((node for x in floats for node in x.nodes), key=list(self.model.nodes).index)
        example = self.model if self.accuracy.skipped else self.example  # which may take a reading
        types, self._verdict = self.accuracy.widened(example, narrow, gpu, self._quantized)
        checked = [types.get(node, "float16" * (node in narrow)) for node in self.model.nodes]
        self.verdicts[gpu.name] = Verdict(checked, self._verdict)
        for layer, usual in wanted.items():
            for part, dtype in parted(layer, types):
                yield part, (dtype, "fp16 is not accurate enough for it") if dtype else usual

    def plan(self, layers: Mapping[str, Choice], gpu: Gpu, slices: bool) -> Plan:
        """In a range, even one sample's outputs have an axis for the batch."""
        plan = locality.with_late_shortcuts(plan_with(self.model, layers, gpu, self._calibration.nodes, slices))
        stacked = [replace(port, shape=port.shape or (1,)) for port in plan.outputs]
        return replace(plan, outputs=stacked) if self.model.origin.span else plan

    def at(self, batch: int) -> "Source":
        """For another batch of its range, once `types` has been asked."""
        other = copy.copy(self)
        other.model = self.model.at(batch)
        return other

    @property
    def notes(self) -> list[str]:
        return [*self.model.notes, *self._calibration.notes, *filter(None, [self._verdict]), *self.half_sums.notes]
