"""The tensor intrinsics that the default rules name, without the seconds that TVM takes to define all it has."""

import ast
import base64
import functools
import importlib
import threading
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from tvmtc.compat.core import tvm

_SHORT = {"float16": "f16", "float32": "f32", "int8": "s8", "int32": "s32"}
_WMMA_TYPES = (("float16", "float32"), ("float16", "float16"), ("int8", "int32"))
_LOCK = threading.Lock()


def wmma_groups(operand_type: str, sum_type: str) -> list[dict[str, str]]:
    """What MultiLevelTilingTensorCore takes for these types, with B as (k, n) and as (n, k); empty if TVM has none."""
    if (operand_type, sum_type) not in _WMMA_TYPES:
        return []
    operand, total = _SHORT[operand_type], _SHORT[sum_type]
    return [
        {
            "init": f"wmma_fill_16x16x16_{total}",
            "load_a": f"wmma_load_16x16x16_{operand}_a_shared_dyn",
            "load_b": f"wmma_load_16x16x16_{operand}_b{transposed}_shared_dyn",
            "compute": f"wmma_sync_16x16x16_{operand}{operand}{total}{transposed}",
            "store": f"wmma_store_16x16x16_{total}_shared_dyn",
        }
        for transposed in ("", "_trans")
    ]


def load_intrinsics(names: Iterable[str] | None = None) -> None:
    """Register some of TVM's CUDA intrinsics, in 0.05 s each. By default, those for fp16 with fp32 sums."""
    if names is None:
        names = [name for group in wmma_groups("float16", "float32") for name in group.values()]
    with _LOCK:
        for name in names:
            if tvm.s_tir.TensorIntrin.get(name, allow_missing=True) is None:
                _registrations()[name]()


def load_all_intrinsics() -> None:
    importlib.import_module("tvm.s_tir.tensor_intrin.cuda")


def save_intrinsics(names: Iterable[str]) -> dict[str, str]:
    """As text, those that `load_intrinsics` would not find in another process."""
    with _LOCK:
        found = {name: tvm.s_tir.TensorIntrin.get(name) for name in names if name not in _registrations()}
    texts = {name: tvm.ir.save_json([each.desc, each.impl]) for name, each in found.items()}
    return {name: base64.b64encode(zlib.compress(text.encode())).decode() for name, text in texts.items()}


def restore_intrinsics(saved: Mapping[str, str]) -> None:
    for name, text in saved.items():
        description, implementation = tvm.ir.load_json(zlib.decompress(base64.b64decode(text)).decode())
        tvm.s_tir.TensorIntrin.register(name, description, implementation, override=True)


@functools.cache
def _registrations() -> dict[str, Callable[[], None]]:
    """Run TVM's file of CUDA intrinsics, holding back each registration: they parse two TVMScript functions apiece."""
    path = Path(tvm.s_tir.__file__).with_name("tensor_intrin") / "cuda.py"
    scope: dict[str, Any] = {"__name__": __name__}
    held: dict[str, Callable[[], None]] = {}

    def run(statement: ast.stmt) -> None:
        exec(compile(ast.Module([statement], []), path, "exec"), scope)

    for statement in ast.parse(path.read_text()).body:
        match statement:
            case ast.Expr(value=ast.Call(func=ast.Attribute(attr="register"), args=[name, *_])):
                key = scope[name.id] if isinstance(name, ast.Name) else ast.literal_eval(name)
                held[key] = functools.partial(run, statement)
            case ast.FunctionDef(decorator_list=[_, *_]):
                pass  # a global function, which wmma does not use and which cannot be registered twice
            case _:
                run(statement)

    # Whoever imports that file later (dlight, TVM's builder) registers the same names, which TVM would refuse.
    register = tvm.s_tir.TensorIntrin.register
    tvm.s_tir.TensorIntrin.register = staticmethod(
        lambda name, desc, impl, override=False: register(name, desc, impl, override or name in held)
    )
    return held
