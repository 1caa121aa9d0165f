"""The files of `torch.export.save`: a program as JSON, and the bytes of its weights.

`torch.export.load` would unpickle parts of the file, evaluate its sizes as Python and load native code from it. Here
only data is read, and nothing is called but ATen's operators and arithmetic on sizes.
"""

import functools
import io
import json
import math
import operator
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._export.serde import serialize

from tvmtc.errors import UserError
from tvmtc.graph import limits
from tvmtc.graph.ir import Source
from tvmtc.graph.readers.fx.tensors import tensors_in
from tvmtc.graph.readers.input_shapes import Declared

SAVE_AGAIN = "save it again with torch.export.save, in PyTorch 2.9 or later"
_SCHEMA = 8  # the major version of the JSON
_CPU = torch.device("cpu")
_ENUMS = {
    "as_scalar_type": serialize._SERIALIZE_TO_TORCH_DTYPE,
    "as_layout": serialize._SERIALIZE_TO_TORCH_LAYOUT,
    "as_memory_format": serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT,
}
_OPERATORS = "add sub mul truediv floordiv mod neg pos eq ne lt le gt ge and_ or_"
_ON_SIZES: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _OPERATORS.split()},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc")},
    **{f"torch.{name}": getattr(torch, name) for name in ("sym_max", "sym_min", "sym_float", "sym_int", "sym_not")},
    **{"torch._sym_sqrt": torch._sym_sqrt, "_operator.pow": lambda a, b: torch.sym_float(a) ** b},
    "torch.ops.aten.sym_size.int": lambda x, axis: x.shape[axis],
    "torch.ops.aten.sym_numel.default": lambda x: x.numel(),
}


class Call(NamedTuple):
    source: Source
    function: Callable[..., Any] | None  # None if it is no operator of ATen's
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: list[str]
    scope: dict[str, Any]  # the values of its graph so far

    def keep(self, result: Any) -> None:
        self.scope.update(zip(self.outputs, tensors_in(result) or [result], strict=False))


class Archive:
    """Tensors are known by their names in the program. Whatever device it names, they are on the CPU."""

    def __init__(self, data: bytes) -> None:
        self._zip = zipfile.ZipFile(io.BytesIO(data))
        self._files = {each.filename.partition("/")[2]: each for each in self._zip.infolist()}
        if "models/model.json" not in self._files or "data/weights/model_weights_config.json" not in self._files:
            raise UserError("it holds no exported program with weights as plain bytes", SAVE_AGAIN)
        limits.require_at_most(limits.MODEL_BYTES, sum(x.file_size for x in self._files.values()), "bytes unpacked")
        program = json.loads(self._read("models/model.json"))
        if (version := program["schema_version"]["major"]) != _SCHEMA:
            raise UserError(f"it has format {int(version)}; this tvmtc reads {_SCHEMA}", "upgrade tvmtc")
        self._graph, signature = (program["graph_module"][key] for key in ("graph", "signature"))
        self.ranges = {name: (x["min_val"], x["max_val"]) for name, x in program["range_constraints"].items()}
        self.guards: list[str] = program.get("guards_code") or []  # what else its sizes must meet, as Python
        limits.require_at_most(limits.NODES, len(self._graph["nodes"]), "nodes")
        self.inputs, self.weights = list[str](), dict[str, Callable[[], torch.Tensor]]()
        stored: dict[str, tuple[str, Any]] = {}
        for folder in ("weights", "constants"):
            config = json.loads(self._read(f"data/{folder}/model_{folder}_config.json"))["config"]
            stored |= {name: (folder, entry) for name, entry in config.items()}
        for kind, spec in map(_only, signature["input_specs"]):
            folder, entry = stored.get(spec.get(f"{kind}_name"), ("", {"use_pickle": True}))
            if kind == "user_input" and "as_tensor" in spec["arg"]:
                self.inputs.append(spec["arg"]["as_tensor"]["name"])
            elif not entry["use_pickle"]:
                self.weights[spec["arg"]["name"]] = functools.partial(self._weight, folder, entry)
            elif kind != "constant_input":
                problem = "it takes or holds an object that is no plain tensor, and tvmtc unpickles nothing"
                raise UserError(problem, "export a model whose inputs and weights are plain tensors")
        outputs = [_only(spec) for spec in signature["output_specs"]]
        self.outputs = [name for kind, spec in outputs if kind == "user_output" for name in _names(spec["arg"])]
        self.outputs = [name for name in self.outputs if name in self._graph["tensor_values"]]
        self.has_state = any(kind not in ("user_output", "user_input_mutation") for kind, _ in outputs)

    def dtype(self, name: str) -> torch.dtype:
        return _ENUMS["as_scalar_type"][self._graph["tensor_values"][name]["dtype"]]

    def sizes(self, name: str) -> Declared:
        return tuple(map(_size, self._graph["tensor_values"][name]["sizes"]))

    def calls(self, values: dict[str, Any], graph: Any = None) -> Iterator[Call]:
        """Each call in turn, on the `values` so far. Whoever makes it must `keep` its result."""
        for node in (graph or self._graph)["nodes"]:
            target, outputs = node["target"], [name for each in node["outputs"] for name in _names(each)]
            given = [(each["name"] * (each["kind"] == 2), _value(each["arg"], values)) for each in node["inputs"]]
            args = [x for name, x in given if not name]
            if target == "torch.ops.higher_order.wrap_with_set_grad_enabled":
                body = args[1]["graph"]
                inner = dict(zip((_names(each)[0] for each in body["inputs"]), args[2:], strict=True))
                yield from self.calls(inner, body)
                values.update(zip(outputs, (_value(each, inner) for each in body["outputs"]), strict=True))
                continue
            stack = node["metadata"].get("nn_module_stack", "")
            module = "" if stack.startswith("_empty") else "".join(stack.rpartition(";")[2].split(",")[1:2])
            source = Source(target.removeprefix("torch.ops.").removesuffix(".default"), "".join(outputs[:1]), module)
            if function := _aten(target):  # an argument that has its default may be left out before another
                named = {each["name"]: x for each, (_, x) in zip(node["inputs"], given, strict=True)}
                yield Call(source, function, *_bound(function, named), outputs, values)
            else:
                yield Call(source, _ON_SIZES.get(target), args, {name: x for name, x in given if name}, outputs, values)

    def _read(self, name: str) -> bytes:
        return self._zip.read(self._files[name])

    def _weight(self, folder: str, entry: Mapping[str, Any]) -> torch.Tensor:
        meta = entry["tensor_meta"]
        try:
            data = bytearray(self._read(f"data/{folder}/{entry['path_name']}"))
        except zipfile.BadZipFile as error:
            raise ValueError(error) from None
        flat = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)
        sizes, strides = (list(map(_size, meta[key])) for key in ("sizes", "strides"))
        dtype = _ENUMS["as_scalar_type"][meta["dtype"]]
        return flat.view(dtype).as_strided(sizes, strides, _size(meta["storage_offset"]))


