"""The kernels of a model for one card, at one batch or for one band of shapes."""

import functools
import importlib.metadata
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from tvmtc import __version__
from tvmtc.errors import UserError, brief
from tvmtc.exporting import manifest
from tvmtc.exporting.building import locality
from tvmtc.exporting.building.choose import Chooser, Wanted
from tvmtc.exporting.building.parts import Part, ranges_of, spec_of
from tvmtc.exporting.building.source import Source
from tvmtc.exporting.manifest import LOGGED, PREDICTED, TUNED, Launch, Manifest
from tvmtc.exporting.reference import cut_off
from tvmtc.graph.bands import Band
from tvmtc.graph.passes.variances import before_variances
from tvmtc.graph.plan import Plan
from tvmtc.graph.steps import Step
from tvmtc.kernels.candidate import Candidate
from tvmtc.kernels.catalogue import BUILT_IN, TEMPLATES
from tvmtc.kernels.template import BACKWARD, STATISTICS
from tvmtc.paths import anonymous
from tvmtc.precision.data import listed
from tvmtc.record.report import REUSED
from tvmtc.text import counted, printable
from tvmtc.tuning.arrangement import fusions, offers_of, summing
from tvmtc.tuning.builder.types import Artifact
from tvmtc.tuning.choice import Choice
from tvmtc.tuning.sharing import Sharing
from tvmtc.worker import WorkerError
from tvmtc.workload import extent
from tvmtc.workload.dtypes import FP8, QUANTIZED
from tvmtc.workload.extent import Values
from tvmtc.workload.gpu import Gpu
from tvmtc.workload.layer import Layer


@dataclass(frozen=True)
class _Marked(Candidate):
    """Its function has another name than the same kernel's for another card, so that one library can hold both."""

    card: str


