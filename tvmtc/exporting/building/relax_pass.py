"""A pass that puts an export's kernels into a TVM user's own Relax module."""

import contextlib
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

from tvmtc.compat import hosting
from tvmtc.compat.core import tvm
from tvmtc.compat.custom import Custom
from tvmtc.compat.relax import relax
from tvmtc.errors import UserError
from tvmtc.exporting.building.accuracy import Accuracy
from tvmtc.exporting.building.calls import Calls
from tvmtc.exporting.building.choose import Chooser
from tvmtc.exporting.building.origin import as_tuned
from tvmtc.exporting.building.source import Source
from tvmtc.exporting.building.work import Export
from tvmtc.graph.model import layer_nodes, name_layers
from tvmtc.graph.plan import Plan
from tvmtc.graph.readers.relax.pieces import Pieces
from tvmtc.graph.steps import Step, needed_for
from tvmtc.kernels import tracing
from tvmtc.tuning.builder.pool import Builders
from tvmtc.tuning.builder.types import Artifact
from tvmtc.workload.dtypes import QUANTIZED
from tvmtc.workload.gpu import Gpu
from tvmtc.workload.layer import Layer, Network


def use_tuned_kernels(gpu: Gpu, folder: Path | None, dtype: str | None) -> Any:
    def transform(module: Any, context: Any) -> Any:
        hosting.prepare(gpu)
        with Builders(gpu) as builders:
            return _Rewrite(Chooser(builders, folder, any_layout=True), folder, dtype).run(module)

    return tvm.transform.module_pass(transform, opt_level=0, name="tvmtc.UseTunedKernels")


class _Rewrite:
    def __init__(self, chooser: Chooser, folder: Path | None, dtype: str | None) -> None:
        self.chooser, self.dtype = chooser, dtype
        self.libraries: dict[str, Any] = {}  # by kernel
        self.own: list[tuple[Any, Custom]] = []  # the run's TIR that is no layer
        if folder and isinstance(network := as_tuned(folder), Network):
            customs = ((node, x.workload) for x in network.layers for node in x.nodes)
            self.own = [(network.functions[node], op) for node, op in customs if isinstance(op, Custom)]

    def run(self, module: Any) -> Any:
        module = relax.transform.Normalize()(module).clone()
        for name, function in list(module.functions_items()):
            if isinstance(function, relax.Function) and "Codegen" not in function.attrs:
                try:
                    module[name] = self._rewritten(module, name.name_hint, function)
                except UserError as error:
                    _warn(f"leaves all of {name.name_hint} to TVM: {error.problem}")
        for reason, kernels in self.chooser.unapplied.items():
            _warn(f"did not apply {', '.join(kernels)}: {reason}")
        earlier = list(module.get_attr("external_mods") or ())
        return relax.transform.Normalize()(module).with_attr("external_mods", [*earlier, *self.libraries.values()])

    def _rewritten(self, module: Any, name: str, function: Any) -> Any:
        pieces, reasons = Pieces(module, function, self._tuned), defaultdict(list)
        for call, problem in pieces.left.items():
            reasons[problem].append(str(call))
        for problem, sources in reasons.items():
            _warn(f"leaves {', '.join(sources)} to TVM: {problem}")
        if not layer_nodes(name_layers(pieces.graph)):
            raise UserError("it has no convolution or matrix product that tvmtc takes", "")
        source = Source.of_code(pieces.graph, name, Accuracy())
        # TVM's own kernels, or a copy, may come just before ours, so none overlaps.
        work = Export(source, self.chooser, self._type, dependent_launch=False, slices=False)
        kernels = work.compiled()
        for note in work.slow:
            _warn(f"has no kernel for a layer: {note}")
        for candidate, kernel in kernels.values():
            if kernel.function not in self.libraries:
                traced, template = tracing.trace(candidate, self.chooser.gpu)
                self.libraries[kernel.function] = hosting.attachable(
                    traced, self.chooser.gpu, not template, kernel.cubin
                )
        return _with_calls(function, pieces, work.plan, {step: kernel for step, (_, kernel) in kernels.items()})

    def _type(self, layer: Layer) -> str:
        dtype = self.chooser.tuned_type(layer) or self.dtype or ""
        return "" if dtype in QUANTIZED and layer.kind != "custom" else dtype  # there are no scales

    def _tuned(self, function: Any) -> Custom | None:
        return next((op for own, op in self.own if hosting.same_function(own, function)), None)


def _with_calls(function: Any, pieces: Pieces, plan: Plan, kernels: dict[Step, Artifact]) -> Any:
    """A variable that TVM needs of ours is computed where it was bound before."""
    builder, outputs = relax.BlockBuilder(), {port.name: port for port in plan.outputs}
    inputs = {port.buffer: pieces.entering[port.name] for port in plan.inputs}
    calls = Calls(kernels, builder.emit, relax.op.memory.view, tensors=inputs)

    def output(name: str) -> Any:
        calls.compute(needed_for([outputs[name].buffer]))
        return calls.shaped(outputs[name].buffer, outputs[name].shape)

    with builder.function("rewritten", list(function.params), pure=function.is_pure):
        for block in function.body.blocks:
            dataflow = isinstance(block, relax.DataflowBlock)
            calls.emit = builder.emit_output if dataflow else builder.emit  # a later block may read it
            with builder.dataflow() if dataflow else contextlib.nullcontext():
                for binding in block.bindings:
                    if (names := pieces.leaving.get(binding.var)) is not None:
                        value = relax.Tuple(list(map(output, names))) if isinstance(names, list) else output(names)
                        builder.emit_normalized(relax.VarBinding(binding.var, builder.normalize(value)))
                    elif binding.var in pieces.kept:
                        builder.emit_normalized(binding)
        builder.emit_func_output(function.body.body)
    return relax.Function(
        function.params, builder.get()["rewritten"].body, function.ret_ty, function.is_pure, function.attrs
    )


def _warn(text: str) -> None:
    warnings.warn(f"tvmtc {text}", stacklevel=1)
