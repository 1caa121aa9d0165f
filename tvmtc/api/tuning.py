"""From an input to a report."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from tvmtc.api.arguments import (
    Code,
    File,
    Selection,
    Tuning,
    as_typed,
    full_dtype,
    knob_values,
    require_numbers,
    texts,
    warn,
)
from tvmtc.api.models import layers_of
from tvmtc.exporting.building.source import obstacle
from tvmtc.kernels.candidate import ANSOR, METASCHEDULE, STRATEGIES, USER
from tvmtc.record.report import Report
from tvmtc.tuning import run
from tvmtc.tuning.checkup import Finding, examine
from tvmtc.tuning.options import Options
from tvmtc.workload.op import Op


def tune(
    source: File | Op | Code = None,
    *,
    strategy: str = "tvmtc",
    baselines: Sequence[str] = (),
    progress: run.Progress | None = None,
    **options: Unpack[Tuning],
) -> Report:
    """Tune on the target card if it is here, and predict otherwise. `progress` is called from any thread."""
    rest: dict[str, Any] = dict(options)
    selection: Any = {name: rest.pop(name) for name in Selection.__annotations__ if name in rest}
    network = layers_of(source, selection)
    require_numbers({**rest, "tolerance": None})  # which may be infinite
    rest |= {name: rest.get(name) and Path(rest[name]) for name in ("out", "calibrate")}
    rest["dtype"] = full_dtype(rest.get("dtype"))
    rest["knobs"], baselines = knob_values(rest.get("knobs")), tuple(texts(baselines))
    space, cost_model = rest.pop("space", None), rest.pop("cost_model", None)
    if space is not None or cost_model is not None:
        from tvmtc.tuning.search.user import UserSearch  # this loads TVM

        rest["user"] = UserSearch(space, cost_model, ANSOR if strategy == ANSOR else METASCHEDULE)
        if USER not in baselines and strategy in STRATEGIES:
            strategy = USER
    settings = Options(strategy=strategy, baselines=baselines, selection=as_typed(selection), **rest)
    warn(filter(None, [obstacle(network)]))
    return run.tune(network, settings, progress or (lambda status: None))


def doctor(*, progress: Callable[[Finding], None] | None = None) -> list[Finding]:
    """Check the installation, by compiling a kernel and, with a GPU, running it. `progress` gets each finding."""
    findings = []
    for finding in examine():
        findings.append(finding)
        if progress:
            progress(finding)
    return findings
