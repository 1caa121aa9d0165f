"""From a graph to launches: one for each layer, and one for each tensor between them that has to be stored."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tvmtc.graph import dividing, limits
from tvmtc.graph.chaining import Chains
from tvmtc.graph.ir import (
    CONSTANT,
    FAILURES,
    INPUT,
    Graph,
    Node,
    Source,
    Unreadable,
    ancestors,
    explain,
    require_size,
)
from tvmtc.graph.model import Model
from tvmtc.graph.names import numbered
from tvmtc.graph.ops import layers, routines, views
from tvmtc.graph.ops.elementwise import quantize
from tvmtc.graph.passes.blocks import as_layers, fuse_blocks
from tvmtc.graph.passes.casts import cast_layers
from tvmtc.graph.passes.folding import fold_constants
from tvmtc.graph.passes.joins import assemble, assembled, placed
from tvmtc.graph.passes.layout import lay_out, pack_weights
from tvmtc.graph.passes.neighbours import fuse_neighbours
from tvmtc.graph.passes.products import to_tensor_cores
from tvmtc.graph.products import LAUNCHES, launch
from tvmtc.graph.readers.spelling import UNSUPPORTED
from tvmtc.graph.reference import compute, held_as, value_of
from tvmtc.graph.refusal import Obstacle, Unsupported
from tvmtc.graph.slices import Areas, channels_last, knobs_for, slice_of
from tvmtc.graph.steps import Abilities, Buffer, Step, formula_step, needed_for
from tvmtc.graph.value import Value, held_in, stacked, unstacked
from tvmtc.rewrite.cast import cast
from tvmtc.rewrite.quantize import kernel_arrays
from tvmtc.rewrite.variant import Variant
from tvmtc.workload.arrays import Arrays
from tvmtc.workload.conv import CHANNELS_LAST, Conv, Shape
from tvmtc.workload.expression import COMPUTED_IN, number
from tvmtc.workload.extent import larger

_SIZE_TYPES = ("int32", "int64")
_VARYING = "its size depends on the data, so it cannot hold the samples of --batch"
_PORT_TYPES = [dtype for dtype in COMPUTED_IN if "float8" not in dtype]


@dataclass(frozen=True)
class Port:
    """An input or an output, as the model's user knows it."""

    name: str
    shape: Shape
    buffer: Buffer


@dataclass(frozen=True)
class Plan:
    inputs: list[Port]
    outputs: list[Port]
    buffers: list[Buffer]  # all that the outputs need, in order
    quantized: bool  # tensors are rounded to integers on the way
    shapes: dict[str, str]  # for each output whose size depends on the data, the further output that has its shape

    @property
    def steps(self) -> list[Step]:
        return [buffer.step for buffer in self.buffers if buffer.step]

    @property
    def statistics(self) -> dict[Step, Buffer]:
        """Of the layers that also sum up their result for a norm."""
        return {x.beside.step: x for x in self.buffers if x.beside and x.beside.step}


def lowered(
    graph: Graph,
    variants: Mapping[str, Variant | None],
    calibrated: Mapping[str, Arrays] = {},
    abilities: Mapping[str, Abilities] = {},
    products: bool = True,
) -> Graph:
    """After the passes that depend on the kernels. The arguments are those of `plan`."""
    apart = as_layers(graph, variants)
    convs = {name: x.outer for name, x in apart.items() if x and isinstance(x.outer, Conv)}
    graph = fuse_neighbours(graph, [name for name, conv in convs.items() if conv.neighbour])
    types = {name: convs[name].dtype if name in convs else "float32" for name in variants}
    graph = cast_layers(to_tensor_cores(graph, types) if products else graph, types, calibrated)
    graph = assemble(graph, types) if any(x.slices for x in abilities.values()) else graph
    graph = fuse_blocks(lay_out(graph, apart), variants)
    return fold_constants(pack_weights(graph, {name: x.pack for name, x in abilities.items() if x.pack}))


def plan(
    model: Model,
    variants: Mapping[str, Variant | None] | None = None,
    calibrated: Mapping[str, Arrays] = {},
    abilities: Mapping[str, Abilities] = {},
    products: bool = True,
) -> Plan:
    """`variants` has the kernel's view of each layer, by name, or None for a plain formula. By default all are fp16.

    `calibrated` has the scales and integer weights of each float layer whose variant is int8. Without
    `products`, which need sm_80, those of two activations stay formulas.
    """
    if variants is None:
        convs = {name: x.workload for x in Model.of(model.graph, model.origin).layers for name in x.nodes}
        halves = {name: cast(conv, "float16") for name, conv in convs.items() if isinstance(conv, Conv)}
        variants = {name: Variant(replace(conv, layout=CHANNELS_LAST)) for name, conv in halves.items()}
    graph = lowered(model.graph, variants, calibrated, abilities, products)
    planner = _Planner(graph, abilities)
    found, problems = planner.run(), planner.problems
    if (size := sum(buffer.bytes for buffer in found.buffers if buffer.read)) > limits.WEIGHT_BYTES:
        problems.append(Obstacle(None, f"its weights take {size:,} bytes, and the limit is {limits.WEIGHT_BYTES:,}"))
    if problems or not found.outputs:
        raise Unsupported.of(model.origin.path.name, problems or [Obstacle(None, "it has no outputs")])
    return found


