"""Warm builder processes, one for each core."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tvmtc.forking import Fork, Origin
from tvmtc.kernels import outside
from tvmtc.kernels.candidate import Candidate
from tvmtc.kernels.template import Knobs
from tvmtc.record.folder import Listing
from tvmtc.rewrite.variant import Variant
from tvmtc.tuning.builder import cache
from tvmtc.tuning.builder.types import Artifact, Program
from tvmtc.tuning.search.prior import Prior
from tvmtc.worker import Worker
from tvmtc.workload.extent import Values
from tvmtc.workload.gpu import Gpu

_MODULE = "tvmtc.tuning.builder.compile"
_PATIENT_SECONDS = 600.0  # for a kernel that is needed, unlike one candidate among many


class Builders:
    """A future fails with a WorkerError. Builders yield the CPU to the search."""

    def __init__(self, gpu: Gpu, jobs: int | None = None) -> None:
        self.gpu, self.jobs = gpu, jobs or len(os.sched_getaffinity(0))
        self._parcels = outside.parcels()
        self._threads = ThreadPoolExecutor(self.jobs, "builder")
        self._local = threading.local()
        self._origin = Origin(_MODULE)
        several = self.jobs > 1
        self._workers = [Fork(self._origin, nice=10) if several else Worker(_MODULE, nice=10) for _ in range(self.jobs)]
        self._unclaimed = list(self._workers)
        cache.evict()

    def __enter__(self) -> "Builders":
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in (*self._workers, self._origin):
            worker.close()

    def warm_up(self) -> None:
        """Start every process now, so that their imports run beside the caller's."""
        for _ in range(self.jobs):
            self._threads.submit(lambda: self._worker().start())

    def build(self, candidate: Candidate) -> Future[Artifact]:
        return self._submit("build", *self._about(candidate))

    def program(self, candidate: Candidate) -> Future[Program]:
        return self._submit("program", *self._about(candidate))

    def try_program(self, candidate: Candidate, timeout: float, wanted: Callable[[], bool]) -> Future[Program | None]:
        """`wanted` is asked when the candidate's turn comes; the result is None if it says no."""
        arguments = ("program", *self._about(candidate))
        return self._threads.submit(lambda: self._worker().call(*arguments, timeout=timeout) if wanted() else None)

    def listing(self, candidate: Candidate) -> Future[Listing]:
        return self._submit("listing", *self._about(candidate))

    def predict_traces(self, variant: Variant, strategy: str) -> Future[list[Any]]:
        return self._submit("predict_traces", variant, strategy, self.gpu)

    def favourites(
        self,
        variant: Variant,
        prior: Prior,
        count: int,
        asked: Knobs | None = None,
        form: bytes = b"",
        probes: Sequence[Values] = (),
    ) -> Future[list[tuple[Candidate, float]]]:
        return self._submit("favourites", variant, prior, count, self.gpu, asked, form, probes)

    def _about(self, candidate: Candidate) -> tuple[Candidate, Gpu, outside.Parcel | None]:
        """An outside template goes with each call, since a worker may have been replaced."""
        return candidate, self.gpu, self._parcels.get(candidate.template)

    def _submit(self, function: str, *arguments: Any) -> Future[Any]:
        return self._threads.submit(lambda: self._worker().call(function, *arguments, timeout=_PATIENT_SECONDS))

    def _worker(self) -> Worker:
        if not hasattr(self._local, "worker"):
            self._local.worker = self._unclaimed.pop()
        worker: Worker = self._local.worker
        return worker
