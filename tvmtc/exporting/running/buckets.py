"""Which of a library's variants serve this GPU. deploying/c/description.h agrees."""

import importlib.metadata
from pathlib import Path

from tvmtc.errors import UserError
from tvmtc.exporting.manifest import Manifest, Variant
from tvmtc.toolchain import driver
from tvmtc.workload import hosts
from tvmtc.workload.gpu import Gpu

FOR_THIS_CARD = "tune and export it for this card"


def for_this_gpu(described: Manifest, path: Path) -> tuple[Gpu, list[Variant]]:
    """The first visible card, and the variants that suit it best, from the smallest batch or band up."""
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
