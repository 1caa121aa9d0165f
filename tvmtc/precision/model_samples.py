"""Calibration data for a model file: its inputs, which are run through the graph."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from tvmtc.errors import UserError
from tvmtc.graph.ir import FAILURES, Node
from tvmtc.graph.load import load_model
from tvmtc.graph.model import Model
from tvmtc.graph.readers.input_shapes import without_signature
from tvmtc.precision.data import Data, Lazy, listed, spread
from tvmtc.precision.graph import Parts, Program
from tvmtc.precision.layer_samples import MOST_ELEMENTS
from tvmtc.precision.types import DATA, Example, Progress
from tvmtc.precision.widening import Simulation, can_simulate
from tvmtc.text import printable
from tvmtc.workload.arrays import Arrays
from tvmtc.workload.conv import by

#: The outputs judge the scales on so many samples, or on as many as have so many elements at their two ends.
_JUDGED, _JUDGED_ELEMENTS = 32, 2**26


class ModelSamples:
    def __init__(self, data: Data, model: Model, nodes: Collection[str]) -> None:
        self._name = model.name
        self.parts = Parts(_unbatched(model))
        self._program = program = Program(self.parts, nodes)
        self.problem = f"it cannot be run that far ({program.problem})"
        if not program.layers:
            problem = f"{self._name} cannot be run on {data.name}: {program.problem}"
            raise UserError(problem, "drop --calibrate, or give the layer with --conv and its own x and w")
        if (largest := max(x.size for node in program.nodes for x in (node, *node.inputs))) > MOST_ELEMENTS:
            problem = f"{self._name} has a tensor of {largest:,} elements, and calibration takes {MOST_ELEMENTS:,}"
            raise UserError(problem, "give a smaller --input-shape")
        self._inputs = feeds_of(data, model, program.inputs)
        self.count = len(self._inputs) * next((x.shape[0] for x in program.inputs if len(x.shape) > 1), 1)

    def all(self, progress: Progress) -> Iterator[Example]:
        for at, inputs in enumerate(self._inputs):
            progress(at / len(self._inputs))
            yield from self._run(inputs)

    def few(self) -> Iterator[Example]:
        for at in spread(len(self._inputs)):
            yield from self._run(self._inputs[at])

    def simulation(self) -> Simulation | None:
        """Of the whole model on some of the data. None if it cannot be run to its outputs."""
        graph = self.parts.model.graph
        if len(self._program.inputs) < len(graph.inputs) or not can_simulate(graph):
            return None
        each = sum(x.size for x in (*graph.inputs, *(y for _, y in graph.outputs)))
        count = max(2, min(_JUDGED, _JUDGED_ELEMENTS // each))
        return Simulation(graph, [self._inputs[at] for at in spread(len(self._inputs), count)])

    def _run(self, inputs: Arrays) -> Iterator[Example]:
        with computing(self._name, "running", "give a smaller --input-shape"):
            yield from (Example(*layer, DATA) for layer in self._program.run(inputs))


@contextlib.contextmanager
def computing(model: str, doing: str, to_save_memory: str) -> Iterator[None]:
    """What fails while NumPy runs a model becomes an error for its user."""
    try:
        yield
    except MemoryError:
        raise UserError(f"{doing} {model} needs too much memory", to_save_memory) from None
    except UserError:
        raise
    except FAILURES:
        raise UserError(f"the weights of {model} are damaged", "download or convert the model again") from None


def feeds_of(data: Data, model: Model, needed: Sequence[Node]) -> Sequence[Arrays]:
    """The arrays for some of the model's inputs, for each run that the data has."""
    keys, inputs = _keys(data, [x["name"] for x in model.graph.inputs]), {x["name"]: x for x in needed}
    if missing := [name for name in inputs if name not in keys]:
        raise UserError(f"{data.name} has no array for {listed(missing)}", "add one for each input of the model")
    found = {n: data.samples(keys[n], x.shape, f"the input '{printable(n, 60)}'", x.dtype) for n, x in inputs.items()}
    runs = max(map(len, found.values()), default=1)
    if any(len(samples) not in (1, runs) for samples in found.values()):
        counts = listed(f"{len(samples)} for {name}" for name, samples in found.items())
        raise UserError(f"{data.name} has unequal numbers of samples: {counts}", "give as many of each, or one")
    return Lazy(runs, lambda at: {name: samples[at % len(samples)] for name, samples in found.items()})


def _keys(data: Data, inputs: list[str]) -> dict[str, str]:
    """The file's name for each input."""
    if len(inputs) == len(data.keys) == 1:
        return dict(zip(inputs, data.keys, strict=True))
    names = {without_signature(name): name for name in inputs} | {name: name for name in inputs}
    keys: dict[str, str] = {}
    for key in data.keys:
        if key not in names or names[key] in keys:
            raise data.unknown(key, f"give one array for each of the model's inputs: {listed(inputs)}")
        keys[names[key]] = key
    return keys


def _unbatched(model: Model) -> Model:
    """A batch that --input-shape set should not dictate how many samples the data has."""
    origin, shapes = model.origin, {x["name"]: x.shape for x in model.graph.inputs if x.shape}
    batch = next((shape[0] for shape in shapes.values() if len(shape) > 1), 1)
    if batch == 1 or not origin.input_shapes:
        return model
    ones = {name: (1, *shape[1:]) if len(shape) > 1 and shape[0] == batch else shape for name, shape in shapes.items()}
    with contextlib.suppress(UserError):
        single = load_model(
            replace(origin, batch=None, input_shapes=tuple(f"{name}={by(shape)}" for name, shape in ones.items()))
        )
        single = single if model.graph.plain else single.plainly()
        layers = Model.of(replace(single.graph, copies=batch), origin).layers
        if layers == Model.of(model.graph, origin).layers:
            return single
    return model
