"""What building gives."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tvmtc.kernels.norm_sums import NormSums
from tvmtc.kernels.template import Packing
from tvmtc.rewrite.variant import Adapter, Variant
from tvmtc.workload.index import Shape


@dataclass(frozen=True, kw_only=True)
class Artifact:
    """A compiled kernel in the cache."""

    folder: Path
    function: str
    arguments: tuple[tuple[Shape, str], ...]  # the shape and type of each; one whose size varies is flat
    symbols: tuple[str, ...] = ()  # it takes an int for each after its `arguments`, which may then be longer
    registers: int
    spilled_bytes: int
    packing: Packing | None  # of its weights, where they are not taken as they are
    repacks: bool = False  # the function REPACK does that packing before each call
    parts: int = 0  # the kernel leaves so many partial sums, which the function SUM_PARTIALS adds up
    workspace: int = 0  # it takes so many uint32 before its `arguments`, which no other running call may share
    transposer: Adapter | None = None  # the function TRANSPOSE, which its first operand passes through
    norm: NormSums | None = None  # it leaves the parts of these, which the function MERGE_SUMS merges
    slack: float = 1.0  # its error may be so many times its operator's tolerance
    cuda: str
    ptx: str
    cubin: bytes
    host: bytes  # an object file
    device: bytes  # the cubin, as a library of TVM's holds it

    @property
    def library(self) -> Path:
        """Exists once the kernel is part of a Program."""
        return self.folder / "kernel.so"


@dataclass(frozen=True)
class Program:
    """Everything that runs for one call of a layer."""

    variant: Variant
    kernel: Artifact
    adapters: Mapping[str, Artifact]  # by tensor, as in the variant
