"""Importing TVM in half the time. Every worker pays for it."""

import importlib
import inspect
import sys
import types
from typing import Any

_LOADER = "tvm.backend._autoload_backends"
NO_FILES = (
    "<ast>",
    "<string>",
    "<frozen runpy>",
    "<frozen importlib._bootstrap>",
    "<frozen importlib._bootstrap_external>",
)
_NAMED = "tirx.s_tir.ldg32"


def import_tvm() -> None:
    """TVM's first error costs 0.3 s or more, for the symbols of its backtrace. Its import makes over a hundred."""
    # TVMScript inspects the stack for each function, and a frame that has no file sends that through every module.
    inspect.modulesbyfile.update(dict.fromkeys(NO_FILES, ""))
    if "tvm" in sys.modules:
        return
    # It imports PyTorch wherever that is installed, which takes seconds. Its own users have it loaded.
    # It also tries its distributed runtime before the library is there.
    hidden = [x for x in ("torch", "tvm.runtime.disco") if sys.modules.setdefault(x, None) is None]  # type: ignore[arg-type]
    # Its variable for putting off the back ends would reach any worker that another thread starts meanwhile.
    sys.modules[_LOADER] = types.SimpleNamespace(_autoload_backends=lambda: None)  # type: ignore[assignment]
    try:
        try:
            importlib.import_module("tvm")
        finally:
            del sys.modules[_LOADER]
        _load_backends()
    finally:
        for name in hidden:
            del sys.modules[name]


def _load_backends() -> None:
    """Each names its operators for the printer, and learns from errors which are missing or have a name."""
    from tvm.ir import Op
    from tvm.tirx.script.builder import ir as builder

    name_all, get = builder._register_script_namespace_printer_names, Op.get

    def name_those_that_exist(*arguments: Any) -> None:
        Op.get = staticmethod((set(Op.list_op_names()) - {_NAMED}).remove)  # its result is not used
        try:
            name_all(*arguments)
        finally:
            Op.get = staticmethod(get)

    builder._register_script_namespace_printer_names = name_those_that_exist
    try:
        importlib.import_module(_LOADER)._autoload_backends()
    finally:
        builder._register_script_namespace_printer_names = name_all
