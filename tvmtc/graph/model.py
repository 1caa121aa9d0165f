"""A model's one reading: its graph after the passes that need no card, and the layers in it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tvmtc.errors import UserError
from tvmtc.graph import names
from tvmtc.graph.batches import Batch, Span, has_other_ranges, settle
from tvmtc.graph.cut import WHOLE, Cut
from tvmtc.graph.ir import Graph, Node, Source
from tvmtc.graph.merge import merge
from tvmtc.graph.ops.layers import CONV
from tvmtc.graph.passes.blocks import averaged_by, blocks_ending_in
from tvmtc.graph.passes.dilation import find_dilations
from tvmtc.graph.passes.epilogues import fuse_epilogues
from tvmtc.graph.passes.integers import to_integer_sums, to_integers
from tvmtc.graph.passes.joins import rejoin
from tvmtc.graph.passes.neighbours import find_neighbours
from tvmtc.graph.passes.padding import absorb_padding
from tvmtc.graph.passes.quantization import simplify_quantization
from tvmtc.graph.passes.tails import fuse_tails, hoist_views
from tvmtc.graph.passes.upsampling import absorb_upsampling
from tvmtc.graph.passes.variances import find_variances
from tvmtc.graph.selection import select
from tvmtc.text import counted, printable
from tvmtc.workload import extent
from tvmtc.workload.block import Block
from tvmtc.workload.conv import Conv, Shape
from tvmtc.workload.layer import Layer, Network
from tvmtc.workload.op import Op

#: The second fusion is for the layers that have become integer ones.
PASSES = (
    find_dilations,
    simplify_quantization,
    fuse_epilogues,
    to_integers,
    fuse_epilogues,
    absorb_padding,
    to_integer_sums,
    find_variances,
    rejoin,
)
#: These move a layer's ends and change its weights. Int8 scales and gradients are of the layers without them.
FLOAT_PASSES = (hoist_views, fuse_epilogues, fuse_tails, absorb_upsampling)


@dataclass(frozen=True)
class Origin:
    """What a model was read from."""

    path: Path
    batch: Batch = None
    input_shapes: tuple[str, ...] = ()
    cut: Cut = WHOLE
    content: bytes = field(default=b"", repr=False)  # of a .pt2 file that was made from a module, and is on no disk
    format: str = field(default="", compare=False)  # onnx, tflite or pt2, once it has been read; code has none
    digest: str = field(default="", compare=False)  # of the very bytes that were read, if that was asked for

    @cached_property
    def span(self) -> Span | None:
        """Its range of batches, if nothing else has one. The model is read at the largest."""
        return None if self.ranged else settle(self.batch, self.input_shapes).span

    @property
    def ranged(self) -> bool:
        """Whether its sizes are known only at run time. Any range of batches is then one of its symbols."""
        return has_other_ranges(self.input_shapes)


def prepare(graph: Graph) -> Graph:
    """What a reader gave, with its layers named and fused."""
    plain = _through(PASSES, _without_idle_layers(name_layers(graph)))
    return replace(_through(FLOAT_PASSES, plain), plain=plain)


def _through(passes: Sequence[Callable[[Graph], Graph]], graph: Graph) -> Graph:
    for rewrite in passes:
        graph = rewrite(graph)
    return graph


def name_layers(graph: Graph) -> Graph:
    """Runs and scales are stored under these names, so they come from the file alone, and every pass keeps them.

    A layer's `name` is its module's path where that is known. Its `alias` is always after its node.
    """
    found = [node for node in graph.nodes if "kind" in node.attributes]
    sources, kinds = [node.source or Source("", "") for node in found], [node["kind"] for node in found]
    aliases = names.distinct(names.shorten([source.name for source in sources]), kinds)
    labels = names.distinct([source.module or alias for source, alias in zip(sources, aliases, strict=True)], kinds)
    named = {node: {"name": labels[at], "alias": aliases[at], "position": at} for at, node in enumerate(found)}

    def visit(node: Node, new: Mapping[Node, Node]) -> Node | None:
        if node not in named:
            return None
        return replace(node, inputs=tuple(new[x] for x in node.inputs), attributes={**node.attributes, **named[node]})

    return graph.rewritten(visit)


def _without_idle_layers(graph: Graph) -> Graph:
    """A note counts the convolutions that are not listed."""
    notes = list(graph.notes)
    if graph.cut_off is not None and graph.unused:
        notes.append(f"The cut leaves out {counted(len(graph.unused), 'layer')}.")
        graph = replace(graph, unused=()).rewritten(lambda node, new: None)
    if folded := [node["name"] for node in graph.nodes if node.attributes.get("kind") == CONV and node.foldable]:
        which = f"{counted(len(folded), 'convolution')} of constants, from {folded[0]} on"
        notes.append(f"An export works out {which}, ahead of time. Those are not listed.")
    return replace(graph, notes=notes)


def _under_aliases(graph: Graph) -> Graph:
    def visit(node: Node) -> Node | None:
        swapped = {"name": node["alias"], "alias": node["name"]} if "alias" in node.attributes else None
        return replace(node, attributes={**node.attributes, **swapped}) if swapped else None

    return replace(graph.simplified(visit), plain=graph.plain and _under_aliases(graph.plain))


def layer_nodes(graph: Graph) -> dict[str, Node]:
    """By name, in the file's order. One that reads only constants is folded, and is no layer."""
    found = (node for node in graph.nodes if "kind" in node.attributes and not node.foldable)
    return {node["name"]: node for node in sorted(found, key=lambda node: node["position"])}


