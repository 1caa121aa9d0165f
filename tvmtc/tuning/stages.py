"""The stages of a run at one shape: planning, measuring or predicting, and reporting."""

import hashlib
import importlib.metadata
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from tvmtc import __version__
from tvmtc.errors import UserError
from tvmtc.graph.model import Model, Origin
from tvmtc.kernels.candidate import CUDNN, LABELS, TVMTC, USER
from tvmtc.precision.assess import Assessment, assess
from tvmtc.precision.data import open_data
from tvmtc.precision.widening import parted
from tvmtc.record import log, origin, winners
from tvmtc.record.folder import WINNERS, RunFolder, file_name
from tvmtc.record.log import History, Log
from tvmtc.record.report import Launch, LayerReport, Report
from tvmtc.record.trial import Trial
from tvmtc.toolchain import nvrtc
from tvmtc.toolchain.linker import find_linker
from tvmtc.tuning import extras
from tvmtc.tuning.accumulating import HalfSums, gain_notes, wants_fp16
from tvmtc.tuning.assignment import Assignment, assign
from tvmtc.tuning.builder.pool import Builders
from tvmtc.tuning.choice import Choice
from tvmtc.tuning.confirming import confirm
from tvmtc.tuning.machine import Target
from tvmtc.tuning.narrowing import narrowed
from tvmtc.tuning.options import Options
from tvmtc.tuning.picker import Picker, earlier
from tvmtc.tuning.pipeline import Pipeline, cudnn_takes
from tvmtc.tuning.reporting import Reporter
from tvmtc.tuning.resuming import Resumption
from tvmtc.tuning.search.budget import Status
from tvmtc.tuning.sharing import Sharing
from tvmtc.worker import WorkerError
from tvmtc.workload.dtypes import QUANTIZED
from tvmtc.workload.layer import Layer, Network

Progress = Callable[[Status], None]


