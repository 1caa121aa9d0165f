"""A cubin to SASS text."""

import subprocess
from pathlib import Path

from tvmtc.errors import UserError


def find_disassembler() -> str:
    from cuda import pathfinder  # `explain` loads this module, and seldom has a cubin to read

    if found := pathfinder.find_nvidia_binary_utility("nvdisasm"):
        return found
    raise UserError("NVIDIA's nvdisasm is missing", "reinstall tvmtc with its dependencies")


def disassemble(cubin: Path) -> str:
    command = [find_disassembler(), "--print-code", "--no-dataflow", str(cubin.resolve())]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"nvdisasm cannot read {cubin}: {done.stderr.strip()}", "run `tvmtc doctor`")
    return done.stdout
