"""Compiled kernels on disk, by a key that covers everything that they depend on."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import pickle
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tvmtc import paths
from tvmtc.toolchain import nvrtc

Result = TypeVar("Result")
_MOST_KERNELS = 6000  # about 100 kB each


@functools.cache
def _generator() -> str:
    versions = f"{importlib.metadata.version('apache-tvm')} {nvrtc.version()}"
    return versions + paths.fingerprint("compat", "kernels", "rewrite", "tuning/builder", "toolchain", "workload")


def folder_for(description: str) -> Path:
    return paths.cache("kernels") / hashlib.sha256((_generator() + description).encode()).hexdigest()[:32]


def kept(file: Path, make: Callable[[], Result]) -> Result:
    """What that file in a `folder_for` holds. If it is missing or damaged, it is made."""
    if data := paths.read_cached(file):
        os.utime(file.parent)
        result: Result = pickle.loads(zlib.decompress(data))
    else:
        paths.write_cached(file, zlib.compress(pickle.dumps(result := make()), 1))
    return result


def evict() -> None:
    """Drop the least recently used kernels past the limit."""
    folders = list(paths.cache("kernels").iterdir())
    if len(folders) > _MOST_KERNELS:
        with contextlib.suppress(OSError):  # another run is evicting too
            for folder in sorted(folders, key=lambda f: f.stat().st_mtime)[:-_MOST_KERNELS]:
                shutil.rmtree(folder, ignore_errors=True)
