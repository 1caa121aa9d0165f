"""The run folder: logs, each kernel's code, and the report."""

import contextlib
import fcntl
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from tvmtc.errors import UserError
from tvmtc.paths import replacing, write_atomically
from tvmtc.record import migration, winners
from tvmtc.record.fields import read_stored
from tvmtc.record.log import History, shipped
from tvmtc.record.report import FORMAT, LayerReport, Report
from tvmtc.record.sheet import to_csv

WINNERS = "winners.json"
SUFFIXES = {"cuda": ".cu", "ptx": ".ptx", "sass": ".sass", "tir": ".tir"}


@dataclass(frozen=True, kw_only=True)
class Listing:
    """One kernel at each level. The SASS is that of the very cubin which is measured."""

    tir: str
    cuda: str
    ptx: str
    sass: str


def file_name(text: str) -> str:
    """A name from a model, made safe for a path."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", text).strip("._-")[:60] or "unnamed"


def _kernels(layers: list[LayerReport]) -> set[str]:
    return {x.kernel for x in layers} | {other.kernel for x in layers for other in x.others.values()}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.logs, self._report = path, path / "log", path / "report.json"

    @property
    def finished(self) -> bool:
        return self._report.is_file()

    def of_batch(self, batch: int) -> "RunFolder":
        """A run over a range is that of the largest batch, and holds a further run for each smaller one."""
        return RunFolder(self.path / "batches" / str(batch))

    def of_band(self, name: str) -> "RunFolder":
        """Likewise in a range of shapes."""
        return RunFolder(self.path / "shapes" / name)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder, or check that it is a run's, and keep other runs out of it."""
        other, kernels = "choose another --out", self.path / "kernels"
        if self.finished:
            self.read_report(fix=other)
        elif (found := [x for x in ("report.csv", WINNERS) if (self.path / x).exists()]) and not kernels.exists():
            raise UserError(f"{self.path} holds a {found[0]} that is not tvmtc's", other)
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file, not a folder", other)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()  # now, rather than after all the work
            handle = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise UserError(f"cannot write the run folder {self.path}: {error.strerror}", other) from None
        try:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"another run is using {self.path}", f"wait for it, or {other}") from None
            yield
        finally:
            os.close(handle)

    def write_kernel(self, gpu: str, strategy: str, position: int, layer: str, listing: Listing) -> str:
        """Return the files' path within the folder, less their suffix."""
        stem = f"kernels/{gpu}/{strategy}/{position:02}-{file_name(layer)}"
        for level, suffix in SUFFIXES.items():
            write_atomically(self.path / (stem + suffix), getattr(listing, level))
        return stem

    def read_kernel(self, stem: str, level: str) -> str:
        path = self.path / (stem + SUFFIXES[level])
        if not path.is_file() or not path.resolve().is_relative_to(self.path.resolve()):
            raise UserError(
                f"{path} is not in the run folder", "run `tvmtc tune` on it again, which writes the kernels"
            )
        return path.read_text("utf-8-sig", errors="replace")

    def write_report(self, report: Report, others: Mapping[str, str | bytes] = {}) -> None:
        """`others` are files that must match it, by name. All are written before any is replaced."""
        earlier, stored = self.read_report().kernels if self.finished else [], report.anonymous()
        files = {self._report.name: json.dumps(stored.to_json(), indent=1) + "\n", "report.csv": to_csv(stored)}
        with contextlib.ExitStack() as stack:
            for name, content in {**files, **others}.items():
                data = content.encode() if isinstance(content, str) else content
                stack.enter_context(replacing(self.path / name)).write_bytes(data)
        self._drop_stale(_kernels(earlier), _kernels(report.kernels))

    def _drop_stale(self, earlier: set[str], current: set[str]) -> None:
        """The replaced report's kernels would pass for this run's, where they lie among them."""
        folders = {Path(stem).parent for stem in current if stem}
        for stem in earlier - current - {""}:
            if Path(stem).parent in folders:
                for suffix in SUFFIXES.values():
                    (self.path / (stem + suffix)).unlink(missing_ok=True)

    def read_report(self, fix: str = "give the folder of a finished `tvmtc tune`") -> Report:
        if not self.finished:
            raise UserError(f"{self.path} has no report.json", fix)
        return replace(read_stored(self._report, "tvmtc report", FORMAT, Report.from_json, fix), folder=str(self.path))

    def read_winners(self) -> list[winners.Winner]:
        if not (file := self.path / WINNERS).exists():
            return list(migration.winners_of(self.read_report(), [History([self.logs]), shipped()]))
        return read_stored(file, "list of winners", winners.FORMAT, winners.decode, "delete it, or tune again")
