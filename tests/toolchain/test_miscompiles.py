import re
from dataclasses import replace

import pytest

from tests.cases import case
from tvmtc.toolchain import nvrtc
from tvmtc.toolchain.disassembler import disassemble
from tvmtc.toolchain.miscompiles import negates_what_it_shifts
from tvmtc.tuning.builder.compile import compile_kernel
from tvmtc.workload.cards import CARDS

SOURCE = """extern "C" __global__ void shifts(int* p, long* q) {
  int a = p[threadIdx.x], b = p[threadIdx.x + 32], c = p[threadIdx.x + 64];
  p[0] = (a >> 1) + 1, p[1] = (b >> 3) - c, p[2] = b - (c << 3), q[0] = q[1] - ((long)a << 3);
}"""


def miscompiled(arch):
    """That source, as if ptxas had folded a negation into its first shift."""
    compiled = nvrtc.compile_cuda(SOURCE, arch)
    assert not negates_what_it_shifts(compiled.cubin)
    cubin = bytearray(compiled.cubin)
    (found,) = re.finditer(rb"\x11\x78..\x01\0\0\0\xff\xfa\x8f", cubin, re.S)
    cubin[found.start() + 9] |= 1
    return replace(compiled, cubin=bytes(cubin))


@pytest.mark.parametrize("arch", ["sm_75", "sm_90a", "sm_120"])
def test_a_negated_shift_is_found_where_the_disassembler_shows_one(arch, tmp_path):
    (file := tmp_path / "shifts.cubin").write_bytes(miscompiled(arch).cubin)
    assert re.search(r"LEA\.HI\.SX32 R\d+, -R\d+\S*, 0x1, 0x1f", disassemble(file))
    assert negates_what_it_shifts(file.read_bytes())


def test_a_kernel_with_one_is_refused(monkeypatch):
    wrong = miscompiled("sm_90a")
    monkeypatch.setattr(nvrtc, "compile_cuda", lambda source, arch: wrong)
    with pytest.raises(ValueError, match="folded a negation"):
        compile_kernel(*case("mma", 0, CARDS["h100"]))
