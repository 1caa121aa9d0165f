"""A .pt2 file as a Graph, and as PyTorch itself runs it."""

import contextlib
import math
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tvmtc.errors import UserError, brief
from tvmtc.graph.ir import FAILURES, INPUT, NONSENSE, Graph, Node, Source, explain
from tvmtc.graph.readers.fx.archive import SAVE_AGAIN, Archive, Call
from tvmtc.graph.readers.fx.reader import Reader
from tvmtc.graph.readers.fx.symbols import Symbols, formula_of, require
from tvmtc.graph.readers.fx.tensors import (
    dtype_of,
    from_numpy,
    input_name,
    lazy_constant,
    memory_of,
    tensors_in,
    to_numpy,
)
from tvmtc.graph.readers.input_shapes import pin
from tvmtc.graph.readers.spelling import UNSUPPORTED, opaque
from tvmtc.text import printable
from tvmtc.workload import extent
from tvmtc.workload.conv import by
from tvmtc.workload.expression import Scalar
from tvmtc.workload.extent import Size

_VIEW, _RESHAPE = torch.ops.aten.view.default, torch.ops.aten.reshape.default
_ASSERT = torch.ops.aten._assert_scalar.default


def read(data: bytes, input_shapes: Sequence[str], batch: int | None, narrowed: Mapping[str, Size] = {}) -> Graph:
    with _as_damage():
        archive, values, unmet = Archive(data), dict[str, Any](), list[Node]()
        pinned = pin({name: archive.sizes(name) for name in archive.inputs}, input_shapes, batch, (), narrowed)
        _require_ranges(archive, pinned.symbols)
        reader = Reader(Symbols() if extent.symbols(pinned.shapes) else None)
        for name in (*archive.inputs, *archive.weights):
            values[name] = x = _fake(reader, pinned.shapes.get(name) or archive.sizes(name), archive.dtype(name))
            kind, make = reader.result_of(x), archive.weights.get(name)
            node = lazy_constant(*kind, make) if make else Node(INPUT, (), {"name": name}, *kind)
            reader.hold(x, node, Source("weight" if make else "input", name))
        inputs = [reader.node_of(values[name]) for name in archive.inputs]
        for call in archive.calls(values):
            if reader.symbols and call.function is _ASSERT and isinstance(call.args[0], torch.SymBool):
                unmet += _unmet(map(reader.symbols.formula, call.args[:1]), call.source)
                continue
            call.keep(_made(call, reader) if call.function else _unknown(call, reader, archive))
            unmet += _unmet(reader.symbols.new_guards(), call.source) if reader.symbols else []
        outputs = list(_named([reader.node_of(values[name]) for name in archive.outputs]).items())
        if archive.has_state or any(reader.writes[memory_of(values[name])] for name in archive.weights):
            problem = "it changes its own buffers, as in training mode"
            outputs.append(("state", opaque([], Source("the model's", "forward"), problem)))
        unmet += _unmet(_guards(archive, pinned.shapes), Source("the model's", "forward")) if reader.symbols else []
        outputs += [("guard", x) for x in unmet[:1]]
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
        if extent.least(size) < (least or 0) > 2 or (most and extent.most(size) > most):
            problem = f"a dynamic size is {by([size])}, and it was exported for {least} to {most or 'any'}"
            raise UserError(problem, "give such sizes with --input-shape, or export it again")


def _guards(archive: Archive, shapes: Mapping[str, Sequence[Size]]) -> Iterator[Scalar]:
    """They name an input by its place among the arguments, such as L['xs'][0] for the one that is called xs_0."""

    def named(found: re.Match[str]) -> str:
        return input_name(found[1])

    sizes = {f"{name}[{axis}]": size for name, shape in shapes.items() for axis, size in enumerate(shape)}
    texts = (re.sub(r"\bL((?:\[[^][]+\])+)\.size\(\)", named, x) for x in archive.guards if ".size()" in x)
    return (formula_of(text, sizes) for text in texts if ".stride()" not in text)


def _unmet(conditions: Iterable[Scalar], source: Source) -> list[Node]:
    """A node that stops an export, unless they all hold."""
    try:
        for condition in conditions:
            require(condition)
    except (*FAILURES, SyntaxError) as error:
        return [opaque([], source, explain(error))]
    return []


def _fake(reader: Reader, shape: Any, dtype: torch.dtype) -> torch.Tensor:
    if reader.symbols and extent.varies(*shape):
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        shape, strides = (list(map(reader.symbols.theirs, sizes)) for sizes in (shape, strides))
        return reader.fake(shape, strides, dtype, "cpu")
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
