"""Any input to its layers: a model file, a recipe, a PyTorch trace, or the text of --conv."""

import functools
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tvmtc.errors import UserError
from tvmtc.graph.bands import bands_of
from tvmtc.graph.batches import Batch, has_other_ranges, of_one_sample, settle
from tvmtc.graph.cut import Cut
from tvmtc.graph.digest import digest_of
from tvmtc.graph.ir import Graph, explain
from tvmtc.graph.merge import merge
from tvmtc.graph.model import Model, Origin, prepare
from tvmtc.graph.narrowing import read_ranged
from tvmtc.graph.readers.input_shapes import beside
from tvmtc.graph.readers.layer_list import as_model
from tvmtc.graph.readers.recipe import run_recipe
from tvmtc.graph.readers.source import locate, read, require_pytorch
from tvmtc.graph.readers.spec import EXAMPLE, parse_conv
from tvmtc.graph.readers.trace.reader import read as read_trace
from tvmtc.graph.refusal import ONE_SIZE
from tvmtc.graph.selection import select
from tvmtc.graph.separation import require_apart
from tvmtc.workload import extent
from tvmtc.workload.conv import by
from tvmtc.workload.layer import Layer, Network


def load(
    source: str | os.PathLike[str] | None = None,
    *,
    conv: str | None = None,
    batch: Batch = None,
    input_shapes: Sequence[str] = (),
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    layers: Sequence[str] = (),
) -> Network:
    """The distinct layers of `source` or of `conv`. The other arguments are the command line's, as typed."""
    settle(batch, input_shapes)  # a mistake in these comes before any in the file
    cut = Cut(tuple(inputs), tuple(outputs))
    if source is not None and conv is not None:
        raise UserError("both an input and --conv were given", "give one of them")
    if conv is not None:
        _refuse_model_options(input_shapes, cut, "--conv")
        network = Network(
            name="conv", layers=merge([Layer(name="conv", workload=parse_conv(conv, _one(batch, "--conv")))])
        )
    elif source is None or not os.fspath(source):
        raise UserError("no input was given", f'give a model file, a recipe, or --conv "{EXAMPLE}"')
    else:
        path = locate(source)
        kind, data = read(path)
        if kind == "trace":
            _refuse_model_options(input_shapes, cut, "a trace")
            if batch is not None:
                raise UserError("a trace states its own batch", "drop --batch")
            return selected(read_trace(path), layers)
        if kind != "recipe":
            return selected(_model(Origin(path, batch, tuple(input_shapes), cut), kind, data), layers)
        _refuse_model_options(input_shapes, cut, "a recipe")
        network = run_recipe(path, data, _one(batch, "a recipe"))
    return selected(network, layers)


def selected(network: Network, layers: Sequence[str]) -> Network:
    chosen = network.select(layers) if isinstance(network, Model) else select(network.layers, layers, {})
    return replace(network, layers=chosen)


def load_model(origin: Origin, digested: bool = False) -> Model:
    settle(origin.batch, origin.input_shapes)
    if origin.content:
        return _model(origin, "pt2", origin.content)
    kind, data = read(path := locate(origin.path))
    if kind == "recipe":
        _refuse_model_options(origin.input_shapes, origin.cut, "a recipe")
        return as_model(run_recipe(path, data, _one(origin.batch, "a recipe")))
    model = _model(replace(origin, path=path), kind, data)
    return replace(model, origin=replace(model.origin, digest=digest_of(model.origin, data))) if digested else model


def sized(model: Model, values: extent.Values) -> Model:
    """The same selection of layers at one shape of its range, for which the file is read again."""
    graph, nodes = model.graph, {node for layer in model.layers for node in layer.nodes}
    shapes = {x["name"]: extent.at(x.shape, values) for x in (*graph.inputs, *(graph.cut_off or ())) if x.shape}
    texts = (*beside(model.origin.input_shapes, shapes), *(f"{name}={by(x)}" for name, x in shapes.items()))
    batch = extent.at(graph.copies, values) if graph.copies != 1 else None
    whole = load_model(replace(model.origin, batch=batch, input_shapes=texts)).named_as(model.nodes)
    whole = whole if graph.plain else whole.plainly()
    layers = tuple(x for x in whole.layers if nodes.intersection(x.nodes))
    return replace(whole, layers=layers, notes=model.notes, identity=model.identity)


