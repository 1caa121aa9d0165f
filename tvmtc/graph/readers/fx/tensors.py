"""PyTorch's tensors beside NumPy's arrays and the graph's constants."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (it gives NumPy bfloat16)
import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from tvmtc.graph.ir import CONSTANT, Node
from tvmtc.workload.index import Shape


class Result(NamedTuple):
    """What PyTorch says that a call gives."""

    shape: Shape
    dtype: str


def dtype_of(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(value) if isinstance(x, torch.Tensor)]


def memory_of(tensor: torch.Tensor) -> int:
    """The same for a tensor and its views."""
    return int(tensor.untyped_storage()._cdata)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """By its bytes, since PyTorch converts no bfloat16."""
    flat = tensor.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    return np.asarray(flat.view(torch.uint8).numpy()).view(dtype_of(tensor)).reshape(tuple(tensor.shape))


def from_numpy(array: np.ndarray) -> torch.Tensor:
    flat = torch.from_numpy(array.flatten().view(np.uint8))
    return flat.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def lazy_constant(shape: Shape, dtype: str, make: Callable[[], torch.Tensor]) -> Node:
    """`make` gives the real tensor, once its values are needed."""

    def read() -> np.ndarray:
        with _disable_current_modes(), torch.no_grad():
            return to_numpy(make())

    return Node(CONSTANT, (), {"read": read}, shape, dtype)


def input_name(place: str) -> str:
    """What torch.export calls the tensor at a place among the arguments, such as xs_0 for ['xs'][0]."""
    return "_".join(re.findall(r"\w+", place)).lower()