def obstacle_of(node: Node) -> str:
    """Why an opaque node stops an export."""
    return str(Obstacle(node.source, node["problem"]))


class _Planner:
    def __init__(self, graph: Graph, abilities: Mapping[str, Abilities] = {}) -> None:
        needed = set(ancestors([*graph.inputs, *(y for _, y in graph.outputs)]))
        self.graph, self.nodes = graph, [node for node in graph.nodes if node in needed]
        self.chains = Chains(graph, self.nodes)
        self.store, self.values = self.chains.store, self.chains.values
        self.abilities, self.areas = abilities, Areas(graph.copies)
        self.routines: dict[tuple[object, ...], Buffer] = {}
        self.inputs: list[Port] = []
        self.problems: list[Obstacle] = []

    def run(self) -> Plan:
        if len({x["name"] for x in self.graph.inputs}) < len(self.graph.inputs):
            self.problems.append(Obstacle(None, "two of its inputs have the same name"))
        for node in self.nodes:
            self._visit(node)
        places = {x["name"]: at for at, x in enumerate(self.graph.inputs)}
        self.inputs.sort(key=lambda port: places[port.name])
        outputs, names = list[Port](), numbered([name for name, _ in self.graph.outputs])
        for name, (_, y) in zip(names, self.graph.outputs, strict=True):
            try:
                outputs += [self._output(name, y, outputs)] if y in self.values else []
            except FAILURES as error:
                self.problems.append(Obstacle(Source("the output", name), explain(error)))
        rounding = (x for x in self.nodes if x.op is quantize or (x.op is layers.layer and x["conv"].quantized))
        shapes = {names[at]: names[back] for back, at in enumerate(self.graph.varying, -len(self.graph.varying))}
        if self.graph.copies != 1:
            self.problems += [Obstacle(Source("the output", name), _VARYING) for name in shapes]
        return Plan(self.inputs, outputs, needed_for(port.buffer for port in outputs), any(rounding), shapes)

    def _visit(self, node: Node) -> None:
        """A node is not named if it may fail only for want of sizes that an earlier failure has left unknown."""
        lacking = [x for x in node.inputs if x not in self.values]
        if "problem" in node.attributes:
            follows = any(x.known_shape is None or x.dtype in _SIZE_TYPES for x in lacking)
            self.problems += [Obstacle(node.source, node["problem"])] * (node["problem"] == UNSUPPORTED or not follows)
        elif not lacking:
            try:
                self.values[node] = self._value(node)
                self.chains.settle(node)
            except FAILURES as error:
                self.problems.append(Obstacle(node.source, explain(error)))
                self.values.pop(node, None)

    def _value(self, node: Node) -> Value:
        require_size(larger(1, node.size * (1 if node.constant else self.graph.copies)), limits.ELEMENTS)
        if node.op == INPUT:
            copies = self.graph.copies if node.rank > 1 else 1
            buffer = Buffer(copies * node.size, _port_type(node), weight=node.constant)
            self.inputs.append(Port(node["name"], _batched(node.shape, copies), buffer))
            return held_in(buffer, node.dtype, node.shape, node.dtype, copies=copies)
        if node.op == CONSTANT:
            return _constant(node)
        if node.op is layers.layer and not node.inputs[1].constant and node["conv"].quantized:
            raise Unreadable("its weights are computed at run time")
        if node.op is layers.layer and not node.inputs[1].constant and self.graph.copies != 1:
            raise Unreadable("its weights are computed at run time, so the file itself must have the batch")
        if "variant" in node.attributes:
            return self._launch(node, node["variant"])
        if node.op in LAUNCHES:
            return launch(
                node, [self.values[x] for x in node.inputs], self.store, self.chains.name(node), self.graph.copies
            )
        if node.op in routines.WORKLOADS:
            return self._routine(node)
        if node.op is placed:
            return self.areas.place(node, self.values[node.inputs[0]], self.chains.name(node.inputs[0]))
        return self.areas.read(node) if node.op is assembled else self.chains.value(node)

    def _launch(self, node: Node, variant: Variant) -> Value:
        inner, copies, is_layer = variant.inner, self.graph.copies, node.op is layers.layer
        operands = layers.operands_of(node) if is_layer else dict(zip(inner.tensors, node.inputs, strict=False))
        buffers = _folded_scales(node) if is_layer and node["conv"].quantized else {}
        able, knobs = self.abilities.get(node["name"], Abilities()), dict[str, int]()
        if is_layer and (parts := dividing.parts_for(node, variant, copies)):
            return dividing.launch(node, variant, parts, buffers, self.chains)
        for name, x in operands.items():
            if name in able.slices and (found := slice_of(self.values[x], inner.types[name], copies)):
                buffers[name], knobs = found.buffer, knobs | knobs_for(name, found.pitch, found.first)
            elif name in inner.tensors:
                each = copies if name in layers.LAID_OUT or (name == "x_gain" and not x.constant) else 1
                buffers[name], _ = self.store(
                    self.values[x], self.chains.name(x), inner.types[name], range(x.rank), each
                )
        *sources, result = inner.tensors
        step = Step(node["name"], replace(variant, dependent=False), tuple(buffers[name] for name in sources), knobs)
        user = self.graph.only_user(node)
        user = self.graph.only_user(user) if user and user.op is views.transpose else user
        if result in able.slices and user and user.op is placed:
            self.areas.fill(user, step)
            return views.transpose.rule(self.areas.read(user), order=channels_last(user))
        y = Buffer(copies * node.size, inner.types[result], step=step)
        if able.statistics:
            self.chains.statistics[y] = able.statistics
        return held_in(y, y.dtype, node.shape, node.dtype, copies=copies)

    def _routine(self, node: Node) -> Value:
        """The copies of a batch come first, or else after the steps of a recurrence, whose weights they share."""
        copies, operands = self.graph.copies, [self.values[x] for x in node.inputs]
        op, sources = routines.WORKLOADS[node.op](copies, *operands, **node.attributes), []
        axis = int(node.op is routines.recur)
        for x, value, name in zip(node.inputs, operands, op.tensors, strict=False):
            value = value if name == "w" else stacked(value, copies, axis)
            sources.append(self.store(value, self.chains.name(x), op.types[name], range(value.rank), 1)[0])
        step = Step(" ".join((node.source or ())[:2]), Variant(op), tuple(sources))
        fresh, shape = Buffer(copies * node.size, op.types[op.output], step=step), list(node.shape)
        y = self.routines.setdefault(
            (op, *sources), fresh
        )  # PyTorch repeats NonZero for each tensor that a mask indexes
        shape.insert(axis, copies)
        return unstacked(held_in(y, y.dtype, tuple(shape), node.dtype), axis)

    def _output(self, name: str, y: Node, others: Sequence[Port]) -> Port:
        """An output is fresh memory, even where it only repeats an input, a constant or another output."""
        buffer, _ = self.store(self.values[y], self.chains.name(y), _port_type(y), range(y.rank), self.graph.copies)
        shared = buffer in self.areas.latest.values() or any(buffer is other.buffer for other in others)
        if not buffer.step or buffer.weight or shared:
            copy = held_in(buffer, buffer.dtype, (buffer.size,), buffer.dtype).formula
            buffer = Buffer(buffer.size, y.dtype, step=formula_step(f"output {name}", (buffer.size,), y.dtype, copy))
            buffer.weight = False  # every call writes it
        return Port(name, _batched(y.shape, self.graph.copies), buffer)


