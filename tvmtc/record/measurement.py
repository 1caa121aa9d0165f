"""What measuring one kernel gives."""

from collections import Counter
from dataclasses import dataclass, field

VALID = "valid"
BUILD_FAILED, CRASHED, TIMED_OUT, WRONG_ANSWER = "build_failed", "crashed", "timed_out", "wrong_answer"
WHILE_BUILDING = "building it gave"  # starts the detail of a time-out that came before the kernel could run


@dataclass(frozen=True)
class Measurement:
    outcome: str
    time_us: float | None = None  # only of a valid kernel
    error: float | None = None  # the largest |y - reference| / (|reference| + its root mean square)
    detail: str = ""  # what went wrong, or how cuDNN was called
    unprepared: bool = False  # making the reference failed, so the candidate itself never ran
    flushed_us: float | None = None  # with L2 emptied before each call, if that was asked for
    driver: str = field(default="", compare=False)  # of the machine that ran it


def failures(outcomes: Counter[str]) -> str:
    """Such as "3 build failed, 1 crashed", the commonest first."""
    return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in outcomes.most_common() if name != VALID)
