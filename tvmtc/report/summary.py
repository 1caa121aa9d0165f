"""What `tvmtc tune` prints: a row for each layer, then the answer and its footnotes."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from tvmtc.kernels.candidate import ANSOR, CUDNN, METASCHEDULE
from tvmtc.record.measurement import VALID, failures
from tvmtc.record.report import CUDNN_BARE, LOG, MODEL, SIMILAR, TITLES, TUNED, LayerReport, Report
from tvmtc.report.table import Column
from tvmtc.report.terminal import Terminal
from tvmtc.text import counted, micros
from tvmtc.workload.dtypes import QUANTIZED

_COLUMNS = (
    Column("#"),
    Column("layer"),
    Column("count", number=True, rank=2),
    Column("shape", rank=9, label=""),
    Column("kernel", rank=8, label=""),
    Column("time us", number=True),
    Column("TFLOP/s", number=True, rank=4),
    Column("roofline", number=True, rank=5),
    Column("error", number=True, rank=7),
    Column("cast error", number=True, rank=7),
    Column("tensor cores", rank=1),
)
_NAMED = 3  # layers in one footnote


def show(report: Report, command: str) -> None:
    """`command` is the one that made the run, for hints."""
    baselines = report.baseline_names
    columns = [
        *_COLUMNS,
        *(Column(f"{TITLES[n]} us", number=True, rank=3 if n == baselines[-1] else 6) for n in baselines),
    ]
    rows = [
        [str(position), *_cells(layer), *(_baseline_cell(layer, name) for name in baselines)]
        for position, layer in enumerate(report.layers, 1)
    ]
    out = Terminal()
    out.table(columns, rows)
    out.say()
    if others := list(enumerate(report.other_kernels, len(rows) + 1)):
        out.say("An export also launches these: layers with their neighbours, and what lies between layers.")
        out.table((_COLUMNS[0], Column("nodes"), *_COLUMNS[2:]), [[str(at), *_cells(x)] for at, x in others])
        out.say()
    for line in (*_answer(report), *_baselines(report)):
        out.say(line)
    for line in _how_to_measure(report, command):
        out.verbatim(line)
    for line in footnotes(report):
        out.say(line)


def _cells(layer: LayerReport) -> list[str]:
    about = "~" * (not layer.measured)
    kernel = f"{TITLES[layer.strategy]} {layer.template}".strip() if layer.kernel else ""
    return [
        layer.name,
        str(layer.count),
        layer.shape,
        ", ".join(filter(None, [kernel, layer.status * (layer.status != TUNED)])),
        micros(layer.time_us, layer.measured),
        f"{about}{layer.tflops:.1f}" if layer.tflops else "",
        f"{about}{layer.roofline:.0%}" if layer.roofline else "",
        f"{layer.error:.0e}" if layer.error is not None else "",
        f"{layer.cast_error:.0e}" if layer.cast_error is not None else "overflow" * bool(layer.cast_basis),
        f"{layer.tensor_cores}: {layer.evidence.summary}" if layer.evidence else "",
    ]


def _baseline_cell(layer: LayerReport, name: str) -> str:
    if name not in layer.baselines:
        return ""
    baseline, speedup = layer.baselines[name], layer.speedup(name)
    return micros(baseline.time_us) + "*" * baseline.logged + (f" ({speedup:.2f}x)" if speedup else "")


def _answer(report: Report) -> Iterator[str]:
    nodes = sum(layer.count for layer in report.layers)
    on = sum(layer.count for layer in report.layers if layer.tensor_cores == "yes")
    yield f"{report.input} on the {report.card} ({report.arch}): {on} of {counted(nodes, 'layer')} on tensor cores."
    for name in dict.fromkeys(name for layer in report.layers for name in layer.others):
        theirs = [(layer.count, layer.others[name].tensor_cores) for layer in report.layers if name in layer.others]
        on, of = sum(count for count, verdict in theirs if verdict == "yes"), sum(count for count, _ in theirs)
        yield f"{TITLES[name]}: {on} of {counted(of, 'layer')} on tensor cores."
    if report.time_us:
        timed = sum(layer.count for layer in report.timed)
        which = "In all" if timed == nodes else f"The {counted(timed, 'layer')} with a time"
        sources = {LOG: "this card's logs", SIMILAR: "logs of similar layers or cards", MODEL: "the performance model"}
        used = " and ".join(text for basis, text in sources.items() if any(x.basis == basis for x in report.layers))
        how = "measured" if report.measured else f"an estimate. Every time marked ~ comes from {used}"
        yield f"{which}: {micros(report.time_us, report.measured)} us, {how}."


def _baselines(report: Report) -> Iterator[str]:
    if any(baseline.logged for layer in report.layers for baseline in layer.baselines.values()):
        yield "* marks a time from an earlier run's log."
    for name in report.baseline_names:
        if (total := report.baseline_us(name)) is None:
            continue
        logged = any(layer.baselines[name].logged for layer in report.timed)
        line = f"{TITLES[name]}{' (no bias, residual or activation)' * (name == CUDNN_BARE)}: {micros(total)} us, "
        line += f"logged earlier on the {report.card}" if logged else "measured in this run"
        yield line + (f"; speed-up {total / report.time_us:.2f}x." if report.measured and report.time_us else ".")


def _how_to_measure(report: Report, command: str) -> Iterator[str]:
    def lacks(layer: LayerReport, name: str) -> bool:
        beyond_cudnn = layer.kind not in ("conv", "dense") or (layer.workload or {}).get("dtype") in QUANTIZED
        return name not in (*layer.baselines, layer.strategy) and not (name == CUDNN and beyond_cudnn)

    names = [name for name in (ANSOR, METASCHEDULE, CUDNN) if name != report.strategy]
    missing = [name for name in names if any(lacks(layer, name) for layer in report.timed)]
    if missing:
        flags = "".join(f" --baseline {name}" for name in missing if f"--baseline {name}" not in command)
        where = "" if report.measured else f", run on the {report.card}"
        if flags or where:
            yield f"To measure {', '.join(TITLES[name] for name in missing)}{where}: {command}{flags}"


def footnotes(report: Report) -> Iterator[str]:
    remarks: dict[str, list[str]] = defaultdict(list)
    alike = Counter(layer.gist for layer in report.layers)
    for layer in report.layers:
        reason = "; ".join(filter(None, [layer.reason, layer.fix]))
        if layer.gist and alike[layer.gist] > _NAMED:
            reason = f"{layer.gist} (report.csv has the times and the reasons)"
        others = (f"under {TITLES[name]}, {other.reason}" for name, other in layer.others.items() if other.reason)
        for remark in filter(None, (*layer.rewrites, reason, *others)):
            remarks[remark].append(layer.name)
    for remark, names in remarks.items():
        yield f"{_who(report, names)}: {remark}."
    yield from (f"{x.name}: {x.reason}." for x in report.other_kernels if not x.kernel)
    yield from _padding(report)
    outcomes = sum((Counter(layer.trials) for layer in report.kernels), Counter[str]())
    if outcomes:
        counts = ", ".join(filter(None, [f"{outcomes[VALID]} valid", failures(outcomes)]))
        yield f"Trials: {counts}, in {report.search_seconds[report.strategy]:.0f} s."
    yield from report.notes
    yield f"Kernels, logs and reports are in {report.folder} ({report.seconds:.0f} s in all)."


def _padding(report: Report) -> Iterator[str]:
    verbs = ("did not pay", "paid") if report.measured else ("should not pay", "should pay")
    for paid in (True, False):
        layers = [layer for layer in report.layers if layer.padding_paid is paid]
        if len(layers) > _NAMED:
            who = _who(report, [layer.name for layer in layers])
            yield f"{who}: channel padding {verbs[paid]} (report.csv has the times, its cost included)."
            continue
        for layer in layers:
            times = ", ".join(f"{pad}: {micros(time, layer.measured)}" for pad, time in layer.padding.items())
            yield f"{layer.name}: channel padding {verbs[paid]} ({times} us, its cost included)."


def _who(report: Report, names: list[str]) -> str:
    if len(names) == len(report.layers) > 1:
        return "All layers"
    return ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)