class Export:
    """Making one chooses a kernel for each step of the model's plan, and starts building it."""

    def __init__(
        self,
        source: Source,
        chooser: Chooser,
        type_of: Callable[[Layer], str] | None = None,
        *,
        dependent_launch: bool,
        slices: bool = True,
        largest: "Export | None" = None,
        marked: bool = False,
        band: Band | None = None,
    ) -> None:
        """With `slices`, several kernels may fill one buffer, which a pure Relax function cannot say.

        A smaller batch or band has the types and the weights of the `largest`. `marked` kernels name their card.
        """
        self.source, self.builders, self.chooser = source, chooser.picker.builders, chooser
        self._types: dict[Layer, Wanted] = {}
        self._sharing: Sharing | None = None
        self._joined = largest.layers if largest else {}
        if largest:
            alike = {node: layer.workload for layer in source.model.layers for node in layer.nodes}
            self._types = {replace(x, workload=alike[x.name]): wanted for x, wanted in largest._types.items()}
            own = (((node,), choice.candidate) for node, choice in largest.layers.items())
            self._sharing = Sharing(source.model, own, chooser.gpu)
        else:
            self._types = source.types(type_of or chooser.tuned_type, chooser.gpu)
        self._dependent_launch, self._slices, self._marked = dependent_launch, slices, marked
        self._band, self._typical = band, band.typical if band else {}
        self._build: Callable[[Candidate], Future[Artifact]]
        self._build = largest._build if largest else functools.cache(self.builders.build)
        self._choose()

    def _choose(self) -> None:
        source, chooser, layers = self.source, self.chooser, self._types
        self.notes = [*source.notes, *chooser.warnings]
        self.layers: dict[str, Choice] = {}  # by node
        self.slow: list[str] = []  # the layers that no kernel takes
        choices = chooser.choose(layers, source.model.connected, source.half_sums)
        for layer, choice in zip(layers, self._agreeing(choices), strict=True):
            self.layers |= dict.fromkeys(layer.nodes, choice)
            if not choice.candidate and layer.kind == "custom":
                raise UserError(f"{layer.name} has no kernel: {choice.problem}", "leave it out with `tune --layers`")
            if not choice.candidate:
                self.slow.append(f"{layer.name} runs as a plain loop on the CUDA cores: {choice.problem}.")
        self._fuse_neighbours()
        normalized = before_variances(source.model.graph) & self.layers.keys()
        self.layers |= {node: summing(self.layers[node], chooser.gpu, chooser.trusts) for node in normalized}
        self.plan = source.plan(self.layers, chooser.gpu, self._slices)
        ops = {step: step.variant.outer for step in self.plan.steps}
        known = {x: own for x, op in ops.items() if (own := self.layers.get(x.name)) and own.assignment.workload == op}
        between = chooser.between([op for step, op in ops.items() if step not in known])
        self.choices = {step: known.get(step) or between[op] for step, op in ops.items()}
        self._ways = self._start_building()

    def _agreeing(self, choices: list[Choice]) -> list[Choice]:
        return self._sharing.agreeing(choices, self.chooser.picker, self.chooser.trusts) if self._sharing else choices

    def _fuse_neighbours(self) -> None:
        """Where a fusion joins weights, a smaller batch has it exactly if the largest does."""
        offers, sharing = offers_of(self.source.model, self.layers), self._sharing
        bound = {nodes: x for nodes, x in offers.items() if sharing and sharing.binds(nodes, x.wider.workload)}
        forced = {nodes: x for nodes, x in bound.items() if _is_like(self._joined[nodes[0]], x.wider)}
        taken = {node for nodes in forced for node in nodes}
        offers = {nodes: x for nodes, x in offers.items() if nodes not in bound and taken.isdisjoint(nodes)} | forced
        found = self.chooser.fuse(dict.fromkeys(offers.values()), forced.values())
        fused = fusions(offers, dict(zip(found, self._agreeing(list(found.values())), strict=True)), self.chooser.gpu)
        self.layers |= fused
        done = [f"{node} with its {op.neighbour}" for node, x in fused.items() if (op := x.assignment.workload)]
        self.notes += [f"One kernel each replaces the layers' own for {listed(done, 8, 120)}."] * bool(done)

    def compiled(self) -> dict[Step, tuple[Candidate, Artifact]]:
        """Where a kernel fails, or a guess spills registers, the choice is made again with more care.

        A kernel that does not build with dependent launch is built without it.
        """
        while doubts := {x.variant.outer for x in self._ways if self._is_doubtful(x)} - self.chooser.doubted:
            self.chooser.doubted |= doubts
            self._choose()
        kernels = {}
        for step, (candidate, *spare) in self._ways.items():
            if spare and (error := self._build(candidate).exception()):
                self.notes.append(f"{step.name} has no dependent launch: {brief(error)}")
                candidate = spare[0]
            try:
                kernels[step] = candidate, self._build(candidate).result()
            except WorkerError as failure:
                raise _unbuilt(step, failure) from None
        return kernels

    def overwriting(self, kernels: Mapping[Step, tuple[Candidate, Artifact]]) -> set[Step]:
        """The steps that leave their result in their last source."""
        return locality.overwriting(self.plan, [step for step, (x, _) in kernels.items() if x.template in BUILT_IN])

    def _start_building(self) -> dict[Step, list[Candidate]]:
        """Each step's kernel as the library takes it, and then any that could stand in."""
        chosen = {}
        for step, choice in self.choices.items():
            if not choice.candidate:
                raise _unbuilt(step, choice.problem, choice.fix)
            chosen[step] = choice.candidate
        able = [step for step, x in chosen.items() if x.template and TEMPLATES[x.template].reversible]
        backward, ways = locality.running_backward(self.plan.steps, able, self.builders.gpu, self._typical), {}
        switches: dict[str, Container[Step]] = {BACKWARD: backward, STATISTICS: self.plan.statistics}
        early = _packing_steps(self.plan)
        for step, candidate in chosen.items():
            overlaps = self._dependent_launch and not _computes_weights(step) and step not in early
            both = [self.chooser.overlapping(candidate)] * overlaps + [candidate.varied(dependent=False)]
            knobs = {**step.slices, **{name: 1 for name, steps in switches.items() if step in steps}}
            ways[step] = [_with(each, knobs) if knobs else each for each in dict.fromkeys(both)]
            ways[step] = [_Marked(**vars(x), card=self.builders.gpu.name) if self._marked else x for x in ways[step]]
            self._build(ways[step][0])
        return ways

    def _is_doubtful(self, step: Step) -> bool:
        built = self._build(self._ways[step][0])
        return bool(built.exception() or (built.result().spilled_bytes and not self.choices[step].checked))

    def part(self, kernels: Mapping[Step, tuple[Candidate, Artifact]]) -> Part:
        artifacts = {step: _at_most(artifact) for step, (_, artifact) in kernels.items()}
        candidates = {step: candidate for step, (candidate, _) in kernels.items()}
        layers, described = {node: x.candidate for node, x in self.layers.items()}, self._describe(kernels)
        return Part(self.builders.gpu, self.plan, artifacts, self.overwriting(kernels), described, candidates, layers)

    def _describe(self, kernels: Mapping[Step, tuple[Candidate, Artifact]]) -> Manifest:
        gpu, unapplied = self.builders.gpu, self.chooser.unapplied
        return Manifest(
            model=self.source.model.name,
            frames=list(self.source.frames),
            target=gpu.name,
            card=gpu.title,
            arch=gpu.arch,
            inputs=list(map(spec_of, self.plan.inputs)),
            outputs=list(map(spec_of, self.plan.outputs)),
            shapes=self.plan.shapes,
            copies=extent.most(self.source.model.graph.copies),
            ranges=ranges_of(self.plan, self.source.model.graph.copies),
            band=_described(self._band, [x for _, x in kernels.values()]) if self._band else None,
            cut_off=cut_off(self.source.model.graph),
            quantized=self.plan.quantized,
            launches=[_launch(step, self.choices[step], x, gpu, self._typical) for step, (x, _) in kernels.items()],
            unapplied=[f"{kernel}: {why}" for why, each in unapplied.items() for kernel in each],
            unapplied_by_reason=unapplied,
            notes=[anonymous(note) for note in (*self.slow, *self.notes, *self._caveats())],
            versions={"tvmtc": __version__, "tvm": importlib.metadata.version("apache-tvm")},
        )

    def _caveats(self) -> Iterator[str]:
        if floats := [node for node, choice in self.layers.items() if _is_dequantized(choice)]:
            yield (
                f"Floating-point kernels with dequantized weights serve {counted(len(floats), 'quantized layer')}, "
                f"from {floats[0]} on. A kernel after each rounds and clips its result as the file does."
            )
            types = {x.workload.dtype for node in floats if (x := self.layers[node].assignment.layer).workload}
            if FP8 in types and not (gpu := self.builders.gpu).multiplies(FP8):
                yield f"The {gpu.title} has no fp8, so the file's fp8 layers run in fp16."
        unchecked = [
            (step.name, _source(choice))
            for step, choice in self.choices.items()
            if not (choice.checked or choice.typical)
        ]
        if adapted := [name for name, source in unchecked if source in (TUNED, LOGGED)]:
            yield (
                f"The run's schedules serve {counted(len(adapted), 'layer')}, from {adapted[0]} on, whose epilogues "
                "are not those that it checked. Tune again to check them."
            )


