"""A .pt2 file as a Graph, and as PyTorch itself runs it."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tvmtc.errors import UserError, brief
from tvmtc.graph.ir import INPUT, NONSENSE, Graph, Node, Source
from tvmtc.graph.readers.fx.archive import SAVE_AGAIN, Archive, Call
from tvmtc.graph.readers.fx.reader import Reader
from tvmtc.graph.readers.fx.tensors import dtype_of, from_numpy, lazy_constant, memory_of, tensors_in, to_numpy
from tvmtc.graph.readers.input_shapes import pin
from tvmtc.graph.readers.spelling import UNSUPPORTED, opaque
from tvmtc.text import printable
from tvmtc.workload.extent import Size

_VIEW, _RESHAPE = torch.ops.aten.view.default, torch.ops.aten.reshape.default


def read(data: bytes, input_shapes: Sequence[str], batch: int | None, narrowed: Mapping[str, Size] = {}) -> Graph:
    with _as_damage():
        archive, reader, values = Archive(data), Reader(), dict[str, Any]()
        pinned = pin({name: archive.sizes(name) for name in archive.inputs}, input_shapes, batch, (), narrowed)
        _require_ranges(archive, pinned.symbols)
        for name in (*archive.inputs, *archive.weights):
            values[name] = x = _fake(reader, pinned.shapes.get(name) or archive.sizes(name), archive.dtype(name))
            kind, make = (tuple(x.shape), dtype_of(x)), archive.weights.get(name)
            node = lazy_constant(*kind, make) if make else Node(INPUT, (), {"name": name}, *kind)
            reader.hold(x, node, Source("weight" if make else "input", name))
        inputs = [reader.node_of(values[name]) for name in archive.inputs]
        for call in archive.calls(values):
            call.keep(_made(call, reader) if call.function else _unknown(call, reader, archive))
        outputs = list(_named([reader.node_of(values[name]) for name in archive.outputs]).items())
        if archive.has_state or any(reader.writes[memory_of(values[name])] for name in archive.weights):
            problem = "it changes its own buffers, as in training mode"
            outputs.append(("state", opaque([], Source("the model's", "forward"), problem)))
        return reader.graph(inputs, outputs, copies=pinned.copies, notes=pinned.notes)


def run(data: bytes, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """On the CPU."""
    archive = Archive(data)
    values = {name: make() for name, make in archive.weights.items()}
    values |= {name: from_numpy(inputs[name]) for name in archive.inputs}
    with torch.inference_mode():
        for call in archive.calls(values):
            call.keep(_called(call))
    return _named([to_numpy(values[name]) for name in archive.outputs])


def _named(outputs: list[Any]) -> dict[str, Any]:
    return {f"output{at}" if len(outputs) > 1 else "output": y for at, y in enumerate(outputs)}


@contextlib.contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except (*NONSENSE, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"it is damaged or cut off ({printable(brief(error), 100)})", SAVE_AGAIN) from None


def _require_ranges(archive: Archive, sizes: Mapping[str, int]) -> None:
    """Outside them the model may have taken another path. PyTorch itself lets a size of 1 through."""
    for name, size in sizes.items():
        least, most = archive.ranges.get(name, (None, None))
        if size < (least or 0) > 2 or size > (most or size):
            problem = f"a dynamic size is {size}, and it was exported for {least} to {most or 'any'}"
            raise UserError(problem, "give such sizes with --input-shape, or export it again")


def _fake(reader: Reader, shape: Any, dtype: torch.dtype) -> torch.Tensor:
    return reader.fake(shape, torch.empty(shape, device="meta").stride(), dtype, "cpu")


def _called(call: Call) -> Any:
    if not call.function:
        raise ValueError(f"{call.source} is no operator of PyTorch's own")
    # A view may need the strides that its operand had on the device where it was traced.
    return (_RESHAPE if call.function is _VIEW else call.function)(*call.args, **call.kwargs)


def _made(call: Call, reader: Reader) -> Any:
    try:
        with reader.reading(call.source):
            return _called(call)
    except Exception as error:  # PyTorch raises many kinds
        fix = "check --input-shape if you gave it; a size that depends on a tensor's values is not supported"
        raise UserError(f"{call.source} cannot be traced: {printable(brief(error), 200)}", fix) from None


def _unknown(call: Call, reader: Reader, archive: Archive) -> list[torch.Tensor]:
    """Its results have the shapes that the file gives, so that the layers after it can be listed."""
    operands, results = list(map(reader.node_of, tensors_in([call.args, call.kwargs]))), []
    for name in call.outputs or [""]:
        try:
            y = _fake(reader, archive.sizes(name), archive.dtype(name))
        except (KeyError, TypeError):
            raise UserError(f"{call.source} is not supported", "export the part of the model before it") from None
        node = opaque(operands, call.source, UNSUPPORTED, tuple(y.shape), dtype_of(y))
        results.append(reader.hold(y, node, call.source))
    return results
