"""An nn.Module as the content of a .pt2 file, which is read like any other and which a run can keep."""

import inspect
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import keystr, tree_leaves_with_path

from tvmtc.errors import UserError, brief
from tvmtc.graph.readers.fx.tensors import from_numpy, input_name, tensors_in
from tvmtc.graph.readers.input_shapes import pin

_STATEFUL = (torch.nn.modules.batchnorm._BatchNorm, torch.nn.modules.dropout._DropoutNd)


def saved(model: Any, example_inputs: Any, ranges: Sequence[str] = ()) -> tuple[str, bytes]:
    """Its name too. `example_inputs` is a tensor, a tuple of arguments or a dict of them by name.

    A module is traced for any size on the axes that the `ranges`, which are texts of --input-shape, change.
    """
    if isinstance(model, torch.export.ExportedProgram):
        if example_inputs is not None:
            raise UserError("an ExportedProgram has its own inputs", "drop example_inputs")
        name, program = "program", model
    else:
        name, program = type(model).__name__, _exported(model, example_inputs, ranges)
    content = io.BytesIO()
    torch.export.save(program, content)
    return name, content.getvalue()


def as_examples(model: Any, inputs: Mapping[str, np.ndarray]) -> Any:
    """A library's inputs, as the model that it was made from takes them."""
    if not isinstance(model, torch.nn.Module):
        return None
    place = next((x.device for x in model.parameters()), "cpu")
    tensors = {name: from_numpy(x).to(place) for name, x in inputs.items()}
    return tensors if tensors.keys() <= inspect.signature(model.forward).parameters.keys() else tuple(tensors.values())


def _dense(weight: torch.Tensor) -> torch.Tensor:
    copy = weight.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return torch.nn.Parameter(copy, requires_grad=False) if isinstance(weight, torch.nn.Parameter) else copy


def _dynamic_axes(module: torch.nn.Module, args: Sequence[Any], kwargs: Any, ranges: Sequence[str]) -> Any:
    """The tensors have the names that the program will give them."""
    try:
        given = inspect.signature(module.forward).bind(*args, **kwargs).arguments
    except TypeError as error:
        raise UserError(
            f"{type(module).__name__} does not take those inputs: {error}", "check example_inputs"
        ) from None
    leaves = (pair for pair in tree_leaves_with_path(dict(given)) if torch.is_tensor(pair[1]))
    tensors = {input_name(keystr(path)): x for path, x in leaves}
    found = torch.export.ShapesCollection()
    for name, shape in pin({name: tuple(x.shape) for name, x in tensors.items()}, ranges, None).shapes.items():
        changed = (axis for axis in range(1, len(shape)) if shape[axis] != tensors[name].shape[axis])
        found[tensors[name]] = dict.fromkeys(changed, torch.export.Dim.DYNAMIC)
    return found


def _exported(module: torch.nn.Module, example_inputs: Any, ranges: Sequence[str]) -> Any:
    name = type(module).__name__
    if example_inputs is None:
        raise UserError(f"the sizes of {name}'s inputs are unknown", "give example_inputs=(x,)")
    if any(isinstance(each, _STATEFUL) and each.training for each in module.modules()):
        raise UserError(f"{name} is in training mode", "call its eval() first")
    args = example_inputs if isinstance(example_inputs, tuple | list) else [example_inputs]
    args, kwargs = ([], dict(example_inputs)) if isinstance(example_inputs, Mapping) else (args, {})
    dynamic = _dynamic_axes(module, args, kwargs, ranges) if ranges else None
    # Its result may be of a class that cannot be saved, and only the tensors in that are needed.
    hook = module.register_forward_hook(lambda _, inputs, result: tuple(tensors_in(result)))
    try:
        with torch.no_grad():
            program = torch.export.export(module, tuple(args), kwargs, dynamic_shapes=dynamic, strict=False)
    except Exception as error:  # of the model's own code, or of tracing it
        if dynamic and (cause := re.search(r"^ *- (.*?)(?:\. |$)", str(error), re.MULTILINE)):
            problem = f"PyTorch cannot export {name} for that range: {cause[1]:.200}"
            raise UserError(problem, "give that axis one size, or an example that has more than 1 there") from error
        fix = "check example_inputs; torch.export.export(model, example_inputs) gives the whole message"
        raise UserError(f"PyTorch cannot export {name}: {brief(error)}", fix) from error
    finally:
        hook.remove()
    for weights in (program.state_dict, program.constants):  # saving moves them from a GPU, and keeps their old strides
        weights.update({key: _dense(x) for key, x in weights.items() if torch.is_tensor(x)})
    # A run is made to be handed on, so it keeps neither the user's data nor the paths of their source.
    program.example_inputs = None
    for graph in (each.graph for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule)):
        for node in graph.nodes:
            node.meta = {key: value for key, value in node.meta.items() if key not in ("stack_trace", "from_node")}
    return program
