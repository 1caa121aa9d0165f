"""A library as a model repository for NVIDIA's Triton Inference Server, whose Python backend runs it."""

import re
from pathlib import Path

from tvmtc.errors import UserError
from tvmtc.exporting.manifest import Manifest, TensorSpec
from tvmtc.exporting.shapes import Shapes
from tvmtc.text import printable
from tvmtc.workload import extent

_TYPES = {f"{kind}{bits}": f"{kind.upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_TYPES |= {"float16": "FP16", "float32": "FP32", "float64": "FP64", "bool": "BOOL"}
LIBRARY = "1/library.so"  # Python would import a model.so in place of model.py
_QUEUE_US = 100


def name_of(described: Manifest) -> str:
    """It is a folder's name, and a part of a URL."""
    return re.sub(r"[^\w-]", "_", described.model, flags=re.ASCII)[:100] or "model"


def files(described: Manifest) -> dict[str, bytes | Path]:
    """All but the library, by their paths in the model's folder."""
    return {"config.pbtxt": _config(described).encode(), "1/model.py": Path(__file__).with_name("triton_model.py.in")}


def _config(described: Manifest) -> str:
    """Triton joins requests along the first axis of every tensor, if their other sizes are equal."""
    shapes = Shapes(described)
    batch, tensors = shapes.copies, [*shapes.inputs, *shapes.outputs]
    joins = extent.varies(batch) and extent.least(batch) == 1 and all(x.shape[:1] == [batch] for x in tensors)
    lines = ['backend: "python"', f"max_batch_size: {extent.most(batch) if joins else 0}"]
    for role, specs in (("input", shapes.inputs), ("output", described.results_among(shapes.outputs))):
        for spec in specs:
            open_ended = role == "output" and spec.name in described.shapes
            sizes = [-1 if open_ended or extent.varies(x) else x for x in spec.shape] or [1]  # Triton has no scalars
            lines.append(f"{role} {{ {_tensor(spec, sizes[joins:])} }}")
    lines += [f"dynamic_batching {{ max_queue_delay_microseconds: {_QUEUE_US} }}"] * bool(joins)
    lines += ["# The model finds the first visible GPU by itself.", "instance_group { count: 1 kind: KIND_MODEL }"]
    return "".join(f"{line}\n" for line in lines)


def _tensor(spec: TensorSpec, sizes: list[int]) -> str:
    if spec.dtype not in _TYPES:
        problem = f"'{printable(spec.name)}' is {spec.dtype}, which Triton cannot hand to NumPy"
        raise UserError(problem, "give the model float32 or float16 inputs and outputs")
    name = "".join(chr(x) if 32 <= x < 127 and x not in b'"\\' else f"\\{x:03o}" for x in spec.name.encode())
    dims = f"dims: {sizes}" if sizes else "dims: [1] reshape { shape: [] }"  # a batch of single values
    return f'name: "{name}" data_type: TYPE_{_TYPES[spec.dtype]} {dims}'
