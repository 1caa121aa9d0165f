"""Cubins that carry their model. It trails the ELF image, where NVIDIA's tools do not look."""

import dataclasses
import functools
import hashlib
import os
import pickle
import re
import struct
from pathlib import Path

from tests.emulator import build
from tvmtc.paths import fingerprint, read_cached, write_cached
from tvmtc.toolchain import nvrtc


def with_model(compile_cuda):
    """Wrap the product's compiler, so that the stand-in driver can load what it returns."""

    @functools.wraps(compile_cuda)
    def wrapper(source, arch):
        """Many tests need the same kernels, and some empty the product's cache to see them built."""
        key = hashlib.sha256(f"{nvrtc.version()}{fingerprint('toolchain')}{arch}{source}".encode()).hexdigest()
        if kept := read_cached(file := Path(os.environ["TVMTC_EMULATOR"], "cubins", key)):
            compiled = pickle.loads(kept)
        else:
            write_cached(file, pickle.dumps(compiled := compile_cuda(source, arch)))
        return dataclasses.replace(compiled, cubin=compiled.cubin + _trailer(source, arch))

    return wrapper


def ticket(source):
    """A number from 0 up to 1, which decides the fault that this source suffers when faults are asked for."""
    return int.from_bytes(hashlib.sha256(source.encode()).digest()[:2], "little") / (1 << 16)


def _trailer(source, arch):
    """As driver/modules.cc reads it."""
    sm = int(re.search(r"\d+", arch)[0])
    text, library = source.encode(), build.model(source, sm)
    return struct.pack("<8sIIIf", b"EMULATED", sm, len(text), len(library), ticket(source)) + text + library
