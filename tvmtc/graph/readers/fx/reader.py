"""Whatever PyTorch computes on fake tensors, as a Graph.

In inference mode a dispatch mode sees each operator as the program called it, on any device. One that has no spelling
is worked out by PyTorch if it reads only constants, or else replaced by PyTorch's own decomposition.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tvmtc.graph.ir import FAILURES, OPAQUE, Node, RangeProblem, Source, Unreadable, constant, explain
from tvmtc.graph.ops import composites, views
from tvmtc.graph.ops.elementwise import cast, same_shape
from tvmtc.graph.ops.layers import CONV
from tvmtc.graph.readers.fx.operators import OF_SIZES, SPELLINGS
from tvmtc.graph.readers.fx.symbols import Symbols
from tvmtc.graph.readers.fx.tensors import Result, dtype_of, from_numpy, lazy_constant, memory_of, tensors_in
from tvmtc.graph.readers.spelling import UNSUPPORTED, Builder, opaque
from tvmtc.graph.reference import value_of
from tvmtc.workload import extent

_DECOMPOSITIONS = torch.export.default_decompositions()
_NUMBERS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)


class _Held(NamedTuple):
    tensor: torch.Tensor
    node: Node
    writes: int  # how many of the writes to its memory the node shows


class Reader(Builder, TorchDispatchMode):
    def __init__(self, symbols: Symbols | None = None) -> None:
        """With `symbols`, sizes may vary."""
        Builder.__init__(self)
        TorchDispatchMode.__init__(self)
        self.symbols, env = symbols, symbols.env if symbols else None
        self._fakes = FakeTensorMode(allow_fallback_kernels=False, allow_non_fake_inputs=True, shape_env=env)
        self._unguarded = symbols.giving_a_shape if symbols else contextlib.nullcontext
        self._held: dict[int, _Held] = {}  # by the tensor's id
        self._source = Source("", "")
        self.writes: dict[int, list[_Held]] = defaultdict(list)  # by memory: what operators have changed in place
        self.problems: list[str] = []  # one for each call that could not be read

    def fake(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: Any) -> torch.Tensor:
        """Give it a value with `hold`."""
        with torch.inference_mode(), self._fakes, self._unguarded():
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def result_of(self, tensor: torch.Tensor) -> Result:
        return Result(tuple(map(self.symbols.ours, tensor.shape) if self.symbols else tensor.shape), dtype_of(tensor))

    def hold(self, tensor: torch.Tensor, node: Node, source: Source) -> torch.Tensor:
        self.add(source, [node])
        self._held[id(tensor)] = _Held(tensor, node, len(self.writes[memory_of(tensor)]))
        return tensor

    @contextlib.contextmanager
    def reading(self, source: Source) -> Iterator[None]:
        """Operators that are called meanwhile, on held tensors, only add nodes."""
        self._source = source
        with torch.inference_mode(), self._fakes, self:
            yield

    def node_of(self, tensor: torch.Tensor) -> Node:
        """Its present value, after any writes through other views of its memory."""
        if not isinstance(tensor, FakeTensor):  # such as torch.tensor([1, 2])
            return lazy_constant(tuple(tensor.shape), dtype_of(tensor), lambda: tensor)
        _, node, seen = self._held[id(tensor)]
        for write in self.writes[memory_of(tensor)][seen:]:
            node = _overwritten(tensor, node, write)
        self.hold(tensor, node, self._source)
        return node

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, op._schema
        if op.namespace == "prim":  # a question, such as for the device
            return op(*args, **kwargs)
        given = dict(zip((x.name for x in schema.arguments), args, strict=False)) | kwargs
        values = [given.get(x.name, x.default_value) for x in schema.arguments]
        changed = tensors_in([value for x, value in zip(schema.arguments, values, strict=True) if x.is_write])
        operands = tree_map_only(torch.Tensor, self.node_of, values)
        if self.symbols:
            operands = tree_map_only((torch.SymInt, torch.SymFloat), self.symbols.ours, operands)
        if op in _NUMBERS and operands[0].foldable:
            return value_of(operands[0]).item()
        if len(changed) == 1 and (pure := _out_of_place(op)):
            return self._in_place(op, pure, args, kwargs)
        spelling = None if changed else _spelling_of(op) or _folding(op, operands) or _spelling_of(op, OF_SIZES)
        if not spelling and (op in _DECOMPOSITIONS or op._can_decompose()):
            with self:
                result = (op.decompose if op._can_decompose() else _DECOMPOSITIONS[op])(*args, **kwargs)
            if result is not NotImplemented:
                return result
        with self._unguarded():
            result = op(*args, **kwargs)
        results = tensors_in(result) + changed
        nodes = self._spelt(op, spelling, operands, results)
        for tensor, node in zip(results, nodes, strict=True):
            self.hold(tensor, node, self._source)
        for tensor in changed:
            self._write(tensor, self.node_of(tensor))
        return result

    def _spelt(self, op: Any, spelling: Any, operands: list[Any], results: list[torch.Tensor]) -> list[Node]:
        """A node for each result. A spelling may leave out the last ones, which are then opaque."""
        wanted = list(map(self.result_of, results))
        problem, listing = "only its first output is supported", dict[str, Any]()
        try:
            if not spelling:
                raise Unreadable(UNSUPPORTED)
            found = spelling(wanted[0] if len(wanted) == 1 else wanted, *operands)
            nodes = [cast(x, y.dtype) for x, y in zip(tree_leaves(found), wanted, strict=False)]
            if not all(same_shape(x.shape, y.shape) for x, y in zip(nodes, wanted, strict=False)):
                raise Unreadable("PyTorch gives it another shape than tvmtc does")
        except FAILURES as error:
            nodes, problem = [], explain(error)
            listing = {"kind": CONV} if op is torch.ops.aten.convolution.default else {}
            self.problems.append(problem)
        inputs = [x for x in tree_leaves(operands) if isinstance(x, Node)]
        return nodes + [opaque(inputs, self._source, problem, *y, **listing) for y in wanted[len(nodes) :]]

    def _in_place(self, op: Any, pure: Any, args: Sequence[Any], kwargs: Any) -> torch.Tensor:
        with self:
            result = pure(*args, **kwargs)
            result = result.to(args[0].dtype)
        node = self.node_of(result)
        if torch.Tag.inplace_view in op.tags:  # such as unsqueeze_, which changes no memory
            return self.hold(op(*args, **kwargs), node, self._source)
        return self._write(args[0], node)

    def _write(self, tensor: torch.Tensor, node: Node) -> torch.Tensor:
        self.writes[memory_of(tensor)].append(_Held(tensor, node, 0))
        return self.hold(tensor, node, self._source)


def _spelling_of(op: Any, table: Mapping[str, Callable[..., Any]] = SPELLINGS) -> Callable[..., Any] | None:
    name = op.overloadpacket.__name__
    return (table.get(op.__name__) or table.get(name)) if op.namespace == "aten" else None


@functools.cache
def _out_of_place(op: Any) -> Any:
    """Such as add for add_, if it takes the same arguments."""
    name, names = op.overloadpacket.__name__, [(x.name, str(x.type)) for x in op._schema.arguments]
    packet = getattr(torch.ops.aten, name[:-1], None) if op.namespace == "aten" and name.endswith("_") else None
    overloads = (getattr(packet, each) for each in (packet.overloads() if packet else ()))
    return next((x for x in overloads if [(a.name, str(a.type)) for a in x._schema.arguments] == names), None)


def _folding(op: Any, operands: list[Any]) -> Callable[..., Any] | None:
    """A spelling as constants, for a call that always gives the same."""
    fixed = all(x.foldable if isinstance(x, Node) else not extent.varies(x) for x in tree_leaves(operands))
    if not fixed or op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags or not op._schema.returns:
        return None

    def compute(at: int) -> torch.Tensor:
        real = tree_map_only(Node, lambda x: from_numpy(value_of(x).astype(x.dtype)), operands)
        named = zip(op._schema.arguments, tree_map_only(torch.device, lambda _: torch.device("cpu"), real), strict=True)
        pairs = [(x.name * x.kwarg_only, value) for x, value in named]
        return tensors_in(op(*(x for name, x in pairs if not name), **{name: x for name, x in pairs if name}))[at]

    def spelling(results: Result | list[Result], *_: Any) -> list[Node]:
        each = results if isinstance(results, list) else [results]
        return [lazy_constant(*y, functools.partial(compute, at)) for at, y in enumerate(each)]

    return spelling


def _overwritten(tensor: torch.Tensor, old: Node, write: _Held) -> Node:
    """The value of a tensor once another view of its memory has been written."""
    if extent.symbols([old.shape, write.node.shape]):
        return _overwritten_in_a_range(tensor, old, write)
    mine, theirs = _places(tensor), _places(write.tensor)
    if tensor.dtype != write.tensor.dtype or OPAQUE in (old.op, write.node.op):
        problem = "another view of its memory was changed in a way that tvmtc cannot follow"
        return opaque([old, write.node], write.node.source or Source("", ""), problem, old.shape, old.dtype)
    if np.array_equal(mine.ravel(), theirs.ravel()):
        return views.shaped(write.node, *old.shape)
    table = np.full(max(mine.max(initial=0), theirs.max(initial=0)) + 1, -1, np.int32)
    table[theirs.ravel()] = np.arange(theirs.size)
    if (sources := np.asarray(table[mine])).max(initial=-1) < 0:
        return old
    new = views.gather(views.shaped(write.node, -1), constant(np.maximum(sources, 0)), axis=0)
    return composites.select(constant(sources >= 0), new, old)


def _overwritten_in_a_range(tensor: torch.Tensor, old: Node, write: _Held) -> Node:
    """Only where both are all of the same memory, in its order."""
    whole = (x.dtype == tensor.dtype and x.is_contiguous() and x.storage_offset() == 0 for x in (tensor, write.tensor))
    if old.size == write.node.size and all(whole):
        return views.shaped(write.node, *old.shape)
    problem = RangeProblem("it writes into a part of a tensor, which takes only fixed sizes")
    return opaque([old, write.node], write.node.source or Source("", ""), problem, old.shape, old.dtype)


def _places(tensor: torch.Tensor) -> np.ndarray:
    """Where each element lies in its memory."""
    steps = (np.arange(size) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return np.asarray(sum(np.ix_(*steps), tensor.storage_offset()))
