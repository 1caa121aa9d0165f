"""Importing TVM in half the time. Every worker pays for it."""

import importlib
import os
import sys
from typing import Any

_AUTOLOAD = "TVM_DEVICE_BACKEND_AUTOLOAD"
_NAMED = "tirx.s_tir.ldg32"


def import_tvm() -> None:
    """TVM's first error costs 0.3 s or more, for the symbols of its backtrace. Its import makes over a hundred."""
    if "tvm" in sys.modules:
        return
    # It imports PyTorch wherever that is installed, which takes seconds. Its own users have it loaded.
    # It also tries its distributed runtime before the library is there.
    hidden = [x for x in ("torch", "tvm.runtime.disco") if sys.modules.setdefault(x, None) is None]  # type: ignore[arg-type]
    asked, os.environ[_AUTOLOAD] = os.environ.get(_AUTOLOAD), "0"
    try:
        try:
            importlib.import_module("tvm")
        finally:
            del os.environ[_AUTOLOAD]
            os.environ.update({} if asked is None else {_AUTOLOAD: asked})
        _load_backends()
    finally:
        for name in hidden:
            del sys.modules[name]


def _load_backends() -> None:
    """Each names its operators for the printer, and learns from errors which are missing or have a name."""
    from tvm.backend import _autoload_backends as loader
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
        loader._AUTO_LOAD_DONE = False
        loader._autoload_backends()
    finally:
        builder._register_script_namespace_printer_names = name_all
