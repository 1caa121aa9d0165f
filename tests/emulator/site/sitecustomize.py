"""Python imports this at start-up. It wraps two functions if, and when, the process imports their modules."""

import sys
from importlib.machinery import PathFinder, SourceFileLoader


def with_model(compile_cuda):
    from tests.emulator import cubin

    return cubin.with_model(compile_cuda)


def unoptimised(codegen_build):
    """LLVM would spend a sixth of a kernel's build on host code, which here has no need to be quick.

    A library's own stays as it is, so that the same file comes from a process outside the emulator.
    """

    def wrapper(module, target):
        if target.kind.name != "llvm" or any("require_gpu" in x.name_hint for x in module.get_global_vars()):
            return codegen_build(module, target)
        return codegen_build(module, type(target)({**target.export(), "opt-level": 0}))

    return wrapper


WRAPPED = {"tvmtc.toolchain.nvrtc": ("compile_cuda", with_model), "tvm.tirx.build": ("codegen_build", unoptimised)}


class WrappingLoader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        function, wrapper = WRAPPED[module.__name__]
        setattr(module, function, wrapper(getattr(module, function)))


class CompilerFinder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in WRAPPED:
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = WrappingLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, CompilerFinder)
