"""Trace, lower and compile one kernel: for a search, a report, an export and PyTorch alike. Workers run these."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tvmtc.compat import linking, lowering
from tvmtc.compat.core import tvm
from tvmtc.kernels import tracing
from tvmtc.kernels.auxiliary import adapters
from tvmtc.kernels.candidate import REPACK, Candidate
from tvmtc.kernels.forms import form_of
from tvmtc.kernels.outside import Parcel
from tvmtc.kernels.template import Knobs
from tvmtc.paths import read_cached, write_cached
from tvmtc.record.folder import Listing
from tvmtc.rewrite.variant import Adapter, Variant
from tvmtc.toolchain import nvrtc
from tvmtc.toolchain.disassembler import disassemble
from tvmtc.toolchain.miscompiles import negates_what_it_shifts
from tvmtc.tuning import probing
from tvmtc.tuning.builder import cache
from tvmtc.tuning.builder.types import Artifact, Program
from tvmtc.tuning.search.prior import Prior
from tvmtc.tuning.search.ranking import Ranking
from tvmtc.workload.conv import Conv
from tvmtc.workload.extent import Values, varies
from tvmtc.workload.gpu import Gpu
from tvmtc.workload.op import Op

Subject = Candidate | Adapter
_ADAPT = "adapt"


def build(subject: Subject, gpu: Gpu, template: Parcel | None = None) -> Artifact:
    if template:
        template.register()
    file = cache.folder_for(repr((subject, gpu, template and template.stamp))) / "kernel"
    return replace(cache.kept(file, lambda: compile_kernel(subject, gpu)[0]), folder=file.parent)


def program(candidate: Candidate, gpu: Gpu, template: Parcel | None = None) -> Program:
    """Linked, so that it can run."""
    linked = {name: _linked(build(adapter, gpu)) for name, adapter in candidate.variant.adapters.items()}
    return Program(candidate.variant, _linked(build(candidate, gpu, template)), linked)


def listing(candidate: Candidate, gpu: Gpu, template: Parcel | None = None) -> Listing:
    built = build(candidate, gpu, template)

    def read() -> Listing:
        tir = str(tracing.trace(candidate, gpu)[0].script())
        with tempfile.NamedTemporaryFile(buffering=0) as cubin:
            cubin.write(built.cubin)
            return Listing(tir=tir, cuda=built.cuda, ptx=built.ptx, sass=disassemble(Path(cubin.name)))

    return cache.kept(built.folder / "listing", read)  # the disassembler takes longer than NVRTC


def predict_traces(variant: Variant, strategy: str, gpu: Gpu) -> list[Any]:
    """A few likely traces of the default rules, best first."""
    from tvmtc.kernels.default_rules.predict import predict

    return predict(variant.inner, strategy, gpu)


def favourites(
    variant: Variant,
    prior: Prior,
    count: int,
    gpu: Gpu,
    asked: Knobs | None,
    form: bytes = b"",
    probes: Sequence[Values] = (),
) -> list[tuple[Candidate, float]]:
    """Listing and ranking a layer's thousands of plans takes as long as compiling one, so workers do that too.

    With a `form`, only those that take their weights in it. Where its sizes vary, it is judged at the `probes`.
    """

    def rank() -> list[tuple[Candidate, float]]:
        if variant.inner.symbols:
            return probing.favourites(variant, prior, count, gpu, probes, form)
        ranking = Ranking(variant, gpu, prior, asked=asked)
        ranking.plans = [plan for plan in ranking.plans if not form or form_of(plan) == form]
        return ranking.favourites(count) if ranking.plans else []

    question = repr((variant, prior, prior.stamp, count, gpu, asked, form, probes))
    return cache.kept(cache.folder_for(question) / "favourites", rank)


def compile_kernel(subject: Subject, gpu: Gpu) -> tuple[Artifact, Any]:
    """Also its runtime module, which holds CUDA source. A kernel that may hang, or is miscompiled, is refused."""
    if isinstance(subject, Adapter):
        name, module, plan = _ADAPT, tvm.IRModule({_ADAPT: adapters.trace(subject, _ADAPT)}), None
    else:
        name, (module, plan) = subject.function, tracing.trace(subject, gpu)
    lowered = lowering.lower(module, gpu, scheduled=isinstance(subject, Candidate) and not plan)
    source = lowering.cuda_source(lowered)
    compiled = nvrtc.compile_cuda(source, gpu.arch)
    if compiled.notices:
        raise ValueError(f"ptxas: {compiled.notices[0]}")
    if negates_what_it_shifts(compiled.cubin):
        raise ValueError("ptxas has folded a negation into a right shift, which gives wrong results")
    if "setmaxnreg" in source and compiled.registers != 168:
        raise ValueError(f"setmaxnreg would wait for ever on a kernel of {compiled.registers} registers, not 168")
    workspace = plan.workspace if plan else 0
    symbols = tuple(x.name for x in subject.variant.inner.symbols) if isinstance(subject, Candidate) else ()
    host = linking.host_code(lowered)
    if symbols and b"TVMBackendAllocWorkspace" in host:
        raise ValueError("its host function would keep its sizes in the GPU's memory")
    buffers = module[name].params[bool(workspace) : -len(symbols) or None]
    shapes = plan.arguments.values() if plan else (tuple(map(int, buffer.shape)) for buffer in buffers)
    flat = ((math.prod(shape),) if varies(*shape) else tuple(map(int, shape)) for shape in shapes)
    artifact = Artifact(
        folder=Path(),  # until `build` caches it
        function=name,
        arguments=tuple(zip(flat, (str(buffer.dtype) for buffer in buffers), strict=True)),
        symbols=symbols,
        registers=compiled.registers,
        spilled_bytes=compiled.spilled_bytes,
        packing=plan.packing() if plan else None,
        repacks=REPACK in module,
        parts=plan.parts if plan else 0,
        workspace=workspace,
        transposer=plan.transposer if plan else None,
        norm=plan.norm if plan else None,
        slack=1.0 if plan or isinstance(subject, Adapter) else _slack(subject.variant.outer),
        cuda=source,
        ptx=compiled.ptx,
        cubin=compiled.cubin,
        host=host,
        device=linking.device_code(lowered, compiled.cubin),
    )
    return artifact, lowered


def _slack(op: Op) -> float:
    """The default rules never move their fp16 sums to fp32, so their error grows with the depth."""
    return max(1.0, op.depth**0.5 / 4) if isinstance(op, Conv) and op.half_sums else 1.0


def _linked(kernel: Artifact) -> Artifact:
    """Without its code, which the library now holds."""
    if not read_cached(kernel.library):
        with tempfile.TemporaryDirectory() as folder:
            linking.write_kernel(kernel.host, kernel.device, library := Path(folder, "kernel.so"))
            write_cached(kernel.library, library.read_bytes())
    return replace(kernel, cuda="", ptx="", cubin=b"", host=b"", device=b"")
