"""Check on the CPU that fp16 keeps a model within its tolerance, and widen the layers that it does not."""

import contextlib
import math
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tvmtc.errors import UserError
from tvmtc.exporting import feeds
from tvmtc.exporting.manifest import TensorSpec
from tvmtc.graph.ir import Graph
from tvmtc.graph.model import Model, layer_nodes
from tvmtc.graph.passes.batch import single_sample
from tvmtc.precision.agreement import FLOAT_TOLERANCE, QUANTIZED_TOLERANCE
from tvmtc.precision.data import Data, open_data, spread
from tvmtc.precision.images import Preprocessing
from tvmtc.precision.model_samples import computing, feeds_of
from tvmtc.precision.widening import HEADROOM, NARROW, Simulation, Types, can_simulate, described, widen
from tvmtc.workload.gpu import Gpu


@dataclass(frozen=True)
class Verdict:
    types: list[str]  # for each of the model's layers in order: the type that it passed in, if it was checked
    note: str
    sums: str = ""  # the note on sums in fp16, if any layer may have them

    def by_node(self, model: Model) -> Types:
        return {node: dtype for node, dtype in zip(model.nodes, self.types, strict=True) if dtype}


@dataclass(frozen=True)
class Accuracy:
    """What the user asks for. Making one reads the data."""

    data: Data | None = None  # inputs, in place of seeded noise
    tolerance: float | None = None
    accumulate: str | None = None  # by default as in the run

    @classmethod
    def of(cls, calibrate: Path | None, tolerance: float | None, images: Preprocessing | None = None) -> "Accuracy":
        if tolerance is not None and not tolerance >= 0:
            raise UserError(f"the tolerance is {tolerance}", "give 0 or more, or inf to skip the check")
        images = images or Preprocessing()
        if not calibrate:
            images.require_unused()
        return cls(open_data(calibrate, images) if calibrate else None, tolerance)

    @property
    def skipped(self) -> bool:
        return self.tolerance == math.inf

    def widened(self, model: Model, narrow: Sequence[str], gpu: Gpu, quantized: bool) -> tuple[Types, str]:
        """The types of those `narrow` layers that leave fp16, and a note for the user."""
        if self.skipped or not narrow:
            return {}, ""
        if obstacle := self._obstacle(graph := single_sample(model.graph)):
            return {}, obstacle
        tolerance = self._tolerance(quantized)
        with self._simulating(model, graph) as simulation:
            found = widen(simulation.error, narrow, gpu, tolerance)
        if not found.types:
            return {}, self._passed(found.after, tolerance)
        moved, before = described(found.types), _error(found.before)
        return (
            found.types,
            f"Widened {moved}. fp16 gave {before} {self._inputs}, and the error is now {found.after:.2g}.",
        )

    def again(self, model: Model, earlier: Verdict, quantized: bool) -> Verdict:
        """For new weights, in types that can no longer change."""
        if not (types := earlier.by_node(model)) or self.skipped:
            return Verdict(earlier.types, "")
        if obstacle := self._obstacle(graph := single_sample(model.graph)):
            return Verdict(earlier.types, obstacle)
        with self._simulating(model, graph) as simulation:
            error, tolerance = simulation.error(types), self._tolerance(quantized)
        if not error <= HEADROOM * tolerance:
            problem = f"in the library's types, {model.name} gives {_error(error)} {self._inputs}"
            fix = "export it from its run or its file, which widens the layers that need it"
            raise UserError(f"{problem}; the limit is {HEADROOM:g} of the tolerance {tolerance:g}", fix)
        wide = {node: dtype for node, dtype in types.items() if dtype != NARROW}
        return Verdict(earlier.types, f"Widened {described(wide)}. " * bool(wide) + self._passed(error, tolerance))

    def bearing(
        self, model: Model, verdict: Verdict, quantized: bool, layers: Sequence[Mapping[str, float]]
    ) -> tuple[Collection[str], str]:
        """A judge of sums in fp16. While the model's error is too large, the worse half of the layers go without."""
        layers = sorted(layers, key=lambda errors: max(errors.values()))
        if self.skipped or self._obstacle(graph := single_sample(model.graph)):
            return ChainMap(*map(dict, layers)), ""
        with self._simulating(model, graph) as simulation:
            types = dict.fromkeys((node for x in layers for node in x), NARROW) | dict(verdict.by_node(model))
            while layers:
                simulation.half_sums = ChainMap(*map(dict, layers))
                if (error := simulation.error(types)) <= HEADROOM * self._tolerance(quantized):
                    return simulation.half_sums, f" The model's error is then an estimated {error:.2g}."
                layers = layers[: len(layers) // 2]
        return (), ""

    def _tolerance(self, quantized: bool) -> float:
        usual = QUANTIZED_TOLERANCE if quantized else FLOAT_TOLERANCE
        return usual if self.tolerance is None else self.tolerance

    @property
    def _inputs(self) -> str:
        return f"on {self.data.name if self.data else 'seeded noise'}, against fp32 on the CPU"

    def _passed(self, error: float, tolerance: float) -> str:
        return f"The error of fp16 is {error:.2g} {self._inputs}; the tolerance is {tolerance:g}."

    def _obstacle(self, graph: Graph) -> str:
        layers = [x for x in layer_nodes(graph).values() if "problem" not in x.attributes]
        if any("workload" in x.attributes or not (self.data or x.inputs[1].constant) for x in layers):
            return "The error of fp16 was not checked, as the model has weights as inputs, or TIR of its own."
        if not can_simulate(graph):
            return "The model is too large to compare with fp32 on the CPU. Check it with `tvmtc run --check`."
        return ""

    @contextlib.contextmanager
    def _simulating(self, model: Model, graph: Graph) -> Iterator[Simulation]:
        specs = [TensorSpec(name=x["name"], shape=list(x.shape), dtype=x.dtype) for x in graph.inputs]
        samples = feeds_of(self.data, model, graph.inputs) if self.data else [feeds.noise(specs)]
        with computing(model.name, "checking", "pass --tolerance inf"):
            yield Simulation(graph, [samples[at] for at in spread(len(samples))])


def _error(error: float) -> str:
    return f"an error of {error:.2g}" if math.isfinite(error) else "NaN or Inf"
