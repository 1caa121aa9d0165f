"""Machine code that ptxas is known to get wrong. Only a card would show it, and a predicted kernel meets none."""

import struct
from collections.abc import Iterator

_SHIFT_AND_ADD = (0x011, 0x091)  # LEA and ULEA, in an instruction's lowest 9 bits
_NEGATED, _CARRY, _HIGH = 1 << 72, 1 << 74, 1 << 80
_EXECUTABLE = 4  # among a section's flags


def negates_what_it_shifts(cubin: bytes) -> bool:
    """ptxas can fold (-a >> k) + b into one LEA.HI with a negated first operand, which computes something else."""
    shifts = (word for word in _instructions(cubin) if word & 0x1FF in _SHIFT_AND_ADD)
    return any(word & (_NEGATED | _CARRY | _HIGH) == _NEGATED | _HIGH for word in shifts)


def _instructions(cubin: bytes) -> Iterator[int]:
    """Each has 128 bits. The disassembler would take longer than the compiler."""
    table, each, count = struct.unpack_from("<Q10xHH", cubin, 40)
    for flags, start, size in (struct.unpack_from("<8xQ8xQQ", cubin, table + at * each) for at in range(count)):
        if flags & _EXECUTABLE:
            yield from (int.from_bytes(cubin[at : at + 16], "little") for at in range(start, start + size, 16))
