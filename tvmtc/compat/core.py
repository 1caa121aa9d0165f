"""TVM, imported safely, with its IR builder."""

import contextlib
import ctypes
import os

from tvmtc.compat.importing import import_tvm
from tvmtc.errors import UserError
from tvmtc.toolchain import libcuda, nvrtc

os.environ.setdefault("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")  # else importing TVM may compile a PyTorch add-on
# TVM's CUDA runtime needs this loaded, and `import tvm` hides the failure to find it. It is named in full, since
# cuda-pathfinder would settle for the version 12 that some builds of PyTorch have loaded.
ctypes.CDLL(str(nvrtc.headers("cudart").parent / "lib/libcudart.so.13"))
libcuda.load()  # and this, which under WSL it may not find
import_tvm()

import tvm  # noqa: E402
import tvm_ffi  # noqa: E402
from tvm import te, topi  # noqa: E402
from tvm.script.ir_builder import IRBuilder  # noqa: E402
from tvm.tirx.script import builder as T  # noqa: E402
from tvm.topi.gpu.sort import sort_ir  # noqa: E402

# A program that imported TVM first got no CUDA runtime, unless a toolkit has that library. With a driver it loads now.
with contextlib.suppress(OSError):
    ctypes.CDLL(f"{tvm.__path__[0]}/lib/libtvm_runtime_cuda.so")

__all__ = ["IRBuilder", "T", "sort_ir", "te", "topi", "tvm", "tvm_ffi"]

if not tvm_ffi.__version__.startswith("0.1.14"):
    raise UserError(
        f"apache-tvm-ffi {tvm_ffi.__version__} crashes TVM {tvm.__version__} when it saves a tuning log",
        "pip install apache-tvm-ffi==0.1.14.post1",
    )