class Run:
    """Making one checks the request; nothing is written until `execute`."""

    def __init__(
        self,
        network: Network,
        options: Options,
        progress: Progress,
        target: Target,
        assessed: tuple[Assessment, HalfSums] | None = None,
        sharing: Sharing | None = None,
    ) -> None:
        """In a range, the model is `assessed` once, and all but the largest part have a `sharing`."""
        self.start, self.network, self.options, self.progress = time.monotonic(), network, options, progress
        self.target = target
        self.gpu, self.measuring = self.target.gpu, not self.target.absent
        if self.measuring:
            find_linker(self.gpu.host)
        self.sharing, (self.precision, self.half_sums) = sharing, assessed or (Assessment(), HalfSums())
        self.in_fp16 = wants_fp16(options.accumulate)
        self._plan()
        if not any(assignment.variants for assignment in self.plans[options.strategy]):
            first = self.plans[options.strategy][0]
            problem = f"no layer of {network.name} can be tuned. {first.layer.name}: {first.reason}"
            raise UserError(problem, first.fix or "`tvmtc tasks` lists the layers")
        self.digest = hashlib.sha256(os.fsencode(network.identity)).hexdigest()[:16]
        self.folder = RunFolder(options.out) if options.out else self._default_folder()
        self._keep_floats() if assessed else self._assess()
        self.notes = [*network.notes, *self.precision.notes, *self.half_sums.notes]
        self.request: dict[str, Any] = {}  # for the report, where this run has only a share of it
        self.preview: extras.Preview | None = None
        self.search_seconds: dict[str, float] = {}
        self.versions = {
            "tvmtc": __version__,
            "tvm": importlib.metadata.version("apache-tvm"),
            "nvrtc": nvrtc.version(),
        }

    @property
    def distinct(self) -> int:
        return len({x.workload for x in self.plans[self.options.strategy] if x.workload})

    def _assess(self) -> None:
        network, tuned = self.network, [assignment.workload for assignment in self.plans[self.options.strategy]]
        self.precision = assess(
            *(network, tuned, self.gpu, self.folder.path, self.options.calibrate),
            progress=lambda share: self.progress(Status("calibrating", share)),
            wishes=self.options.wishes,
        )
        self._keep_floats()
        if self.in_fp16:
            file = self.options.calibrate
            data = open_data(file, self.options.wishes.preprocessing) if file else None
            ops = {each.layer: each.workload for each in self.plans[self.options.strategy]}
            self.half_sums = HalfSums.of(self.network, ops, self.gpu, data)
            self._plan()

    def _keep_floats(self) -> None:
        if kept := self.precision.kept:
            layers = tuple(part for x in self.network.layers for part, _ in parted(x, kept))
            self.network = replace(self.network, layers=layers)
            self._plan()

    def _plan(self) -> None:
        main = self.options.strategy
        self.plans = {main: self._assign(self.network.layers, main)}
        self.plans |= {name: self._baseline(name) for name in self.options.baselines if name not in (CUDNN, main)}

    def _default_folder(self) -> RunFolder:
        """One that holds a finished run of another input gets a number."""
        words = [file_name(self.network.name), self.gpu.name, *{self.options.strategy} - {TVMTC}]
        names = ("-".join([*words, *[str(number)] * (number > 1)]) for number in itertools.count(1))
        return next(filter(self._is_free, (RunFolder(Path("tvmtc-runs", name)) for name in names)))

    def _is_free(self, folder: RunFolder) -> bool:
        if not folder.finished or (digest := folder.read_report("choose another --out").input_digest) == self.digest:
            return True
        if digest or not isinstance(model := origin.recall(folder.path), Origin):  # 0.1.0 noted only a model's path
            return not digest
        return os.path.relpath(model.path.resolve()) == self.network.identity

    def _assign(self, layers: Sequence[Layer], strategy: str) -> list[Assignment]:
        options = self.options
        if strategy == USER and options.user:
            base = options.user.base
            return [replace(x, strategy=USER) if x.strategy == base else x for x in self._assign(layers, base)]
        dtype, pad, connected = options.dtype, options.pad_channels, self.network.connected
        kept = self.precision.kept
        plan = [
            assign(x, self.gpu, strategy, dtype=kept.get(x.name, dtype), pad=pad, connected=connected, divide=True)
            for x in layers
        ]
        plan = list(map(self.half_sums.applied, plan))
        if options.dependent_launch:
            plan = [each.with_dependent_launch(self.gpu) for each in plan]
        if options.template and strategy == TVMTC:
            plan = [narrowed(each, self.gpu, options.template, options.knobs) for each in plan]
        return list(map(self.sharing.narrowed, plan)) if self.sharing and self.measuring else plan

    def _baseline(self, strategy: str) -> list[Assignment]:
        """Without the layers that would fall back to another strategy, or that have already fallen back to this one."""
        pairs = zip(self._assign(self.network.layers, strategy), self.plans[self.options.strategy], strict=True)
        return [x if x.strategy == strategy != main.strategy else replace(x, variants=()) for x, main in pairs]

    def execute(self) -> Report:
        options, runner, listed = self.options, self.target.runner, len(self.network.layers)
        with self.folder.claimed(), Builders(self.gpu, options.jobs) as builders:
            builders.warm_up()
            self.progress(Status("reading logs"))
            shipped = History() if options.fresh else log.shipped()
            if runner and isinstance(self.network, Model) and extras.are_wanted(options):
                self._add_extras(self.network, Picker(builders, History(), shipped))
            resumed = runner and Resumption(self.folder, self.gpu.name, self.plans, options, listed)
            own = resumed.history if resumed else earlier([] if options.fresh else [self.folder.logs])
            picker = Picker(builders, own, shipped, options.user)
            self.notes += own.warnings + picker.shipped.warnings
            if runner and resumed:
                pipeline = Pipeline(builders, runner, Log(self.folder.logs), own, options.timeout)
                choices, peers = self._measure(pipeline, picker, resumed)
                self.notes += self.target.notes()
            else:
                self.progress(Status("choosing and compiling kernels"))
                self.notes.append(f"Nothing was run, so no output was checked: {self.target.absent}.")
                choices, peers = {name: picker.pick(plan) for name, plan in self.plans.items()}, []
                if self.sharing:
                    choices = {name: self.sharing.agreeing(x, picker, lambda _: False) for name, x in choices.items()}
            self.progress(Status("reading the kernels' code"))
            tables = {name: each[:listed] for name, each in choices.items()}
            self.notes += () if self.in_fp16 else gain_notes(tables[options.strategy], self.gpu)
            if self.half_sums.allowed and not options.alone:
                self.notes.append("TVM's default rules sum those layers in fp16 throughout, with larger errors.")
            reporter = Reporter(picker, self.folder, self.precision.casts, self.half_sums)
            others, launches, notes = self.preview.others(choices[TVMTC], listed) if self.preview else ([], [], [])
            self.notes += notes
            beside = Reporter(picker, self.folder, {}, HalfSums()).table(others, listed + 1)  # errors are of layers
            report = self._report(reporter.rows(options.strategy, tables, peers), beside, launches)
            if not self.sharing:  # the largest batch's folder has the scales, and names the model
                self.precision.save(self.folder.path)
            chosen = winners.encode(_winners(choices[options.strategy], listed))
            named = {} if self.sharing else origin.files(self.network, self.folder.path)
            self.folder.write_report(report, {WINNERS: chosen, **named})
            if resumed:
                resumed.finish()
        return report

    def _add_extras(self, model: Model, picker: Picker) -> None:
        self.progress(Status("planning the model's kernels"))
        wider = [each for each in self._assign(extras.wider_layers(model), TVMTC) if each.variants]
        calibrated = {node: each.arrays for node, each in self.precision.calibrated.items()}
        self.preview = extras.Preview(model, [*self.plans[TVMTC], *wider], picker, calibrated)
        self.plans[TVMTC] = self.preview.assignments

    def _report(self, rows: list[LayerReport], others: list[LayerReport], launches: list[Launch]) -> Report:
        return Report(
            input=self.network.name,
            input_digest=self.digest,
            target=self.gpu.name,
            card=self.gpu.title,
            arch=self.gpu.arch,
            strategy=self.options.strategy,
            measured=self.measuring,
            folder=str(self.folder.path),
            layers=rows,
            other_kernels=others,
            launches=launches,
            seconds=round(time.monotonic() - self.start, 1),
            search_seconds=self.search_seconds,
            options=self.request or self.options.to_json(self.distinct),
            versions=self.versions,
            notes=self.notes,
        )

    def _measure(
        self, pipeline: Pipeline, picker: Picker, resumed: Resumption
    ) -> tuple[dict[str, list[Choice]], Sequence[Trial]]:
        from tvmtc.tuning.deciding import decide  # these load TVM, which predicting leaves to the builders
        from tvmtc.tuning.searching import search

        self.versions["driver"] = pipeline.runner.driver
        loading = pipeline.runner.load_cudnn() if self._wants_cudnn() else None  # as kernels build
        self.notes += resumed.notes
        searches, first = {}, self.preview.first if self.preview else {}
        for name, plan in self.plans.items():
            stage = f"searching ({LABELS[name]})"
            searches[name] = search(
                plan, pipeline, picker, self.options, stage, self.progress, resumed.done[name], first
            )
            if name == self.options.strategy and (failure := searches[name].failure):
                raise failure
            self.search_seconds[name] = round(searches[name].seconds, 1)
            if searches[name].converged:
                self.notes.append("Every kernel had converged, so the search ended early; --trials makes it go on.")
        cudnn = loading is not None and self._has_cudnn(loading)
        choices, peers = decide(self.plans, searches, pipeline, picker, cudnn, self.progress)
        failures = {str(t.candidate.variant.outer): t.measurement.detail for t in peers if not t.valid}
        self.notes += [f"cuDNN failed on {workload}: {detail}" for workload, detail in failures.items()]
        if isinstance(self.network, Model):
            defaults = self.preview.defaults if self.preview else {}
            choices[self.options.strategy] = confirm(choices[self.options.strategy], defaults, pipeline)
        return choices, peers

    def _wants_cudnn(self) -> bool:
        plan = self.plans[self.options.strategy] if CUDNN in self.options.baselines else []
        ops = [each.workload for each in plan if each.workload]
        if any(op.dtype in QUANTIZED for op in ops):
            self.notes.append("Quantized layers have no cuDNN time: PyTorch has no 8-bit cuDNN convolution.")
        return any(map(cudnn_takes, ops))

    def _has_cudnn(self, loading: Future[str]) -> bool:
        try:
            self.versions["cudnn"] = loading.result()
        except WorkerError as error:
            self.notes.append(f"cuDNN was not timed, as it needs PyTorch with CUDA ({error}).")
        return "cudnn" in self.versions


def _winners(choices: Sequence[Choice], listed: int) -> Iterator[winners.Winner]:
    for position, choice in enumerate(choices):
        if choice.candidate:
            layer = choice.assignment.layer
            yield winners.Winner(
                name=layer.name,
                nodes=layer.node_names,
                candidate=choice.candidate,
                time_us=choice.time_us,
                basis=choice.basis,
                listed=position < listed,
            )
