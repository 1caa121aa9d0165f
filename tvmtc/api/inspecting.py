"""The code of a run's kernels, or of a library's."""

import functools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from tvmtc.api.arguments import File
from tvmtc.api.runs import folder_of
from tvmtc.errors import UserError
from tvmtc.explain.code import embedded
from tvmtc.exporting import manifest
from tvmtc.record.folder import SUFFIXES, RunFolder
from tvmtc.record.report import LayerReport, Other, Report, find
from tvmtc.toolchain.disassembler import disassemble
from tvmtc.verify.evidence import Verdict, judge


def inspect(
    folder: File | Report,
    layer: str | int | None = None,
    level: Literal["tir", "cuda", "ptx", "sass"] | None = None,
    *,
    strategy: str | None = None,
) -> str:
    """The code of one kernel: by default a run's CUDA, or a library's SASS.

    `layer` is a name, part of one or a position; by default the slowest layer, or a library's first.
    """
    kernels = kernels_of(folder_of(folder), strategy)
    return kernels.code(find(kernels.layers, layer), level or kernels.levels[0])


@dataclass(frozen=True)
class Kernels:
    cards: Mapping[str, str]  # by a layer's `kernel`
    layers: list[LayerReport]
    levels: Sequence[str]  # the default first
    read: Callable[[str, str], str]  # a layer's `kernel` at a level

    def code(self, layer: LayerReport, level: str) -> str:
        if not layer.kernel:
            raise UserError(f"{layer.name} has no kernel: {layer.reason}", "choose another layer")
        if level not in SUFFIXES:
            raise UserError(f"unknown level {level!r}", f"use one of {', '.join(SUFFIXES)}")
        if level not in self.levels:
            raise UserError("a library holds only machine code", "ask for its SASS, or inspect the run folder")
        return self.read(layer.kernel, level)

    def evidence(self, layer: LayerReport) -> Verdict | None:
        """A report holds only that of its own strategy."""
        if layer.evidence or not layer.kernel:
            return layer.evidence
        return judge(*(self.code(layer, level) if level in self.levels else None for level in ("cuda", "ptx", "sass")))


def kernels_of(path: Path, strategy: str | None) -> Kernels:
    if path.is_file():
        if strategy:
            raise UserError("--strategy has no effect on a library", "drop it, or inspect the run folder")
        return _of_library(path)
    report = (run := RunFolder(path)).read_report()
    layers = [_under(strategy, layer) for layer in report.layers] if strategy else report.kernels
    if strategy and not any(layer.kernel or strategy in layer.others for layer in layers):
        raise UserError(f"{path} has no kernel of {strategy}", "`tvmtc compare INPUT` compiles one of each strategy")
    return Kernels({x.kernel: report.card for x in layers}, layers, tuple(SUFFIXES), run.read_kernel)


def _under(strategy: str, layer: LayerReport) -> LayerReport:
    if layer.strategy == strategy:
        return layer
    other = layer.others.get(strategy, Other(kernel="", tensor_cores="unknown", reason=f"{strategy} did not take it"))
    return replace(layer, kernel=other.kernel, reason=other.reason, evidence=None)


def _serves(variant: manifest.Variant) -> str:
    return f"up to {variant.band.elements} elements" if variant.band else f"batch {variant.copies}"


def _of_library(path: Path) -> Kernels:
    """A row for each launch, at each batch and on each card. Each kernel has a cubin of its own."""
    described, data = manifest.read(path), path.read_bytes()
    cubins = [image.unpack(data) for image in embedded.images(data) if image.kind == "cubin"]

    @functools.cache
    def read(function: str, level: str) -> str:
        if not (cubin := next((each for each in cubins if f".text.{function}".encode() in each), None)):
            raise UserError(f"{path} lacks the code of {function}", "copy or export it again")
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(cubin)
            return disassemble(Path(file.name))

    blank = functools.partial(LayerReport, count=1, workload=None, status="", strategy="")
    layers = [
        blank(name=x.name + label, kind=x.kind, shape=x.shape, kernel=x.function)
        for at, of in enumerate(described.variants)
        for label in [f" ({_serves(of)}, {of.card})" if at else ""]
        for x in of.launches
    ]
    cards = {x.function: of.card for of in described.variants for x in of.launches}
    return Kernels(cards, layers, ("sass",), read)
