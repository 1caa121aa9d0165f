"""A whole run, from layers to a report on disk."""

from tvmtc.graph.model import Model
from tvmtc.record.report import Report
from tvmtc.tuning.machine import claim
from tvmtc.tuning.options import Options
from tvmtc.tuning.passes import with_passes
from tvmtc.tuning.ranges import tune_batches, tune_shapes
from tvmtc.tuning.search.budget import Status
from tvmtc.tuning.stages import Progress, Run
from tvmtc.workload.dtypes import QUANTIZED
from tvmtc.workload.layer import Network


def tune(network: Network, options: Options, progress: Progress = lambda status: None) -> Report:
    """Tune where the target card is within reach, and predict otherwise. `progress` is called from any thread."""
    if isinstance(network, Model) and (options.dtype in QUANTIZED or options.passes not in (None, "fwd")):
        network = network.plainly()
    with claim(options, lambda stage: progress(Status(stage))) as target:
        if isinstance(network, Model) and (span := network.origin.span):
            return tune_batches(network, span, options, progress, target)
        if isinstance(network, Model) and network.symbols:
            return tune_shapes(network, options, progress, target)
        return Run(with_passes(network, options.passes), options, progress, target).execute()
