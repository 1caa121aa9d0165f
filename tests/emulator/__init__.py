"""A GPU on the CPU, for tests. It needs Linux on x86-64 and g++ 12 or later. docs/contributing.md says how to use it.

TVM's host code and runtime, NVRTC and the product all run unchanged; only the driver is a stand-in.

1. build.py compiles driver/ and device/ into a libcuda.so.1. It is preloaded, so `environment` holds only for a new
   process. The product's cache moves too, so that emulated cubins never reach a real one.
2. site/sitecustomize.py wraps `nvrtc.compile_cuda`. translate.py turns the source into C++, with a call of a model for
   each PTX instruction, and the library that g++ makes of it trails the cubin. It also turns LLVM's optimiser off.
3. Each CUDA thread is a fiber. Clusters run one at a time in random order, so a kernel that spins on another cluster's
   flag hangs. A random warp runs until it has to wait.

Memory starts as poison (0xFF, a NaN). An asynchronous copy poisons its target when it is issued, and lands late. An
operand of wgmma or of a TMA store that changes before the wait is read as poison. These end the process with status 3:
a PTX access out of range or misaligned, a global write next to an allocation, a deadlock, a warp that diverges around a
warp-wide instruction, a bank conflict in ldmatrix or stmatrix, and access to a block that is not running. A bad
argument to the driver gets the real error code.

Events read a virtual clock, which counts a kernel's statements, bytes, barriers and products. Work runs when it is
queued, but after `emuStall(stream)` only once something waits for it. A graph runs each distinct launch once, on its
first replay, and again after a copy to the GPU. Data that only a kernel has changed gives a wrong result.

It does not check the host's accesses to the GPU's memory, plain C accesses to shared memory, fences, registers or the
last bits of a tensor-core sum. It takes the swizzle to depend on the absolute shared address, and a TF32 tensor map to
round to the nearest. fp8 sums keep 14 bits. It has no e5m2, descriptor base offsets, interleaved tensor maps or TMA
boxes narrower than their swizzle; each is an error.

TVMTC_EMULATOR_DRIVER is the CUDA version to report, such as 12040. The faults of TVMTC_EMULATOR_FAULTS are picked by
the source's hash: `abort` raises SIGABRT, `hang` never returns, `error` makes later calls fail as after an illegal
address, and `wrong` flips an exponent bit of each value that the kernel changes.

To add an instruction, add a row to MODELS in instructions.py. For more than an expression, declare a function in
include/models.h and write it in device/, whose machine.h has the parts. CUDA C's built-in functions are in
include/cuda_c.h. Test a model with a kernel in testbed/samples/.
"""

from tests.emulator.process import environment

__all__ = ["environment"]
