"""Find the fewest layers that must leave fp16 or int8 for a model to stay within its tolerance, on the CPU."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tvmtc.graph import reference
from tvmtc.graph.ir import OPAQUE, Graph, Node, ancestors
from tvmtc.graph.ops import layers
from tvmtc.graph.passes.joins import areas
from tvmtc.graph.passes.layout import wanted_by_layers
from tvmtc.graph.passes.products import to_tensor_cores
from tvmtc.precision import integers
from tvmtc.precision.agreement import Measure
from tvmtc.precision.data import listed
from tvmtc.workload.arrays import Arrays, rounded
from tvmtc.workload.dtypes import QUANTIZED, short, storage
from tvmtc.workload.gpu import Gpu
from tvmtc.workload.layer import Layer

NARROW, EXACT = "float16", "float32"
_FLOATS = (NARROW, "bfloat16", "tf32")
HEADROOM = 0.75  # of the tolerance: a GPU sums in another order, and other inputs round otherwise
_HELD = 2**26  # weights
_MOST_FLOP, _MOST_ELEMENTS = 10**13, 2**28  # of one sample, and of one of its tensors
_MOST_HALVINGS, _MOST_BATCHES = 24, 12  # past these, layers are widened and narrowed in groups
Types = Mapping[str, str]  # by the layer's name


@dataclass(frozen=True)
class Widening:
    types: Types  # of the layers that leave the narrow type
    before: float  # the worst output's error, with none of them widened
    after: float


def can_simulate(graph: Graph) -> bool:
    """Whether NumPy can compute all its outputs, in bearable time and memory."""
    nodes = ancestors(y for _, y in graph.outputs)
    if any(node.op == OPAQUE or node.size > _MOST_ELEMENTS for node in nodes):
        return False
    return sum(node["conv"].flop for node in nodes if node.op is layers.layer) <= _MOST_FLOP


class Simulation:
    """Runs a graph in fp32, and rounds each tensor where a library would store it in a narrow type."""

    def __init__(self, graph: Graph, samples: Sequence[Arrays]) -> None:
        self.graph, self.samples, self.outputs = graph, samples, [y for _, y in graph.outputs]
        own = self.outputs[: len(self.outputs) - len(graph.varying)]  # the others are their shapes
        self.measures = {y: Measure.of(y) for y in own}
        constants = {x for node in ancestors(self.outputs) if not node.constant for x in node.inputs if x.constant}
        small = sum(x.size for x in constants) <= _HELD  # else each run reads them anew, and drops each after its use
        self.constants = {x: reference.value_of(x) for x in constants if small}
        self.calibrated: Mapping[str, Arrays] = {}  # the scales of float layers that may be given an integer type
        self.half_sums: Mapping[str, float] = {}  # the largest error that sums in fp16 were seen to add to a layer
        self.exact = [self.run(sample, {}) for sample in samples]

    def error(self, types: Types, among: Iterable[int] | None = None) -> float:
        """Of the worst output on the worst sample, or `among` some. Layers that `types` does not name are exact."""
        errors = [0.0]
        for at in range(len(self.samples)) if among is None else among:
            sample, exact = self.samples[at], self.exact[at]
            errors += (self.measures[y](got, exact[y]) for y, got in self.run(sample, types).items())
        return max(errors)

    def run(self, sample: Arrays, types: Types) -> dict[Node, np.ndarray]:
        graph = to_tensor_cores(self.graph, types)  # the nodes that this brings in round by themselves
        outputs = dict(zip((y for _, y in graph.outputs), self.outputs, strict=True))
        outputs = {new: y for new, y in outputs.items() if y in self.measures}
        nodes = ancestors(outputs, self.constants)
        in_integers = {name for name in self.calibrated if types.get(name) in QUANTIZED}
        types = {name: dtype for name, dtype in types.items() if dtype not in (EXACT, *QUANTIZED)}
        every = {x["name"]: types.get(x["name"], EXACT) for x in nodes if x.op is layers.layer}
        wanted = wanted_by_layers(graph, every).items()
        stored = {node: dtype for node, (dtype, _) in wanted if len(graph.users[node]) > 1} | areas(graph, every)

        def step(node: Node, operands: Sequence[np.ndarray]) -> np.ndarray:
            if node.op is layers.layer and node["name"] in in_integers:
                known, named = self.calibrated[node["name"]], zip(layers.operands_of(node), operands, strict=True)
                operands = [integers.as_rounded(x, known, name) for name, x in named]
                return integers.as_rounded(reference.compute(node, operands), known, "y")
            if node.op is layers.layer and (dtype := types.get(node["name"])):
                operands = [_rounded(x, dtype if at < 2 else storage(dtype)) for at, x in enumerate(operands)]
                y, error = reference.compute(node, operands), self.half_sums.get(node["name"])
                return _rounded(_disturbed(y, error, node["position"]) if error else y, storage(dtype))
            result = reference.compute(node, operands)
            return _rounded(result, stored[node]) if node in stored else result

        given = {
            x: np.asarray(sample[x["name"]]).astype(x.dtype).astype(reference.held_as(x)) for x in self.graph.inputs
        }
        with np.errstate(all="ignore"):
            traced = reference.trace(nodes, self.constants | given, step)
            return {outputs[node]: arrays[-1] for node, arrays in traced if node in outputs and not node.constant}


def _rounded(array: np.ndarray, dtype: str) -> np.ndarray:
    return array if dtype == EXACT or array.dtype.kind != "f" else rounded(array, dtype).astype(array.dtype)


def _disturbed(y: np.ndarray, error: float, seed: int) -> np.ndarray:
    """Noise stands in for each rounding of a sum. The largest of a few hundred errors is about three deviations."""
    noise = np.random.default_rng(seed).standard_normal(y.shape, np.float32)
    return y + np.float32(error / 3) * noise * (np.abs(y) + np.sqrt(np.square(y).mean()))


def widen(
    error: Callable[[Types], float], narrow: Sequence[str], gpu: Gpu, tolerance: float, ladder: Sequence[str] = _FLOATS
) -> Widening:
    """`narrow` names the layers of the `ladder`'s first type. One that must widen gets the first that serves, or fp32.

    Among many tries, one soon turns up whose roundings happen to cancel on the samples. So the errors that groups of
    layers cause alone must fit too, added up as independent errors are. An overflow is no matter of luck.
    """
    start = ladder[0]

    @functools.cache
    def alone(group: tuple[str, ...], dtype: str = start) -> float:
        return error(dict.fromkeys(group, dtype))

    def fits(types: Types, parts: Iterable[float]) -> bool:
        return math.hypot(*filter(math.isfinite, parts)) <= allowed and error(types) <= allowed

    allowed, types = HEADROOM * tolerance, dict.fromkeys(narrow, start)
    if (before := alone(tuple(narrow))) <= allowed:
        return Widening({}, before, before)
    groups, widened, halvings = [tuple(narrow)], list[str](), itertools.count()
    while groups and not fits(types, map(alone, groups)):  # the worst group is halved until one layer is left
        groups.remove(group := max(groups, key=alone))
        if len(group) > 1 and next(halvings) < _MOST_HALVINGS:
            groups += group[: len(group) // 2], group[len(group) // 2 :]
        else:
            widened += group
            types |= dict.fromkeys(group, EXACT)
    size, parts = len(widened) // _MOST_BATCHES + 1, list(map(alone, groups))
    batches = [tuple(widened[at : at + size]) for at in range(0, len(widened), size)]
    for dtype in filter(gpu.multiplies, ladder):
        for batch in (batch for batch in reversed(batches) if types[batch[0]] == EXACT):
            if fits(narrower := types | dict.fromkeys(batch, dtype), more := [*parts, alone(batch, dtype)]):
                types, parts = narrower, more
    return Widening({name: dtype for name, dtype in types.items() if dtype != start}, before, error(types))


def described(types: Types) -> str:
    """Such as "a, b to bf16; c to tf32"."""
    kinds = {dtype: [name for name in types if types[name] == dtype] for dtype in types.values()}
    return "; ".join(f"{listed(names, 20)} to {short(dtype)}" for dtype, names in kinds.items())


def parted(layer: Layer, types: Types) -> Iterator[tuple[Layer, str | None]]:
    """A layer for each type that its nodes have in `types`, and one for those that have none."""
    for dtype in dict.fromkeys(map(types.get, layer.nodes)) or [None]:
        nodes = tuple(node for node in layer.nodes if types.get(node) == dtype)
        yield (layer if nodes == layer.nodes else replace(layer, name=nodes[0], nodes=nodes, count=len(nodes))), dtype
