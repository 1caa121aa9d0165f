"""Run g++ for the stand-in driver and for each kernel, and keep the results under the temporary directory."""

import fcntl
import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.emulator.ptx import UnsupportedError
from tests.emulator.translate import translate
from tvmtc.paths import write_atomically
from tvmtc.toolchain import nvrtc

DRIVER = "libcuda.so.1"
_HERE = Path(__file__).resolve().parent
# Fibers jump between stacks, which fortified longjmp and shadow stacks forbid. CUDA's integers wrap around.
_FLAGS = ["-std=c++17", "-march=native", "-fPIC", "-shared", "-pipe", "-fno-strict-aliasing", "-fwrapv"]
_FLAGS += ["-U_FORTIFY_SOURCE", "-fcf-protection=none", "-fno-stack-protector"]
_KERNEL_FLAGS = ["-w", "-fvisibility=hidden", "-fno-exceptions", "-fno-asynchronous-unwind-tables", "-fno-math-errno"]
_KERNEL_FLAGS += ["-nostdlib", "-s", "-Wl,-z,noseparate-code"]
_SHORT = 8000  # characters


@functools.cache
def driver() -> Path:
    """The folder with the stand-in driver and the kernels' headers, built if need be."""
    sources = sorted(path for folder in ("include", "device", "driver") for path in (_HERE / folder).iterdir())
    key = _digest(*_FLAGS, *(path.read_text() for path in sources))
    home = Path(tempfile.gettempdir()) / f"tvmtc-emulator-{os.getuid()}" / key
    home.parent.mkdir(mode=0o700, exist_ok=True)
    home.mkdir(exist_ok=True)
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / DRIVER).exists():
            shutil.copytree(_HERE / "include", home / "include", dirs_exist_ok=True)
            # As one unit, the standard headers are parsed once and the models inline the scheduler.
            unit = "".join(f'#include "{path}"\n' for path in sources if path.suffix == ".cc")
            options = ["-O2", "-Wall", "-fno-semantic-interposition", f"-Wl,-soname,{DRIVER}"]
            options += [f"-isystem{folder}" for folder in nvrtc.include_folders()[:2]]
            _gxx([*_FLAGS, *options, "-xc++", "-", "-o", home / "partial", "-Wl,--no-as-needed", "-lm", "-ldl"], unit)
            (home / "partial").replace(home / DRIVER)
    return home


def model(source: str, sm: int) -> bytes:
    """A host library that does what this CUDA source does, for the driver that this process has loaded."""
    home = Path(os.environ["TVMTC_EMULATOR"])
    text = translate(source, functools.partial(_preprocess, sm=sm))
    # Optimising unrolled code costs more time than it saves, above all where the models do the arithmetic.
    level = "-O0" if re.search(r"\b(mma|mma_in_halves|wgmma)\(", text) else "-Og" if len(text) > _SHORT else "-O1"
    library = home / "kernels" / f"{_digest(text, level, *_KERNEL_FLAGS)}.so"
    if not library.exists():
        write_atomically(library.with_suffix(".cc"), text)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            partial = Path(folder) / library.name
            inputs = [f"-I{home / 'include'}", library.with_suffix(".cc"), "-lgcc"]
            _gxx([*_FLAGS, *_KERNEL_FLAGS, level, *inputs, "-o", partial])
            partial.replace(library)
    return library.read_bytes()


def _preprocess(text, sm):
    macros = [f"-D__CUDA_ARCH__={sm}0", "-D__CUDACC_RTC__", "-D__CUDACC_VER_MAJOR__=13", "-D__CUDACC_VER_MINOR__=0"]
    return _gxx(["-E", "-P", "-w", "-std=c++17", "-nostdinc", *macros, "-xc++", "-"], text)


def _gxx(arguments, text=""):
    plain = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    done = subprocess.run(["g++", *arguments], input=text, capture_output=True, text=True, env=plain)
    if done.returncode:
        errors = [line[:400] for line in done.stderr.splitlines() if "error" in line]
        raise UnsupportedError("g++ failed for the emulator:\n" + "\n".join(errors[:8] or [done.stderr]))
    return done.stdout


def _digest(*parts):
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]
