"""One measured candidate, and its row in a log. Reading a log needs no TVM."""

import functools
import json
import math
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from tvmtc.kernels.candidate import LABELS, TVMTC, Candidate
from tvmtc.paths import anonymous
from tvmtc.record.measurement import BUILD_FAILED, CRASHED, TIMED_OUT, VALID, WRONG_ANSWER, Measurement
from tvmtc.record.operators import op_from_json
from tvmtc.rewrite.variant import Variant
from tvmtc.workload import extent

FORMAT = 1
_UNPREPARED = "making the reference failed"  # version 0.1.0 logged that only in its words
_OUTCOMES = (VALID, BUILD_FAILED, CRASHED, TIMED_OUT, WRONG_ANSWER)


@dataclass(frozen=True)
class Setting:
    """Where a measurement was made."""

    gpu: str
    driver: str
    tvm: str


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    measurement: Measurement
    setting: Setting
    seconds: float = 0.0  # into its strategy's search
    final: bool = False  # timed again, at length, after the search
    score: float | None = None  # from the user's own cost model, before it was timed

    @property
    def valid(self) -> bool:
        return self.measurement.outcome == VALID

    @property
    def time_us(self) -> float:
        """Infinite unless the trial is valid, so that trials sort by it."""
        return self.measurement.time_us if self.valid and self.measurement.time_us else float("inf")

    def to_json(self) -> dict[str, Any]:
        measured = self.measurement
        candidate = candidate_json(self.candidate)
        always = {"format": FORMAT, **vars(self.setting), **{key: candidate[key] for key in ("strategy", "workload")}}
        always["outcome"] = measured.outcome
        if_any = {
            "time_us": measured.time_us and round(measured.time_us, 3),
            "error": measured.error and float(f"{measured.error:.2g}"),
            "detail": anonymous(measured.detail),
            "unprepared": measured.unprepared,
            "seconds": round(self.seconds, 1),
            "final": self.final,
            "score": self.score,
        }
        given = {key: value for key, value in if_any.items() if value or (key in ("error", "score") and value == 0)}
        return always | given | candidate  # a long trace comes last

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Trial":
        row = msgspec.convert(data, _Row, strict=False)  # a number may be in quotes, and a flag 0 or 1
        if row.outcome not in _OUTCOMES:
            raise ValueError(f"unknown outcome: {row.outcome}")
        if row.outcome == VALID and not (row.time_us is not None and 0 < row.time_us < math.inf):
            raise ValueError(f"a valid trial cannot take {row.time_us} us")
        unprepared = row.unprepared or row.detail.startswith(_UNPREPARED)
        measurement = Measurement(row.outcome, row.time_us, row.error, row.detail, unprepared)
        setting = _setting(row.gpu, row.driver, row.tvm)
        return cls(row.candidate(), measurement, setting, row.seconds, bool(row.final), row.score)


def candidate_json(candidate: Candidate) -> dict[str, Any]:
    variant = candidate.variant
    if_any: dict[str, Any] = {"pad": variant.pad, "transposed": variant.transposed, "dependent": variant.dependent}
    if_any |= {"template": candidate.template, "schedule": candidate.schedule}
    always = {"strategy": candidate.strategy, "workload": variant.outer.to_json()}
    return always | {key: value for key, value in if_any.items() if value}


class StoredCandidate(msgspec.Struct, kw_only=True):
    """Reads what `candidate_json` writes."""

    strategy: str
    workload: dict[str, Any]
    pad: int = 0
    transposed: bool | None = None
    dependent: bool | None = None
    template: str = ""
    schedule: Any = None

    def candidate(self, ranged: bool = False) -> Candidate:
        """Only a library's may be `ranged`: a log is of single shapes."""
        if self.strategy not in LABELS:
            raise ValueError(f"unknown strategy: {self.strategy}")
        if self.strategy == TVMTC:
            msgspec.convert(self.schedule, dict[str, int])  # its knobs
        variant = _variant(json.dumps(self.workload), self.pad, bool(self.transposed), bool(self.dependent), ranged)
        return Candidate.of(variant, self.strategy, self.template, self.schedule)


class _Row(StoredCandidate, kw_only=True):
    gpu: Annotated[str, msgspec.Meta(pattern=r"(?a)\A\w[\w.-]{0,99}\Z")]  # it names a folder
    driver: str
    tvm: str
    outcome: str
    time_us: float | None = None
    error: float | None = None
    detail: str = ""
    unprepared: bool = False
    seconds: Annotated[float, msgspec.Meta(ge=0, lt=1e9)] = 0.0
    final: bool | None = None
    score: float | None = None


_setting = functools.lru_cache(maxsize=256)(Setting)  # a log's rows share a few


@functools.lru_cache(maxsize=4096)
def _variant(workload: str, pad: int, transposed: bool, dependent: bool, ranged: bool) -> Variant:
    data = json.loads(workload)
    return Variant(op_from_json(extent.decoded(data) if ranged else data), pad, transposed, dependent)