def _is_like(choice: Choice, wider: Layer) -> bool:
    """Whether its kernel is for that fusion, at whatever batch."""
    own, other = choice.assignment.layer, wider.workload
    return bool(own.workload and other and own.workload.neighbour == other.neighbour and own.nodes == wider.nodes)


def _unbuilt(step: Step, why: object, fix: str = "") -> UserError:
    problem = f"the kernel of '{printable(step.name, 80)}' does not build: {why}"
    return UserError(problem, fix or "run `tvmtc doctor`, and tune the model again")


def _with(kernel: Candidate, knobs: Mapping[str, int]) -> Candidate:
    return Candidate.of(kernel.variant, kernel.strategy, kernel.template, {**kernel.schedule, **knobs})


def _computes_weights(step: Step) -> bool:
    """A dependent kernel reads its weights and its bias before it waits for the kernel that would write them."""
    sources = zip(step.variant.inner.tensors, step.sources, strict=False)
    return any(name in ("w", "bias") and not source.is_ready for name, source in sources)


def _packing_steps(plan: Plan) -> set[Step]:
    """Those that read only weights run first. Later ones may read their results early, so the next must wait."""
    steps = {x.step for x in plan.buffers if x.step and x.weight}
    return steps.union([x for x in plan.steps if x not in steps][: any(port.buffer.weight for port in plan.inputs)])


def _source(choice: Choice) -> str:
    return PREDICTED if choice.status != REUSED else TUNED if choice.own else LOGGED


def _launch(step: Step, choice: Choice, kernel: Candidate, gpu: Gpu, values: Values) -> Launch:
    return Launch(
        name=step.name[:200],
        function=kernel.function,
        kind=choice.assignment.layer.kind,
        shape=str(kernel.variant.inner),
        dependent=kernel.variant.dependent,
        source=_source(choice),
        floor_us=float(f"{gpu.floor_us(extent.at(kernel.variant.outer, values)):.4g}"),
    )


def _at_most(kernel: Artifact) -> Artifact:
    """Its packing stays as its plan has it, by which new weights find it again."""
    arguments, workspace = extent.mapped((kernel.arguments, kernel.workspace), extent.most)
    return replace(kernel, arguments=arguments, workspace=workspace)


def _described(band: Band, kernels: Sequence[Artifact]) -> manifest.Band:
    written = [extent.encode(math.prod(x.arguments[-1][0])) for x in kernels]
    symbols = [list(x.symbols) for x in kernels]
    return manifest.Band(elements=band.elements, typical=band.typical, symbols=symbols, written=written)


def _is_dequantized(choice: Choice) -> bool:
    source, tuned = choice.assignment.layer.workload, choice.candidate and choice.candidate.variant.outer
    return bool(source and source.dtype in QUANTIZED) and not (tuned and tuned.dtype in QUANTIZED)
