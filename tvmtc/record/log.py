"""Logs: a JSON row for each trial, appended as it is measured. There is one folder for each card and strategy."""

import functools
import json
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from tvmtc import paths
from tvmtc.errors import UserError
from tvmtc.kernels.candidate import Candidate
from tvmtc.record import lines
from tvmtc.record.trial import FORMAT, Trial
from tvmtc.workload.op import Op

NAME = "trials.jsonl"
_NAMES = (f"{NAME}.gz", NAME)  # the older first: only a plain log is added to


class Log:
    """Appends to the logs under one root, from any thread."""

    def __init__(self, root: Path) -> None:
        self.root, self._lock = root, threading.Lock()

    def folder(self, gpu: str, strategy: str) -> Path:
        """Apart, since MetaSchedule's look-up ignores the target and would hand one strategy another's record."""
        folder = self.root / gpu / strategy
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def append(self, trial: Trial) -> None:
        with self._lock:
            lines.append(self.root / trial.setting.gpu / trial.candidate.strategy / NAME, encode(trial))


def encode(trial: Trial) -> bytes:
    return json.dumps(trial.to_json(), separators=(",", ":")).encode() + b"\n"


def log_files(root: Path) -> list[Path]:
    """Those under a folder, or the one that `root` is."""
    if root.is_file():
        return [root]
    found = (file for file in root.rglob(f"{NAME}*") if file.name in _NAMES)
    return sorted(found, key=lambda file: (file.parent, _NAMES.index(file.name)))


def reader(file: Path) -> lines.Reader[Trial]:
    def decode(row: Any) -> Trial:
        if FORMAT < row["format"] < math.inf:
            raise UserError(f"{file} has format {row['format']}, and this tvmtc reads up to {FORMAT}", "upgrade tvmtc")
        try:
            return Trial.from_json(row)
        except UserError as error:
            raise ValueError(error.problem) from None

    return lines.Reader(file, decode)


class History:
    """Trials read from logs, plain or gzipped. A damaged row is skipped, with a warning."""

    def __init__(self, roots: Iterable[Path] = (), skip: Callable[[Candidate], bool] = lambda _: False) -> None:
        self.files = [file for root in roots for file in log_files(root)]
        self.warnings: list[str] = []
        self._trials: dict[tuple[str, str, Op], list[Trial]] = defaultdict(list)
        for rows in map(reader, self.files):
            for _, trial in rows:
                if not skip(trial.candidate):
                    self.add(trial)
            self.warnings += rows.warnings

    def __iter__(self) -> Iterator[Trial]:
        return (trial for trials in self._trials.values() for trial in trials)

    def add(self, trial: Trial) -> None:
        self._trials[trial.setting.gpu, trial.candidate.strategy, trial.candidate.variant.outer].append(trial)

    def of(self, gpu: str, strategy: str, workload: Op) -> list[Trial]:
        return list(self._trials.get((gpu, strategy, workload), ()))

    def has(self, gpu: str, candidate: Candidate) -> bool:
        return any(trial.candidate == candidate for trial in self.of(gpu, candidate.strategy, candidate.variant.outer))

    def similar(self, gpu: str, strategy: str, op: Op) -> list[Op]:
        """The logged operators that differ from this one only in their epilogues."""
        others = (other for other in self._workloads(gpu, strategy) if other.dtype == op.dtype)
        return [other for other in others if other.bare == op.bare and other != op]

    def _workloads(self, gpu: str, strategy: str) -> list[Op]:
        return [key[2] for key in list(self._trials) if key[:2] == (gpu, strategy)]


class _Shipped(History):
    """Decoding every row takes over a second, and a command needs few. They lie as `Log` wrote them."""

    def __init__(self, root: Path) -> None:
        super().__init__()
        self.files, self._lock = log_files(root), threading.Lock()
        self._rows, self._decoded = functools.cache(self._index), functools.cache(self._decode)

    def __iter__(self) -> Iterator[Trial]:
        return iter(History(self.files))

    def of(self, gpu: str, strategy: str, workload: Op) -> list[Trial]:
        with self._lock:
            return list(self._decoded(gpu, strategy, workload))

    def _workloads(self, gpu: str, strategy: str) -> list[Op]:
        with self._lock:
            return list(self._rows(gpu, strategy))

    def _decode(self, gpu: str, strategy: str, workload: Op) -> list[Trial]:
        return [Trial.from_json(json.loads(row)) for row in self._rows(gpu, strategy).get(workload, ())]

    def _index(self, gpu: str, strategy: str) -> dict[Op, list[str]]:
        rows, workloads = defaultdict(list), dict[str, Op]()
        for file in (file for file in self.files if file.parts[-3:-1] == (gpu, strategy)):
            for _, row in lines.lines(file):
                if (head := row.partition(',"outcome":')[0]) not in workloads:
                    workloads[head] = Trial.from_json(json.loads(row)).candidate.variant.outer
                rows[workloads[head]].append(row)
        return rows


_opened = functools.cache(_Shipped)


def shipped() -> History:
    """The logs that come with tvmtc."""
    return _opened(paths.shipped("tuning_logs"))


def ranked(trials: Iterable[Trial]) -> list[Trial]:
    """The valid candidates, each once, quickest first. A final timing outranks a search's, and a later failure both."""
    latest: dict[Candidate, Trial] = {}
    for trial in trials:
        known = latest.get(trial.candidate)
        if not (known and known.final and known.valid and trial.valid and not trial.final):
            latest[trial.candidate] = trial
    return sorted((trial for trial in latest.values() if trial.valid), key=lambda trial: trial.time_us)


def best(trials: Iterable[Trial]) -> Trial | None:
    """The trial whose time to quote: the quickest that was timed at length, if any was."""
    return min(ranked(trials), key=lambda trial: (not trial.final, trial.time_us), default=None)