@dataclass(frozen=True, kw_only=True)
class Model(Network):
    """`layers` may be a selection of those in the graph."""

    graph: Graph = field(compare=False, repr=False)
    origin: Origin = field(compare=False)
    module: Any = field(default=None, compare=False, repr=False)  # the Relax module, if it came as one

    @classmethod
    def of(cls, graph: Graph, origin: Origin) -> "Model":
        """`graph` has been prepared."""
        layers = [_layer(node, graph) for node in layer_nodes(graph).values()]
        if not layers and origin.cut:
            raise UserError("the part that is cut out has no layers", "give --inputs and --outputs around some")
        if not layers:
            raise UserError("it has no convolutions or fully connected layers", "give a model that has some")
        if not any(layer.workload for layer in layers):
            problem = f"none of its layers can be read; the first is {layers[0].name}: {layers[0].problem}"
            raise UserError(problem, "check --input-shape if you gave it, or give the layer with --conv")
        name, notes = printable(origin.path.stem), tuple(graph.notes)
        return cls(name=name, layers=merge(layers), connected=True, notes=notes, graph=graph, origin=origin)

    @classmethod
    def of_code(cls, graph: Graph, origin: Origin) -> "Model":
        """`graph` comes straight from a user's Relax or TE."""
        return cls.of(fuse_tails(prepare(graph), everywhere=True), origin)

    @property
    def symbols(self) -> list[extent.Symbol]:
        """What its inputs' shapes depend on."""
        return extent.symbols([self.graph.copies, *(x.shape for x in self.graph.inputs)])

    @property
    def input_shapes(self) -> list[Shape]:
        """As a caller gives them."""
        return [(self.graph.copies * x.shape[0], *x.shape[1:]) if x.rank > 1 else x.shape for x in self.graph.inputs]

    @cached_property
    def nodes(self) -> dict[str, Node]:
        """Of all layers, by the names in `Layer.nodes`."""
        return layer_nodes(self.graph)

    @cached_property
    def fusions(self) -> dict[tuple[str, ...], Layer]:
        """What one kernel might do in place of some layers, by their names. It is named after the first of those.

        That is a layer with its neighbour, or a block. They may overlap.
        """
        graph, neighbours, found = self.graph, find_neighbours(self.graph), dict[tuple[str, ...], Layer]()
        for name, node in self.nodes.items():
            if wider := neighbours.get(name):
                found[tuple(x["name"] for x in wider.parts)] = _layer(node, graph, wider.conv)
            for parts in blocks_ending_in(graph, node):
                _, mean = averaged_by(graph, parts[0]) or (None, 0)
                op = Block(tuple(_batched(x["conv"], graph) for x in parts), mean)
                found[tuple(x["name"] for x in reversed(parts))] = Layer(name=name, kind=op.kind, workload=op)
        merged: dict[Op | None, Layer] = {layer.workload: layer for layer in merge(list(found.values()))}
        return {names: merged[layer.workload] for names, layer in found.items()}

    def averaged(self, names: tuple[str, ...]) -> list[str]:
        """The layer whose result one of `fusions` averages, if any."""
        found = len(names) > 1 and averaged_by(self.graph, self.nodes[names[-1]])
        return [found[0]["name"]] if found else []

    @property
    def wider(self) -> tuple[Layer, ...]:
        """The distinct ones among those."""
        return tuple(dict.fromkeys(self.fusions.values()))

    def plainly(self) -> "Model":
        """The same selection of layers, without FLOAT_PASSES."""
        whole, nodes = Model.of(self.graph.plain or self.graph, self.origin), {x for y in self.layers for x in y.nodes}
        return replace(self, graph=whole.graph, layers=tuple(x for x in whole.layers if nodes.intersection(x.nodes)))

    def at(self, batch: int) -> "Model":
        """The same selection of layers, for another batch of its range."""
        plain = self.graph.plain and replace(self.graph.plain, copies=batch)
        graph = replace(self.graph, copies=batch, plain=plain)
        layers = (replace(x, workload=_layer(self.nodes[x.name], graph).workload) for x in self.layers)
        return replace(self, graph=graph, layers=tuple(layers))

    def named_as(self, stored: Collection[str]) -> "Model":
        """With all of its layers under their aliases, if a run has stored more of those than of their names."""
        aliases = {node["alias"] for node in self.nodes.values()}
        if len(aliases.intersection(stored)) <= len(self.nodes.keys() & stored):
            return self
        return Model.of(_under_aliases(self.graph), self.origin)

    def select(self, texts: Sequence[str], option: str = "--layers") -> tuple[Layer, ...]:
        aliases = {node.source.name: name for name, node in self.nodes.items() if node.source}
        return select(self.layers, texts, aliases, option, {x["alias"]: name for name, x in self.nodes.items()})


def _batched(conv: Conv, graph: Graph) -> Conv:
    return replace(conv, batch=conv.batch * graph.copies)


def _layer(node: Node, graph: Graph, wider: Conv | None = None) -> Layer:
    conv = wider or node.attributes.get("conv")
    workload = _batched(conv, graph) if conv else node.attributes.get("workload")
    return Layer(name=node["name"], kind=node["kind"], workload=workload, problem="" if workload else node["problem"])
