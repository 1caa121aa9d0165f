"""A TFLite file as a Graph."""

from collections.abc import Mapping, Sequence

from tvmtc.graph import limits
from tvmtc.graph.cut import WHOLE, Cut
from tvmtc.graph.ir import CONSTANT, FAILURES, INPUT, Graph, Node, Source, Unreadable, constant, explain
from tvmtc.graph.ops import views
from tvmtc.graph.ops.composites import activated, select
from tvmtc.graph.readers.cutting import Cutter
from tvmtc.graph.readers.input_shapes import pin
from tvmtc.graph.readers.spelling import UNSUPPORTED, Builder, listed, missing, opaque
from tvmtc.graph.readers.tflite.call import Call, as_stored
from tvmtc.graph.readers.tflite.file import Operator, Stored, Subgraph, parse
from tvmtc.graph.readers.tflite.layers import kind_of, stored_as
from tvmtc.graph.readers.tflite.operators import SPELLINGS
from tvmtc.workload.extent import Size

_CONTROL, _DEEPEST_CALL = ("IF", "WHILE", "STABLEHLO_COMPOSITE"), 50
_HALF_NOTE = (
    "The file is float16-quantized: it stores fp16 weights behind DEQUANTIZE, and LiteRT computes in fp32. "
    "Those layers are read as fp16 with fp32 accumulation."
)
_HYBRID_NOTE = "Some layers have integer weights and float activations. They are read as float layers."
_STATE_NOTE = "Recurrent layers start from zeros in every call, where LiteRT goes on from the call before."


def read(
    data: bytes, input_shapes: Sequence[str], batch: int | None, cut: Cut = WHOLE, narrowed: Mapping[str, Size] = {}
) -> Graph:
    main, *others = parse(data)
    reader = _Reader([main, *others])
    cutter = Cutter(cut, main.inputs, (y for op in main.operators for y in op.outputs))
    pinned = pin({tensor.name: tensor.declared for tensor in main.inputs}, input_shapes, batch, cutter.inputs, narrowed)
    for tensor in main.inputs:
        reader.tensors[tensor] = Node(INPUT, (), {"name": tensor.name}, pinned.shapes[tensor.name], tensor.dtype)
        reader.add(Source("input", tensor.name), [reader.tensors[tensor]])
    inputs = [reader.tensors[tensor] for tensor in main.inputs]
    for op in main.operators:
        reader.read(op)
        cutter.feed(reader, op.outputs, pinned)
    for op in (op for subgraph in others for op in subgraph.operators if kind_of(op.code) and op not in reader.seen):
        layer = opaque([], _source(op), "it is outside the model's main graph", kind=kind_of(op.code))
        reader.add(_source(op), [layer])
    halves, integers = "float16" in reader.weights, any("int" in dtype for dtype in reader.weights)
    notes = [*pinned.notes, *[_HALF_NOTE] * halves, *[_HYBRID_NOTE] * integers, *[_STATE_NOTE] * reader.stateful]
    outputs = [(y.name, reader.tensor(y)) for y in main.outputs]
    return cutter.graph(reader, inputs, outputs, copies=pinned.copies, notes=notes)


class _Reader(Builder):
    def __init__(self, subgraphs: Sequence[Subgraph]) -> None:
        super().__init__()
        self.subgraphs, self.stateful, self._reads = subgraphs, False, 0
        self.seen: set[Operator] = set()
        self.weights: set[str] = set()  # the types that the file stores them in, for layers whose data is fp32

    def tensor(self, tensor: Stored) -> Node:
        if tensor not in self.tensors:
            if tensor.constant and tensor.read:
                node = Node(CONSTANT, (), {"read": tensor.read}, tensor.shape, tensor.dtype)
            elif tensor.constant:
                source, problem = Source("the constant", tensor.name), f"its type is {tensor.dtype}"
                node = opaque([constant(0)], source, problem, tensor.shape, tensor.dtype)
            else:
                node = missing(tensor.name)
            self.tensors[tensor] = node
        return self.tensors[tensor]

    def read(self, op: Operator, depth: int = 0) -> None:
        operands = [self.tensor(tensor) if tensor else None for tensor in op.inputs]
        self.seen.add(op)
        self._count()
        try:
            call = Call(op, operands, self.lengths)
            results = self._controlled(call, depth) if op.code in _CONTROL else self._spelt(call)
            results = self.lengths.follow(results, _source(op))
        except FAILURES as error:
            results = self._unread(op, list(filter(None, operands)), explain(error))
        self.add(_source(op), results)
        self.tensors.update(zip(op.outputs, results, strict=True))

    def _controlled(self, op: Call, depth: int) -> list[Node]:
        """A composite is the subgraph that defines it. A loop is unrolled, and an IF on data runs both branches."""
        values = list(map(op.raw, range(len(op.operands))))

        def enter(role: str, inputs: Sequence[Node]) -> list[Node]:
            if depth > _DEEPEST_CALL:
                raise Unreadable("it calls itself")
            self._count()
            body = self.subgraphs[op.get(f"{role}SubgraphIndex")]
            self.tensors.update(zip(body.inputs, inputs, strict=True))
            for inner in body.operators:
                self.read(inner, depth + 1)
            return list(map(self.tensor, body.outputs))

        if op.code == "WHILE":
            while (going := enter("Cond", values)[0]).foldable and listed(going)[0]:
                values = enter("Body", values)
            if not going.foldable:
                raise Unreadable("the data decides how often it runs")
        elif op.code != "IF":
            values = enter("Decomposition", values)
        elif values[0].foldable:
            values = enter("Then" if op.numbers(0)[0] else "Else", values[1:])
        else:
            pairs = list(zip(enter("Then", values[1:]), enter("Else", values[1:]), strict=True))
            if any(a.shape != b.shape or self.lengths.of(a) or self.lengths.of(b) for a, b in pairs):
                raise Unreadable("its branches give different shapes")
            values = [select(views.shaped(values[0]), *pair) for pair in pairs]
        return [y for y, _ in zip(values, op.file.outputs, strict=True)]

    def _count(self) -> None:
        self._reads += 1
        limits.require_at_most(limits.NODES, self._reads, "nodes")

    def _spelt(self, op: Call) -> list[Node]:
        if op.code not in SPELLINGS:
            raise Unreadable(UNSUPPORTED)
        found, activation = SPELLINGS[op.code](op), op.activation()
        op.require_all_read()
        self.stateful |= any(x.variable for x in op.file.inputs if x)
        if kind_of(op.code) and op.file.outputs[0].dtype == "float32":
            self.weights.add(stored_as(op[1]))
        results = zip(
            found if isinstance(found, list) else [activated(activation, found)], op.file.outputs, strict=True
        )
        return [as_stored(y, tensor) for y, tensor in results]

    def _unread(self, op: Operator, operands: list[Node], problem: str) -> list[Node]:
        """The file's own shapes hold if the operator sees what the converter saw, and that knew all but the batch."""
        unchanged = all(self.tensors[x].known_shape == x.shape for x in op.inputs if x)
        results = list[Node]()
        for y in op.outputs:
            shape = y.shape if unchanged and all(isinstance(size, int) for size in (y.declared or ())[1:]) else None
            listing = {"kind": kind} if (kind := kind_of(op.code)) and not results else {}
            results.append(opaque(operands, _source(op), problem, shape, y.dtype, **listing))
        return results


def _source(op: Operator) -> Source:
    return Source(op.code, op.outputs[0].name if op.outputs else "")
