"""For benchmarks of whole networks: a process for each. They compile side by side, and take turns on the GPU."""

import contextlib
import multiprocessing
import os
import threading
from collections.abc import Iterator, Mapping, MutableMapping
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from multiprocessing.managers import SyncManager
from typing import Any

import click

from tvmtc.errors import brief
from tvmtc.tuning.measure.turns import Turns


@dataclass(frozen=True)
class Group:
    """What each of the processes gets."""

    jobs: int  # its share of the cores
    barrier: threading.Barrier
    results: MutableMapping[str, Any]

    def alone(self) -> contextlib.AbstractContextManager[None]:
        """Whoever holds this has the GPU. Searches, and the benchmarks of our PyTorch back end, wait for it too."""
        return Turns(None, patience=3600).take()

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """No process goes on until all have left this block."""
        try:
            yield
        finally:
            self.barrier.wait()


def failures(futures: Mapping[Future[None], object]) -> int:
    """Wait for them all, and print each failure under its name as it comes."""
    for future in as_completed(futures):
        if error := future.exception():
            click.echo(f"{futures[future]} failed: {brief(error, 600)}", err=True)
    return sum(future.exception() is not None for future in futures)


@contextlib.contextmanager
def processes(count: int) -> Iterator[tuple[ProcessPoolExecutor, SyncManager, Group]]:
    context, jobs = multiprocessing.get_context("spawn"), max(2, 2 * len(os.sched_getaffinity(0)) // count)
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        yield pool, manager, Group(jobs, manager.Barrier(count), manager.dict())
