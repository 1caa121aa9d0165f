"""Let a convolution read past the zeros that were put around its image."""

from dataclasses import replace

from tvmtc.graph.ir import Graph, Node, Padding
from tvmtc.graph.ops import layers, views
from tvmtc.graph.ops.elementwise import dequantize
from tvmtc.graph.passes.quantization import pads_with, steps_of
from tvmtc.workload.extent import symbols


def absorb_padding(graph: Graph) -> Graph:
    """A pad with other users stays for them."""
    return graph.simplified(_padded)


def around_image(pad: Node, axis: int) -> Padding:
    """What a pad adds around the image of a tensor with its channels on `axis`. Empty if it does anything else."""
    if symbols(pad["padding"]):
        return ()
    of_batch, *pads = views.replaced(pad["padding"], axis % pad.rank)
    return () if any((*of_batch, *pad["padding"][axis])) or min(map(min, pads)) < 0 else tuple(pads)


def _padded(node: Node) -> Node | None:
    if node.op is not layers.layer or node["kind"] != layers.CONV or (conv := node["conv"]).transposed:
        return None
    x, zero = node.inputs[0], node["numbers"]["x_zero"] if conv.quantized else 0
    if steps := steps_of(real := x, dequantize):
        x, zero = x.inputs[0], steps.zero
    while pads_with(x, zero) and x.inputs[0].size and (pads := around_image(x, node["axis"])):
        image = tuple(size - sum(pad) for size, pad in zip(conv.image, pads, strict=True))
        padding = tuple((a + c, b + d) for (a, b), (c, d) in zip(conv.padding, pads, strict=True))
        conv, x = replace(conv, image=image, padding=padding), x.inputs[0]
    if conv is node["conv"]:
        return None
    return layers.changed(node, conv, {"x": dequantize(x, *real.inputs[1:]) if steps else x})
