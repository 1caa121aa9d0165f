"""The kernel chosen for one layer under one strategy, and how much is known about it."""

from collections import Counter
from dataclasses import dataclass, field

from tvmtc.kernels.candidate import Candidate
from tvmtc.record.report import LOG, MEASURED
from tvmtc.tuning.assignment import Assignment
from tvmtc.workload.extent import Values

Timed = tuple[Candidate, float]


@dataclass(frozen=True, kw_only=True, eq=False)
class Choice:
    assignment: Assignment
    status: str  # as in LayerReport
    candidate: Candidate | None = None
    time_us: float | None = None
    basis: str | None = None  # of the time, as in LayerReport
    own: bool = False  # its schedule comes from the user's run, and not from the shipped logs
    error: float | None = None
    rivals: list[Timed] = field(default_factory=list)  # all that were in the running, each variant's best first
    outcomes: Counter[str] = field(default_factory=Counter)
    remark: str = ""
    problem: str = ""  # why there is no candidate
    fix: str = ""
    typical: Values = field(default_factory=dict)  # where sizes vary, the shape about which its times are

    @property
    def checked(self) -> bool:
        """Whether this very kernel has run on the card."""
        return self.basis in (MEASURED, LOG)
