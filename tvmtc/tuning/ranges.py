"""Tune a range of batches: one run for each that an export compiles."""

import time
from dataclasses import replace

from tvmtc.errors import UserError
from tvmtc.graph.batches import Span, of_one_sample
from tvmtc.graph.model import Model
from tvmtc.record.report import Report
from tvmtc.tuning.machine import Target
from tvmtc.tuning.options import Options
from tvmtc.tuning.sharing import Sharing
from tvmtc.tuning.stages import Progress, Run


def tune_range(model: Model, span: Span, options: Options, progress: Progress, target: Target) -> Report:
    """The largest batch comes first, and gives the others their types, their scales and the form of their weights."""
    if options.passes not in (None, "fwd"):
        raise UserError("a range of batches is for inference", "drop --pass, or give --batch one number")
    largest, *smaller = buckets = span.buckets
    trials, seconds = (
        options.trials and -(-options.trials // len(buckets)),
        options.seconds and options.seconds / len(buckets),
    )
    share = replace(options, trials=trials, seconds=seconds)

    def told(batch: int) -> Progress:
        return lambda status: progress(replace(status, stage=f"batch {batch}: {status.stage}"))

    first = Run(model, share, told(largest), target)
    first.request = options.to_json(len(buckets) * first.distinct)
    others = f" The folder batches/ has a run for each of {', '.join(map(str, reversed(smaller)))}." * bool(smaller)
    first.notes.append(f"This is batch {largest} of the range {span}.{others}")
    report = first.execute()
    assert isinstance(first.network, Model)
    sharing = Sharing(model, ((x.nodes, x.candidate) for x in first.folder.read_winners()), target.gpu)
    for batch in smaller:
        selection = {**options.selection, "batch": batch, "input_shapes": of_one_sample(model.origin.input_shapes)}
        own = replace(share, out=first.folder.of_batch(batch).path, baselines=(), selection=selection)
        Run(first.network.at(batch), own, told(batch), target, (first.precision, first.half_sums, sharing)).execute()
    return replace(report, seconds=round(time.monotonic() - first.start, 1))
