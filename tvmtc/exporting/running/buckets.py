"""Which of a library's variants serve this GPU, and which of those a call. deploying/c/description.h agrees."""

import importlib.metadata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tvmtc.errors import UserError
from tvmtc.exporting.manifest import Manifest, TensorSpec, Variant
from tvmtc.text import printable
from tvmtc.toolchain import driver
from tvmtc.workload import hosts
from tvmtc.workload.conv import by
from tvmtc.workload.gpu import Gpu

FOR_THIS_CARD = "tune and export it for this card"


def for_this_gpu(described: Manifest, path: Path) -> tuple[Gpu, list[Variant]]:
    """The first visible card, and the variants that suit it best, from the smallest batch up."""
    hosts.require_native(described.host, path, f"run it there, or export it with --host {hosts.NATIVE}")
    cards = dict.fromkeys(f"the {variant.card} ({variant.arch})" for variant in described.variants)
    made_for = f"{path} was exported for {' and '.join(cards)}"
    try:
        gpu = driver.local_gpu()
    except driver.OldDriverError as error:
        raise UserError(error.problem, error.fix) from None
    except driver.DriverError as error:
        raise UserError(f"{made_for}, and there is no usable GPU here: {error}", "run it on that card") from None
    if not (variants := variants_for(described, gpu)):
        raise UserError(f"{made_for}, and this GPU is the {gpu.title} ({gpu.arch})", FOR_THIS_CARD)
    theirs, ours = described.versions.get("tvm", ""), importlib.metadata.version("apache-tvm")
    if theirs.split(".")[:2] != ours.split(".")[:2]:
        raise UserError(f"{path} was built by TVM {theirs}, and this is TVM {ours}", "export it again")
    return gpu, variants


def variants_for(described: Manifest, gpu: Gpu) -> list[Variant]:
    """Those of this very card, or else of the first card with the newest architecture that it can run."""
    able = [
        x for x in described.variants if _capability(x)[0] == gpu.capability[0] and _capability(x) <= gpu.capability
    ]
    best = max(able, key=lambda x: (_capability(x), x.card == gpu.title), default=None)
    return [x for x in reversed(able) if best and (x.target, x.arch) == (best.target, best.arch)]


def _capability(variant: Variant) -> tuple[int, int]:
    return divmod(int("".join(filter(str.isdigit, variant.arch))), 10)


def samples_in(described: Manifest, shapes: Sequence[Sequence[int]]) -> int:
    """Of inputs with these shapes, which must be within the library's range."""
    batches, samples = described.batches, described.copies
    if batches:
        rows, shape = next(pair for pair in zip(batches.input_rows, shapes, strict=True) if pair[0])
        samples = min(max(batches.least, shape[0] // rows if shape else 0), batches.most)
    for at, (spec, shape) in enumerate(zip(inputs_of(described, samples), shapes, strict=True)):
        if list(shape) != spec.shape:
            same = ", with as many samples in each input" * bool(batches and sum(map(bool, batches.input_rows)) > 1)
            fix = f"give {accepted(described)[at]} {spec.dtype}, as it was exported{same}"
            raise UserError(f"the input '{printable(spec.name)}' is {by(shape) or 'a scalar'}", fix)
    return samples


def inputs_of(described: Manifest, samples: int) -> list[TensorSpec]:
    return _scaled(described.inputs, described.batches.input_rows, samples) if described.batches else described.inputs


def outputs_of(described: Manifest, samples: int) -> list[TensorSpec]:
    return (
        _scaled(described.outputs, described.batches.output_rows, samples) if described.batches else described.outputs
    )


def _scaled(specs: list[TensorSpec], rows: list[int], samples: int) -> list[TensorSpec]:
    return [replace(x, shape=[n * samples, *x.shape[1:]]) if n else x for x, n in zip(specs, rows, strict=True)]


def accepted(described: Manifest) -> list[str]:
    """The shapes that each input takes, as in (1..32)x3x224x224."""
    ends = (described.batches.least, described.batches.most) if described.batches else (0, 0)
    pairs = zip(*(inputs_of(described, samples) for samples in ends), strict=True)
    return [
        "x".join(str(a) if a == b else f"({a}..{b})" for a, b in zip(least.shape, most.shape, strict=True))
        for least, most in pairs
    ]
