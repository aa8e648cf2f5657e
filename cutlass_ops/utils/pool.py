"""Runs jobs in several processes behind a progress bar. A job that hangs or crashes fails alone."""

import os
import queue
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from cutlass_ops.utils.worker import Worker, WorkerError

T = TypeVar("T")


def default_processes(most: int = 16) -> int:
    return min(len(os.sched_getaffinity(0)), most)


def progress_bar(transient: bool = False) -> Progress:
    """Returns a progress bar on stderr, which leaves a piped stdout alone."""
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    return Progress(*columns, console=Console(stderr=True), transient=transient, redirect_stdout=sys.stdout.isatty())


def run_all(
    title: str,
    function: Callable[[T], object],
    jobs: Sequence[T],
    processes: int,
    seconds_each: float,
    environment: Mapping[str, str],
    is_wanted: Callable[[T], bool] = lambda job: True,
) -> Iterator[tuple[T, str | None]]:
    """Yields each job as it ends, with its error or None. One that is not wanted when its turn comes is left out."""
    if not jobs:
        return
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()

    def run(job: T) -> tuple[T, str | None] | None:
        if not is_wanted(job):
            return None
        worker = idle.get()
        try:
            worker.call(function, job, timeout=seconds_each)
        except WorkerError as error:
            return job, str(error)
        finally:
            idle.put(worker)
        return job, None

    processes = min(processes, len(jobs))
    with ExitStack() as stack:
        progress = stack.enter_context(progress_bar())
        task = progress.add_task(title, total=len(jobs))
        for _ in range(processes):
            idle.put(stack.enter_context(Worker(environment)))
        threads = ThreadPoolExecutor(processes)
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)  # Closing the workers ends the rest.
        for future in as_completed([threads.submit(run, job) for job in jobs]):
            progress.advance(task)
            if outcome := future.result():
                yield outcome
