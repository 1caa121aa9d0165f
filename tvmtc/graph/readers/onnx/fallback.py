"""What ONNX itself knows of a node that we cannot spell: its function, its shapes, and its value on constants."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from tvmtc.errors import brief
from tvmtc.graph import limits
from tvmtc.graph.ir import Node, Unreadable, constant, operator
from tvmtc.graph.readers.onnx.call import Call
from tvmtc.graph.readers.onnx.file import DTYPES, TYPE_NUMBERS, declared_shape, subgraphs
from tvmtc.graph.reference import small_value, value_of
from tvmtc.graph.value import Value
from tvmtc.text import printable
from tvmtc.workload.conv import Shape
from tvmtc.workload.expression import COMPUTED_IN
from tvmtc.workload.extent import varies

Kind = tuple[Shape | None, str]  # a tensor's shape and type, as far as they are known
#: ONNX's native code divides by these, or indexes with them, and not every release checks them first.
_POSITIVE = ("strides", "dilations", "kernel_shape", "blocksize", "num_outputs", "group")
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


def _alone(op: Call) -> Any:
    """The node, with a name of its own for each operand and result."""
    for name in _POSITIVE:
        if np.min(op.get(name, 1)) < 1:
            raise Unreadable(f"its {name} is not positive")
    inputs = [f"x{at}" * bool(x) for at, x in enumerate(op.inputs)]
    node = helper.make_node(op.code, inputs, [f"y{at}" * bool(name) for at, name in enumerate(op.proto.output)])
    node.attribute.extend(op.proto.attribute)
    return node


def _type(x: Node | None) -> Any:
    if not x:
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(TYPE_NUMBERS[x.dtype], [str(n) if varies(n) else n for n in x.shape])


def function_of(op: Call) -> Any:
    """The function that defines a standard operator, if there is one."""
    if not (schema := op.schema) or op.code.startswith(_RANDOM):
        return None

    def nearest(versions: list[int]) -> int:
        """A function that was written for a later operator set means the same."""
        return max((version for version in versions if version <= op.version), default=min(versions))

    if versions := schema.function_opset_versions:
        data = schema.get_function_with_opset_version(nearest(versions))
    elif versions := schema.context_dependent_function_opset_versions:
        node, types = _alone(op).SerializeToString(), [_type(x).SerializeToString() for x in op.inputs]
        data = schema.get_context_dependent_function_with_opset_version(nearest(versions), node, types)
    else:
        return None
    return onnx.FunctionProto.FromString(data)


def body_of(function: Any, op: Call) -> Iterator[Any]:
    """Its nodes, with the call's attributes in place of references to them."""
    assert op.schema
    given = {name: x.default_value for name, x in op.schema.attributes.items()} | {
        x.name: x for x in op.proto.attribute
    }
    if unknown := given.keys() - op.schema.attributes.keys():
        raise Unreadable(f"its attribute {printable(min(unknown), 40)} is unknown")
    for node in function.node:
        for each in (node, *nested(node)):
            for attribute in [x for x in each.attribute if x.ref_attr_name]:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
                if not attribute.type:  # it was left out, and has no default
                    each.attribute.remove(attribute)
        yield node


def nested(proto: Any) -> Iterator[Any]:
    """The nodes in a node's branches and bodies."""
    for graph in subgraphs(proto):
        for inner in graph.node:
            yield inner
            yield from nested(inner)


def infer(op: Call) -> list[Kind]:
    """For each output."""
    given = {f"x{at}": x for at, x in enumerate(op.inputs) if x}
    values = {name: small_value(x) for name, x in given.items() if x.foldable}
    known = {name: numpy_helper.from_array(x.astype(given[name].dtype)) for name, x in values.items() if x is not None}
    types = {name: _type(x) for name, x in given.items()}
    try:
        found = onnx.shape_inference.infer_node_outputs(op.schema, _alone(op), types, known)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        found = {}
    return [kind_of(found.get(f"y{at}", onnx.TypeProto()), {}) for at in range(len(op.proto.output))]


def kind_of(proto: Any, symbols: dict[str, int]) -> Kind:
    declared, dtype = declared_shape(proto), DTYPES.get(proto.tensor_type.elem_type, "")
    sizes = tuple(symbols.get(size, 0) if isinstance(size, str) else size for size in declared or ())
    known = declared is not None and len(sizes) <= limits.RANK and all(0 < size <= limits.SIZE for size in sizes)
    return sizes if known else None, dtype


def folded(op: Call, kinds: list[Kind]) -> list[Node] | None:
    """The outputs as constants, if ONNX's reference evaluator can work them out."""
    operands = [x for x in op.inputs if x]
    plain = all(x.type not in (AttributeProto.GRAPH, AttributeProto.TENSOR) for x in op.proto.attribute)
    if not (op.schema and plain and operands and all(x.foldable for x in operands)) or op.code.startswith(_RANDOM):
        return None
    if any(dtype not in COMPUTED_IN for (_, dtype), name in zip(kinds, op.proto.output, strict=True) if name):
        return None
    call: dict[str, Any] = {"node": _alone(op), "version": op.version, "types": [x.dtype for x in operands]}
    if any(shape is None for shape, _ in kinds):  # only the values tell, as for Unique
        arrays = list(map(value_of, operands))
        return [constant(_run(*arrays, **call, output=at) if name else 0) for at, name in enumerate(op.proto.output)]
    return [_evaluated(*operands, **call, output=at, kind_of_result=kind) for at, kind in enumerate(kinds)]


def _run(*arrays: np.ndarray, node: Any, version: int, types: list[str], output: int, **_: Any) -> np.ndarray:
    from onnx.reference import ReferenceEvaluator  # slow to import

    feeds = {name: x.astype(dtype) for name, x, dtype in zip(filter(None, node.input), arrays, types, strict=True)}
    inputs, outputs = (
        [helper.make_empty_tensor_value_info(name) for name in names] for names in (feeds, [f"y{output}"])
    )
    try:
        with np.errstate(all="ignore"):
            evaluator = ReferenceEvaluator(helper.make_graph([node], "fold", inputs, outputs), {"": version})
            return np.asarray(evaluator.run(None, feeds)[0])
    except Exception as error:  # each of its operators fails in a way of its own
        raise Unreadable(f"ONNX cannot evaluate a {node.op_type} node: {brief(error, 80)}") from None


@operator(numpy=_run)
def _evaluated(*operands: Value, kind_of_result: tuple[Shape, str], **_: Any) -> Value:
    def element(index: object) -> Any:
        raise Unreadable("it is too large to be worked out ahead of time")

    return Value(*kind_of_result, element)