def at_one_shape(network: Network) -> Network:
    """To show its layers. For a range of shapes, it is the one at which a run reports them."""
    if not (isinstance(network, Model) and network.symbols):
        return network
    values = bands_of(network.input_shapes)[0].typical
    note = f"These are the layers at {' and '.join(map(by, extent.at(network.input_shapes, values)))}."
    return replace(sized(network, values), notes=(*network.notes, note))


def read_graph(origin: Origin) -> Graph:
    """Before any pass, so that it has all of the file's tensors."""
    return _graph(origin, *(("pt2", origin.content) if origin.content else read(origin.path)))


def traced(model: object, example_inputs: object, batch: Batch = None, input_shapes: Sequence[str] = ()) -> Origin:
    """Of an nn.Module or an ExportedProgram."""
    from tvmtc.graph.readers.fx.modules import saved

    name, content = saved(model, example_inputs, of_one_sample(input_shapes) if has_other_ranges(input_shapes) else ())
    return Origin(Path(f"{name}.pt2"), batch, tuple(input_shapes), content=content)


def _model(origin: Origin, kind: str, data: bytes) -> Model:
    span = settle(origin.batch, origin.input_shapes).span
    try:
        graph = _graph(origin, kind, data)
        if span:
            _require_any_batch(graph, span.most, origin, kind, data)
        return Model.of(prepare(graph), replace(origin, format=kind))
    except extent.Varies as error:
        raise UserError(f"{origin.path}: {explain(error)}", ONE_SIZE) from None
    except UserError as error:
        fix = error.fix.replace(f"={span.most}x", f"={span}x") if span else error.fix  # a reader sees only the largest
        raise UserError(f"{origin.path}: {error.problem}", fix) from None


def _require_any_batch(single: Graph, most: int, origin: Origin, kind: str, data: bytes) -> None:
    """The file is read once more, with the whole batch in its inputs. Any other size is then its typical one."""
    if extent.most(single.copies) != most:
        raise UserError("none of its inputs has a batch axis", "drop the range")
    inputs = {x["name"]: extent.typical(x.shape) for x in (*single.inputs, *(single.cut_off or ())) if x.shape}
    if origin.ranged:
        fixed = replace(origin, batch=most, input_shapes=tuple(f"{name}={by(x)}" for name, x in inputs.items()))
        single = _graph(fixed, kind, data)
    shapes = tuple(f"{name}={by((x[0] * (most if x[1:] else 1), *x[1:]))}" for name, x in inputs.items())
    require_apart(single, _graph(replace(origin, batch=None, input_shapes=shapes), kind, data), most)


def _one(batch: Batch, what: str) -> int | None:
    if (settled := settle(batch, ())).span:
        raise UserError(f"a range of batches is for model files, not for {what}", "give --batch one number")
    return settled.batch


def _refuse_model_options(input_shapes: Sequence[str], cut: Cut, what: str) -> None:
    if cut:
        raise UserError(f"--inputs and --outputs are for model files, not for {what}", "drop them")
    if input_shapes:
        raise UserError(f"--input-shape is for model files, and {what} states its own shapes", "drop --input-shape")


def _graph(origin: Origin, kind: str, data: bytes) -> Graph:
    if kind == "trace":
        raise UserError("a trace holds no weights", "give the model that it was recorded from")
    batch, shapes, span = settle(origin.batch, origin.input_shapes)
    if not origin.ranged:
        return _read(origin, kind, data, shapes, batch, {})
    batch = extent.ranged("batch", *span) if span else batch
    return read_ranged(functools.partial(_read, origin, kind, data, shapes, batch))


def _read(
    origin: Origin, kind: str, data: bytes, shapes: Sequence[str], batch: int | None, narrowed: extent.Values
) -> Graph:
    if kind == "tflite":
        from tvmtc.graph.readers.tflite.reader import read as read_tflite

        return read_tflite(data, shapes, batch, origin.cut, narrowed)
    if kind == "pt2":
        if origin.cut:
            raise UserError(
                "--inputs and --outputs do not cut a PyTorch model", "give a module that has only that part"
            )
        require_pytorch()
        from tvmtc.graph.readers.fx.programs import read as read_pt2

        return read_pt2(data, shapes, batch, narrowed)
    from tvmtc.graph.readers.onnx.reader import read as read_onnx

    return read_onnx(data, shapes, batch, origin.path.parent, origin.cut, narrowed)
