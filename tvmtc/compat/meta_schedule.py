"""MetaSchedule, with a quick start and traces as plain data."""

import sys
import threading
import types
from typing import Any

from tvmtc.compat.core import tvm, tvm_ffi
from tvmtc.compat.intrinsics import load_intrinsics

# isort: split
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule, Trace
from tvm.s_tir import meta_schedule as ms

__all__ = ["Schedule", "Trace", "derived_object", "load_intrinsics", "ms", "trace_to_json", "tune_context"]

_ALL_INTRINSICS = "tvm.s_tir.tensor_intrin"
_LOCK = threading.Lock()

# Each call into TVM gives up the GIL, even to index an array. Python code that reads traces on the search's threads
# would then spend its time queueing to get the GIL back.
tvm_ffi._ffi_api.ArrayGetItem.release_gil = False
tvm_ffi._ffi_api.ArraySize.release_gil = False
tvm.s_tir.schedule._ffi_api.TraceGetDecision.release_gil = False


def tune_context(**kwargs: Any) -> Any:
    """`ms.TuneContext`, kept from importing the intrinsics of every back end, which takes seconds."""
    with _LOCK:
        blank = types.ModuleType(_ALL_INTRINSICS)
        hidden = sys.modules.setdefault(_ALL_INTRINSICS, blank) is blank
        try:
            return ms.TuneContext(**kwargs)
        finally:
            if hidden:
                del sys.modules[_ALL_INTRINSICS]


def trace_to_json(trace: Any) -> Any:
    """A trace as lists, numbers and strings. `Trace.as_json` leaves TIR constants in it, which `json` refuses."""
    return _plain(trace.as_json())


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, tvm.tirx.IntImm | tvm.tirx.FloatImm):
        return value.value
    return str(value) if isinstance(value, str) else value