def _only(union: Mapping[str, Any]) -> tuple[str, Any]:
    (entry,) = union.items()
    return entry


def _size(size: Mapping[str, Any]) -> int | str:
    """A number, or the name of a dynamic size. One that follows from others has none."""
    if "as_int" in size:
        return int(size["as_int"])
    symbol = re.fullmatch(r"Symbol\('(\w+)'[^()]*\)", size["as_expr"]["expr_str"])
    return symbol[1] if symbol else ""


def _names(argument: Mapping[str, Any]) -> list[str]:
    kind, value = _only(argument)
    entries = value if kind == "as_tensors" else [value] if isinstance(value, dict) else []
    return [str(each.get("name") or each.get("as_name", "")) for each in entries]


def _value(argument: Mapping[str, Any], values: Mapping[str, Any]) -> Any:
    kind, value = _only(argument)
    if kind in ("name", "as_name"):
        return values[value]
    if isinstance(value, list):
        return [_value(each if isinstance(each, dict) else {kind[:-1]: each}, values) for each in value]
    if kind == "as_tensor" or kind.startswith(("as_sym_", "as_optional_")):
        return _value(value, values)
    if kind in _ENUMS:
        return _ENUMS[kind][value]
    return float(value) if kind == "as_float" else {"as_none": None, "as_device": _CPU}.get(kind, value)


def _aten(target: str) -> Any:
    """Only those of the dispatcher that touch no file. TorchScript's own, such as `save`, are in the same table."""
    found = target not in _ON_SIZES and re.fullmatch(r"torch\.ops\.aten\.(\w+)\.(\w+)", target)
    if not (found and torch._C._dispatch_has_kernel(f"aten::{found[1]}.{found[2]}".removesuffix(".default"))):
        return None
    op = getattr(getattr(torch.ops.aten, found[1]), found[2])
    return None if any(x.name == "filename" for x in op._schema.arguments) or found[1] == "_print" else op


def _bound(op: Any, named: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    positional: Sequence[Any] = [x for x in op._schema.arguments if not x.kwarg_only]
    return [named.pop(x.name, x.default_value) for x in positional], named