def _port_type(node: Node) -> str:
    if node.dtype not in _PORT_TYPES:
        raise Unreadable(f"its type is {node.dtype or 'unknown'}")
    return node.dtype


def _batched(shape: Shape, copies: int) -> Shape:
    return shape if copies == 1 else (copies * shape[0], *shape[1:]) if shape else (copies,)


def _constant(node: Node) -> Value:
    """One number goes into the kernel's code. Any more are read only when the library is built."""
    if node.size <= 1:
        single = number(value_of(node).sum(), COMPUTED_IN[node.dtype])
        return Value(node.shape, node.dtype, lambda index: single)
    buffer = Buffer(node.size, held_as(node), read=functools.partial(compute, node, []))
    return held_in(buffer, buffer.dtype, node.shape, node.dtype)


def _folded_scales(node: Node) -> dict[str, Buffer]:
    """The constants that take the place of a quantized layer's bias."""
    conv = node["conv"]
    names = [name for name in conv.tensors if name not in ("w", "y", *layers.LAID_OUT)]

    @functools.cache
    def arrays() -> dict[str, np.ndarray]:
        given = {name: value_of(x) for name, x in layers.operands_of(node).items() if name not in layers.LAID_OUT}
        return {name: x for name, x in kernel_arrays(conv, {**node["numbers"], **given}).items() if name in names}

    def buffer(name: str) -> Buffer:
        return Buffer(math.prod(conv.tensors[name]), conv.types[name], read=lambda: arrays()[name])

    return {name: buffer(name) for name in names}
